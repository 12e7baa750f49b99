"""Whether a loop held steady for long enough. If it did not, its figures depend on how long it ran."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.findings.trend import keeps_rising, rises
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.over_time import Stretch
from llm_bench.analysis.metrics.requests import steady_span
from llm_bench.records import Finding, Load, Metric, Point
from llm_bench.store.stored import Array, Run, Trial

_LEAST_CHANGE = 0.10
_STANDARD_ERRORS = 5  # neighbouring stretches are alike, so the usual two would be far too few
_FEWEST_IN_A_THIRD = 3
_LEAST_CHANGE_S = {catalog.TTFT: 0.005, catalog.TPOT: 0.0005, catalog.E2E_LATENCY: 0.005}  # any less is jitter
_SAMPLED_REQUESTS = 10_000
BURSTS_NEEDED = 10
_QUEUEING = 2  # a p99 within this factor of the median shows hardly any queue


class _Change(NamedTuple):
    early: float
    late: float


def drift_findings(load: Trial, stretches: Sequence[Stretch]) -> Iterator[Finding]:
    if not stretches or not len(load.served.requests) or load.paused_s is not None:
        return
    at = f"at {load.point.name}, " if load.point.name else ""
    span = steady_span(load)
    if span is None:
        detail = f"{at}the load was not held for the length of one request, so it never became steady. Send more."
        yield Finding("not_steady", "warning", detail)
    elif load.load == Load.OPEN and _queue_grows(load):
        detail = (
            f"{at}the load never became steady: waiting grew for as long as requests arrived, so the latencies depend "
            "on the length of the run. Lower the rate."
        )
        yield Finding("not_steady", "warning", detail)
    else:
        start_s, end_s = span[0] - load.start, span[1] - load.start
        yield from _drift(load, [each for each in stretches if start_s <= each.start_s and each.end_s <= end_s], at)


def _queue_grows(load: Trial) -> bool:
    ok = load.served.requests
    rows = np.random.default_rng(0).choice(len(ok), min(len(ok), _SAMPLED_REQUESTS), replace=False)
    some = ok[rows]
    some = some[np.argsort(some.due_s)[len(some) // 4 :]]  # the load has to build up first
    due_s = some.due_s
    waits_s = (np.nan_to_num(some.first_s - due_s), some.end_s - due_s)
    # A single step up is drift. A queue grows in both halves.
    halves = np.array_split(np.arange(len(due_s)), 2)
    return any(
        keeps_rising(due_s, wait_s) and all(rises(due_s[half], wait_s[half]) for half in halves) for wait_s in waits_s
    )


def _change(values: Array, least_difference: float = 0.0) -> _Change | None:
    """From the first third to the last, if it is both large and beyond the scatter of the stretches."""
    third = len(values) // 3
    early, late = (part[~np.isnan(part)] for part in (values[:third], values[len(values) - third :]))
    if min(len(early), len(late)) < _FEWEST_IN_A_THIRD:
        return None
    change = _Change(float(np.median(early)), float(np.median(late)))
    difference = abs(change.late - change.early)
    error = math.sqrt(_scatter(early) ** 2 / len(early) + _scatter(late) ** 2 / len(late))
    return (
        change if difference > max(_LEAST_CHANGE * change.early, least_difference, _STANDARD_ERRORS * error) else None
    )


def _scatter(values: Array) -> float:
    """A standard deviation from the steps between neighbours, which a trend hardly adds to."""
    return float(np.sqrt(np.mean(np.diff(values) ** 2) / 2))


def _series(stretches: Sequence[Stretch], metric: Metric) -> Array:
    figures = (figure for stretch in stretches for figure in stretch.figures if figure.metric is metric)
    return np.array([figure.stats()[metric.main_stat] for figure in figures], float)


def _drift(load: Trial, steady: Sequence[Stretch], at: str) -> Iterator[Finding]:
    changes = []
    for metric, least_s in _LEAST_CHANGE_S.items():
        if change := _change(_series(steady, metric), least_s):
            changes.append(f"{metric.name} p50 went from {change.early * 1e3:,.1f} to {change.late * 1e3:,.1f} ms")
    # In an open loop, the throughput is only what was offered.
    if load.load == Load.CLOSED and (change := _change(_series(steady, catalog.OUTPUT_THROUGHPUT))):
        changes.append(f"output_throughput went from {change.early:,.0f} to {change.late:,.0f} tokens/s")
    if not changes:
        return
    detail = f"{at}from the first third of the run to the last, {', '.join(changes)}. See over_time.csv."
    offered = np.array([each.offered_tokens / (each.end_s - each.start_s) for each in steady])
    if load.load == Load.OPEN and _change(offered):
        yield Finding("drift", "info", f"{detail} The traffic changed too.")
    else:
        yield Finding("drift", "warning", detail)


def too_few_bursts(wait_s: Array) -> int:
    """How many bursts hold the slowest 1%, or 0 if that is enough. `wait_s` is in the order of arrival.

    Slow requests come in bursts, when arrivals bunch up. The worst bursts are rare, so a short trial reads too low.
    """
    p50, p90, p99 = np.quantile(wait_s, [0.5, 0.9, 0.99])
    if not p99 > _QUEUEING * p50:
        return 0
    burst = np.cumsum(wait_s < p90)  # the same number along each run of slow requests
    count = len(np.unique(burst[wait_s >= p99]))
    return count if count < BURSTS_NEEDED else 0


def round_findings(run: Run) -> Iterator[Finding]:
    """What taking turns does to a launch's own figures."""
    if run.record.interleaving is None:
        return
    meters = {meter for meter, device in run.series if run.uses(meter, device)}
    if any(metric.of_machine for metric in map(catalog.find, meters) if metric):
        detail = "energy and gpu_memory include the other cases' engines, which were loaded and idle"
        yield Finding("idle_neighbours", "info", detail)
    by_point: dict[Point, list[Trial]] = defaultdict(list)
    for trial in (trial for trial in run.trials if trial.is_round_of_a_loop):
        by_point[trial.point].append(trial)
    if by_point:
        detail = "each round starts on an idle engine and drains, so throughput reads lower than in one long trial"
        yield Finding("cut_into_rounds", "info", detail)
    for point, rounds in by_point.items():
        if rounds[0].load == Load.OPEN and _queue_builds_up(rounds):
            detail = (
                f"at {point.name or 'this load'}, waiting was still growing when each round ended. Latency under a "
                "lasting load would be higher. To measure that, set interleave=false."
            )
            yield Finding("queue_cut_short", "warning", detail)


def _queue_builds_up(rounds: Sequence[Trial]) -> bool:
    """Whether requests take longer the later they come in their round, beyond its first quarter."""
    since_start = np.concatenate([trial.served.requests.due_s - trial.start for trial in rounds])
    if not len(since_start):
        return False
    late = since_start >= since_start.max() / 4
    served = [trial.served.requests for trial in rounds]
    ttft = np.concatenate([requests.first_s - requests.due_s for requests in served])
    latency = np.concatenate([requests.end_s - requests.due_s for requests in served])
    late &= ~np.isnan(ttft)
    return rises(since_start[late], ttft[late]) or rises(since_start[late], latency[late])
