"""Which case wins, and by how much, in one or two plain sentences."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from llm_bench.analysis import selection, stats
from llm_bench.records import Better
from llm_bench.reporting import phrases
from llm_bench.reporting.contrasts import Contrast, Contrasts, Standing
from llm_bench.reporting.overview import Overview, Series, main_column, point_names

_MOST_CLAUSES = 3
_SAME = 0.10  # with no difference shown, an interval wider than this says too little
_WANTED_PRECISION = 0.05


class _Clause(NamedTuple):
    text: str
    gain: float | None = None  # the mean logarithm of its ratios, positive where the case is better
    more_launches: int = 0
    loses: bool = False  # it is worse at some point, and better at none


def ranking(contrasts: Contrasts) -> list[str]:
    """Nothing if the experiment has no two cases to compare."""
    overview = contrasts.overview
    found = {series: _against(contrasts, series, base, contrasts.tests) for series, base in contrasts.bases.items()}
    found = {series: own for series, own in found.items() if own}
    if not found:
        return []
    if all(each.ratio and not each.standing for own in found.values() for each in own):
        return [_one_launch(overview, list(found))]
    clauses = {series: _clause(own, contrasts.bases[series], contrasts.tests) for series, own in found.items()}
    gains = {series: clause.gain for series, clause in clauses.items() if clause.gain is not None}
    bases = {contrasts.bases[series] for series in found}
    lead: list[str] = []
    shown = list(clauses.values())
    if len(bases) == 1 and len(gains) > 1:
        lead, shown = _around_the_winner(contrasts, gains | {bases.pop(): 0.0})
        shown += [clause for clause in clauses.values() if clause.gain is None][:1]
    elif len(shown) > _MOST_CLAUSES:
        shown = sorted(shown, key=lambda clause: -abs(math.inf if clause.gain is None else clause.gain))
        shown[_MOST_CLAUSES:] = [_Clause("the other cases are in the table")]
    texts = [clause.text for clause in shown]
    if more := max(clause.more_launches for clause in shown):
        texts.append(phrases.more_launches(more) + _interleaving_hint(overview))
    return [*lead, phrases.sentence("; ".join(texts))]


def _against(contrasts: Contrasts, series: Series, base: Series, tests: int) -> list[Contrast]:
    rows = contrasts.shared_rows(series, base)
    return [contrasts.between(row, base.rows[row.point], main_column(base), tests) for row in rows]


def _around_the_winner(contrasts: Contrasts, gains: dict[Series, float]) -> tuple[list[str], list[_Clause]]:
    """The winner is chosen after the fact, so every pair of cases counts as a test."""
    winner, *others = sorted(gains, key=lambda series: -gains[series])
    tests = math.ceil(contrasts.tests * len(gains) / 2)
    found = [own for series in others if (own := _against(contrasts, series, winner, tests))]
    clauses = [_clause(own, winner, tests) for own in found]
    if len(clauses) < len(others):
        return [], [clauses[0], *clauses[1:][-1:]] if clauses else [_Clause("the cases share too few points")]
    cases = f"{len(gains)} cases" + ("" if len(gains) == len(contrasts.overview.series) else " that can be compared")
    unit = found[0][0].row.cells[found[0][0].column].metric.unit
    rivals = [clause for clause in clauses if not clause.loses]
    if rivals:
        lead = f"{winner.name} leads the {cases}, but is not shown to beat all of them."
    else:
        lead = f"{winner.name} is the {'fastest' if unit in phrases.SPEED_UNITS else 'best'} of the {cases}."
    closest = (rivals or clauses)[0]
    return [lead], [closest, next(clause for clause in reversed(clauses) if clause is not closest)]


def _one_launch(overview: Overview, others: Sequence[Series]) -> str:
    subject = others[0].name if len(others) == 1 else "any case"
    return phrases.sentence(
        f"whether {subject} is faster or slower than {overview.measured[0].name} is not known yet, since one launch "
        f"shows nothing of the noise; add -m repeat='range(5)' to settle it{_interleaving_hint(overview)}"
    )


def _interleaving_hint(overview: Overview) -> str:
    record = overview.measured[0].cases[0].record
    was_tried = record.interleaving or record.config.get("interleave")
    could_interleave = selection.measures_in_rounds(record) and not was_tried and not overview.results.parts
    return ", and interleave=true would need fewer" if could_interleave else ""


def _gain(contrast: Contrast) -> float:
    assert contrast.ratio
    is_higher_better = contrast.row.cells[contrast.column].metric.better == Better.HIGHER
    return contrast.ratio.log if is_higher_better else -contrast.ratio.log


def _clause(contrasts: Sequence[Contrast], base: Series, tests: int) -> _Clause:
    """One case against another, at each point that both have."""
    candidate, metric = contrasts[0].row.series.name, contrasts[0].column.name
    question = f"whether {candidate} is faster or slower than {base.name} is not known"
    if why_not := next((each.why_not for each in contrasts if each.why_not), ""):
        return _Clause(f"{question} ({phrases.in_short(why_not)})")
    if not all(each.standing for each in contrasts):
        return _Clause(f"{question} yet", more_launches=4)
    gain = statistics.fmean(map(_gain, contrasts))
    if different := [each for each in contrasts if each.differs]:
        loses = all(each.standing == Standing.WORSE for each in different)
        return _Clause(f"{candidate} is {_differences(different, contrasts, base)}", gain, loses=loses)
    if reservation := contrasts[0].reservation:
        return _Clause(f"{question} ({phrases.in_short(reservation)})")
    reach = max(each.reach for each in contrasts)
    if reach <= _SAME:
        return _Clause(f"{candidate} is the same as {base.name} within {phrases.bound(reach)} in {metric}", gain)
    ratios = [each.ratio for each in contrasts if each.ratio]
    more = max(stats.launches_to_narrow(ratio, max(abs(ratio.log), _WANTED_PRECISION), tests) for ratio in ratios)
    return _Clause(f"{question} yet, as its {metric} may differ by up to {phrases.bound(reach)}", gain, max(more, 1))


def _differences(different: Sequence[Contrast], contrasts: Sequence[Contrast], base: Series) -> str:
    """The largest difference in each direction, and at how many of the points the case differs in that direction."""
    names = point_names([each.row.point for each in contrasts])
    parts = []
    for standing in dict.fromkeys(each.standing for each in different):
        alike = [each for each in different if each.standing == standing]
        largest = max(alike, key=lambda each: abs(_gain(each)))
        assert largest.ratio
        word = phrases.word_for(largest.row.cells[largest.column].metric.unit, standing == Standing.WORSE)
        where = "" if len(alike) == len(contrasts) else f" at {len(alike)} of {len(contrasts)} points"
        lead = "the largest gap being" if len(alike) > 1 else "with"
        change = phrases.change(largest.ratio.value, largest.low, largest.high, names[largest.row.point])
        parts.append(f"{word} than {base.name}{where}, {lead} {largest.column.name} {change}")
    return ", and ".join(parts)
