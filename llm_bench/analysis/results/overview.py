"""An experiment's headline figures, by case and point. The answer, the console and the page are all made from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llm_bench.analysis.metrics import catalog, selection
from llm_bench.analysis.results.cell import Case, Cell
from llm_bench.analysis.results.results import Results
from llm_bench.analysis.results.work import Work
from llm_bench.records import Metric, Point, Selector
from llm_bench.store.manifest import are_repeats
from llm_bench.store.run_record import RunStatus

_COUNTS = (Selector(catalog.REQUESTS_OK.name, "value"), Selector(catalog.REQUESTS_FAILED.name, "value"))


class Column(NamedTuple):
    metric: str
    stat: str
    phase: str = ""

    @property
    def name(self) -> str:
        return " ".join(word for word in (self.metric, self.phase, self.stat) if word not in ("", "value"))


@dataclass(eq=False)
class CaseSeries:
    """One case, or several that differ only in their points."""

    name: str
    place: int  # among those of its overview
    experiment: str  # empty unless several are shown together
    cases: list[Case] = field(default_factory=list)
    rows: dict[Point, Row] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        """In every launch."""
        return all(record.status == RunStatus.FAILED for case in self.cases for record in case.records.values())


@dataclass(eq=False)
class Row:
    series: CaseSeries
    case: Case
    point: Point
    cells: dict[Column, Cell] = field(default_factory=dict)
    work: Work = field(default_factory=Work)  # over all launches

    def cell(self, metric: Metric, stat: str = "") -> Cell | None:
        """None unless it has a value."""
        found = self.cells.get(Column(metric.name, stat or metric.main_stat))
        return found if found and found.value is not None else None


class Overview:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.series = _series_of(results)
        for series in self.series:
            for case in series.cases:
                _add_rows(series, case)
        self.measured = [series for series in self.series if series.rows]
        points = dict.fromkeys(point for series in self.measured for point in series.rows)
        self.rows = [series.rows[point] for point in points for series in self.measured if point in series.rows]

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


def main_column(series: CaseSeries) -> Column:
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


def _series_of(results: Results) -> list[CaseSeries]:
    """In the planned order, which a launch whose record is damaged must not change."""
    places = {run_id: place for place, run_id in enumerate(results.run_ids)}
    lost = [run_id for run_id in places if run_id not in results.records]

    def first_place(case: Case) -> int:
        own = next(iter(case.records))
        return min(places[run_id] for run_id in (own, *(other for other in lost if are_repeats(own, other))))

    experiments = {variant: name for name, part in results.parts.items() for variant in part.names}
    by_name: dict[str, CaseSeries] = {}
    for case in sorted(results.cases, key=first_place):
        variant = case.record.variant_id
        name = results.names[variant].series
        by_name.setdefault(name, CaseSeries(name, len(by_name), experiments.get(variant, ""))).cases.append(case)
    return list(by_name.values())


def _wanted(case: Case) -> set[Selector]:
    record = case.record
    main = selection.with_stats(record, [selection.main(record)])
    return {*selection.headline(record), *selection.brief(record), *main, *_COUNTS}


def _add_rows(series: CaseSeries, case: Case) -> None:
    wanted = _wanted(case)
    for key in case.keys:
        point, metric, stat, part = key
        if (metric, stat) not in wanted or point.is_probe or part.device or part.replica or part.adapter:
            continue
        cell = case.cell(key)
        if cell and cell.known and (cell.metric.show_phases or not part.phase):
            if case.record.sweeps_speed:
                point = Point({"speed": case.record.swept_value("workload.speed"), **point})
            row = series.rows.setdefault(point, Row(series, case, point))
            row.cells[Column(metric, stat, part.phase)] = cell
            if cell.metric is catalog.REQUESTS_OK:
                row.work = cell.work
