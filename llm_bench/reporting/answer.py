"""What an experiment shows, in one or two plain sentences: how each case compares with the first."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from llm_bench.analysis import failures, judging, matching, selection, stats
from llm_bench.analysis.comparison import compare_within
from llm_bench.analysis.gated_figures import gated_figures
from llm_bench.analysis.judging import Judgement
from llm_bench.analysis.matching import Pair
from llm_bench.analysis.tables import Results
from llm_bench.reporting import phrases
from llm_bench.reporting.gate_answer import gate_answer

_MOST_CASES = 12
_MOST_CLAUSES = 3
_SAME = 0.10  # with no difference shown, an interval wider than this says too little
_WANTED_PRECISION = 0.05
_ANY_SLOWDOWN = 0.999  # as a tolerance. Only the ratio is wanted, and it must be the one that the table shows.


class _Clause(NamedTuple):
    text: str
    gain: float = 0.0  # the mean logarithm of its ratios, positive where the case is better
    more_launches: int = 0


def answer(results: Results) -> list[str]:
    """Nothing if the experiment has no two cases to compare."""
    if gate := results.gate:
        return gate_answer(compare_within(results, gate.key, gate.criteria, results.level))
    pairs = matching.against_first(results, _MOST_CASES)
    judged = [judgements for pair in pairs if (judgements := _judged(pair))]
    if not judged:
        return []
    if all(_has_one_launch(judgements) for judgements in judged):
        return [_one_launch(results, judged)]
    tests = sum(map(len, judged))
    clauses = [_clause(judgements, tests) for judgements in judged]
    more = max(clause.more_launches for clause in clauses)
    texts = [clause.text for clause in clauses]
    if len(clauses) > _MOST_CLAUSES:
        ranked = sorted(clauses, key=lambda clause: -clause.gain)
        texts = [ranked[0].text, ranked[-1].text, "the other cases are in the table"]
    if more:
        texts.append(phrases.more_launches(more) + _interleaving_hint(results))
    sentences = [phrases.sentence("; ".join(texts))]
    if results.host_was_busy:
        sentences.append(phrases.BUSY_HOST)
    return sentences


def _judged(pair: Pair) -> list[Judgement]:
    """The main metric at each point that both cases have."""
    assert pair.base
    if any(outcomes.any_failed for outcomes in failures.outcomes(pair).values()):
        pair.obstacles.append("some requests failed, and the figures describe only the rest")
    if pair.obstacles:
        return [judging.without_figure(pair, 0.0, pair.obstacles)]
    figures = gated_figures(pair, [selection.main(pair.base.record)])
    return [
        judging.judge(pair, each, _ANY_SLOWDOWN, 1, stats.ONE_LOOK) for each in figures if each.base and each.candidate
    ]


def _has_one_launch(judgements: Sequence[Judgement]) -> bool:
    return all(each.estimate and each.estimate.ratio.launches < 2 for each in judgements)


def _one_launch(results: Results, judged: Sequence[Sequence[Judgement]]) -> str:
    candidate, base = phrases.names(judged[0][0])
    subject = candidate if len(judged) == 1 else "any case"
    return phrases.sentence(
        f"whether {subject} is faster or slower than {base} is not known yet, since one launch shows nothing of the "
        f"noise; add -m repeat='range(5)' to settle it{_interleaving_hint(results)}"
    )


def _interleaving_hint(results: Results) -> str:
    record = next(iter(results.records.values()))
    was_tried = record.interleaving or record.config.get("interleave")
    could_interleave = selection.measures_in_rounds(record) and not was_tried
    return ", and interleave=true would need fewer" if could_interleave else ""


def _clause(judgements: Sequence[Judgement], tests: int) -> _Clause:
    """One case against the first. `tests` counts the figures of all cases, among which some would differ by chance."""
    candidate, base = phrases.names(judgements[0])
    question = f"whether {candidate} is faster or slower than {base} is not known"
    for each in judgements:
        if each.estimate is None or (each.figure and each.figure.obstacle):
            return _Clause(f"{question} ({(each.obstacles or [each.row.reason])[0].rstrip('.')})")
    if any(math.isnan(each.row.ci_low) for each in judgements):
        return _Clause(f"{question} yet", more_launches=4)
    gain = statistics.fmean(_size(each) * (-1 if phrases.is_worse(each) else 1) for each in judgements)
    if different := [each for each in judgements if _differs(each, tests)]:
        return _Clause(f"{candidate} is {_differences(different, judgements, base)}", gain)
    if (pair := judgements[0].pair) and pair.reservations:
        return _Clause(f"{question} ({pair.reservations[0].rstrip('.')})")
    reach = phrases.furthest_from_equal(judgements)
    metric = phrases.metric_name(judgements[0])
    if reach <= _SAME:
        return _Clause(f"{candidate} is the same as {base} within {phrases.bound(reach)} in {metric}", gain)
    ratios = [each.estimate.ratio for each in judgements if each.estimate]
    more = max(stats.launches_to_narrow(ratio, max(abs(ratio.log), _WANTED_PRECISION), tests) for ratio in ratios)
    return _Clause(f"{question} yet, as its {metric} may differ by up to {phrases.bound(reach)}", gain, max(more, 1))


def _size(judgement: Judgement) -> float:
    return abs(math.log(judgement.row.ratio))


def _differs(judgement: Judgement, tests: int) -> bool:
    assert judgement.estimate
    low, high = judgement.estimate.ratio.interval(stats.ONE_LOOK.tail / tests)
    return not low <= 1 <= high and phrases.furthest_from_equal([judgement]) > phrases.NEGLIGIBLE


def _differences(different: Sequence[Judgement], judgements: Sequence[Judgement], base: str) -> str:
    """The largest difference in each direction, and at how many of the points the case differs in that direction."""
    parts = []
    for word in dict.fromkeys(map(phrases.direction, different)):
        alike = [each for each in different if phrases.direction(each) == word]
        where = "" if len(alike) == len(judgements) else f" at {len(alike)} of {len(judgements)} points"
        largest = phrases.difference(max(alike, key=_size), judgements)
        lead = "the largest gap being" if len(alike) > 1 else "with"
        parts.append(f"{word} than {base}{where}, {lead} {largest}")
    return ", and ".join(parts)
