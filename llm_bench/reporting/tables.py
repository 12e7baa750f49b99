"""The tables of an experiment's figures."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from llm_bench.analysis.comparison.contrasts import Contrast, Contrasts
from llm_bench.analysis.comparison.difference import Standing
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.overview import CaseSeries, Column, Overview, Row, label, main_column, telling_labels
from llm_bench.records import Point
from llm_bench.records.words import counted
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.answers.causes import lack_of_steps
from llm_bench.reporting.answers.modes import about_modes
from llm_bench.reporting.document import Block, ColumnRole, Entry, Heading, Paragraph, Table
from llm_bench.reporting.figures import (
    number,
    ratio_text,
    spread,
)

_CONSOLE_ROWS, _PAGE_ROWS, _DETAILED_ROWS = 24, 500, 200
_LONGEST_REMARK = 44
_MOST_REASONS = 5
_CASES_ABREAST = 4
_SOME_BY_CHANCE = "Among so many figures, a few may be called better or worse by chance."
_SPREADS = {"±": "after ±, as a share of the figure", "[": "in brackets"}
_STANDINGS = {
    Standing.NEGLIGIBLE: "A difference is negligible if it is under 1% and its interval stays within 2%.",
    Standing.CHANCE: '"May be chance" means that the interval leaves out 1, as one in 20 does among so many ratios.',
}


def brief_table(contrasts: Contrasts, for_page: bool) -> Table:
    """The one that follows the answer, with a row for each case at each point."""
    overview, most = contrasts.overview, _PAGE_ROWS if for_page else _CONSOLE_ROWS
    columns = _columns(overview)
    every = [row for row in overview.rows if row.work.failed or any(column in row.cells for column in columns)]
    points = list(dict.fromkeys(row.point for row in every))
    every.sort(key=lambda row: (points.index(row.point), -capacity.max_rate(row)))
    labels = telling_labels(points)
    with_rows = {row.series for row in every}
    empty = [series for series in overview.series if series not in with_rows]
    rows = _evenly_spaced(every, max(most // 2, most - len(empty)))
    ratios = {row: contrasts.to_base(row, main_column(contrasts.bases.get(row.series, row.series))) for row in rows}
    compared = " or ".join(dict.fromkeys(each.column.name for each in ratios.values() if each and ratio_text(each)))
    names_cases = for_page or len(overview.series) > 1

    def row_cells(row: Row) -> list[Entry | str]:
        missed = capacity.what_stopped(overview, row) if capacity.highest(row) else ""
        return [
            row.series.name if names_cases else "",
            *(label(row.point.get(name, "")) for name in labels),
            _served(row),
            *(_figure(row.cells.get(column), with_spread=for_page or not compared) for column in columns),
            _ratio(ratios[row], with_reason=for_page),
            missed if for_page else textwrap.shorten(missed, _LONGEST_REMARK, placeholder="…"),
        ]

    def empty_cells(series: CaseSeries) -> list[Entry | str]:
        rest = [_why_empty(series), *[""] * (len(columns) + 1)]
        return [series.name, *[""] * (len(labels) + 1), *rest] if names_cases or columns else []

    headings = [
        Heading("case", ColumnRole.NAME),
        *map(Heading, (*labels, "served")),
        *_headings(columns, overview.rows),
        Heading(f"ratio of {compared}" if compared else "ratio" if columns else "note"),
        Heading("why that missed"),
    ]
    shown = [*map(row_cells, rows), *filter(None, map(empty_cells, empty))]
    shared = {name: value for point in points for name, value in point.items() if name not in labels}
    title = " ".join(f"{name}={label(value)}" for name, value in shared.items())
    notes = [_about_ratios(contrasts)] if compared else []
    notes += lack_of_steps(each.diagnosis for each in list(filter(None, ratios.values()))[:_CONSOLE_ROWS])
    notes += _about_standings(ratios.values())
    spreads = {entry.spread[:1] for line in shown for entry in line if isinstance(entry, Entry)}
    if forms := [words for sign, words in _SPREADS.items() if sign in spreads]:
        notes.append(f"The 95% interval from {_source_of_intervals(overview)} is given {' or '.join(forms)}.")
    notes += about_modes(overview.results.records.values())
    if for_page:
        reasons = list(dict.fromkeys(each.why_not for each in ratios.values() if each and each.why_not))
        notes += [f"Not compared: {reason.rstrip('.')}." for reason in reasons[:_MOST_REASONS]]
    if any(_served(row).text and len(row.case.records) > 1 for row in rows):
        notes.append("Requests are counted over all launches.")
    left_out = len(every) - len(rows) + len(shown[most:])
    return Table(
        headings, shown[:most], "overview", title, notes, left_out, "summary.csv" if for_page else "report.html"
    )


def point_tables(contrasts: Contrasts) -> list[Block]:
    """Every headline figure, with a table for each point. There are too many figures to stand abreast."""
    overview = contrasts.overview
    by_point: dict[Point, list[Row]] = {}
    for row in (shown := overview.rows[:_DETAILED_ROWS]):
        by_point.setdefault(row.point, []).append(row)

    ratios = {(row, column): contrasts.to_base(row, column) for row in shown for column in row.cells}
    tables: list[Block] = []
    for point, every in by_point.items():
        for start in range(0, len(every), _CASES_ABREAST):
            rows = every[start : start + _CASES_ABREAST]
            columns = overview.columns(rows)
            lines = [
                [
                    Entry(heading.text, link=f"#metric-{column.metric}"),
                    *(_figure(row.cells.get(column), below=_ratio(ratios.get((row, column)))) for row in rows),
                ]
                for column, heading in zip(columns, _headings(columns, rows), strict=True)
            ]
            headings = [Heading("figure"), *(Heading(row.series.name) for row in rows)]
            tables += [Table(headings, lines, title=point.name or "The whole launch")] if lines else []
    notes = [_about_ratios(contrasts), _SOME_BY_CHANCE, *_about_standings(ratios.values())] if contrasts.bases else []
    if left_out := len(overview.rows[_DETAILED_ROWS:]):
        notes.append(f"{counted(left_out, 'more row is', 'more rows are')} left out.")
    notes.append("summary.csv has every figure, and the reason for each empty one.")
    return [*tables, Paragraph(" ".join(notes), "quiet")]


def _headings(columns: Sequence[Column], rows: Sequence[Row]) -> list[Heading]:
    metrics = {column: cell.metric for row in rows for column, cell in row.cells.items()}
    return [Heading(column.name, ColumnRole.FIGURE, metrics[column]) for column in columns]


def _figure(cell: Cell | None, with_spread: bool = True, below: Entry | None = None) -> Entry:
    if cell is None:
        return Entry()
    return Entry(number(cell), marks=cell.marks, spread=spread(cell) if with_spread else "", below=below)


def _ratio(contrast: Contrast | None, with_reason: bool = True) -> Entry:
    if contrast and ratio_text(contrast):
        return Entry(ratio_text(contrast), f"ratio {contrast.standing}" if contrast.differs else "ratio")
    if contrast and contrast.why_not and with_reason:
        return Entry("not compared", "ratio", tip=contrast.why_not)
    return Entry()


def _served(row: Row) -> Entry:
    if row.work.failed:
        return Entry(f"{row.work.served:,} of {row.work.served + row.work.failed:,}", "worse")
    return Entry(f"{row.work.served:,}" if row.cell(catalog.MEASURED_TIME) else "")


def _columns(overview: Overview) -> list[Column]:
    """The figures by which cases are compared come first, since a narrow table drops its last columns."""
    columns = overview.columns(overview.rows, brief=True)
    if not columns and not overview.results.probes:
        columns = overview.columns(overview.rows)
    mains = {main_column(series) for series in overview.measured}
    return sorted(columns, key=lambda column: column not in mains)


def _evenly_spaced(rows: Sequence[Row], most: int) -> list[Row]:
    """If they are too many, those of some of the points. The last is always among them, as the highest load is."""
    points = list(dict.fromkeys(row.point for row in rows))
    kept = list(rows)
    for count in range(min(len(points), most), 0, -1):
        if len(kept) <= most:
            break
        chosen = {points[round(place)] for place in np.linspace(len(points) - 1, 0, count)}
        kept = [row for row in rows if row.point in chosen]
    return kept[:most]


def _why_empty(series: CaseSeries) -> str:
    statuses = dict.fromkeys(record.status for case in series.cases for record in case.records.values())
    return f"no result: {', '.join(statuses)}" if set(statuses) != {"ok"} else "no result"


def _about_standings(contrasts: Iterable[Contrast | None]) -> list[str]:
    shown = {each.standing for each in contrasts if each}
    return [text for standing, text in _STANDINGS.items() if standing in shown]


def _about_ratios(contrasts: Contrasts) -> str:
    return f"Ratios are to {contrasts.base_name}, with 95% intervals from {_source_of_intervals(contrasts.overview)}."


def _source_of_intervals(overview: Overview) -> str:
    has_forecast = any(record.forecast for record in overview.results.records.values())
    return "the calibration's errors and any repeats" if has_forecast else "separate launches"
