"""What a setting's launches measured: the figure that is sought, those that have limits, and why it has none."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from llm_bench.analysis.comparison.difference import Difference, compare
from llm_bench.analysis.comparison.rules import Kind, Obstacle, Pair, Side
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import WHOLE, Figure
from llm_bench.analysis.results.cell import Case, Cell
from llm_bench.analysis.results.launch import FigureKey, LaunchResult
from llm_bench.analysis.results.outputs import Total, agreements_between
from llm_bench.analysis.results.probes import SOUGHT
from llm_bench.analysis.results.work import Work
from llm_bench.records import Metric, Point, Pooling, Selector
from llm_bench.records.findings import OUTSIDE_CALIBRATION, SHARED_DEVICE
from llm_bench.store.run_record import Damaged, RunRecord, RunStatus
from llm_bench.workflows.tune.state import Goal, Limit

_LEAST = 1e-12  # stands for 0, which has no logarithm
_AGREEMENT = catalog.OUTPUT_AGREEMENT


class Status(StrEnum):
    OK = "ok"
    OVER_LIMIT = "over_limit"
    FAILED = "failed"  # its launch did, or it did less of the work than another setting
    REFUSED = "refused"  # its config is invalid
    UNKNOWN = "unknown"  # it ran, and lacks a figure that the search needs
    NOT_COMPARABLE = "not_comparable"  # as on other hardware than the rest
    UNFINISHED = "unfinished"


def pooled_as(metric: Metric) -> str:
    """In a geometric mean, a gain of 10% counts the same at every point. A count or a share may well be 0."""
    if metric.pooling == Pooling.PEAK:
        return "highest"
    return "mean" if metric.unit in ("count", "share") else "geometric mean"


def over_points(metric: Metric, values: Sequence[float]) -> float:
    if pooled_as(metric) != "geometric mean":
        return max(values) if metric.pooling == Pooling.PEAK else statistics.fmean(values)
    return statistics.geometric_mean(values) if min(values) > 0 else 0.0


@dataclass(eq=False)
class Score:
    """Of the one launch that a setting gets in the search, or of its fresh launches."""

    run_id: str
    goal: Goal
    status: Status
    why: str = ""  # of any status but OK
    case: Case | None = None
    cause: str = ""  # `why`, without what differs from launch to launch

    @property
    def record(self) -> RunRecord | None:
        return self.case.record if self.case else None

    @property
    def is_measured(self) -> bool:
        return self.status in (Status.OK, Status.OVER_LIMIT)

    @property
    def has_figures(self) -> bool:
        return self.is_measured or self.status == Status.NOT_COMPARABLE

    def at_points(self, selector: Selector) -> list[Cell]:
        """A figure of the engine's start counts only if no load has it."""
        keys = self.case.keys_of(selector) if self.case else []
        if self.case and selector.stat == "p99" and selector != self.goal.selector:  # a limit
            keys = [key._replace(stat="max") if self.case.lacks_p99(key) else key for key in keys]
        cells = (self.case and self.case.cell(key) for key in [key for key in keys if key.point] or keys)
        return [cell for cell in cells if cell]

    def figure(self, selector: Selector, limit: Limit | None = None) -> Cell | None:
        """Over all its points, or with `limit` at each launch's worst. None unless it is known at every point."""
        cells = self.at_points(selector)
        if not cells or not all(self.case and len(cell.values) == len(self.case.launches) for cell in cells):
            return None
        if len(cells) == 1:
            return cells[0]
        launches = []
        for own in zip(*(cell.known for cell in cells), strict=True):
            values = [each.value or 0.0 for each in own]
            value = max(values, key=limit.excess) if limit else over_points(cells[0].metric, values)
            bound = (
                over_points(cells[0].metric, [each.bound or 0.0 for each in own])
                if own[0].bound and not limit
                else None
            )
            work = Work.total(each.work for each in own)
            launches.append(own[0]._replace(value=value, bound=bound, work=work, interleaving=None))
        return Cell(cells[0].key._replace(point=Point()), launches)

    def known(self, selector: Selector, limit: Limit | None = None) -> Cell:
        """For a selector of the goal, if it `has_figures`."""
        cell = self.figure(selector, limit)
        assert cell
        return cell

    def value_of(self, selector: Selector, limit: Limit | None = None) -> float:
        return self.known(selector, limit).value or 0.0

    @cached_property
    def value(self) -> float:
        return self.value_of(self.goal.selector)

    @property
    def merit(self) -> float:
        """The logarithm of its value, so signed that higher is better."""
        return math.log(max(self.value, _LEAST)) * (1 if self.goal.maximize else -1)

    @property
    def excess(self) -> tuple[float, ...]:
        return tuple(limit.excess(self.value_of(limit.selector, limit)) for limit in self.goal.limits)

    @property
    def passed_rate(self) -> float:
        """The highest of its capacity probes."""
        launches = self.case.launches if self.case else []
        probes = (point for launch in launches for point in _passed_probes(launch))
        return max((point.load for point in probes if point.load_name == "rate"), default=0.0)

    def without_result(self, status: Status, why: str, cause: str = "") -> Score:
        return dataclasses.replace(self, status=status, why=why, cause=cause or why)


