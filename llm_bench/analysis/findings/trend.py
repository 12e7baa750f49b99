"""Whether waiting grows with time, as it does when an engine falls behind its arrivals."""

from __future__ import annotations

import math

import numpy as np

# Arrivals x% above what the engine serves make the wait grow by x% of the time that passes.
_LEAST_GROWTH = 0.025
_LEAST_RISE_S = 0.01
_LEAST_REQUESTS = 8


def rises(time: np.ndarray, wait_s: np.ndarray, least_growth: float = _LEAST_GROWTH) -> bool:
    """Whether a fitted line's slope is both large enough to matter and four standard errors above zero."""
    if len(time) < _LEAST_REQUESTS or np.ptp(time) < 1e-6:
        return False
    (slope, _), covariance = np.polyfit(time - time[0], wait_s, 1, cov=True)
    return bool(slope > max(least_growth, 4 * math.sqrt(covariance[0, 0])))


def keeps_rising(time: np.ndarray, wait_s: np.ndarray) -> bool:
    """Whether the wait rises, and never comes down again as it does after a burst or a pause. `time` is sorted.

    A slow rise counts too, once it is large beside the wait itself. So does a rise for only some of the requests, as
    when one of several replicas is overloaded.
    """
    return _floor_rises(time, wait_s) or _top_rises(time, wait_s)


def _top_rises(time: np.ndarray, wait_s: np.ndarray) -> bool:
    if len(time) < _LEAST_REQUESTS:
        return False
    tops_s = [np.quantile(quarter, 0.9) for quarter in np.array_split(wait_s, 4)]
    return bool((np.diff(tops_s) > _LEAST_GROWTH * np.ptp(time) / 4).all())


def _floor_rises(time: np.ndarray, wait_s: np.ndarray) -> bool:
    if not rises(time, wait_s, least_growth=0.0):
        return False
    quarter = len(time) // 4
    first_floor_s, last_floor_s = wait_s[:quarter].min(), wait_s[-quarter:].min()
    needed_s = min(_LEAST_GROWTH * (time[-quarter] - time[0]), max(first_floor_s / 2, _LEAST_RISE_S))
    return bool(last_floor_s - first_floor_s > needed_s)
