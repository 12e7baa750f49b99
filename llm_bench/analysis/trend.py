"""Whether waiting grows with time, as it does when an engine falls behind its arrivals."""

from __future__ import annotations

import math

import numpy as np

# Arrivals x% above what the engine serves make the wait grow by x% of the time that passes.
_LEAST_GROWTH = 0.025
_LEAST_REQUESTS = 8


def rises(time: np.ndarray, wait_s: np.ndarray) -> bool:
    """Whether a fitted line's slope is both large enough to matter and four standard errors above zero."""
    if len(time) < _LEAST_REQUESTS or np.ptp(time) < 1e-6:
        return False
    (slope, _), covariance = np.polyfit(time - time[0], wait_s, 1, cov=True)
    return bool(slope > max(_LEAST_GROWTH, 4 * math.sqrt(covariance[0, 0])))
