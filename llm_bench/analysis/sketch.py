"""What the report draws of a launch: a fixed amount, however many requests it had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llm_bench.analysis import catalog
from llm_bench.analysis.energy import ESTIMATED
from llm_bench.analysis.figures import WHOLE, Figure
from llm_bench.records import Point, TrialKind
from llm_bench.store.stored import Array, Run, Series, Trial

MOST_SKETCHES = 8
SHARES = np.linspace(0, 1, 201)
_LATENCIES = (catalog.TTFT, catalog.TPOT, catalog.E2E_LATENCY)
_MOST_REQUESTS = 150
_MOST_SAMPLES = 300


class Timeline(NamedTuple):
    """An even sample of a trial's requests, in seconds since it began. `rows` are their places among all of them."""

    rows: Array
    due: Array
    first: Array
    end: Array
    ok: Array


class Curve(NamedTuple):
    time: Array
    value: Array


@dataclass
class Sketch:
    """The first four fields after the label are about the launch's last point."""

    label: str
    point: Point = field(default_factory=Point)
    quantiles: dict[str, Array] = field(default_factory=dict)  # of each latency, at SHARES
    timeline: Timeline | None = None
    requests: int = 0
    power: dict[str, Curve] = field(default_factory=dict)
    memory: dict[str, Curve] = field(default_factory=dict)


def sketch(run: Run, by_point: Mapping[Point, list[Figure]]) -> Sketch | None:
    """None if there is nothing to draw."""
    measured = [trial.without_canaries for trial in run.trials if trial.kind == TrialKind.MEASURE]
    trials = [trial for trial in measured if len(trial.requests)]
    if not trials and not run.series:
        return None
    drawn = Sketch(run.record.label)
    if trials:
        last = next((trial for trial in reversed(trials) if not trial.stopped), trials[-1])
        drawn.point, drawn.requests = last.point, len(last.requests)
        drawn.quantiles = _quantiles(by_point[last.point])
        drawn.timeline = _timeline(last)
    for (meter, device), series in run.series.items():
        if not run.uses(meter, device):
            continue
        name = f"{meter.rpartition('_')[0]} {device}".strip()
        if series.method == ESTIMATED:
            name += " (estimated)"
        if meter.endswith("_energy"):
            drawn.power[name] = _power(series)
        elif meter in (catalog.GPU_MEMORY.name, catalog.HOST_MEMORY.name):
            drawn.memory[name] = _peaks(series)
    return drawn


def _quantiles(figures: Sequence[Figure]) -> dict[str, Array]:
    return {
        figure.metric.name: figure.samples[(SHARES * (figure.n - 1)).round().astype(int)]
        for figure in figures
        if figure.metric in _LATENCIES and figure.part == WHOLE and figure.samples is not None and figure.n
    }


def _timeline(trial: Trial) -> Timeline:
    rows = np.unique(np.linspace(0, len(trial.requests) - 1, _MOST_REQUESTS).astype(int))
    chosen = np.argsort(trial.requests.due_s, kind="stable")[rows]
    some, start = trial.requests[chosen], trial.start
    return Timeline(rows, some.due_s - start, some.first_s - start, some.end_s - start, trial.ok[chosen])


def _power(counter: Series) -> Curve:
    step = max(5, len(counter.time) // _MOST_SAMPLES)  # several of the sensor's own steps
    time, joules = counter.time[::step], counter.value[::step]
    return Curve(time[1:], np.diff(joules) / np.diff(time))


def _peaks(series: Series) -> Curve:
    starts = np.arange(0, len(series.time), max(1, len(series.time) // _MOST_SAMPLES))
    return Curve(series.time[starts], np.maximum.reduceat(series.value, starts))
