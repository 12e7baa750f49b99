"""What the report draws of a launch: a fixed amount, however many requests it had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.energy import ESTIMATED
from llm_bench.analysis.metrics.figure import WHOLE, Figure
from llm_bench.analysis.metrics.latency_parts import Spread
from llm_bench.records import MeasureMemory, Point, TrialKind
from llm_bench.store.stored import Array, Run, Series, StoredCommand, Trial

MOST_SKETCHES = 96
MOST_REQUESTS = 400
SHARES = np.linspace(0, 1, 101)
_LATENCIES = (catalog.TTFT, catalog.TPOT, catalog.E2E_LATENCY)
_MOST_POINTS = 24
_MOST_COMMANDS = 20
_MOST_SAMPLES = 150
_FEW_READINGS = 3
_STATES = (catalog.REQUESTS_RUNNING, catalog.REQUESTS_WAITING, catalog.KV_CACHE_USAGE)


class Timeline(NamedTuple):
    """An even sample of a trial's requests, in seconds since it began. `rows` are their places among all of them."""

    rows: Array
    due: Array
    first: Array
    end: Array
    status: Array
    requests: int
    commands: list[StoredCommand]


class Curve(NamedTuple):
    time: Array
    value: Array


class PointSketch(NamedTuple):
    point: Point
    quantiles: dict[str, Array]  # of each latency, at SHARES
    timeline: Timeline  # of the point's last trial
    states: dict[str, Curve]  # the engine's gauges over that trial


@dataclass
class Sketch:
    variant_id: str
    points: list[PointSketch] = field(default_factory=list)
    points_left_out: int = 0
    power: dict[str, Curve] = field(default_factory=dict)
    memory: dict[str, Curve] = field(default_factory=dict)


def sketch(run: Run, by_point: Mapping[Point, list[Figure]]) -> Sketch | None:
    """None if there is nothing to draw."""
    trials = _trials_to_draw(run)
    if not trials and not run.series:
        return None
    drawn = Sketch(run.record.variant_id, points_left_out=max(0, len(trials) - _MOST_POINTS))
    for trial in trials[:_MOST_POINTS]:
        quantiles = _quantiles(by_point.get(trial.point, ()))
        drawn.points.append(PointSketch(trial.point, quantiles, _timeline(trial), _states(run, trial)))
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


def _trials_to_draw(run: Run) -> list[Trial]:
    """The last of each point. Of a capacity search, only the highest probe that passed and the lowest that missed."""
    trials = [trial.only(~trial.requests.lead) for trial in run.trials if trial.kind == TrialKind.MEASURE]
    last = {trial.point: trial for trial in trials if len(trial.requests)}
    trials = [trial for trial in last.values() if not trial.point.is_probe]
    probes = [trial for trial in last.values() if trial.point.is_probe]
    for shape in dict.fromkeys(trial.point.shape for trial in probes):
        by_rate = sorted((each for each in probes if each.point.shape == shape), key=lambda t: t.point.get("rate", 0))
        trials += [trial for trial in by_rate if _passed(trial)][-1:]
        trials += [trial for trial in by_rate if not _passed(trial)][:1]
    return trials


def _passed(probe: Trial) -> bool:
    return any(fact.metric == catalog.PROBE_PASSED.name and fact.value for fact in probe.facts)


def _quantiles(figures: Sequence[Figure]) -> dict[str, Array]:
    return {
        figure.metric.name: _at_shares(figure.samples)
        for figure in figures
        if figure.metric in _LATENCIES and figure.part == WHOLE and figure.samples is not None and figure.n
    }


def _at_shares(samples: Array) -> Array:
    """Interpolated like the tables' quantiles. The samples are sorted, and too many to copy."""
    places = SHARES * (len(samples) - 1)
    below, above = samples[np.floor(places).astype(int)], samples[np.ceil(places).astype(int)]
    return below + (above - below) * (places % 1)


def _timeline(trial: Trial) -> Timeline:
    count, start = len(trial.requests), trial.start
    rows = np.unique(np.linspace(0, count - 1, min(count, MOST_REQUESTS)).round().astype(int))
    some = trial.requests[np.argsort(trial.requests.due_s, kind="stable")[rows]]
    commands = [
        command._replace(sent_s=command.sent_s - start, end_s=command.end_s - start)
        for command in trial.commands[:_MOST_COMMANDS]
        if command.kind != MeasureMemory.kind
    ]
    return Timeline(rows, some.due_s - start, some.first_s - start, some.end_s - start, some.status, count, commands)


def _states(run: Run, trial: Trial) -> dict[str, Curve]:
    """Means over equal spans of time. Counts add up over the cores, and the fullest cache stands for all."""
    edges = np.linspace(trial.start, max(trial.end, trial.requests.end_s.max()), _MOST_SAMPLES + 1)
    middles, names = (edges[1:] + edges[:-1]) / 2, [metric.name for metric in _STATES]
    found = []
    if steps := trial.steps:
        for own in (steps.only(steps["core"] == core) for core in np.unique(steps["core"])):
            gap_s = np.nan_to_num(own["gap_s"])
            starts, lengths_s = own["start_us"] / 1e6 - gap_s, own["model_s"] + gap_s
            levels = np.array([own["prefill_requests"] + own["decode_requests"], own["waiting"], own["kv_cache_usage"]])
            found.append(
                np.diff(Spread(starts, lengths_s, levels * lengths_s).until(edges)) / np.diff(edges).clip(1e-9)
            )
    else:  # a running server's gauges, if several readings fell into the trial
        for replica in {replica for meter, replica in run.series if meter in names}:
            gauges = [gauge for name in names if (gauge := run.series.get((name, replica)))]
            if (
                len(gauges) == len(names)
                and len(gauges[0].time[gauges[0].between(edges[0], edges[-1])]) > _FEW_READINGS
            ):
                found.append(np.array([np.interp(middles, gauge.time, gauge.value) for gauge in gauges]))
    if not found:
        return {}
    values = [*np.sum(found, axis=0)[:2], np.max(found, axis=0)[2]]
    return {name: Curve(middles - trial.start, own.round(6)) for name, own in zip(names, values, strict=True)}


def _power(counter: Series) -> Curve:
    step = max(5, len(counter.time) // _MOST_SAMPLES + 1)  # several of the sensor's own steps
    time, joules = counter.time[::step], counter.value[::step]
    return Curve(time[1:], np.diff(joules) / np.diff(time))


def _peaks(series: Series) -> Curve:
    starts = np.arange(0, len(series.time), len(series.time) // _MOST_SAMPLES + 1)
    return Curve(series.time[starts], np.maximum.reduceat(series.value, starts))
