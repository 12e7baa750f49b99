"""The figures of a trial's commands, and of a whole job: the engine's start, and then its work."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog, costs, energy
from llm_bench.analysis.metrics.figure import Breakdown, Figure, distribution
from llm_bench.analysis.metrics.requests import PAUSED, STALLED
from llm_bench.records import (
    Load,
    LoadAdapter,
    MeasureMemory,
    Metric,
    Pooling,
    SyncWeights,
    TrialKind,
    Wake,
)
from llm_bench.store.stored import Block, Run, Trial

_FIRST_TOKEN_AFTER = {
    LoadAdapter.kind: catalog.SWAP_TTFT,
    SyncWeights.kind: catalog.SYNC_TTFT,
    Wake.kind: catalog.WAKE_TTFT,
}
_MOST_STALLED = 0.01  # of a job's time. How long the server had work during a stall is unknown.
_ALREADY_RUNNING = "the server was already running"


def _latency_metric(kind: str) -> Metric:
    """A user's own command gets one too."""
    name = f"{kind}_latency"
    known = catalog.find(name)
    if known and known.pooling == Pooling.DISTRIBUTION:
        return known
    return catalog.undeclared(name, "s", Pooling.DISTRIBUTION)


def command_figures(trial: Trial) -> Iterator[Figure]:
    for command in trial.commands:
        if command.kind == MeasureMemory.kind:  # only a reading
            continue
        seconds = command.end_s - command.sent_s
        yield distribution(_latency_metric(command.kind), np.array([seconds]), part=Breakdown(phase=command.phase))
        if command.size_bytes is not None:
            yield Figure(catalog.SYNC_BANDWIDTH, command.size_bytes, over=seconds)
    change = next((command for command in trial.commands if command.kind in _FIRST_TOKEN_AFTER), None)
    if change is None or not trial.requests.is_canary.any():
        return
    canaries = trial.requests[trial.requests.is_canary]
    yield distribution(_FIRST_TOKEN_AFTER[change.kind], canaries.first_s[:1] - change.sent_s)
    if trial.load == Load.BACKGROUND:
        (block,) = trial.blocks(whole=True)
        yield _stall(block.only(trial.ok & ~trial.requests.is_canary), start=change.sent_s, end=canaries.sent_s[0])


def _stall(background: Block, start: float, end: float) -> Figure:
    chunks, _, continues = background.streams
    gaps = np.diff(chunks.time)
    overlaps = (chunks.time[:-1] <= end) & (chunks.time[1:] >= start)
    during, usual = gaps[continues & overlaps], gaps[continues & ~overlaps]
    excess = [max(0.0, during.max() - np.median(usual))] if len(during) and len(usual) else []
    why_empty = "no request ran through the command. Raise workload.output_len."
    return distribution(catalog.STALL, np.array(excess), why_empty)


def job_figures(run: Run, work: Trial) -> Iterator[Figure]:
    load = next((trial for trial in run.trials if trial.kind == TrialKind.LOAD), None)
    phases = {"load": load, "work": work} if load else {"work": work}
    if not load:
        why = "only the steps are modelled, and not the start" if run.record.simulated else _ALREADY_RUNNING
        yield Figure(catalog.JOB_TIME, note=why, part=Breakdown(phase="load"))
    for phase, trials in {"": list(phases.values()), **{name: [trial] for name, trial in phases.items()}}.items():
        for figure in _phase_figures(run, trials, Breakdown(phase=phase)):
            if phase != "load":
                figure.is_of_survivors = not work.ok.all()
                if work.is_partial or work.paused_s is not None:
                    figure.amount, figure.note = None, "the job did not finish" if work.is_partial else PAUSED
                elif sum(ended - began for began, ended in work.stalls) > _MOST_STALLED * work.length_s:
                    figure.amount, figure.note = None, STALLED
            if not (load or phase) and figure.amount is not None:
                figure.method = "work_only"
                figure.note = figure.note or (why if run.record.forecast else "")
            yield figure


def _phase_figures(run: Run, trials: list[Trial], part: Breakdown) -> Iterator[Figure]:
    seconds, meters = sum(trial.length_s for trial in trials), run.record.keys.meters
    yield Figure(catalog.JOB_TIME, seconds, part=part)
    if meters.energy:
        joules = energy.total(run, [(trial.start, trial.end) for trial in trials], part)
        yield dataclasses.replace(joules, metric=catalog.JOB_ENERGY)
    if meters.price_per_hour or (meters.energy and meters.price_per_kwh is not None):
        yield costs.spent(run, seconds, trials, part)
    elif meters.energy:
        yield Figure(catalog.JOB_COST, note="it needs meters.price_per_hour or .price_per_kwh", part=part)
