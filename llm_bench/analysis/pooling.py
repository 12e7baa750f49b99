"""All the figures of one launch: for each trial, and pooled for each point."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from llm_bench.analysis import catalog, commands, energy, gauges, memory, metrics, side_effects
from llm_bench.analysis.figures import Breakdown, Figure, pool
from llm_bench.records import Load, Point, Pooling, TrialKind
from llm_bench.store.stored import Run, Trial


class LaunchFigures(NamedTuple):
    by_trial: list[tuple[Trial, list[Figure]]]
    by_point: dict[Point, list[Figure]]


def figures_of(run: Run) -> LaunchFigures:
    by_trial = [(trial, figures) for trial in run.trials if (figures := _of_trial(run, trial))]
    groups: dict[Point, dict[Hashable, list[Figure]]] = defaultdict(lambda: defaultdict(list))
    for trial, figures in by_trial:
        of_point = groups[trial.point]
        stands_in = trial.kind in (TrialKind.ENERGY_PREFILL, TrialKind.ENERGY_PASS)
        for figure in figures:
            if stands_in:  # for the measured trials, which were too short for the sensors
                of_point[figure.key].clear()
            of_point[figure.key].append(figure)
    by_point = {point: [pool(group) for group in of_point.values()] for point, of_point in groups.items()}
    return LaunchFigures(by_trial, by_point)


def _of_trial(run: Run, trial: Trial) -> list[Figure]:
    match trial.kind:
        case TrialKind.MEASURE:
            figures = _of_measured_trial(run, trial)
        case TrialKind.LOAD:
            figures = _of_engine_start(run, trial)
        case TrialKind.COLD:
            figures = metrics.of_cold_batch(trial, made_up=run.record.keys.workload.name == "file")
        case TrialKind.IDLE:
            figures = energy.of_window(run, trial.start, trial.end, "idle")
        case TrialKind.ENERGY_PREFILL | TrialKind.ENERGY_PASS if trial.ok.all() and _is_same_work(run, trial):
            figures = _of_energy_rounds(run, trial)
        case TrialKind.RESULT:
            figures = iter(())
        case _:  # such as a warm-up, or an invalid trial
            return []
    found = [*_of_facts(trial), *figures]
    if run.record.interleaving:
        side_effects.add_notes(trial, found)
    return found


def _measured_at(run: Run, point: Point) -> list[Trial]:
    return [trial for trial in run.trials if trial.kind == TrialKind.MEASURE and trial.point == point]


def _is_same_work(run: Run, rounds: Trial) -> bool:
    """The first release planned more cache hits in its energy rounds than in the batches that they stand for."""

    def planned_hits(trials: list[Trial]) -> float:
        cached = sum(np.nansum(trial.requests.planned_cached_tokens) for trial in trials)
        return float(cached and cached / sum(np.nansum(trial.requests.planned_prompt_tokens) for trial in trials))

    return abs(planned_hits([rounds]) - planned_hits(_measured_at(run, rounds.point))) < 0.01


def _of_facts(trial: Trial) -> Iterator[Figure]:
    for fact in trial.facts:
        metric = catalog.find(fact.metric)
        if metric is None or metric.unit != fact.unit or metric.pooling != Pooling.VALUE:
            metric = catalog.undeclared(fact.metric, fact.unit)
        yield Figure(metric, fact.value, note=fact.note, part=Breakdown(phase=fact.phase))


def _of_measured_trial(run: Run, trial: Trial) -> Iterator[Figure]:
    start, end, load = trial.start, trial.end, trial.without_canaries
    has_requests = len(load.requests) > 0
    yield from commands.of_commands(trial)
    if has_requests:
        yield from metrics.of_requests(load, run.record)
    tokens = load.served.requests.output_tokens.sum() if has_requests and not trial.stopped else None
    yield from energy.of_window(run, start, end, tokens=tokens)
    yield from memory.of_window(run, start, end)
    if has_requests:
        yield from gauges.of_window(run, start, end)
    if trial.load == Load.BATCH and (boundary := metrics.prefill_end(load)) is not None:
        yield from energy.of_window(run, start, boundary, "prefill")
        yield from energy.of_window(run, boundary, end, "decode", metrics.decode_tokens(load, boundary))
        yield from memory.of_window(run, start, boundary, "prefill")
        yield from memory.of_window(run, boundary, end, "decode")


def _of_engine_start(run: Run, trial: Trial) -> Iterator[Figure]:
    yield from memory.of_window(run, trial.start, trial.end, "load")
    if not trial.point:  # the `startup` scenario labels its two starts, and gives their sizes as facts
        yield from memory.engine_sizes(run.record)


def _of_energy_rounds(run: Run, trial: Trial) -> Iterator[Figure]:
    passes = len(trial.requests) // (trial.slots or 1)
    if trial.kind == TrialKind.ENERGY_PREFILL:
        return energy.of_window(run, trial.start, trial.end, "prefill", passes=passes)
    return energy.of_window(run, trial.start, trial.end, tokens=trial.requests.output_tokens.sum(), passes=passes)
