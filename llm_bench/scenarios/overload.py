"""Whether an engine is falling behind its arrivals. The SLOs alone miss that in a short probe."""

from __future__ import annotations

import math

import numpy as np

from llm_bench.records import Done

# Arrivals x% above what the engine serves make the wait grow by x% of the time that passes.
_LEAST_GROWTH = 0.025
_LEAST_REQUESTS = 8


def queue_grows(requests: list[Done]) -> bool:
    """Whether waiting rose steadily once the load had built up."""
    served = sorted((done for done in requests if done.first is not None), key=lambda done: done.due)
    steady = served[len(served) // 4 :]
    if not steady:
        return False
    due = np.array([done.due for done in steady])
    ttft = np.array([done.first for done in steady]) - due
    latency = np.array([done.end for done in steady]) - due
    # A batching engine admits everything and slows down, which only the whole latency shows.
    # Requests that may have ended after the last arrival had it easier, and are left out.
    under_load = due + latency.max() <= due[-1]
    return _rises(due, ttft) or _rises(due[under_load], latency[under_load])


def _rises(due: np.ndarray, wait_s: np.ndarray) -> bool:
    """Whether a fitted line's slope is both large enough to matter and four standard errors above zero."""
    if len(due) < _LEAST_REQUESTS:
        return False
    (slope, _), covariance = np.polyfit(due - due[0], wait_s, 1, cov=True)
    return bool(slope > max(_LEAST_GROWTH, 4 * math.sqrt(covariance[0, 0])))
