"""Each case of an experiment against its base, as the console and the page show them."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llm_bench.analysis.comparison.causes import Diagnosis, diagnose
from llm_bench.analysis.comparison.difference import ONE_LOOK, ConfidenceLevel, Difference, Standing, compare
from llm_bench.analysis.comparison.ratio import Ratio
from llm_bench.analysis.comparison.rules import Obstacle, Pair, Side
from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.overview import CaseSeries, Column, Overview, Row, main_column

_WANTED_PRECISION = 0.05


@dataclass(frozen=True)
class Contrast:
    """`row` over `base`. It has a `standing` if it has an interval, and otherwise an `obstacle` or only one launch."""

    row: Row
    base: Row
    column: Column
    difference: Difference
    obstacle: Obstacle | None = None
    ratio: Ratio | None = None
    low: float = 0.0
    high: float = 0.0
    standing: Standing | None = None

    @property
    def why_not(self) -> str:
        return self.obstacle.told(self.base.series.name, self.row.series.name) if self.obstacle else ""

    @property
    def differs(self) -> bool:
        return self.standing in (Standing.BETTER, Standing.WORSE)

    @property
    def diagnosis(self) -> Diagnosis | None:
        return diagnose(self.difference, self.base.case, self.row.case) if self.differs else None

    @property
    def gain(self) -> float:
        return self.difference.gain

    @property
    def reach(self) -> float:
        """How large a difference its interval allows, in either direction."""
        return max(self.high - 1, 1 - self.low)


def mean_gain(contrasts: Sequence[Contrast]) -> float:
    return statistics.fmean(each.gain for each in contrasts)


def launches_to_settle(contrasts: Sequence[Contrast], tests: int) -> int:
    """About how many more of each case would show each difference, or that it is small."""
    ratios, tail = [each.ratio for each in contrasts if each.ratio], ONE_LOOK.tail / tests
    if any(ratio.is_forecast for ratio in ratios):
        return 0
    return max(1, *(ratio.launches_to_narrow(max(abs(ratio.log), _WANTED_PRECISION), tail) for ratio in ratios))


class Contrasts:
    """A case stands against the first with which it shares a point, or against its like in the first experiment.

    Cases that `are_judged` by a gate get no ratios here, which could only contradict its verdicts.
    """

    def __init__(self, overview: Overview, are_judged: bool = False) -> None:
        self.overview = overview
        results = overview.results
        self._tail = min(ConfidenceLevel.after(part.gate).tail for part in (results, *results.parts.values()))
        self._across = results.across.union(results.gate.criteria.across if results.gate else ())
        self._pairs: dict[tuple[Case, Case], Pair] = {}
        later = [] if are_judged else overview.measured[1:]
        self.bases = {series: base for series in later if (base := self._base_of(series))}
        # Among this many, some would seem to differ by chance.
        self.tests = max(1, sum(len(self._shared_rows(series, base)) for series, base in self.bases.items()))

    def _base_of(self, series: CaseSeries) -> CaseSeries | None:
        earlier = [each for each in self.overview.measured if each.place < series.place]
        counterpart = earlier[0].experiment + series.name.removeprefix(series.experiment)
        earlier.sort(key=lambda each: each.name != counterpart)
        return next((each for each in earlier if self._shared_rows(series, each)), None)

    @property
    def base_name(self) -> str:
        """What the ratios are to."""
        bases = sorted(set(self.bases.values()), key=lambda series: series.place)
        if len(bases) == 1:
            return bases[0].name
        first = f"the same case in {bases[0].experiment}, or else " if bases[0].experiment else ""
        return f"{first}the first case that has the same point"

    @staticmethod
    def _shared_rows(series: CaseSeries, base: CaseSeries) -> list[Row]:
        """Those of `series` at which both have the main figure."""
        column = main_column(base)
        both = (point for point in series.rows if point in base.rows and column in base.rows[point].cells)
        return [series.rows[point] for point in both if column in series.rows[point].cells]

    def to_base(self, row: Row, column: Column) -> Contrast | None:
        base = self.bases.get(row.series)
        base_row = base.rows.get(row.point) if base else None
        if base_row is None or column not in row.cells or column not in base_row.cells:
            return None
        return self._between(row, base_row, column, self.tests)

    def against(self, series: CaseSeries, base: CaseSeries, tests: int) -> list[Contrast]:
        """In the main figure, at each point that both have."""
        rows = self._shared_rows(series, base)
        return [self._between(row, base.rows[row.point], main_column(base), tests) for row in rows]

    @cached_property
    def doing_less(self) -> set[CaseSeries]:
        """Those that did less of the work than another, and so may lead no ranking."""
        lesser = {
            series: {side for each in self.against(series, base, self.tests) for side in each.difference.did_less}
            for series, base in self.bases.items()
        }
        bases = {self.bases[series] for series, sides in lesser.items() if Side.BASE in sides}
        like_bases = {series for series, sides in lesser.items() if not sides and self.bases[series] in bases}
        return bases | like_bases | {series for series, sides in lesser.items() if Side.CANDIDATE in sides}

    def _between(self, row: Row, base: Row, column: Column, tests: int) -> Contrast:
        if (cases := (base.case, row.case)) not in self._pairs:
            one_sweep = row.series.experiment == base.series.experiment
            self._pairs[cases] = Pair(*cases, one_sweep, self._across)
        difference = compare(base.cells[column], row.cells[column], self._pairs[cases])
        standing = difference.standing(self._tail, tests)
        if objections := difference.objections(standing):
            return Contrast(row, base, column, difference, objections[0])
        assert difference.estimate
        ratio = difference.estimate.ratio
        return Contrast(row, base, column, difference, None, ratio, *ratio.interval(self._tail), standing)
