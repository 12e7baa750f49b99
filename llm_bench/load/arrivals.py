"""Arrival times of an open loop, computed a block ahead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

Arrival = Literal["constant", "poisson", "gamma"]

_BLOCK = 32768


def arrival_seed(workload_seed: int, repeat: int, draw: int) -> int:
    """New in each repeat, so that an interval covers the luck of the arrivals, and the same in every case."""
    return int(np.random.SeedSequence([workload_seed, repeat, draw]).generate_state(1, np.uint64)[0])


def _gamma_gaps(rng: np.random.Generator, shape: float, count: int) -> np.ndarray:
    """As shares of the longest. They are drawn as logarithms, since with a tiny shape every gap would round to 0."""
    logs = np.log(rng.gamma(shape + 1, size=count)) - rng.exponential(size=count) / max(shape, 1e-300)
    return np.exp(logs - logs.max(initial=-np.inf))


def arrivals(count: int, rate: float, arrival: Arrival, burstiness: float, seed: int) -> Iterator[float]:
    """Seconds from the first arrival. Each block's gaps are scaled so that the rate offered is the rate asked for."""
    rng = np.random.default_rng(seed)
    yield 0.0
    for before in range(0, count - 1, _BLOCK):
        size = min(_BLOCK, count - 1 - before)
        if arrival == "constant":
            gaps = np.ones(size)
        else:
            # The gaps of a Poisson process have a gamma distribution with the parameter 1.
            gaps = _gamma_gaps(rng, burstiness if arrival == "gamma" else 1.0, size)
        gaps *= size / rate / gaps.sum()
        yield from map(float, before / rate + np.cumsum(gaps))
