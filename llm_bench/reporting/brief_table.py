"""The one table that follows the answer: a row for each case at each point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.records import Point
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.contrasts import Contrast, Contrasts
from llm_bench.reporting.overview import Column, Overview, Row, Series, label, main_column, telling_labels


class Line(NamedTuple):
    case: str
    labels: list[str]  # of its point
    row: Row | None  # None for a case that has no results
    served: str = ""
    contrast: Contrast | None = None
    remark: str = ""

    @property
    def counts_several_launches(self) -> bool:
        return bool(self.served and self.row and len(self.row.case.records) > 1)


@dataclass
class BriefTable:
    shared: str  # the labels that do not tell its points apart
    label_names: list[str]
    columns: list[Column]
    lines: list[Line]
    lines_left_out: int
    names_cases: bool
    compared: str  # the figure that its ratios are of, or nothing

    @property
    def remark_name(self) -> str:
        return "why that missed" if any(line.row and line.remark for line in self.lines) else "note"


def brief_table(contrasts: Contrasts, most_lines: int) -> BriefTable:
    overview = contrasts.overview
    columns = _columns(overview)
    rows = [row for row in overview.rows if row.failed or any(column in row.cells for column in columns)]
    points = list(dict.fromkeys(row.point for row in rows))
    rows.sort(key=lambda row: (points.index(row.point), -capacity.max_rate(row)))
    label_names = telling_labels(points)
    shared = Point({name: value for point in points for name, value in point.items() if name not in label_names})
    with_rows = {row.series for row in rows}
    without = [
        Line(series.name, [""] * len(label_names), None, remark=_why_empty(overview, series))
        for series in overview.series
        if series not in with_rows
    ]
    shown = _spread(rows, max(most_lines // 2, most_lines - len(without)))
    lines = [*(_line(contrasts, row, label_names) for row in shown), *without][:most_lines]
    contrasted = (line.contrast.column.name for line in lines if line.contrast and line.contrast.text)
    compared = " or ".join(dict.fromkeys(contrasted))
    left_out = len(rows) + len(without) - len(lines)
    labels = " ".join(f"{name}={label(value)}" for name, value in shared.items())
    return BriefTable(labels, label_names, columns, lines, left_out, len(overview.series) > 1, compared)


def _columns(overview: Overview) -> list[Column]:
    """The figures by which cases are compared come first, since a narrow table drops its last columns."""
    columns = overview.columns(overview.rows, brief=True)
    if not columns and not overview.results.probes:
        columns = overview.columns(overview.rows)
    mains = {main_column(series) for series in overview.measured}
    return sorted(columns, key=lambda column: column not in mains)


def _spread(rows: Sequence[Row], most: int) -> list[Row]:
    """If they are too many, those of evenly spaced points. The last is always among them, as the highest load is."""
    points = list(dict.fromkeys(row.point for row in rows))
    kept = list(rows)
    for count in range(min(len(points), most), 0, -1):
        if len(kept) <= most:
            break
        chosen = {points[round(place)] for place in np.linspace(len(points) - 1, 0, count)}
        kept = [row for row in rows if row.point in chosen]
    return kept[:most]


def _line(contrasts: Contrasts, row: Row, label_names: Sequence[str]) -> Line:
    labels = [label(row.point.get(name, "")) for name in label_names]
    served = ""
    if row.failed:
        served = f"{row.served:,} of {row.served + row.failed:,}"
    elif row.cell(catalog.MEASURED_TIME):
        served = f"{row.served:,}"
    contrast = contrasts.to_base(row, main_column(contrasts.bases.get(row.series, row.series)))
    remark = capacity.what_stopped(contrasts.overview, row) if row.cell(catalog.MAX_RATE) else ""
    return Line(row.series.name, labels, row, served, contrast, remark)


def _why_empty(overview: Overview, series: Series) -> str:
    statuses = dict.fromkeys(record.status for case in series.cases for record in case.records.values())
    return f"no result: {', '.join(statuses)}" if set(statuses) != {"ok"} else "no result"


def about_ratios(contrasts: Contrasts) -> str:
    return f"Ratios are to {contrasts.base_name}, with 95% intervals from separate launches."


def about_base(overview: Overview) -> str:
    """Nothing unless the case that was to be the base has no results."""
    if len(overview.measured) < 2:
        return ""
    base, first_run = overview.measured[0], overview.results.runs["run_id"].iloc[0]
    stems = {run_id.rpartition("-r")[0] for case in base.cases for run_id in case.records}
    if first_run not in overview.results.records and first_run.rpartition("-r")[0] not in stems:
        return f"The first launch, {first_run}, has no results, so {base.name} is the base."
    if base is not overview.series[0]:
        return f"The first case, {overview.series[0].name}, has no results, so {base.name} is the base."
    return ""
