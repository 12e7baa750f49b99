"""The table that the console and the report open with: each headline figure, for every case."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from llm_bench.analysis import pairing, selection, side_effects, starts, summary, unloading
from llm_bench.analysis.figures import PARTIAL, SURVIVORS
from llm_bench.analysis.pairing import LaunchValue
from llm_bench.analysis.tables import Results
from llm_bench.analysis.tidy import whole_only
from llm_bench.records import Better, Metric, Point
from llm_bench.reporting.numbers import show

_MARKED_METHODS = ("estimated", "chunks")


class Standing(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    WITHIN_NOISE = "within noise"


@dataclass
class Cell:
    """One figure of one case. Its ratio and standing are against the first case, if both have several launches."""

    text: str
    launches: list[LaunchValue]  # empty if they describe only a part of the work, and so get no ratio
    ratio: str = ""
    standing: Standing | None = None


@dataclass
class Line:
    point: str
    name: str
    cells: dict[str, Cell]  # by the case's label


class SideBySide(NamedTuple):
    labels: list[str]
    lines: list[Line]
    cases_left_out: int


class _LineKey(NamedTuple):
    point: str
    metric: Metric
    stat: str
    phase: str
    unit: str


def side_by_side(results: Results, most_cases: int) -> SideBySide:
    table = results.launches.dropna(subset="value")
    every_label = list(dict.fromkeys(results.records[run_id].label for run_id in table["run_id"].unique()))
    labels = every_label[:most_cases]
    lines = []
    for key, by_case in _headline_rows(results, labels).items():
        if key.metric.hide_zero and not any(row.value for rows in by_case.values() for row in rows):
            continue
        cells = {label: _cell(results, rows, key.unit) for label, rows in by_case.items()}
        base = cells.get(labels[0])
        if base and _is_compared(key.metric.name, results):
            for cell in cells.values():
                if cell is not base:
                    _compare(cell, base, key, results.level.tail)
        words = [key.metric.name, key.phase, "" if key.stat == "value" else key.stat]
        if any(side_effects.IDLE_NEIGHBOURS in row.note for rows in by_case.values() for row in rows):
            words.append("(with idle engines)")
        lines.append(Line(Point.from_json(key.point).name, " ".join(word for word in words if word), cells))
    points = list(dict.fromkeys(line.point for line in lines))
    lines.sort(key=lambda line: points.index(line.point))
    return SideBySide(labels, lines, len(every_label) - len(labels))


def _is_compared(metric: str, results: Results) -> bool:
    """The first launch of an experiment warms caches for the others, so its case would always seem slower to start."""
    records = results.records.values()
    if metric in starts.METRICS and not all(map(starts.sets_the_caches, records)):
        return False
    return not (side_effects.why_not_compared(metric, records) or unloading.why_not_compared(metric, records))


def _headline_rows(results: Results, labels: list[str]) -> dict[_LineKey, dict[str, list[Any]]]:
    """For each line and each of these cases, its rows of `Results.launches`."""
    records = {run_id: record for run_id, record in results.records.items() if record.label in labels}
    headlines = {run_id: selection.headline(record) for run_id, record in records.items()}
    names = {selector.metric for headline in headlines.values() for selector in headline}
    table = results.launches
    table = table[table["run_id"].isin(records) & table["metric"].isin(names)]
    table = table.assign(is_gap=summary.is_gap(table), lost=summary.lost_launches(table, results.records))
    table = table[table["value"].notna().groupby(summary.figure_of_each_row(table)).transform("any").astype(bool)]
    table = table[table["value"].notna() | table["is_gap"]]
    found: dict[_LineKey, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in whole_only(table, ["device", "replica", "adapter"]).itertuples():
        if (row.metric, row.stat) not in headlines[row.run_id]:
            continue
        record = records[row.run_id]
        metric = selection.metric_named(record, row.metric, row.unit)
        if metric.show_phases or not row.phase:
            found[_LineKey(row.point, metric, row.stat, row.phase, row.unit)][record.label].append(row)
    return found


def _cell(results: Results, rows: list[Any], unit: str) -> Cell:
    if gaps := sum(row.is_gap for row in rows):
        return Cell(f"unknown in {gaps} of {len(rows)} launches", [])
    launches = results.launch_values(rows)
    text = show(statistics.fmean(launch.value for launch in launches), unit)
    partial = []
    if any(row.note.startswith(PARTIAL) for row in rows):
        partial.append("partial")
    if any(row.note.endswith(SURVIVORS) for row in rows):
        partial.append("successes only")
    if lost := rows[0].lost:
        partial.append(f"{len(rows)} of {len(rows) + lost} launches")
    marks = [row.method for row in rows if row.method in _MARKED_METHODS][:1] + partial
    return Cell(f"{text} ({', '.join(marks)})" if marks else text, [] if partial else launches)


def _compare(cell: Cell, base: Cell, key: _LineKey, tail: float) -> None:
    estimate = pairing.estimate(base.launches, cell.launches, key.stat, paired=True)
    if estimate is None or estimate.ratio.launches < 2:
        return
    low, high = estimate.ratio.interval(tail)
    cell.ratio = f"x{estimate.ratio.value:.2f} [{low:.2f}, {high:.2f}]" if high < 1000 else ""
    if low <= 1 <= high:
        cell.standing = Standing.WITHIN_NOISE
    elif (low > 1) == (key.metric.better == Better.HIGHER):
        cell.standing = Standing.BETTER
    else:
        cell.standing = Standing.WORSE
