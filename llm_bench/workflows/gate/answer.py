"""A comparison's verdict, in one or two plain sentences."""

from __future__ import annotations

import math
from collections.abc import Sequence

from llm_bench.analysis.comparison.ratio import Verdict
from llm_bench.analysis.comparison.verdict import Judgement
from llm_bench.analysis.results.outputs import all_of, with_batching
from llm_bench.records import Better, Point
from llm_bench.reporting import phrases
from llm_bench.reporting.numbers import NEGLIGIBLE, percent
from llm_bench.workflows.gate.comparison import Comparison


def gate_answer(comparison: Comparison) -> list[str]:
    if not comparison.judgements:
        return []
    of_outputs = [each.agreement is not None for each in comparison.judgements]
    outputs, speed = comparison.only(of_outputs), comparison.only([not each for each in of_outputs])
    parts = [part for part in (speed, outputs) if part.judgements]
    parts.sort(key=lambda part: list(Verdict).index(Verdict(part.verdict)))
    answer = [phrases.sentence(_of_outputs(part) if part is outputs else _of_speed(part)) for part in parts]
    if speed.judgements and any(results.host_was_busy for results in comparison.experiments):
        answer.append(phrases.BUSY_HOST)
    return answer


def _of_speed(comparison: Comparison) -> str:
    if comparison.verdict == Verdict.REGRESSION:
        return _regression(comparison.judgements)
    return _pass(comparison.judgements) if comparison.verdict == Verdict.PASS else _inconclusive(comparison)


def _of_outputs(comparison: Comparison) -> str:
    deciding = [each for each in comparison.judgements if each.row.verdict == comparison.verdict]
    if comparison.verdict == Verdict.INCONCLUSIVE:
        candidate, base = _names_of(deciding[0])
        why = deciding[0].obstacles[0].rstrip(".")
        return f"whether {candidate} gives the same outputs as {base} is not known ({why})"
    totals = [(each.agreement, each) for each in deciding if each.agreement]
    total, worst = min(totals, key=lambda item: item[0].share)
    if total.first is None:
        candidate, base = _names(deciding)
        compared = sum(each.compared for each, _ in totals)
        return f"{candidate} gave the same output as {base} for {all_of(compared)} that could be compared"
    candidate, base = _names_of(worst)
    side = "within" if comparison.verdict == Verdict.PASS else "beyond"
    return with_batching(
        f"{candidate} gave the same output as {base} for {total.agreed:,} of {total.compared:,} requests, which is "
        f"{side} the tolerance of {worst.row.tolerance * 100:g}%.",
        total.agreed,
    )


def _names(judgements: Sequence[Judgement]) -> tuple[str, str]:
    names = {_names_of(judgement) for judgement in judgements}
    return names.pop() if len(names) == 1 else ("the candidate", "the base")


def _difference(judgement: Judgement, among: Sequence[Judgement]) -> str:
    candidate, base = _names_of(judgement)
    return f"{candidate} is {_direction(judgement)} than {base}, with {_change(judgement, among)}"


def _regression(judgements: Sequence[Judgement]) -> str:
    regressions = [each for each in judgements if each.row.verdict == Verdict.REGRESSION]
    if failing := [each for each in regressions if each.outcomes]:
        worst = max(failing, key=lambda each: each.row.candidate - each.row.base)
        candidate, base = _names_of(worst)
        shares = f"{percent(worst.row.candidate)} against {percent(worst.row.base)}"
        return f"{candidate} fails more requests than {base}: {shares} at {worst.row.point}".removesuffix(" at ")
    worst = max(regressions, key=lambda each: abs(math.log(each.row.ratio)))
    return f"{_difference(worst, judgements)}, which is beyond the tolerance of {worst.row.tolerance * 100:g}%"


def _remedy(comparison: Comparison, more_launches: int) -> str:
    """A gate cannot add to its launches, so it needs a budget for all of them."""
    results = comparison.experiments[0] if comparison.experiments else None
    if results is None or results.gate is None:
        return phrases.more_launches(more_launches)
    records = results.records.values()
    done = len({record.keys.repeat for record in records})
    took_s = max(record.ended_at or 0 for record in records) - min(record.started_at for record in records)
    budget_s = 10 * math.ceil(1.2 * took_s * (done + more_launches) / done / 10)
    return f"a gate of about {done + more_launches} launches a side (--budget-s {budget_s}) would settle it"


