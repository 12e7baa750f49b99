"""How often the 95% intervals of summary.csv cover the true latency of a known queue. Target: about 95%.

The queue has Poisson arrivals and one server with a fixed service time (M/D/1), whose waiting time has an exact
distribution. The arrivals, the quantiles and the intervals are llm-bench's own.
"""

from __future__ import annotations

import argparse
import itertools
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from llm_bench.analysis.findings.steadiness import too_few_bursts
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import distribution
from llm_bench.analysis.results.cell import summarise
from llm_bench.analysis.results.tables import TidyTable
from llm_bench.load.arrivals import arrival_seed, arrivals

SHARES = {"p50": 0.5, "p99": 0.99}


class Coverage(NamedTuple):
    of_the_queue: float  # whose truth is the latency under endless load
    of_a_rerun: float  # whose truth is the mean of endless launches of this length


class Simulation(NamedTuple):
    coverage: dict[str, Coverage]
    warned: float  # the share of experiments with the finding `few_bursts`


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
    table, warned = TidyTable(["run_id", "repeat", "variant_id", "point"]), set()
    for seed, repeat in itertools.product(range(experiments), range(launches)):
        due_s = list(arrivals(requests, load, "poisson", 1.0, arrival_seed(seed, repeat, draw=0)))
        seen = latencies(np.array(due_s))
        if too_few_bursts(seen):
            warned.add(seed)
        labels = {"run_id": f"{seed}-{repeat}", "repeat": repeat, "variant_id": seed, "point": "{}"}
        table.add(labels, [distribution(catalog.E2E_LATENCY, seen)], simulated=False)
    summary = summarise(table.frame(), records={})

    def covered(rows: pd.DataFrame, truth: float) -> float:
        return float(((rows["ci_low"] <= truth) & (truth <= rows["ci_high"])).mean())

    found = {}
    for stat, share in SHARES.items():
        rows = summary[summary["stat"] == stat]
        found[stat] = Coverage(covered(rows, true_latency(load, share)), covered(rows, rows["value"].mean()))
    return Simulation(found, len(warned) / experiments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--experiments", type=int, default=1000)
    args = parser.parse_args()
    for load, requests in itertools.product((0.6, 0.8), (100, 1000, 10_000)):
        coverage, warned = simulate(load, requests, args.launches, args.experiments)
        print(f"load {load:.0%}, {requests} requests, few_bursts in {warned:.0%}")
        for stat, covered in coverage.items():
            print(f"  {stat}: a rerun {covered.of_a_rerun:.0%}, the queue {covered.of_the_queue:.0%}")


if __name__ == "__main__":
    main()
