"""The sentence that follows a real difference, and gives its cause. Each pair of figures has the candidate's first."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from llm_bench.analysis.comparison.causes import CaseSteps, Culprit, Diagnosis, SameShapes
from llm_bench.reporting.numbers import percent, show
from llm_bench.store.step_summary import GAP, IN_MODEL, QUEUED

_NAMES = {
    Culprit.FRONT_END: "time in the front end",
    Culprit.QUEUEING: "time in the queue",
    Culprit.BATCHING: "from steps of other shapes",
    Culprit.MODEL: "from the model's speed",
    Culprit.BETWEEN_STEPS: "from the gaps between steps",
    Culprit.PREEMPTION: "from preemption",
    Culprit.CACHE: "from the prefix cache",
}
_BUDGET = "max_num_batched_tokens"
_NOTABLE = 0.15  # of a difference


def lack_of_steps(diagnoses: Iterable[Diagnosis | None]) -> list[str]:
    """A remark beside the table, and no sentence of the answer, since it holds for every comparison of a backend."""
    is_lacking = any(each and not each.has_steps for each in diagnoses)
    return ["No cause is given, since no steps were recorded."] if is_lacking else []


def cause_sentence(diagnosis: Diagnosis | None, subject: str = "that") -> list[str]:
    if diagnosis is None or not diagnosis.has_steps:
        return []
    if diagnosis.why_unknown:
        return [f"The cause of {subject} is not known, since {diagnosis.why_unknown}."]
    culprit, shares = diagnosis.culprit, diagnosis.shares
    if culprit is None:
        total = sum(share for share in shares.values() if share > 0)
        largest = sorted((each for each in shares if shares[each] > _NOTABLE * total), key=lambda each: -shares[each])
        seen = " and ".join(f"{_share(shares[each] / total)} {_NAMES[each]}" for each in largest[:2])
        return [f"The evidence on the cause of {subject} is mixed{f', with {seen}' if largest[1:] else ''}."]
    if not shares:
        return [f"{subject[0].upper()}{subject[1:]} seems to be {_NAMES[culprit]}: {_evidence(diagnosis)}."]
    return [f"{_share(shares[culprit])} of {subject} is {_NAMES[culprit]}: {_evidence(diagnosis)}."]


def _share(share: float) -> str:
    """One cause can add more than the whole, where another saves time."""
    return "All" if share > 0.975 else f"{round(share * 20) * 5}%"


def _evidence(diagnosis: Diagnosis) -> str:
    slower, faster, stretch = diagnosis.slower, diagnosis.faster, diagnosis.stretch
    assert slower and faster
    sides = [slower, faster]
    in_order = slice(None, None, 1 if diagnosis.is_candidate_slower else -1)

    def both(text: str, figure: Callable[[CaseSteps], str]) -> str:
        first, second = (figure(side) for side in sides[in_order])
        return f"{text.format(first)}, against {second}"

    def most(name: str) -> Callable[[CaseSteps], str]:
        return lambda side: f"{side.most(name):,.0f}"

    same, for_each = SameShapes.of(slower, faster), "for each token " if stretch.endswith("tpot") else ""
    match diagnosis.culprit:
        case Culprit.MODEL if slower.is_core_bound or faster.is_core_bound:
            longer = "longer" if diagnosis.is_candidate_slower else "less"
            return f"the core waited {longer} for steps of the same shape"
        case Culprit.MODEL:
            model_s = slower.core_s(stretch).sum(axis=0)[IN_MODEL] if stretch else same.slower_s[IN_MODEL]
            own_s, other_s = [model_s.sum(), model_s @ same.factors[IN_MODEL]][in_order]
            change = f"{percent(abs(own_s / other_s - 1))} {'longer' if own_s > other_s else 'less time'}"
            return f"steps of the same shape took {change}"
        case Culprit.BETWEEN_STEPS if slower.is_core_bound and not faster.is_core_bound:
            whose = "the core" if diagnosis.is_candidate_slower else "the other's core"
            return f"{whose} held the device up, with {show(same.slower_s[GAP] / same.steps, 's')} of work for a step"
        case Culprit.BETWEEN_STEPS:
            gaps_s = {id(slower): same.slower_s[GAP] / same.steps, id(faster): same.faster_s[GAP] / same.steps}
            return both("the core's own work added {} to a step", lambda side: show(gaps_s[id(side)], "s"))
        case Culprit.FRONT_END:
            return both(
                f"{{}} {for_each}passed outside the core", lambda side: show(max(0, side.front_end_s(stretch)), "s")
            )
        case Culprit.QUEUEING if diagnosis.is_at_limit:
            return both("at most {} requests ran at once", most("most_running"))
        case Culprit.QUEUEING:
            return both(
                "a request waited {} for its first step", lambda side: show(side.core_s(stretch)[QUEUED].sum(), "s")
            )
        case Culprit.BATCHING if diagnosis.is_at_limit and slower.setting(_BUDGET) != faster.setting(_BUDGET):
            return both("a step held at most {} tokens", most("most_tokens"))
        case Culprit.BATCHING:
            return both("the mean batch size was {}", lambda side: f"{side.mean('mean_requests'):.3g}")
        case Culprit.PREEMPTION:
            return both("a request was preempted {} times on average", lambda side: f"{side.mean('preemptions'):.2g}")
    return both("it held {} of the prompts' tokens", lambda side: f"{max(0, 1 - side.mean('computed')):.0%}")
