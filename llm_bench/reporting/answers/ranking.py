"""Which case wins, and by how much, in one or two plain sentences."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llm_bench.analysis.comparison.contrasts import Contrast, Contrasts, launches_to_settle, mean_gain
from llm_bench.analysis.comparison.difference import Standing
from llm_bench.analysis.comparison.rules import Side
from llm_bench.analysis.metrics import selection
from llm_bench.analysis.results.overview import CaseSeries, Overview, main_column, point_names
from llm_bench.records import Point
from llm_bench.reporting import phrases
from llm_bench.reporting.answers.causes import cause_sentence

_MOST_CLAUSES = 3
_LONGEST_SENTENCE = 300  # characters
_SAME = 0.10  # with no difference shown, an interval wider than this says too little


class _Clause(NamedTuple):
    text: str
    gain: float | None = None  # the mean logarithm of its ratios, positive where the case is better
    more_launches: int = 0
    loses: bool = False  # it is worse at some point, and better at none
    largest: Contrast | None = None  # of its real differences
    at: str = ""  # the point of that one, if the case differs in both directions


class _Winner(NamedTuple):
    lead: str  # the sentence that names it
    closest: _Clause
    furthest: _Clause


def ranking(contrasts: Contrasts) -> list[str]:
    """Nothing if the experiment has no two cases to compare."""
    bases, tests = contrasts.bases, contrasts.tests
    if not bases:
        return []
    found = {series: contrasts.against(series, base, tests) for series, base in bases.items()}
    having_ratios = [each for own in found.values() for each in own if each.ratio]
    if having_ratios and not any(each.standing for each in having_ratios):
        return [_one_launch(contrasts), *_alone(contrasts)]
    clauses = {series: _clause(own, bases[series], tests) for series, own in found.items()}
    gains = {series: clause.gain for series, clause in clauses.items() if clause.gain is not None}
    first_base, *other_bases = set(bases.values())
    lead: list[str] = []
    shown = list(clauses.values())
    if (
        not other_bases
        and len(gains) > 1
        and first_base not in contrasts.doing_less
        and (won := _winner(contrasts, gains | {first_base: 0.0}))
    ):
        lead, shown = [won.lead], [won.closest, won.furthest]
        shown += [clause for clause in clauses.values() if clause.gain is None][:1]
    elif len(shown) > _MOST_CLAUSES:
        shown = sorted(shown, key=lambda clause: -abs(math.inf if clause.gain is None else clause.gain))
        shown[_MOST_CLAUSES:] = [_Clause("the other cases are in the table")]
    texts = [clause.text for clause in shown]
    if more := max(clause.more_launches for clause in shown):
        texts.append(phrases.more_launches(more) + _interleaving_hint(contrasts.overview))
    is_short = len("; ".join(texts)) <= _LONGEST_SENTENCE
    names = [series.name for series in contrasts.overview.series]
    sentences = [phrases.sentence(text, names) for text in (["; ".join(texts)] if is_short else texts)]
    return [*lead, *sentences, *_causes(shown), *_alone(contrasts)]


def _causes(clauses: Sequence[_Clause]) -> list[str]:
    """For the largest difference of each."""
    found = []
    for clause in clauses:
        if largest := clause.largest:
            which = (f" for {largest.row.series.name}" if clauses[1:] else "") + (clause.at and f" at {clause.at}")
            found += cause_sentence(largest.diagnosis, f"the gap{which}" if which else "that")
    return found


def _winner(contrasts: Contrasts, gains: dict[CaseSeries, float]) -> _Winner | None:
    """None unless the case with the highest gain shares a point with each of the others."""
    winner, *others = sorted(gains, key=lambda series: -gains[series])
    tests = math.ceil(contrasts.tests * len(gains) / 2)  # it is chosen after the fact, so every pair counts as a test
    found = [contrasts.against(series, winner, tests) for series in others]
    if not all(found):
        return None
    clauses = [_clause(own, winner, tests) for own in found]
    rivals = [clause for clause in clauses if not clause.loses]
    cases = f"{len(gains)} cases" + ("" if len(gains) == len(contrasts.overview.series) else " that can be compared")
    if rivals:
        lead = f"{winner.name} leads the {cases}, but is not shown to beat all of them."
    else:
        first = found[0][0]
        is_speed = first.row.cells[first.column].metric.unit in phrases.SPEED_UNITS
        lead = f"{winner.name} is the {'fastest' if is_speed else 'best'} of the {cases}."
    closest = (rivals or clauses)[0]
    return _Winner(lead, closest, furthest=next(clause for clause in reversed(clauses) if clause is not closest))


def _alone(contrasts: Contrasts) -> list[str]:
    compared = {*contrasts.bases, *contrasts.bases.values()}
    overview = contrasts.overview
    names = [
        series.name
        for series in overview.measured
        if series not in compared and any(row.cells.get(main_column(series)) for row in series.rows.values())
    ]
    if not names:
        return []
    subject = f"{names[0]} and {len(names) - 1} more share" if names[1:] else f"{names[0]} shares"
    return [f"{subject} no point with another case."]


def _one_launch(contrasts: Contrasts) -> str:
    (series, base), *others = contrasts.bases.items()
    subject = "any case" if others else series.name
    rival = base.name if len(set(contrasts.bases.values())) == 1 else "another"
    doubt = f"whether {subject} is faster or slower than {rival} is not known yet, since one launch shows"
    if contrasts.overview.results.probes:  # the answer has just named the highest rate and the lowest
        doubt = "That is from one launch of each case, which shows"
    remedy = f"add -m repeat='range(5)' to settle it{_interleaving_hint(contrasts.overview)}"
    return phrases.sentence(f"{doubt} nothing of the noise; {remedy}", ())


def _interleaving_hint(overview: Overview) -> str:
    record = overview.measured[0].cases[0].record
    was_tried = record.interleaving or record.config.get("interleave")
    could_interleave = selection.measures_in_rounds(record) and not was_tried and not overview.results.parts
    return ", and interleave=true would need fewer" if could_interleave else ""


def _clause(contrasts: Sequence[Contrast], base: CaseSeries, tests: int) -> _Clause:
    """One case against another, at each point where they can be compared."""
    clean = [each for each in contrasts if not each.why_not]
    left_out = [each for each in contrasts if each.why_not]
    names = point_names([each.row.point for each in contrasts])
    if not left_out:
        return _judged(clean, base, tests, names)
    why_not = phrases.in_short(left_out[0].why_not)
    if not clean or _is_flattered(clean, left_out):
        return _Clause(f"{_question(contrasts[0].row.series, base)} ({why_not})")
    clause = _judged(clean, base, tests, names)
    points = names[left_out[0].row.point] + (f" and {len(left_out) - 1} more" if left_out[1:] else "")
    return clause._replace(text=f"{clause.text}, leaving out {points} ({why_not})")


def _is_flattered(clean: Sequence[Contrast], left_out: Sequence[Contrast]) -> bool:
    """Whether a side that did less at a point would come off well, if that point were left out."""
    standings = {each.standing for each in clean if each.differs}
    losing = {Side.CANDIDATE: {Standing.WORSE}, Side.BASE: {Standing.BETTER}}
    return any(standings != losing[side] for each in left_out for side in each.difference.did_less)


def _question(series: CaseSeries, base: CaseSeries) -> str:
    return f"whether {series.name} is faster or slower than {base.name} is not known"


def _judged(contrasts: Sequence[Contrast], base: CaseSeries, tests: int, names: Mapping[Point, str]) -> _Clause:
    candidate, metric = contrasts[0].row.series.name, contrasts[0].column.name
    question = _question(contrasts[0].row.series, base)
    if not all(each.standing for each in contrasts):
        return _Clause(f"{question} yet", more_launches=4)
    gain = mean_gain(contrasts)
    if different := [each for each in contrasts if each.differs]:
        loses = all(each.standing == Standing.WORSE for each in different)
        largest = max(different, key=lambda each: abs(each.gain))
        at = names[largest.row.point] if len({each.standing for each in different}) > 1 else ""
        return _Clause(
            f"{candidate} is {_differences(different, len(contrasts), base, names)}", gain, 0, loses, largest, at
        )
    reach = max(each.reach for each in contrasts)
    if reach <= _SAME:
        return _Clause(f"{candidate} is the same as {base.name} within {phrases.bound(reach)} in {metric}", gain)
    more = launches_to_settle(contrasts, tests)
    return _Clause(f"{question} yet, as its {metric} may differ by up to {phrases.bound(reach)}", gain, more)


def _differences(different: Sequence[Contrast], points: int, base: CaseSeries, names: Mapping[Point, str]) -> str:
    """The largest difference in each direction, and at how many of the points the case differs in that direction."""
    parts = []
    for standing in dict.fromkeys(each.standing for each in different):
        alike = [each for each in different if each.standing == standing]
        largest = max(alike, key=lambda each: abs(each.gain))
        assert largest.ratio
        word = phrases.word_for(largest.row.cells[largest.column].metric.unit, standing == Standing.WORSE)
        where = "" if len(alike) == points else f" at {len(alike)} of {points} points"
        lead = "the largest gap being" if len(alike) > 1 else "with"
        change = phrases.change(largest.ratio.value, largest.low, largest.high, names[largest.row.point])
        parts.append(f"{word} than {base.name}{where}, {lead} {largest.column.name} {change}")
    return ", and ".join(parts)
