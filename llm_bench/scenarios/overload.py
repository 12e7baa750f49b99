"""Whether an engine is falling behind its arrivals. The SLOs alone miss that in a short probe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.findings.trend import keeps_rising
from llm_bench.records import Done


class Timing(NamedTuple):
    """These times of a `Done`."""

    due: float
    first: float | None
    end: float


def queue_grows(requests: Sequence[Done | Timing]) -> bool:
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
    return keeps_rising(due, ttft) or keeps_rising(due[under_load], latency[under_load])
