"""Up to which of the loads tried a case met its SLO, in words."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from llm_bench.analysis import catalog
from llm_bench.records import Point
from llm_bench.reporting import phrases
from llm_bench.reporting.overview import Row, Series, point_names
from llm_bench.reporting.row_phrases import figures_of, said, value_of

_MOST_CURVES = 3
_ATTAINMENT = 0.99  # `serve` has no key for it


class _Curve(NamedTuple):
    """Rows that differ only in their load, from the lowest to the highest."""

    key: str
    rest: Point  # their other labels
    rows: list[Row]

    @property
    def met(self) -> list[Row]:
        """A miss ends them, even if a higher load happened to pass."""
        return list(itertools.takewhile(lambda row: value_of(row, catalog.SLO_ATTAINMENT) >= _ATTAINMENT, self.rows))

    @property
    def reach(self) -> float:
        return float(self.met[-1].point[self.key]) if self.met else 0.0

    @property
    def goal(self) -> str:
        return f"{_ATTAINMENT:.0%} of requests met the SLO ({phrases.slo(self.rows[0].case.record.slo_limits)})"


def _curves(series: Series) -> list[_Curve]:
    rows = [row for row in series.rows.values() if row.cell(catalog.SLO_ATTAINMENT)]
    for key in ("rate", "concurrency"):
        by_rest = defaultdict(list)
        for row in sorted((row for row in rows if key in row.point), key=lambda row: row.point[key]):
            by_rest[Point({name: value for name, value in row.point.items() if name != key})].append(row)
        if any(len(own) > 1 for own in by_rest.values()):
            return [_Curve(key, rest, own) for rest, own in by_rest.items()]
    return []


def of_case(series: Series) -> list[str]:
    """Nothing unless it has an SLO and several loads."""
    curves = _curves(series)
    names = point_names([curve.rest for curve in curves])
    sentences = []
    for curve in curves[:_MOST_CURVES]:
        text = _told(curve)
        sentences.append(f"With {names[curve.rest]}, {text}" if names[curve.rest] else text[0].upper() + text[1:])
    return [*sentences, *phrases.others_in_the_table(len(curves) - _MOST_CURVES, "curve")]


def _told(curve: _Curve) -> str:
    key, met = curve.key, curve.met
    if len(met) == len(curve.rows):
        return f"at least {curve.goal} at every {key} tried, up to {curve.reach:g}."
    miss = curve.rows[len(met)]
    limits = {name: limit for name, limit in miss.case.record.slo_limits.items() if limit}
    tails = [(catalog.BY_NAME[name], "p99") for name in limits]
    over = [tail for tail in tails if (cell := miss.cell(*tail)) and (cell.value or 0) > limits[tail[0].name]]
    causes = figures_of(miss, over) + ([f"{miss.failed:,} requests failed"] if miss.failed else [])
    text = f"at {key}={miss.point[key]:g}, {phrases.listed([said(miss, (catalog.SLO_ATTAINMENT, '{} did')), *causes])}"
    if not met:
        return f"even at the lowest {key} tried, under {curve.goal}: {text}."
    return f"at least {curve.goal} up to {key}={curve.reach:g}; {text}."


def of_many_cases(every_series: Sequence[Series]) -> list[str]:
    """The highest reach and the lowest, among the curves that are like the first."""
    curves = [curve for series in every_series for curve in _curves(series)]
    if not curves:
        return []
    first = curves[0]
    alike = [curve for curve in curves if (curve.key, curve.rest, curve.goal) == (first.key, first.rest, first.goal)]
    name = point_names([curve.rest for curve in curves])[first.rest]
    highest, lowest = (pick(curve.reach for curve in alike) for pick in (max, min))

    def whose(reach: float) -> str:
        cases = [curve.rows[0].series.name for curve in alike if curve.reach == reach]
        load = f"up to {first.key}={reach:g}" if reach else f"at no {first.key} tried"
        return f"{load} for {cases[0]}" + (f" and {len(cases) - 1} more" if cases[1:] else "")

    reaches = whose(highest) if highest == lowest else f"{whose(highest)}, but {whose(lowest)}"
    text = f"{f'With {name}, at' if name else 'At'} least {first.goal} {reaches}."
    return [text, *phrases.others_in_the_table(len(curves) - len(alike), "curve")]
