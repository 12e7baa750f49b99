"""The verdict on one figure of one pair of cases: a pass, a regression, or inconclusive.

That on `output_agreement` is a count of the requests that were sent, so it has no interval.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from llm_bench.analysis.comparison.difference import ONE_LOOK, ConfidenceLevel, Difference
from llm_bench.analysis.comparison.ratio import MOST_LAUNCHES, Estimate, Ratio
from llm_bench.analysis.comparison.rules import FAILURE_MARGIN, Kind, Obstacle, Pair, Side
from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.outputs import OTHER_FORMS, Agreement, Total, agreements_between
from llm_bench.analysis.results.work import Work
from llm_bench.records import Point
from llm_bench.records.words import counted
from llm_bench.store.run_record import Damaged

TAIL_TOLERANCE = 0.25
_SUSPECT = 0.05  # the chance of such evidence, below which it is worth another look
_ONLY_ABOUT_SPEED = ("no_max_rate", "shared_device", "unplanned_cache_hits")


class Verdict(StrEnum):
    """From the worst to the best."""

    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"

    @classmethod
    def worst(cls, verdicts: Sequence[Verdict]) -> Verdict:
        return next((verdict for verdict in cls if verdict in verdicts), cls.INCONCLUSIVE)


@dataclass(frozen=True)
class Rule:
    """How one of a comparison's `tests` figures is judged."""

    higher_is_better: bool
    tolerance: float
    tests: int
    level: ConfidenceLevel = ONE_LOOK

    def loss(self, ratio: float) -> float:
        """The share by which the candidate is worse."""
        return 1 - ratio if self.higher_is_better else ratio - 1

    def losses(self, ratio: Ratio, tail: float) -> tuple[float, float]:
        """The least and the largest that its interval allows."""
        low, high = map(self.loss, ratio.interval(tail))
        return (high, low) if self.higher_is_better else (low, high)

    def verdict(self, ratio: Ratio) -> Verdict:
        """A pass if the interval is within the tolerance, and a regression if it is beyond it.

        A regression must also differ from no change over all `tests` (Bonferroni), which bounds false alarms.
        A pass needs no such allowance, since the gate passes only if every test does.
        """
        least, largest = self.losses(ratio, self.level.tail)
        if largest <= self.tolerance:
            return Verdict.PASS
        is_real = least > self.tolerance and self.losses(ratio, self.level.false_alarms / self.tests)[0] > 0
        return Verdict.REGRESSION if is_real else Verdict.INCONCLUSIVE

    def more_launches(self, ratio: Ratio) -> int | None:
        """About how many more per side would settle it. None if it would take over a thousand."""
        if ratio.launches < 2:
            return 4  # nothing is known of the noise yet
        if not self.level.tail or ratio.is_forecast:
            return None
        for total in range(ratio.launches + 1, MOST_LAUNCHES):
            if self.verdict(ratio.with_launches(total)) != Verdict.INCONCLUSIVE:
                return total - ratio.launches
        return None


@dataclass
class Judgement:
    """On one figure. Without `obstacles`, it has a `ratio`."""

    verdict: Verdict
    obstacles: Sequence[Obstacle] = ()
    ratio: Ratio | None = None
    interval: tuple[float, float] = (math.nan, math.nan)
    losses: tuple[float, float] = (math.nan, math.nan)  # the least and the largest share by which it may be worse
    more_launches: int | None = None
    estimate: Estimate | None = field(default=None, repr=False)
    is_open: bool = False  # more launches could change it
    loss: float = math.nan  # the share by which it seems to be worse


def judge(
    difference: Difference, tolerance: float, tests: int, level: ConfidenceLevel, is_tail: bool = False
) -> Judgement:
    """`tests` counts the figures that share the comparison's chance of a false alarm.

    A tail is noisy, so it passes unless it is shown to be beyond its tolerance. While it seems to be, it stays open.
    """
    estimate = difference.estimate
    if estimate is None:
        is_open = all(obstacle.may_be_chance for obstacle in difference.obstacles)
        return Judgement(Verdict.INCONCLUSIVE, difference.obstacles, is_open=is_open)
    rule, ratio = Rule(difference.higher_is_better, tolerance, tests, level), estimate.ratio
    # The rounds cannot pass a candidate whose totals are beyond the tolerance, as rare long stalls would make them.
    if rule.verdict(ratio) == Verdict.PASS and rule.loss(estimate.of_totals.value) > tolerance:
        ratio = estimate.of_totals
    verdict = rule.verdict(ratio)
    is_open = verdict == Verdict.INCONCLUSIVE
    if is_tail and is_open:
        is_open = rule.loss(ratio.value) > tolerance and rule.losses(ratio, _SUSPECT)[0] > 0
        verdict = verdict if rule.losses(ratio, ONE_LOOK.tail)[0] > tolerance else Verdict.PASS
    favoured = {Verdict.PASS: Side.CANDIDATE, Verdict.REGRESSION: Side.BASE}.get(verdict)
    doubts = difference.against(favoured) if favoured else []
    if is_tail and verdict == Verdict.PASS:  # a few failures only make it uncertain, and have a verdict of their own
        doubts = [each for each in doubts if each.kind != Kind.FAILURES]
    if doubts:
        return Judgement(Verdict.INCONCLUSIVE, doubts)
    more = rule.more_launches(ratio) if verdict == Verdict.INCONCLUSIVE else None
    interval, losses = ratio.interval(level.tail), rule.losses(ratio, level.tail)
    return Judgement(verdict, (), ratio, interval, losses, more, estimate, is_open, rule.loss(ratio.value))