def _pass(judgements: Sequence[Judgement]) -> str:
    candidate, base = _names(judgements)
    with_ratio = [each for each in judgements if each.estimate]
    if any(each.outcomes for each in judgements):
        return f"{candidate} passes against {base}, but some requests failed, and the latencies describe only the rest"
    if not with_ratio:
        return f"{candidate} is the same as {base} in every gated figure"
    slowdown = max(each.row.largest_slowdown for each in with_ratio)
    if losses := [each for each in with_ratio if each.row.least_slowdown > NEGLIGIBLE]:
        worst = max(losses, key=lambda each: each.row.least_slowdown)
        return f"{_difference(worst, judgements)}, which is within the tolerance of {worst.row.tolerance * 100:g}%"
    if all(_furthest_from_equal([each]) <= each.row.tolerance for each in with_ratio):
        reach = phrases.bound(_furthest_from_equal(with_ratio))
        return f"{candidate} is the same as {base} within {reach} in every gated figure"
    limit = f"no gated figure is worse by over {phrases.bound(slowdown)}" if slowdown > 0 else "no figure is worse"
    # Among many figures some look better by chance, so only a gain beyond the tolerance is called one.
    gains = [each for each in with_ratio if each.row.largest_slowdown < -each.row.tolerance]
    if not gains:
        return f"{candidate} passes against {base}: {limit}"
    best = min(gains, key=lambda each: each.row.largest_slowdown)
    return f"{_difference(best, judgements)}, and {limit}"


def _inconclusive(comparison: Comparison) -> str:
    judgements = comparison.judgements
    unsettled = [each for each in judgements if each.row.verdict == Verdict.INCONCLUSIVE]
    candidate, base = _names(unsettled)
    question = f"whether {candidate} is slower than {base} is not known"
    if failing := [each for each in unsettled if each.outcomes and each.is_open]:
        return f"whether {candidate} fails more requests than {base} is not known yet: {failing[0].row.reason}"
    if blocked := [each for each in unsettled if not each.is_open]:
        first = blocked[0]
        about = f"{_metric_name(first)}: " if first.figure and first.pair and not first.pair.obstacles else ""
        return f"{question} ({about}{(first.obstacles or [first.row.reason])[0].rstrip('.')})"
    if any(each.row.sits_on_tolerance for each in unsettled):
        remedy = "a figure sits on the tolerance, so only another tolerance would settle it"
    elif any(each.row.more_launches is None for each in unsettled):
        remedy = "the noise is too large to say how many more launches would settle it"
    else:
        remedy = _remedy(comparison, max(each.row.more_launches or 0 for each in unsettled))
    if any(math.isnan(each.row.ci_low) for each in unsettled):
        return f"{question} yet, since one launch shows nothing of the noise; {remedy}"
    slowdown = phrases.bound(max(each.row.largest_slowdown for each in judgements if each.estimate))
    worst = max(unsettled, key=lambda each: each.row.least_slowdown)
    if worst.row.least_slowdown > NEGLIGIBLE:
        beyond = f"whether that is beyond the tolerance of {worst.row.tolerance * 100:g}% is not known yet"
        return f"{_difference(worst, judgements)}; there is no slowdown over {slowdown}, but {beyond}; {remedy}"
    return f"{question} yet, but there is no slowdown over {slowdown}; {remedy}"


def _furthest_from_equal(judgements: Sequence[Judgement]) -> float:
    """How large a difference their intervals allow, in either direction."""
    return max(max(each.row.ci_high - 1, 1 - each.row.ci_low) for each in judgements)


def _is_worse(judgement: Judgement) -> bool:
    return (judgement.row.ratio < 1) == (judgement.row.better == Better.HIGHER)


def _direction(judgement: Judgement) -> str:
    return phrases.word_for(judgement.row.unit, _is_worse(judgement))


def case_names(judgement: Judgement) -> tuple[str, str] | None:
    """Of the candidate and the base, if they have two. Cases of one experiment are named by what differs."""
    pair = judgement.pair
    if not (pair and pair.base and pair.candidate):
        return None
    in_one_experiment = pair.base.results is pair.candidate.results
    candidate, base = (
        case.results.names[case.record.variant_id].label if in_one_experiment else case.record.label
        for case in (pair.candidate, pair.base)
    )
    return (candidate, base) if candidate != base else None


def _names_of(judgement: Judgement) -> tuple[str, str]:
    """Of the candidate and the base, for a sentence."""
    return case_names(judgement) or ("the candidate", "the base")


def _metric_name(judgement: Judgement) -> str:
    row = judgement.row
    return f"{row.metric}" if row.stat == "value" else f"{row.metric} {row.stat}"


def _change(judgement: Judgement, among: Sequence[Judgement]) -> str:
    """Such as "ttft p50 12% higher at batch_size=4 (95% interval 9.1% to 15%)", for an interval that leaves out 1."""
    row = judgement.row
    assert judgement.figure
    points = [other.figure.key.point for other in among if other.figure]
    own = judgement.figure.key.point
    telling = Point({name: value for name, value in own.items() if any(point.get(name) != value for point in points)})
    return f"{_metric_name(judgement)} {phrases.change(row.ratio, row.ci_low, row.ci_high, telling.name)}"
