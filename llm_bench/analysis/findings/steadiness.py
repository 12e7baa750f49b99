"""Whether a loop held steady for long enough. If it did not, its figures depend on how long it ran."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.over_time import Stretch
from llm_bench.analysis.metrics.queueing import falls_behind, never_settles
from llm_bench.analysis.metrics.requests import steady_span
from llm_bench.records import Finding, Load, Metric
from llm_bench.records.findings import DRIFT, IDLE_NEIGHBOURS, NOT_STEADY
from llm_bench.store.stored import Array, Run, Trial

_LEAST_CHANGE = 0.10
_STANDARD_ERRORS = 5  # neighbouring stretches are alike, so the usual two would be far too few
_FEWEST_IN_A_THIRD = 3
_LEAST_CHANGE_S = {catalog.TTFT: 0.005, catalog.TPOT: 0.0005, catalog.E2E_LATENCY: 0.005}  # any less is jitter


class _Change(NamedTuple):
    early: float
    late: float


def drift_findings(trial: Trial, stretches: Sequence[Stretch]) -> Iterator[Finding]:
    load = trial.measured
    if not load.is_loop or not len(load.served.requests) or load.paused_s is not None or load.point.is_probe:
        return
    at = f"at {load.point.name}, " if load.point.name else ""
    span = steady_span(load)
    if span is None and stretches:
        detail = f"{at}the load was not held for the length of one request, so it never became steady. Send more."
        yield NOT_STEADY(detail)
    elif load.load == Load.OPEN and (stretches or load.is_steady) and _is_overloaded(trial):
        detail = (
            f"{at}the load never became steady: waiting grew for as long as requests arrived, so the latencies depend "
            "on the length of the run. Lower the rate."
        )
        yield NOT_STEADY(detail)
    elif span:
        start_s, end_s = span[0] - load.start, span[1] - load.start
        yield from _drift(load, [each for each in stretches if start_s <= each.start_s and each.end_s <= end_s], at)


def _is_overloaded(trial: Trial) -> bool:
    return never_settles(trial.measured.served.requests) or (trial.is_steady and falls_behind(trial))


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
        yield DRIFT(f"{detail} The traffic changed too.", "info")
    else:
        yield DRIFT(detail)


def round_findings(run: Run) -> Iterator[Finding]:
    """What taking turns does to a launch's own figures."""
    meters = {meter for meter, device in run.series if run.uses(meter, device)}
    if run.record.interleaving and any(metric.of_machine for metric in map(catalog.find, meters) if metric):
        detail = "energy and gpu_memory include the other cases' engines, which were loaded and idle"
        yield IDLE_NEIGHBOURS(detail)
