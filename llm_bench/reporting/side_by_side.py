"""The table that the console and the report open with: each headline figure, for every case."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from llm_bench.analysis import selection, stats
from llm_bench.analysis.tables import Results
from llm_bench.analysis.tidy import whole_only
from llm_bench.records import Better, Metric, Point
from llm_bench.reporting.numbers import show

_MARKED_METHODS = ("estimated", "chunks")


class Judgement(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    WITHIN_NOISE = "within noise"
    ONE_LAUNCH = "one launch"


@dataclass
class Cell:
    """One figure of one case. Its ratio and judgement are against the first case."""

    text: str
    launches: dict[int, float]  # by repeat
    ratio: str = ""
    judgement: Judgement | None = None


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
        cells = {label: _cell(rows, key.unit) for label, rows in by_case.items()}
        if base := cells.get(labels[0]):
            for cell in cells.values():
                if cell is not base:
                    _compare(cell, base, key.metric.better)
        words = [key.metric.name, key.phase, "" if key.stat == "value" else key.stat]
        lines.append(Line(Point.from_json(key.point).name, " ".join(word for word in words if word), cells))
    points = list(dict.fromkeys(line.point for line in lines))
    lines.sort(key=lambda line: points.index(line.point))
    return SideBySide(labels, lines, len(every_label) - len(labels))


def _headline_rows(results: Results, labels: list[str]) -> dict[_LineKey, dict[str, list[Any]]]:
    """For each line and each of these cases, its rows of `Results.launches`."""
    records = {run_id: record for run_id, record in results.records.items() if record.label in labels}
    headlines = {run_id: selection.headline(record) for run_id, record in records.items()}
    names = {selector.metric for headline in headlines.values() for selector in headline}
    table = results.launches.dropna(subset="value")
    table = table[table["run_id"].isin(records) & table["metric"].isin(names)]
    found: dict[_LineKey, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in whole_only(table, ["device", "replica", "adapter"]).itertuples():
        if (row.metric, row.stat) not in headlines[row.run_id]:
            continue
        record = records[row.run_id]
        metric = selection.metric_named(record, row.metric, row.unit)
        if metric.show_phases or not row.phase:
            found[_LineKey(row.point, metric, row.stat, row.phase, row.unit)][record.label].append(row)
    return found


def _cell(rows: list[Any], unit: str) -> Cell:
    launches = {row.repeat: row.value for row in sorted(rows, key=lambda row: row.repeat)}
    text = show(sum(launches.values()) / len(launches), unit)
    marks = [row.method for row in rows if row.method in _MARKED_METHODS]
    return Cell(f"{text} ({marks[0]})" if marks else text, launches)


def _compare(cell: Cell, base: Cell, better: Better) -> None:
    before, after = list(base.launches.values()), list(cell.launches.values())
    if min(*before, *after) <= 0:
        return
    ratio = stats.ratio(before, after, paired=base.launches.keys() == cell.launches.keys())
    cell.ratio = f"x{ratio.value:.2f}"
    if ratio.launches < 2:
        cell.judgement = Judgement.ONE_LAUNCH
        return
    low, high = ratio.interval()
    cell.ratio += f" [{low:.2f}, {high:.3g}]"
    if low <= 1 <= high:
        cell.judgement = Judgement.WITHIN_NOISE
    elif (low > 1) == (better == Better.HIGHER):
        cell.judgement = Judgement.BETTER
    else:
        cell.judgement = Judgement.WORSE
