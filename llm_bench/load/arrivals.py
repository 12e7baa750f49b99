"""Arrival times of an open loop, computed ahead."""

from __future__ import annotations

from typing import Literal

import numpy as np

Arrival = Literal["constant", "poisson", "gamma"]


def arrival_times(count: int, rate: float, arrival: Arrival, burstiness: float, seed: int) -> list[float]:
    """Seconds from the first arrival. The gaps are scaled so that the rate offered is the rate asked for."""
    if arrival == "constant":
        gaps = np.ones(count - 1)
    else:
        # The gaps of a Poisson process have a gamma distribution with the parameter 1.
        gaps = np.random.default_rng(seed).gamma(burstiness if arrival == "gamma" else 1.0, size=count - 1)
    if count > 1:
        gaps *= (count - 1) / rate / gaps.sum()
    return [0.0, *np.cumsum(gaps).tolist()]
