"""What the report draws of a run: a fixed amount, however many requests the run had."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_bench.analysis import resources
from llm_bench.analysis.figures import Figure
from llm_bench.store.reader import Run

MOST_SKETCHES = 8
SHARES = np.linspace(0, 1, 201)
_REQUESTS, _SAMPLES = 150, 300


@dataclass
class Sketch:
    label: str
    point: dict[str, Any]
    quantiles: dict[str, Any]  # at SHARES, for the last point
    timeline: Any  # due, first and end of some requests of the last trial, and whether each was served
    requests: int
    power: dict[str, tuple[Any, Any]]
    memory: dict[str, tuple[Any, Any]]


def sketch(run: Run, by_point: Mapping[str, list[Figure]]) -> Sketch | None:
    trials = [trial for trial in run.trials if trial.kind == "measure" and len(trial.load_only.ok)]
    if not trials and not run.series:
        return None
    drawn = Sketch(run.info["label"], {}, {}, None, 0, {}, {})
    if trials:
        trial = next((trial for trial in reversed(trials) if not trial.stopped), trials[-1]).load_only
        drawn.point, drawn.requests = trial.point, len(trial.ok)
        for figure in by_point[json.dumps(trial.point)]:
            if figure.metric in ("ttft", "tpot", "e2e_latency") and figure.n and not any(figure.key[:-1]):
                drawn.quantiles[figure.metric] = figure.value[(SHARES * (figure.n - 1)).round().astype(int)]
        rows = np.unique(np.linspace(0, drawn.requests - 1, _REQUESTS).astype(int))
        times = [trial.requests[name][rows] - trial.start for name in ("due_s", "first_s", "end_s")]
        drawn.timeline = rows, *times, trial.ok[rows]
    for (meter, device), series in run.series.items():
        if meter.startswith("gpu") and device not in resources.devices(run):
            continue
        name = f"{meter.rpartition('_')[0]} {device}".strip() + " (estimated)" * (series.method == "estimated")
        if meter.endswith("_energy"):
            step = max(5, len(series.time) // _SAMPLES)  # several of the sensor's own steps
            time, joules = series.time[::step], series.value[::step]
            drawn.power[name] = time[1:], np.diff(joules) / np.diff(time)
        elif meter in ("gpu_memory", "host_memory"):
            starts = np.arange(0, len(series.time), max(1, len(series.time) // _SAMPLES))
            drawn.memory[name] = series.time[starts], np.maximum.reduceat(series.value, starts)
    return drawn
