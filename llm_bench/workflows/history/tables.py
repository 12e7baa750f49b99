"""history.csv and changes.csv."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

import pandas as pd

from llm_bench.workflows.history.cases import CaseHistory, Observation
from llm_bench.workflows.history.course import Kind
from llm_bench.workflows.history.series import Change, FigureHistory, Sample, Trends

_FIGURE_COLUMNS = ("label", "case_id", "point", "metric", "stat", "unit")
_VALUE_COLUMNS = ("value", "ci_low", "ci_high", "runs", "method", "setup", "level", "note")
_CHANGE_COLUMNS = ("before", "after", "ratio", "ci_low", "ci_high", "direction", "detail", "last_experiment")
_ODD = "it stands out from the experiments around it"


def values_table(trends: Trends) -> pd.DataFrame:
    rows = [(sample.observation, _of_sample(figure, sample)) for figure in trends.figures for sample in figure.samples]
    having = {observation for observation, _ in rows}
    for case in trends.cases:
        for each in (each for each in case.observations if each not in having):
            rows.append((each, _of_case(case, each) | {"note": each.fault or "it has none of the figures"}))
    rows.sort(key=lambda row: row[0].experiment.place)
    columns = [*_which(trends), *_FIGURE_COLUMNS, *_VALUE_COLUMNS]
    return pd.DataFrame([row for _, row in rows], columns=columns).astype({"runs": "Int64", "setup": "Int64"})


def changes_table(trends: Trends) -> pd.DataFrame:
    columns = ["kind", *_which(trends), "previous_experiment", "previous_commit", *_FIGURE_COLUMNS, *_CHANGE_COLUMNS]
    return pd.DataFrame(map(_of_change, trends.changes), columns=columns)


def _which(trends: Trends) -> list[str]:
    tags = dict.fromkeys(f"tags.{name}" for experiment in trends.experiments for name, _ in experiment.tags)
    return ["experiment", "started", "commit", *tags]


def _of_case(case: CaseHistory, observation: Observation, with_commit: bool = True) -> dict[str, Any]:
    experiment, record = observation.experiment, observation.case.record
    started = datetime.fromtimestamp(experiment.started_at, UTC).isoformat(timespec="seconds")
    cells = {"experiment": experiment.name, "started": started, "label": case.label, "case_id": record.case_id}
    tags = {f"tags.{name}": value for name, value in record.keys.tags.items()}
    return cells | {"commit": observation.commit, **tags} if with_commit else cells


def _of_figure(figure: FigureHistory) -> dict[str, Any]:
    key = figure.key
    return {"point": key.point.name, "metric": key.metric, "stat": key.stat, "unit": figure.metric.unit}


def _of_sample(figure: FigureHistory, sample: Sample) -> dict[str, Any]:
    cell = sample.cell
    return {
        **_of_case(figure.case, sample.observation),
        **_of_figure(figure),
        "value": cell.value,
        **dict(zip(("ci_low", "ci_high"), cell.interval or (), strict=False)),
        "runs": len(cell.values),
        "method": cell.method or None,
        "setup": sample.setup,
        "level": sample.level,
        "note": sample.doubt or (_ODD if sample.is_odd else None),
    }


def _of_change(change: Change) -> dict[str, Any]:
    row = _of_case(change.case, change.first, with_commit=change.kind != Kind.DRIFT)
    row |= {"kind": change.kind.value, "detail": change.detail or None}
    if change.before:
        row |= {"previous_experiment": change.before.experiment.name, "previous_commit": change.before.commit}
    if change.observations[1:]:
        row["last_experiment"] = change.observations[-1].experiment.name
    if change.figure and (shift := change.shift):
        row |= _of_figure(change.figure) | {"before": shift.before, "after": shift.after, "ratio": shift.ratio}
        row |= {"ci_low": shift.low, "ci_high": shift.high, "direction": "worse" if change.is_worse else "better"}
    return row
