"""All the figures of one launch: for each trial, and pooled for each point."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog, costs, energy, forecast, over_time, selection
from llm_bench.analysis.metrics.figure import Breakdown, Figure, pool
from llm_bench.analysis.metrics.operations import command_figures, job_figures
from llm_bench.analysis.metrics.over_time import Stretch
from llm_bench.analysis.metrics.queueing import P99_REQUESTS, never_settles, why_no_p99
from llm_bench.analysis.metrics.requests import (
    OVER_THE_WINDOW,
    PAUSED,
    UNCOUNTED,
    cold_batch_figures,
    decode_tokens,
    moments,
    prefill_end,
    request_figures,
)
from llm_bench.analysis.metrics.resources import engine_sizes, gauge_figures, memory_figures
from llm_bench.analysis.metrics.steps import PointSteps, scraped_figures, without_steps
from llm_bench.analysis.metrics.streams import Streamed
from llm_bench.analysis.metrics.throughput import Throughput
from llm_bench.records import Flag, Follows, Load, Point, Pooling, TrialKind
from llm_bench.store.run_record import RunRecord
from llm_bench.store.step_summary import StepSummary
from llm_bench.store.stored import Run, Trial

_IDLE_NEIGHBOURS = "includes the idle engines of the other cases"
_SHARED_START = "other engines were loading or loaded at the time"
_LONG = 100  # latencies, beside which a loop's ramp-up and drain are small
_OF_CONVERSATIONS = (catalog.CONVERSATION_TIME, catalog.CONVERSATION_BUSY_TIME)
_OF_REQUESTS = (catalog.TTFT, catalog.ANSWER_TTFT, catalog.TPOT, catalog.E2E_LATENCY, *catalog.LATENCY_PARTS)
_OF_OUTPUT_TOKENS = (catalog.OUTPUT_THROUGHPUT, catalog.COST_PER_MILLION_TOKENS, catalog.COST_PER_MILLION_TOTAL_TOKENS)
_SHORT_ROUNDS = "over short rounds, each of which starts idle and drains"


class LaunchFigures(NamedTuple):
    by_trial: list[tuple[Trial, list[Figure]]]
    by_point: dict[Point, list[Figure]]
    streamed: dict[int, Streamed]  # by the number of each measured trial
    over_time: dict[int, list[Stretch]]  # the same, for the long loops
    doubtful_p99: dict[int, str]  # by trial. Results that were stored with a p99 keep it, however short they are.
    steps: dict[Point, StepSummary]
    uncovered: dict[Point, str]  # why a forecast has no figures there


def figures_of(run: Run) -> LaunchFigures:
    by_trial, streamed, stretches = [], {}, {}
    steps: dict[Point, PointSteps] = defaultdict(PointSteps)
    for trial in run.trials:
        of_steps: list[Figure] = []
        if trial.kind == TrialKind.MEASURE:
            of_steps = [*steps[trial.point.of_result].figures(trial, run.record), *scraped_figures(run, trial)]
            load = trial.measured
            streamed[trial.number] = Streamed(trial, [*moments(load), *over_time.edges(load)])
            if found := over_time.stretches(trial, streamed[trial.number], run.record):
                stretches[trial.number] = found
        if figures := _trial_figures(run, trial, streamed, of_steps):
            by_trial.append((trial, figures))
    loops: dict[Point, list[tuple[Trial, list[Figure]]]] = defaultdict(list)
    for trial, figures in by_trial:
        if trial.kind == TrialKind.MEASURE and trial.is_loop and not run.record.is_job:
            loops[trial.point].append((trial.measured, figures))
    doubtful_p99 = {}
    for own in loops.values():
        trials = [trial for trial, _ in own]
        steadiness, why = _steadiness(trials[0]), _doubt_of_p99(trials, run.record)
        if why and run.record.schema_version < 3:
            doubtful_p99[trials[0].number], why = why, ""
        for figure in (figure for _, figures in own for figure in figures):
            figure.steadiness, figure.why_no_p99 = steadiness, why if figure.metric in _OF_REQUESTS else ""
    groups: dict[Point, dict[Hashable, list[Figure]]] = defaultdict(lambda: defaultdict(list))
    for trial, figures in by_trial:
        of_point = groups[trial.point]
        stands_in = trial.kind in (TrialKind.ENERGY_PREFILL, TrialKind.ENERGY_PASS)
        for figure in figures:
            if stands_in:  # for the measured trials, which were too short for the sensors
                of_point[figure.key].clear()
            of_point[figure.key].append(figure)
    by_point = {point: [pool(group) for group in of_point.values()] for point, of_point in groups.items()}
    for figure in (figure for point in loops for figure in by_point[point] if figure.metric in _OF_CONVERSATIONS):
        if figure.n < P99_REQUESTS:
            figure.why_no_p99 = f"p99 rests on {figure.n} conversations, and needs {P99_REQUESTS} or more"
    if run.record.schema_version >= 3:
        _say_why_no_steps(by_point, steps, run)
    if of_calibration := list(forecast.calibration_figures(run)):
        by_point.setdefault(Point(), []).extend(of_calibration)
    uncovered = forecast.uncovered(run)
    for trial, figures in by_trial:
        if run.record.lacks_mode_cost:
            forecast.withhold_mode_costs([*figures, *by_point[trial.point]])
        if trial.point in uncovered:
            forecast.withhold([*figures, *by_point[trial.point]], uncovered[trial.point])
            stretches.pop(trial.number, None)
    searches = {trial.point.of_result for trial in run.trials if trial.point.is_probe}
    summaries = {point: kept for point in steps if (kept := steps[point].summary(point not in searches))}
    summaries = {point: kept for point, kept in summaries.items() if point not in uncovered}
    return LaunchFigures(by_trial, by_point, streamed, stretches, doubtful_p99, summaries, uncovered)


def _say_why_no_steps(by_point: dict[Point, list[Figure]], steps: dict[Point, PointSteps], run: Run) -> None:
    """A mean of only the trials that happen to be whole would be biased."""
    for point, figures in by_point.items():
        if point in steps and not steps[point].is_whole:
            figures[:] = [each for each in figures if each.metric not in catalog.OF_STEPS.metrics or each.method]
            names = {each.metric.name for each in figures}
            figures += [each for each in without_steps(run) if each.metric.name not in names]


def _steadiness(trial: Trial) -> Flag:
    ok = trial.served.requests
    if trial.is_steady:
        return Flag.STEADY
    return Flag.LONG if len(ok) and trial.length_s > _LONG * np.mean(ok.end_s - ok.due_s) else Flag.NONE


def _doubt_of_p99(trials: list[Trial], record: RunRecord) -> str:
    """For the loops of one point."""
    if trials[0].point.is_probe:  # it has sized itself
        return ""
    first, served = trials[0], [trial.served.requests for trial in trials]
    due = np.concatenate([ok.due_s for ok in served])
    ttft_s = np.concatenate([ok.since_due(ok.first_s) for ok in served])
    rows = np.argsort(due, kind="stable")
    rows = rows[~np.isnan(ttft_s[rows])]
    is_random = bool(first.point.get("rate")) and record.config["scenario"].get("arrival") in ("poisson", "gamma")
    # An overloaded engine has no lasting tail, so all its latencies are those of the run that the user has sized.
    is_random = is_random and (first.is_steady or not never_settles(served[0]))
    return why_no_p99(due[rows], ttft_s[rows], is_random) if len(rows) else ""


def _trial_figures(run: Run, trial: Trial, streamed: Mapping[int, Streamed], of_steps: list[Figure]) -> list[Figure]:
    if trial.is_partial and trial.kind != TrialKind.MEASURE:
        return []
    match trial.kind:
        case TrialKind.MEASURE:
            figures = _measured_figures(run, trial, streamed[trial.number])
        case TrialKind.LOAD:
            figures = _engine_start_figures(run, trial)
        case TrialKind.COLD:
            figures = cold_batch_figures(trial, made_up=run.record.keys.workload.name == "file")
        case TrialKind.IDLE:
            figures = energy.energy_figures(run, trial.start, trial.end, "idle")
        case TrialKind.ENERGY_PREFILL | TrialKind.ENERGY_PASS if trial.ok.all() and _is_same_work(run, trial):
            figures = _energy_round_figures(run, trial)
        case TrialKind.RESULT:
            figures = costs.of_search(run, trial)
        case _:  # such as a warm-up, or an invalid trial
            return []
    found = [*_fact_figures(trial), *selection.that_apply([*figures, *of_steps], run.record)]
    if trial.kind == TrialKind.MEASURE and trial.point.is_probe and trial.point.get("arrival") == "trace":
        found = [each for each in found if not _is_over_time(each)]  # a stretch's own pace says nothing of the trace
    if trial.kind == TrialKind.RESULT and _probes_counted_chunks(run, trial.point):
        forecast.withhold((each for each in found if each.metric in _OF_OUTPUT_TOKENS), UNCOUNTED)
    for figure in found:
        figure.is_partial = trial.is_partial
    if run.record.interleaving:
        _note_taking_turns(trial, found, run.record)
    return found


def _probes_counted_chunks(run: Run, search: Point) -> bool:
    """A chunk may hold any number of tokens."""
    return any(
        each.served.token_method for each in run.trials if each.point.is_probe and each.point.of_result == search
    )


def _is_over_time(figure: Figure) -> bool:
    return figure.metric.unit.endswith("/s") or figure.metric in (*catalog.ENERGY.metrics, *catalog.COST.metrics)


def _note_taking_turns(trial: Trial, figures: list[Figure], record: RunRecord) -> None:
    for figure in figures:
        note = ""
        if record.counts_neighbours(figure.metric):
            note = _IDLE_NEIGHBOURS
        elif figure.metric.follows == Follows.START:
            note = _SHARED_START
        elif trial.is_loop and record.has_short_rounds and figure.metric.name in OVER_THE_WINDOW:
            note = _SHORT_ROUNDS
        if note and figure.amount is not None:
            figure.note = f"{note}; {figure.note}" if figure.note else note


def _measured_at(run: Run, point: Point) -> list[Trial]:
    return [trial for trial in run.trials if trial.kind == TrialKind.MEASURE and trial.point == point]


def _is_same_work(run: Run, rounds: Trial) -> bool:
    """The first release planned more cache hits in its energy rounds than in the batches that they stand for."""

    def planned_hits(trials: list[Trial]) -> float:
        cached = sum(np.nansum(trial.requests.planned_cached_tokens) for trial in trials)
        return float(cached and cached / sum(np.nansum(trial.requests.planned_prompt_tokens) for trial in trials))

    return abs(planned_hits([rounds]) - planned_hits(_measured_at(run, rounds.point))) < 0.01


def _fact_figures(trial: Trial) -> Iterator[Figure]:
    for fact in trial.facts:
        metric = catalog.find(fact.metric)
        if metric is None or metric.unit != fact.unit or metric.pooling != Pooling.VALUE:
            metric = catalog.undeclared(fact.metric, fact.unit)
        yield Figure(metric, fact.value, note=fact.note, part=Breakdown(phase=fact.phase))


def _measured_figures(run: Run, trial: Trial, streamed: Streamed) -> Iterator[Figure]:
    start, end, load = trial.start, trial.end, trial.measured
    has_requests = len(load.requests) > 0
    yield from command_figures(trial)
    if has_requests:
        yield from request_figures(trial, streamed, run.record)
    if run.record.is_job:
        yield from job_figures(run, load)
    if has_requests and run.record.keys.meters.price_per_hour and not (trial.stopped or trial.is_partial):
        yield from costs.of_load(run, trial, Throughput.of(trial, streamed))
    yield from _energy(run, trial, streamed)
    yield from memory_figures(run, start, end)
    if has_requests:
        yield from gauge_figures(run, start, end)
    if trial.load == Load.BATCH and (boundary := prefill_end(load)) is not None:
        yield from energy.energy_figures(run, start, boundary, "prefill")
        tokens = None if load.token_method else decode_tokens(load, streamed, boundary)
        yield from energy.energy_figures(run, boundary, end, "decode", tokens)
        yield from memory_figures(run, start, boundary, "prefill")
        yield from memory_figures(run, boundary, end, "decode")


def _energy(run: Run, load: Trial, streamed: Streamed) -> Iterator[Figure]:
    if load.is_partial and load.load == Load.BATCH:  # most of it went into requests that never finished
        return
    tokens = None
    if len(load.measured.requests) and not (load.stopped or load.served.token_method):
        tokens = Throughput.of(load, streamed).energy_tokens(run.record.embeds)
    for figure in energy.energy_figures(run, load.start, load.end, tokens=tokens):
        if load.paused_s is not None and figure.amount is not None:
            figure.amount, figure.note = None, PAUSED
        yield figure


def _engine_start_figures(run: Run, trial: Trial) -> Iterator[Figure]:
    yield from memory_figures(run, trial.start, trial.end, "load")
    if not trial.point:  # the `startup` scenario labels its two starts, and gives their sizes as facts
        yield from engine_sizes(run.record)


def _energy_round_figures(run: Run, trial: Trial) -> Iterator[Figure]:
    passes = len(trial.requests) // (trial.slots or 1)
    if trial.kind == TrialKind.ENERGY_PREFILL:
        return energy.energy_figures(run, trial.start, trial.end, "prefill", passes=passes)
    return energy.energy_figures(
        run, trial.start, trial.end, tokens=Throughput.of(trial).energy_tokens(run.record.embeds), passes=passes
    )
