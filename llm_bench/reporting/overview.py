"""An experiment's headline figures, by case and point. The answer, the console and the page are all made from them."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llm_bench.analysis import side_effects
from llm_bench.analysis.comparison.pairing import LaunchValue
from llm_bench.analysis.comparison.pairs import Case, cases_of
from llm_bench.analysis.comparison.ratio import half_width
from llm_bench.analysis.metrics import catalog, selection
from llm_bench.analysis.metrics.figure import PARTIAL, SURVIVORS
from llm_bench.analysis.results.cell import figure_of_each_row, is_gap, lost_launches
from llm_bench.analysis.results.results import Results
from llm_bench.analysis.results.tables import whole_only
from llm_bench.records import Metric, Point, Selector
from llm_bench.reporting.numbers import percent, show

_MARKED_METHODS = ("estimated", "chunks", "work_only")
_COUNTS = (Selector(catalog.REQUESTS_OK.name, "value"), Selector(catalog.REQUESTS_FAILED.name, "value"))


class Column(NamedTuple):
    metric: str
    stat: str
    phase: str = ""

    @property
    def name(self) -> str:
        return " ".join(word for word in (self.metric, self.phase, self.stat) if word not in ("", "value"))


@dataclass
class Cell:
    """One figure of one case: the mean over its launches."""

    metric: Metric
    value: float | None = None
    half_width: float | None = None  # of its 95% interval
    marks: list[str] = field(default_factory=list)
    is_whole: bool = False  # otherwise it describes only a part of the work, and gets no ratio
    rows: Sequence[Any] = ()  # of `Results.launches`

    @property
    def number(self) -> str:
        return "unknown" if self.value is None else show(self.value, self.metric.unit)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.value is None or self.half_width is None:
            return None
        highest = 1.0 if self.metric.unit == "share" else math.inf
        return max(0.0, self.value - self.half_width), min(highest, self.value + self.half_width)

    @property
    def spread(self) -> str:
        """Its interval in short, or nothing."""
        if not self.value or self.half_width is None:
            return ""
        return f"±{percent(max(self.half_width / abs(self.value), 0.001))}"

    @property
    def text(self) -> str:
        return self._with(self.marks)

    @property
    def in_full(self) -> str:
        """For a sentence."""
        if not self.interval:
            return self.text
        low, high = (show(edge, self.metric.unit) for edge in self.interval)
        return self._with([*self.marks, f"95% interval {low} to {high}"])

    def _with(self, remarks: Sequence[str]) -> str:
        if self.value is None:
            return " ".join([self.number, *remarks])
        return f"{self.number} ({', '.join(remarks)})" if remarks else self.number


@dataclass(eq=False)
class Series:
    """One case, or several that differ only in their points."""

    name: str
    place: int  # among those of its overview
    experiment: str  # empty unless several are shown together
    cases: list[Case] = field(default_factory=list)
    rows: dict[Point, Row] = field(default_factory=dict)


@dataclass(eq=False)
class Row:
    series: Series
    case: Case
    point: Point
    cells: dict[Column, Cell] = field(default_factory=dict)
    served: int = 0  # requests, over all launches
    failed: int = 0

    @property
    def failed_share(self) -> float:
        return self.failed / (self.failed + self.served) if self.failed else 0.0

    def cell(self, metric: Metric, stat: str = "") -> Cell | None:
        """None unless it has a value."""
        found = self.cells.get(Column(metric.name, stat or metric.main_stat))
        return found if found and found.value is not None else None


class Overview:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.series = _series_of(results)
        _add_rows(results, self.series)
        self.measured = [series for series in self.series if series.rows]
        points = dict.fromkeys(point for series in self.measured for point in series.rows)
        self.rows = [series.rows[point] for point in points for series in self.measured if point in series.rows]

    def launch_values(self, cell: Cell) -> list[LaunchValue]:
        return self.results.launch_values(cell.rows)

    def columns(self, rows: Sequence[Row], brief: bool = False) -> list[Column]:
        """Those in which any of these rows has something to show, in the order in which their scenarios name them."""
        choose = selection.brief if brief else selection.headline
        records = {(record := row.case.record).keys.scenario.name: record for row in rows}
        wanted = list(dict.fromkeys(selector for record in records.values() for selector in choose(record)))
        found = dict.fromkeys(
            column
            for row in rows
            for column, cell in row.cells.items()
            if column[:2] in wanted
            and not (brief and column.phase and cell.metric is not catalog.JOB_TIME)
            and not (cell.metric.hide_zero and not cell.value)
        )
        return sorted(found, key=lambda column: (wanted.index(Selector(*column[:2])), bool(column.phase)))


def main_column(series: Series) -> Column:
    record = series.cases[0].record
    return Column(*selection.with_stats(record, [selection.main(record)])[0])


def point_names(points: Sequence[Point]) -> dict[Point, str]:
    """Each by the labels that tell it from the others. A single point has an empty name."""
    telling = telling_labels(points)
    return {point: " ".join(f"{name}={label(point[name])}" for name in telling if name in point) for point in points}


def label(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def telling_labels(points: Sequence[Point]) -> list[str]:
    """Lengths that only some of the points have do not tell them apart."""
    names = dict.fromkeys(name for point in points for name in point)
    values = {name: {str(point.get(name)) for point in points} for name in names}
    return [name for name in names if len(values[name] - ({"None"} if name.endswith("_len") else set())) > 1]


def _series_of(results: Results) -> list[Series]:
    """In the planned order, which a launch whose record is damaged must not change."""
    places = {run_id: place for place, run_id in enumerate(results.runs["run_id"])}
    lost = [run_id for run_id in places if run_id not in results.records]

    def first_place(case: Case) -> int:
        own = next(iter(case.records))
        stem = own.rpartition("-r")[0]
        return min(places[run_id] for run_id in (own, *(id for id in lost if stem and id.startswith(f"{stem}-r"))))

    experiments = {variant: name for name, part in results.parts.items() for variant in part.names}
    by_name: dict[str, Series] = {}
    for case in sorted(cases_of(results), key=first_place):
        variant = case.record.variant_id
        name = results.names[variant].series
        by_name.setdefault(name, Series(name, len(by_name), experiments.get(variant, ""))).cases.append(case)
    return list(by_name.values())


def _wanted(case: Case) -> set[Selector]:
    record = case.record
    main = selection.with_stats(record, [selection.main(record)])
    return {*selection.headline(record), *selection.brief(record), *main, *_COUNTS}


def _add_rows(results: Results, every_series: Sequence[Series]) -> None:
    owners = {case.record.variant_id: (series, case) for series in every_series for case in series.cases}
    wanted = {variant: _wanted(case) for variant, (_, case) in owners.items()}
    table = results.launches
    table = table[table["metric"].isin({selector.metric for each in wanted.values() for selector in each})]
    table = whole_only(table, ["device", "replica", "adapter"])
    table = table.assign(is_gap=is_gap(table), lost=lost_launches(table, results.records))
    table = table[table["value"].notna().groupby(figure_of_each_row(table)).transform("any").astype(bool)]
    table = table[table["value"].notna() | table["is_gap"]]
    names = ["run_id", "repeat", "variant_id", "point", "metric", "stat", "phase", "unit", "value", "method", "note"]
    found: dict[tuple[str, str, Column], list[Any]] = defaultdict(list)
    for launch in table[[*names, "is_gap", "lost"]].itertuples(index=False):
        if (launch.metric, launch.stat) in wanted[launch.variant_id]:
            found[launch.variant_id, launch.point, Column(launch.metric, launch.stat, launch.phase)].append(launch)
    for (variant, text, column), launches in found.items():
        (series, case), point = owners[variant], Point.from_json(text)
        metric = selection.metric_named(results.records[launches[0].run_id], column.metric, launches[0].unit)
        if point.is_probe or (column.phase and not metric.show_phases):
            continue
        row = series.rows.setdefault(point, Row(series, case, point))
        row.cells[column] = _cell(metric, launches)
        if metric is catalog.REQUESTS_OK:
            row.served = round(sum(launch.value for launch in launches if not launch.is_gap))
        elif metric is catalog.REQUESTS_FAILED:
            row.failed = round(sum(launch.value for launch in launches if not launch.is_gap))


def _cell(metric: Metric, launches: list[Any]) -> Cell:
    if gaps := sum(launch.is_gap for launch in launches):
        return Cell(metric, marks=[f"in {gaps} of {len(launches)} launches"])
    values = [launch.value for launch in launches]
    mean, count = statistics.fmean(values), len(values)
    partial = []
    if any(launch.note.startswith(PARTIAL) for launch in launches):
        partial.append("partial")
    if any(launch.note.endswith(SURVIVORS) for launch in launches):
        partial.append("successes only")
    if lost := launches[0].lost:
        partial.append(f"{count} of {count + lost} launches")
    marks = [launch.method for launch in launches if launch.method in _MARKED_METHODS][:1] + partial
    if any(side_effects.IDLE_NEIGHBOURS in launch.note for launch in launches):
        marks.append("with idle engines")
    cell = Cell(metric, mean, marks=marks, is_whole=not partial, rows=launches)
    if count > 1:
        error = math.sqrt(sum((value - mean) * (value - mean) for value in values) / (count - 1) / count)
        cell.half_width = float(half_width(error, count - 1))
    return cell
