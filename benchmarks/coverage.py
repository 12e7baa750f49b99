"""How often the 95% intervals of summary.csv cover the true latency of a known queue. Target: about 95%.

The queue has Poisson arrivals and one server with a fixed service time (M/D/1), whose waiting time has an exact
distribution. The arrivals, the quantiles and the intervals are llm-bench's own.
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import distribution
from llm_bench.analysis.metrics.queueing import why_no_p99
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.launch import FigureKey, LaunchValue
from llm_bench.load.arrivals import arrival_seed, arrivals
from llm_bench.records import Point

SHARES = {"p50": 0.5, "p99": 0.99}


class Coverage(NamedTuple):
    of_the_queue: float  # whose truth is the latency under endless load
    of_a_rerun: float  # whose truth is the mean of endless launches of this length


class Simulation(NamedTuple):
    coverage: dict[str, Coverage]
    withheld: float  # the share of experiments that get no p99


def true_latency(load: float, share: float) -> float:
    """A quantile, in service times, by Erlang's formula for the share of requests that wait no longer than `wait`."""

    def share_within(wait: float) -> float:
        terms = (
            (load * (k - wait)) ** k / math.factorial(k) * math.exp(load * (wait - k)) for k in range(int(wait) + 1)
        )
        return (1 - load) * math.fsum(terms)

    return 1 + (brentq(lambda wait: share_within(wait) - share, 0, 16) if share > 1 - load else 0)


def latencies(arrivals: np.ndarray) -> np.ndarray:
    """A request ends one service time after it has arrived and the one before it has ended."""
    places = np.arange(len(arrivals))
    return np.maximum.accumulate(arrivals - places) + places + 1 - arrivals


def simulate(load: float, requests: int, launches: int, experiments: int) -> Simulation:
    launch_values, withheld = defaultdict(list), set()
    for seed, repeat in itertools.product(range(experiments), range(launches)):
        due = np.fromiter(arrivals(requests, load, "poisson", 1.0, arrival_seed(seed, repeat, 0)), float)
        seen = latencies(due)
        if why_no_p99(due, seen, arrivals_are_random=True):
            withheld.add(seed)
        for stat, value in distribution(catalog.E2E_LATENCY, seen).stats().items():
            launch_values[stat, seed].append(LaunchValue(catalog.E2E_LATENCY, value))

    def covered(cells: list[Cell], truth: float) -> float:
        return statistics.fmean(bool(cell.interval and cell.interval[0] <= truth <= cell.interval[1]) for cell in cells)

    found = {}
    for stat, share in SHARES.items():
        key = FigureKey(Point(), catalog.E2E_LATENCY.name, stat)
        cells = [Cell(key, launch_values[stat, seed]) for seed in range(experiments)]
        rerun = statistics.fmean(value for cell in cells for value in cell.values)
        found[stat] = Coverage(covered(cells, true_latency(load, share)), covered(cells, rerun))
    return Simulation(found, len(withheld) / experiments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--experiments", type=int, default=1000)
    args = parser.parse_args()
    for load, requests in itertools.product((0.6, 0.8), (100, 1000, 10_000)):
        coverage, withheld = simulate(load, requests, args.launches, args.experiments)
        print(f"load {load:.0%}, {requests} requests, no p99 in {withheld:.0%}")
        for stat, covered in coverage.items():
            print(f"  {stat}: a rerun {covered.of_a_rerun:.0%}, the queue {covered.of_the_queue:.0%}")


if __name__ == "__main__":
    main()
