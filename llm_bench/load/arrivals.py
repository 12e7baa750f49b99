"""Arrival times of an open loop, computed a block ahead."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np

Arrival = Literal["constant", "poisson", "gamma"]

_BLOCK = 32768
_GAPS_DRAWN = 400_000  # to choose a typical stretch from
_MOST_STRETCHES = 1000
_LOADS = (0.3, 0.5, 0.7, 0.8, 0.9)


def arrival_seed(workload_seed: int, repeat: int, *draw: int) -> int:
    """New in each repeat, so that an interval covers the luck of the arrivals, and the same in every case."""
    return int(np.random.SeedSequence([workload_seed, repeat, *draw]).generate_state(1, np.uint64)[0])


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


def gaps(count: int, rate: float, arrival: Arrival, burstiness: float, seed: int) -> Iterator[float]:
    """From each of `count` arrivals to the next. Together they make exactly the rate."""
    times = itertools.chain(arrivals(count, rate, arrival, burstiness, seed), [count / rate])
    return (later - earlier for earlier, later in itertools.pairwise(times))


def typical_gaps(
    count: int, rate: float, arrival: Arrival, burstiness: float, seed: int, share: float
) -> Iterator[float]:
    """Gaps whose bursts are as bad as those of endless arrivals, at the `share` quantile of a queue's wait.

    A short stretch has too few bursts or too many by luck. So many stretches are drawn and fed to model queues, and the
    one is taken whose waits are most like those of all the stretches in a row.
    """
    if arrival == "constant" or count > _BLOCK:
        return gaps(count, rate, arrival, burstiness, seed)
    stretches = min(_GAPS_DRAWN // count, _MOST_STRETCHES)
    drawn = _gamma_gaps(np.random.default_rng(seed), burstiness if arrival == "gamma" else 1.0, stretches * count)
    in_a_row = drawn[np.newaxis] / drawn.mean()
    each = in_a_row.reshape(stretches, count) + 1e-300
    each /= each.mean(axis=1, keepdims=True)
    errors = [np.log(_latency(each, load, share) / _latency(in_a_row, load, share)) for load in _LOADS]
    return map(float, each[np.square(errors).sum(axis=0).argmin()] / rate)


def _latency(gaps: np.ndarray, service: float, share: float) -> np.ndarray:
    """For each row of gaps, a quantile of the latency at one server that takes `service` for a request."""
    owed = np.cumsum(service - gaps, axis=1)
    return service + np.quantile(owed - np.minimum.accumulate(owed, axis=1).clip(max=0.0), share, axis=1)
