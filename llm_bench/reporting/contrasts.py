"""How a figure of one case stands against that of another, or why that is not known."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from llm_bench.analysis import side_effects, starts, unloading
from llm_bench.analysis.comparison import pairing
from llm_bench.analysis.comparison.pairing import FigureKey
from llm_bench.analysis.comparison.pairs import Case, Pair, pair_of
from llm_bench.analysis.comparison.ratio import Ratio
from llm_bench.analysis.comparison.rules import shorter_replies, unlike_jobs
from llm_bench.records import Better
from llm_bench.reporting.numbers import NEGLIGIBLE, show_ratio
from llm_bench.reporting.overview import Cell, Column, Overview, Row, Series, main_column

_WIDEST = 1000  # an interval beyond this says nothing


class Standing(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    NEGLIGIBLE = "negligible"
    WITHIN_NOISE = "within noise"
    CHANCE = "may be chance"  # its interval leaves out 1, as some do among so many


@dataclass(frozen=True)
class Contrast:
    """`row` over its base. It has a `standing` if it has an interval, and otherwise either `why_not` or one launch."""

    row: Row
    column: Column
    why_not: str = ""
    ratio: Ratio | None = None
    low: float = 0.0
    high: float = 0.0
    standing: Standing | None = None
    reservation: str = ""  # why the two may differ though they seem the same

    @property
    def differs(self) -> bool:
        return self.standing in (Standing.BETTER, Standing.WORSE)

    @property
    def gain(self) -> float:
        """The logarithm of its ratio, positive where the row is the better."""
        assert self.ratio
        return self.ratio.log if self.row.cells[self.column].metric.better == Better.HIGHER else -self.ratio.log

    @property
    def reach(self) -> float:
        """How large a difference its interval allows, in either direction."""
        return max(self.high - 1, 1 - self.low)

    @property
    def text(self) -> str:
        if not (self.ratio and self.standing):
            return ""
        if self.high > _WIDEST:
            return Standing.WITHIN_NOISE.value if self.low <= 1 else self.standing.value
        return f"x{show_ratio(self.ratio.value, self.low, self.high)} {self.standing}"


class Contrasts:
    """A case stands against the first with which it shares a point, or against its like in the first experiment."""

    def __init__(self, overview: Overview) -> None:
        self.overview = overview
        results = overview.results
        self._tail = min(part.level.tail for part in (results, *results.parts.values()))
        self._pairs: dict[tuple[Case, Case], Pair] = {}
        self.bases = {series: base for series in overview.measured[1:] if (base := self._base_of(series))}
        # Among this many, some would seem to differ by chance.
        self.tests = max(1, sum(len(self.shared_rows(series, base)) for series, base in self.bases.items()))

    def _base_of(self, series: Series) -> Series | None:
        earlier = [each for each in self.overview.measured if each.place < series.place]
        counterpart = earlier[0].experiment + series.name.removeprefix(series.experiment)
        earlier.sort(key=lambda each: each.name != counterpart)
        return next((each for each in earlier if self.shared_rows(series, each)), None)

    @property
    def base_name(self) -> str:
        """What the ratios are to."""
        bases = sorted(set(self.bases.values()), key=lambda series: series.place)
        if len(bases) == 1:
            return bases[0].name
        first = f"the same case in {bases[0].experiment}, or else " if bases[0].experiment else ""
        return f"{first}the first case that has the same point"

    @staticmethod
    def shared_rows(series: Series, base: Series) -> list[Row]:
        """Those of `series` at which both have the main figure."""
        column = main_column(base)
        both = (point for point in series.rows if point in base.rows and column in base.rows[point].cells)
        return [series.rows[point] for point in both if column in series.rows[point].cells]

    def to_base(self, row: Row, column: Column) -> Contrast | None:
        base = self.bases.get(row.series)
        base_row = base.rows.get(row.point) if base else None
        if base_row is None or column not in row.cells or column not in base_row.cells:
            return None
        return self.between(row, base_row, column, self.tests)

    def between(self, row: Row, base: Row, column: Column, tests: int) -> Contrast:
        if (base.case, row.case) not in self._pairs:
            one_sweep = row.series.experiment == base.series.experiment
            self._pairs[base.case, row.case] = pair_of(base.case, row.case, swept=one_sweep)
        pair = self._pairs[base.case, row.case]
        if why_not := _why_not(pair, row, base, column):
            return Contrast(row, column, why_not)
        launches = [self.overview.launch_values(side.cells[column]) for side in (base, row)]
        estimate = pairing.estimate(launches[0], launches[1], column.stat, pair.paired)
        if estimate is None:
            return Contrast(row, column, "a value of 0 has no ratio")
        ratio = estimate.ratio
        if ratio.launches < 2:
            return Contrast(row, column, ratio=ratio)
        low, high = ratio.interval(self._tail)
        standing = _standing(ratio, self._tail, tests, row.cells[column])
        return Contrast(row, column, "", ratio, low, high, standing, next(iter(pair.reservations), ""))


def _standing(ratio: Ratio, tail: float, tests: int, cell: Cell) -> Standing:
    low, high = ratio.interval(tail)
    if abs(ratio.value - 1) < NEGLIGIBLE and max(high - 1, 1 - low) < 2 * NEGLIGIBLE:
        return Standing.NEGLIGIBLE
    if low <= 1 <= high:
        return Standing.WITHIN_NOISE
    low, high = ratio.interval(tail / tests)
    if low <= 1 <= high:
        return Standing.CHANCE
    return Standing.BETTER if (low > 1) == (cell.metric.better == Better.HIGHER) else Standing.WORSE


def _why_not(pair: Pair, row: Row, base: Row, column: Column) -> str:
    if row.failed or base.failed:
        return "some requests failed, and the figures describe only the rest"
    if pair.obstacles:
        side, _, fault = pair.obstacles[0].partition(" ")
        names = {"base": base.series.name, "candidate": row.series.name}
        return f"{names[side]} has {fault}" if side in names else pair.obstacles[0]
    cells = row.cells[column], base.cells[column]
    if partial := next((cell for cell in cells if not cell.is_whole), None):
        return f"{column.name} is {partial.text}"
    if len({launch.method for cell in cells for launch in cell.rows}) > 1:
        return f"{column.name} was measured in different ways"
    records = [record for side in (row, base) for record in side.case.records.values()]
    if column.metric in starts.METRICS and not all(map(starts.sets_the_caches, records)):
        return "the first launch warms caches for the others. Use scenario=startup."
    key = FigureKey(row.point, column.metric, column.stat)
    return (
        side_effects.why_not_compared(column.metric, records)
        or unloading.why_not_compared(column.metric, records)
        or unlike_jobs(key, pair)
        or shorter_replies(key, pair)
        or shorter_replies(key, Pair(pair.candidate, pair.base), side="base")
    )
