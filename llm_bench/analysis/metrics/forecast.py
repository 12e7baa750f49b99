"""How good a calibration is, and which of a forecast's figures it cannot support."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure
from llm_bench.forecast import coverage, fitting
from llm_bench.forecast.step_model import ModeCost
from llm_bench.records import Point, TrialKind
from llm_bench.store.stored import Run, Trial

_OF_THE_MODE = (
    catalog.FRONT_END_TIME, catalog.BETWEEN_STEPS_TIME, catalog.STEP_GAP, catalog.TTFT_OVERHEAD, catalog.TPOT_OVERHEAD,
    catalog.OVERHEAD_SHARE,
)  # fmt: skip
_NEAR = 1.3  # a probe this close to a search's result may have decided it


def calibration_figures(run: Run) -> Iterator[Figure]:
    trials = [trial for trial in fitting.usable_trials([run]) if trial.kind == TrialKind.CALIBRATION]
    if not trials:
        return
    steps = fitting.steps_of(trials, bool(run.record.setting("async_scheduling")))
    if all(coverage.ranges_of(steps)):
        fit = fitting.fit(steps, ModeCost())
        metrics = catalog.STEP_ERROR, catalog.DECODE_ERROR, catalog.PREFILL_ERROR
        for metric, error in zip(metrics, (fit.step_error, *fit.errors), strict=True):
            yield Figure(metric, error, n=len(steps.seconds))
    else:
        yield Figure(catalog.STEP_ERROR, note="there are too few steps. Raise scenario.budget_s.")
    sizes = coverage.sizes_of(steps.shapes)
    yield Figure(catalog.CALIBRATED_REQUESTS, sizes["requests"].max())
    yield Figure(catalog.CALIBRATED_TOKENS, sizes["tokens"].max())
    yield Figure(catalog.CALIBRATED_CONTEXT, sizes["context"].max())
    yield Figure(catalog.CALIBRATED_LENGTH, np.nan_to_num(sizes["request_context"]).max().round())


def uncovered(run: Run) -> dict[Point, str]:
    """The points whose steps lie outside the calibration, each with what to calibrate."""
    if not (forecast := run.record.forecast):
        return {}
    measured: dict[Point, list[Trial]] = {}
    for trial in run.trials:
        if trial.kind == TrialKind.MEASURE and len(trial.requests):
            measured.setdefault(trial.point, []).append(trial)
    found = {}
    for point, trials in measured.items():
        if not any(trial.steps for trial in trials):
            found[point] = "there is no forecast, since no step was recorded"
        elif why := coverage.why_outside(fitting.steps_of(trials, overlaps=False), forecast.ranges):
            found[point] = why
    for result in (trial for trial in run.trials if trial.kind == TrialKind.RESULT and not trial.point.is_probe):
        probes = [point for point in found if point.is_probe and point.of_result == result.point]
        if deciding := [point for point in probes if _may_have_decided(point, result)]:
            found[result.point] = found[deciding[0]]
    return found


def _may_have_decided(probe: Point, result: Trial) -> bool:
    answer = result.facts[0].value if result.facts else None
    if answer and probe.load_name == "replicas":
        return answer - 1 <= probe.load <= answer
    return answer is None or answer / _NEAR <= probe.load <= answer * _NEAR


def withhold_mode_costs(figures: Iterable[Figure]) -> None:
    withhold((each for each in figures if each.metric in _OF_THE_MODE), "these steps come with no cost of a mode")


def withhold(figures: Iterable[Figure], why: str) -> None:
    for figure in figures:
        figure.amount, figure.n, figure.note, figure.why_no_p99, figure.repeats = None, 0, why, "", None
        figure.samples = None if figure.samples is None else np.empty(0)
        figure.known_stats = figure.known_stats and dict.fromkeys(figure.known_stats)
