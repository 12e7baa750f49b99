"""Whether a p99 under random arrivals rests on too few bursts to stand for lasting load.

Slow requests come in bursts, when arrivals bunch up. The worst bursts are rare, so a short trial reads too low.
"""

from __future__ import annotations

import numpy as np

from llm_bench.store.stored import Array

BURSTS_NEEDED = 10
_QUEUEING = 2  # a p99 within this factor of the median shows hardly any queue


def too_few_bursts(wait_s: Array) -> int:
    """How many bursts hold the slowest 1%, or 0 if that is enough. `wait_s` is in the order of arrival."""
    p50, p90, p99 = np.quantile(wait_s, [0.5, 0.9, 0.99])
    if not p99 > _QUEUEING * p50:
        return 0
    burst = np.cumsum(wait_s < p90)  # the same number along each run of slow requests
    count = len(np.unique(burst[wait_s >= p99]))
    return count if count < BURSTS_NEEDED else 0