class FailedWork(NamedTuple):
    """The work of each side's launches at a point where requests failed. Other figures describe only the rest."""

    point: Point
    base: list[Work]
    candidate: list[Work]

    @classmethod
    def of(cls, pair: Pair) -> Iterator[FailedWork]:
        if pair.base and pair.candidate:
            for point, base in pair.base.work.items():
                candidate = pair.candidate.work.get(point)
                if candidate and any(work.failed for work in (*base, *candidate)):
                    yield cls(point, base, candidate)

    @property
    def shares(self) -> tuple[float, float]:
        return Work.total(self.base).failed_share, Work.total(self.candidate).failed_share

    def verdict(self, chance: float) -> Verdict:
        """A regression if the candidate fails more than it would but for this `chance`, and in most of its launches.

        Failures come in bursts, so many of them in one launch may be no fault of the candidate.
        """
        from scipy.stats import fisher_exact  # slow to import, and seldom needed

        base, candidate = (statistics.median(work.failed_share for work in side) for side in self[1:])
        table = [[work.failed, work.served] for work in (Work.total(self.candidate), Work.total(self.base))]
        by_chance = float(fisher_exact(table, alternative="greater").pvalue) if candidate > base else 1.0
        if by_chance < chance:
            return Verdict.REGRESSION
        base_share, candidate_share = self.shares
        is_suspect = by_chance < _SUSPECT or (candidate > 0 and not base_share)
        return Verdict.INCONCLUSIVE if is_suspect or candidate_share > base_share + FAILURE_MARGIN else Verdict.PASS


class JudgedOutputs(NamedTuple):
    point: Point
    total: Total
    launches: int
    judgement: Judgement


def judge_agreement(pair: Pair, tolerance: float) -> Iterator[JudgedOutputs]:
    """Requests are matched by their contents, so no difference between the set-ups stands in the way."""
    by_point: dict[Point, list[Agreement]] = defaultdict(list)
    why_none = "the two have no request in common that both stored a hash of"
    if pair.base and pair.candidate:
        why_none = _why_no_hashes(pair.base) or _why_no_hashes(pair.candidate) or why_none
        base, candidate = ([each.outputs for each in case.launches if each.outputs] for case in pair.cases)
        try:
            for found in agreements_between(base, candidate):
                by_point[found.point].append(found)
        except Damaged as damage:
            by_point, why_none = {}, str(damage)
    faults = [
        each
        for each in pair.obstacles
        if each.kind in (Kind.MISSING, Kind.INVALID, Kind.COPY) and each.check not in _ONLY_ABOUT_SPEED
    ]
    for point, parts in by_point.items() or [(Point(), [])]:
        total = Total.of(parts) if parts else Total(why_none)
        yield JudgedOutputs(point, total, len(parts), _judged(total, faults, tolerance))


def _why_no_hashes(case: Case) -> str:
    if case.record.embeds:
        return "embeddings are not compared"
    is_baseline = any(each.figures and not each.outputs for each in case.launches)
    return "a baseline file holds no outputs. Give its folder." if is_baseline else ""


def _judged(total: Total, faults: list[Obstacle], tolerance: float) -> Judgement:
    why_not = total.why_unknown
    if not (faults or why_not):
        if _is_beyond(
            total.compared - total.agreed, total.expected if total.why_too_few else total.compared, tolerance
        ):
            return Judgement(Verdict.REGRESSION)
        why_not = _why_no_pass(total, tolerance)
    obstacles = [*faults, *([Obstacle(Kind.UNKNOWN, why_not)] if why_not else [])]
    return Judgement(Verdict.INCONCLUSIVE, obstacles) if obstacles else Judgement(Verdict.PASS)


def _is_beyond(count: int, among: int, tolerance: float) -> bool:
    return count > tolerance * among + 1e-9


def _why_no_pass(total: Total, tolerance: float) -> str:
    if total.failed > FAILURE_MARGIN * total.compared:
        return f"{counted(total.failed, 'request')} that the base served failed, and left no output"
    served = total.compared + total.unlike
    if total.unlike and _is_beyond(served - total.agreed, served, tolerance):
        return f"for {counted(total.unlike, 'request')}, {OTHER_FORMS}"
    return total.why_too_few