def score_of(run_id: str, launches: Sequence[LaunchResult | None], goal: Goal, start: Score | None) -> Score:
    """A launch is None if it cannot be read. `start` is the score of the starting settings, unless this is it."""
    score = Score(run_id, goal, Status.OK)
    present = [launch for launch in launches if launch]
    if present:
        score.case = Case(present[0].record.label, [_for_a_search(launch) for launch in present])
    ended = (RunStatus.OK, RunStatus.FAILED, RunStatus.UNSUPPORTED)
    if not score.case or len(present) < len(launches) or any(each.record.status not in ended for each in present):
        return score.without_result(Status.UNFINISHED, "the launch did not finish")
    if faults := [fault for launch in score.case.launches if (fault := _fault(launch))]:
        status, why, cause = faults[0]
        among = f"in {len(faults)} of {len(launches)} fresh launches, " if launches[1:] else ""
        return score.without_result(status, among + why, among + cause)
    if any(selector.metric == _AGREEMENT.name for selector in goal.selectors):
        _add_agreement(score.case, start.case if start else score.case)
    for selector in goal.selectors:
        if score.figure(selector) is None:
            why = next(
                (cell.note for cell in score.at_points(selector) if cell.note), "this config does not measure it"
            )
            return score.without_result(Status.UNKNOWN, f"{selector.metric} is unknown: {why}")
    broken = [str(limit) for limit, excess in zip(goal.limits, score.excess, strict=True) if excess > 0]
    return score.without_result(Status.OVER_LIMIT, f"it breaks {', '.join(broken)}") if broken else score


def _fault(launch: LaunchResult) -> tuple[Status, str, str] | None:
    record = launch.record
    if record.status != RunStatus.OK:
        return Status.REFUSED if record.bad_input else Status.FAILED, record.error or "", record.cause
    if outside := next((row for row in launch.checks if row.check == OUTSIDE_CALIBRATION.name), None):
        return Status.UNKNOWN, outside.detail, outside.detail
    return next(((Status.FAILED, row.detail, row.detail) for row in launch.checks if row.is_failure), None)


def _passed_probes(launch: LaunchResult) -> list[Point]:
    name = catalog.PROBE_PASSED.name
    return [
        key.point
        for key, own in launch.figures.items()
        if key.metric == name and key.point.is_probe and key.point.load_name and own.value
    ]


def _for_a_search(launch: LaunchResult) -> LaunchResult:
    """The result of a capacity search also gets the figures of its probe at `max_rate`."""
    at_max_rate = {}
    for probe in _passed_probes(launch):
        rate = launch.figures.get(FigureKey(probe.of_result, SOUGHT[probe.load_name].name, "value"))
        if rate and rate.value and probe.load == float(f"{rate.value:.4g}"):
            at_max_rate[probe.of_result] = probe
    own = {key: value for key, value in launch.figures.items() if key.part == WHOLE and key.metric != _AGREEMENT.name}
    borrowed = {
        key._replace(point=key.point.of_result): value
        for key, value in own.items()
        if key.point in at_max_rate.values()
    }
    # The settings of one batch may share a device, which the answer tells. The fresh launches run alone.
    checks = [row for row in launch.checks if launch.record.keys.repeat or row.check != SHARED_DEVICE.name]
    return dataclasses.replace(launch, figures=borrowed | own, checks=checks)


def _add_agreement(case: Case, start: Case | None) -> None:
    of_start = [launch.outputs for launch in start.launches if launch.outputs] if start else []
    for launch in case.launches:
        try:
            parts = list(agreements_between(of_start, [launch.outputs] if launch.outputs else []))
            total = Total.of(parts) if parts else Total("the starting settings gave no outputs")
        except Damaged as damage:
            total = Total(str(damage))
        why_unknown = total.why_unknown or total.why_too_few
        launch.add(Point(), [Figure(_AGREEMENT, note=why_unknown) if why_unknown else Figure(_AGREEMENT, total.share)])


def pair_of(base: Score, candidate: Score) -> Pair:
    return Pair(base.case, candidate.case, swept=True)


def differences(base: Score, candidate: Score, pair: Pair) -> list[Difference]:
    """At each point, in the goal's figures and in the throughput, which tells of the work whatever the goal is."""
    selectors = (*base.goal.selectors, Selector(catalog.OUTPUT_THROUGHPUT.name))
    return [
        compare(old, new, pair)
        for selector in selectors
        if selector.metric != _AGREEMENT.name
        for old, new in zip(base.at_points(selector), candidate.at_points(selector), strict=False)
    ]


def _did_less(base: Score, candidate: Score, pair: Pair) -> dict[Side, Obstacle]:
    return {side: why for each in differences(base, candidate, pair) for side, why in each.did_less.items()}


def held_to_one_work(scores: Sequence[Score]) -> list[Score]:
    """Doing less must not be a way to win, so each is held against the one that did the most. The first is the start.

    The length of the start's replies stands, since those of other settings may be longer by chance.
    """
    measured = [score for score in scores if score.is_measured]
    if not measured:
        return list(scores)
    most = measured[0]
    for other in measured[1:]:
        less = _did_less(most, other, pair_of(most, other))
        if less.keys() == {Side.BASE} and not (most is scores[0] and less[Side.BASE].kind == Kind.REPLIES):
            most = other
    name = "the start" if most is scores[0] else most.case.label if most.case else ""

    def held(score: Score) -> Score:
        pair = pair_of(most, score)
        if why := _did_less(most, score, pair).get(Side.CANDIDATE):
            return score.without_result(Status.FAILED, why.told(name, "this setting"))
        unlike = [each for each in pair.obstacles if not each.kind.is_less_work]
        return score.without_result(Status.NOT_COMPARABLE, unlike[0].told(name, "this setting")) if unlike else score

    return [held(score) if score.is_measured and score is not most else score for score in scores]


def best_of(scores: Sequence[Score]) -> Score | None:
    """Of equals, the first."""
    return max((score for score in scores if score.status == Status.OK), key=lambda score: score.merit, default=None)
