"""All the figures of one launch: for each trial, and pooled for each point."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from llm_bench.analysis import metrics, resources
from llm_bench.analysis.figures import Figure, pool
from llm_bench.store.reader import Run, Trial

Point = dict[str, Any]


def _measured(run: Run, trial: Trial) -> Iterator[Figure]:
    yield from metrics.measured(run, trial)
    load = trial.load_only
    tokens = load.requests["output_tokens"][load.ok].sum() if len(load.ok) else None
    yield from resources.energy(run, trial.start, trial.end, tokens=tokens)
    yield from resources.memory(run, trial.start, trial.end)
    if len(load.ok):
        yield from resources.gauges(run, trial.start, trial.end)
    if trial.load == "batch" and (boundary := metrics.prefill_end(load)) is not None:
        yield from resources.energy(run, trial.start, boundary, "prefill")
        yield from resources.energy(run, boundary, trial.end, "decode", metrics.decode_tokens(load, boundary))
        yield from resources.memory(run, trial.start, boundary, "prefill")
        yield from resources.memory(run, boundary, trial.end, "decode")


def _of_trial(run: Run, trial: Trial) -> tuple[Point, list[Figure]]:
    """Warm-ups, profiled trials and invalid ones have none."""
    point, figures = trial.point, list(metrics.facts(trial))
    if trial.kind == "measure":
        figures += _measured(run, trial)
    elif trial.kind == "load":
        figures += resources.memory(run, trial.start, trial.end, "load")
        figures += [] if point else resources.engine_sizes(run)
    elif trial.kind == "cold":
        figures += metrics.cold_pass(trial)
    elif trial.kind == "idle":
        figures += resources.energy(run, trial.start, trial.end, "idle")
    elif trial.kind.startswith("energy_") and trial.ok.all():
        passes, whole = len(trial.ok) // (trial.slots or 1), trial.kind == "energy_pass"
        tokens = trial.requests["output_tokens"].sum() if whole else None
        figures += resources.energy(run, trial.start, trial.end, "" if whole else "prefill", tokens, passes)
    elif trial.kind != "result":
        figures = []
    return point, figures


def figures_of(run: Run) -> tuple[list[tuple[Trial, list[Figure]]], dict[str, list[Figure]]]:
    """The second result maps each point, as JSON, to its pooled figures."""
    by_trial = []
    points: dict[str, dict[tuple[str, ...], list[Figure]]] = {}
    for trial in run.trials:
        point, figures = _of_trial(run, trial)
        if not figures:
            continue
        by_trial.append((trial, figures))
        groups = points.setdefault(json.dumps(point), {})
        for figure in figures:
            if trial.kind.startswith("energy_"):  # stands in for the passes that were too short
                groups[figure.key] = [figure]
            else:
                groups.setdefault(figure.key, []).append(figure)
    return by_trial, {point: [pool(group) for group in groups.values()] for point, groups in points.items()}
