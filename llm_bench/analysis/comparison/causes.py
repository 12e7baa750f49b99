"""Why one case is slower than another, from where its requests spent the extra time. docs/steps.md has the method."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import numpy as np

from llm_bench.analysis.comparison.difference import Difference
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.steps import TAIL
from llm_bench.analysis.results.cell import Case, half_width, standard_error
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.records import Point
from llm_bench.records.metrics import percentile_of
from llm_bench.store import step_summary
from llm_bench.store.step_summary import DECODE_STEP, GAP, IN_MODEL, PREFILL_STEP, StepSummary
from llm_bench.store.stored import Array

_DOMINANT = 2 / 3  # of all that adds time
_DOUBT = 0.05  # the chance that a named cause adds no time at all
_LEAST_SHOWN = 0.4  # of a difference, that the steps must show
_LEAST_MATCHED = 0.1  # of the time of one kind of step, that must have its like on the other side
_NOTABLE = 0.2  # of a stretch, or of the steps
_MOST_KNOCK_ON = 4  # times the delay that sets it off, unless requests keep arriving
_SAME_SPEED, _SLOWER_SERVICE = 0.02, 0.04
_MORE_PREEMPTIONS = 0.02  # per request
_FULL_CACHE = 0.9
_NOTABLY_MORE = 1.05  # times as many blocks, computed tokens, or requests in a step
_MOST_FASTER = 1e3
# The stretch that explains each figure. A figure of a batch has one of its own name.
_STRETCHES = {
    catalog.TTFT: (catalog.TTFT,),
    catalog.PREFILL_LATENCY: (catalog.PREFILL_LATENCY,),
    catalog.PREFILL_THROUGHPUT: (catalog.PREFILL_LATENCY,),
    catalog.TPOT: (catalog.TPOT,),
    catalog.ITL: (catalog.TPOT,),
    catalog.DECODE_LATENCY: (catalog.DECODE_LATENCY,),
    catalog.DECODE_THROUGHPUT: (catalog.DECODE_LATENCY,),
    catalog.E2E_LATENCY: (catalog.E2E_LATENCY,),
    **dict.fromkeys(
        (
            catalog.OUTPUT_THROUGHPUT, catalog.STEADY_OUTPUT_THROUGHPUT, catalog.PROMPT_THROUGHPUT,
            catalog.REQUEST_THROUGHPUT, catalog.STEP_TIME, catalog.TIME_PER_TOKEN,
        ),
        (catalog.OUTPUT_THROUGHPUT, catalog.E2E_LATENCY),
    ),
}  # fmt: skip
_OF_THE_SLO = (catalog.SLO_ATTAINMENT, catalog.GOODPUT)


class Culprit(StrEnum):
    """The values of the column `cause`."""

    FRONT_END = "front_end"
    QUEUEING = "queueing"
    BATCHING = "batching"
    MODEL = "model"
    BETWEEN_STEPS = "between_steps"
    PREEMPTION = "preemption"
    CACHE = "cache"


# What is left, at equal pace, of the time that a request was queued, running and preempted.
_BY_PLACE = (Culprit.QUEUEING, Culprit.BATCHING, Culprit.PREEMPTION)


@dataclass
class CaseSteps:
    """The mean of some launches of a case, at one point."""

    case: Case
    summaries: Sequence[StepSummary]

    def mean(self, name: str) -> float:
        return float(np.mean([getattr(each, name) for each in self.summaries]))

    def most(self, name: str) -> float:
        return float(max(getattr(each, name) for each in self.summaries))

    def has(self, stretch: str) -> bool:
        return all(stretch in each.stretches for each in self.summaries)

    def front_end_s(self, stretch: str) -> float:
        return float(np.mean([each.stretches[stretch].front_end_s for each in self.summaries]))

    def core_s(self, stretch: str) -> Array:
        """By place, and by activity."""
        cells: Array = np.mean([each.stretches[stretch].core_s for each in self.summaries], axis=0)
        return cells.reshape(len(step_summary.PLACES), -1)

    def total_s(self, stretch: str) -> float:
        return self.front_end_s(stretch) + float(self.core_s(stretch).sum())

    def request_s(self, stretch: str) -> float:
        """A request's whole latency, in the unit of this stretch, which for TPOT is that of one token."""
        whole_s, tpot = self.total_s(catalog.E2E_LATENCY.name), catalog.TPOT.name
        if not stretch.endswith(tpot):
            return whole_s
        return whole_s * self.total_s(tpot) / max(whole_s - self.total_s(catalog.TTFT.name), 1e-9)

    @property
    def is_open_loop(self) -> bool:
        return self.summaries[0].is_open_loop

    @property
    def is_core_bound(self) -> bool:
        return self.mean("core_bound") > _NOTABLE

    @cached_property
    def shapes(self) -> dict[int, Array]:
        """The steps of each shape, and their time in the model and in gaps."""
        sums: dict[int, Array] = defaultdict(lambda: np.zeros(3))
        for shape in (shape for each in self.summaries for shape in each.shapes):
            sums[shape.shape] += shape.steps * np.array([1, shape.model_s, shape.gap_s])
        return {shape: own for shape, own in sums.items() if own[0]}

    def setting(self, name: str) -> float:
        value = self.case.record.setting(name)
        return value if isinstance(value, int | float) else math.nan


@dataclass
class SameShapes:
    """By activity, the time of the slower case's steps whose shape both have, and the same at the other's pace."""

    slower_s: Array
    faster_s: Array
    steps: float
    is_matched: Array  # whether enough of each activity is among them

    @classmethod
    def of(cls, slower: CaseSteps, faster: CaseSteps) -> SameShapes:
        every_s, slower_s, faster_s, steps = np.zeros(3), np.zeros(3), np.zeros(3), 0.0
        for shape, (count, *own_s) in slower.shapes.items():
            activities = [IN_MODEL[shape % 2], GAP]
            every_s[activities] += own_s
            if (other := faster.shapes.get(shape)) is not None:
                slower_s[activities] += own_s
                faster_s[activities] += other[1:] * count / other[0]
                steps += count
        return cls(slower_s, faster_s, steps, (slower_s > 0) & (slower_s >= _LEAST_MATCHED * every_s))

    @property
    def factors(self) -> Array:
        """By which each activity would shrink at the other's pace. One kind of step stands in for the other."""
        factors = np.ones(len(step_summary.ACTIVITIES))
        matched = np.flatnonzero(self.is_matched)
        factors[matched] = (self.faster_s[matched] / self.slower_s[matched]).clip(max=_MOST_FASTER)
        for kind, other in ((DECODE_STEP, PREFILL_STEP), (PREFILL_STEP, DECODE_STEP)):
            if not self.is_matched[kind]:
                factors[kind] = factors[other]
        return factors

    @property
    def losses(self) -> dict[Culprit, float]:
        """The shares of a busy core's time that a slower model and longer gaps take."""
        lost = (self.slower_s - self.faster_s) / max(self.slower_s.sum(), 1e-12)
        return {Culprit.MODEL: float(lost[IN_MODEL].sum()), Culprit.BETWEEN_STEPS: float(lost[GAP])}


def _limits(slower: CaseSteps, faster: CaseSteps) -> set[Culprit]:
    """What differs between the two in the work or in the scheduler's room, and took effect."""

    def holds_back(side: CaseSteps, other: CaseSteps, setting: str, peak: str) -> bool:
        return other.setting(setting) > side.setting(setting) and side.most(peak) >= side.setting(setting)

    seats, budget = ("max_num_seqs", "most_running"), ("max_num_batched_tokens", "most_tokens")
    has_less_cache = _NOTABLY_MORE * slower.setting("kv_cache_blocks") < faster.setting("kv_cache_blocks")
    is_cache_full = has_less_cache and slower.mean("most_kv_cache_usage") > _FULL_CACHE
    preempts = is_cache_full and slower.mean("preemptions") > faster.mean("preemptions") + _MORE_PREEMPTIONS
    has_larger_steps = holds_back(faster, slower, *seats) or holds_back(faster, slower, *budget)
    found = {
        Culprit.QUEUEING: holds_back(slower, faster, *seats) or (is_cache_full and not preempts),
        Culprit.BATCHING: holds_back(slower, faster, *budget) or has_larger_steps,
        Culprit.PREEMPTION: preempts,
        Culprit.CACHE: slower.mean("computed") > _NOTABLY_MORE * faster.mean("computed"),
    }
    return {culprit for culprit, is_found in found.items() if is_found}


def _added_s(slower: CaseSteps, faster: CaseSteps, stretch: str, limits: set[Culprit]) -> dict[Culprit, float]:
    """The time that each cause adds. Together they add the whole difference."""
    same, core_s = SameShapes.of(slower, faster), slower.core_s(stretch)
    at_pace_s = core_s * same.factors
    lost_s = (core_s - at_pace_s).sum(axis=0)
    model_s, gaps_s = lost_s[IN_MODEL].sum(), lost_s[GAP]
    # While the core holds the device up, the model's time is hidden, as the core's is at other times.
    if slower.is_core_bound and model_s < 0:
        model_s, gaps_s = 0.0, gaps_s + model_s
    if faster.is_core_bound and gaps_s < 0:
        model_s, gaps_s = model_s + gaps_s, 0.0
    added = dict(zip(_BY_PLACE, (at_pace_s - faster.core_s(stretch)).sum(axis=1), strict=True))
    added |= {Culprit.MODEL: model_s, Culprit.BETWEEN_STEPS: gaps_s, Culprit.CACHE: 0.0}
    added[Culprit.FRONT_END] = slower.front_end_s(stretch) - faster.front_end_s(stretch)
    roots, most_s = _roots(slower, same, stretch, limits)
    if roots and (rest_s := sum(added[each] for each in _BY_PLACE)) > 0:
        moved_s = min(rest_s, most_s)
        for culprit in _BY_PLACE:
            added[culprit] *= 1 - moved_s / rest_s
        for culprit, weight in roots.items():
            added[culprit] += moved_s * weight / sum(roots.values())
    return {culprit: float(seconds) for culprit, seconds in added.items()}


def _roots(
    slower: CaseSteps, same: SameShapes, stretch: str, limits: set[Culprit]
) -> tuple[dict[Culprit, float], float]:
    """What has brought about the time that the causes of `_BY_PLACE` add, with weights, and the most that it can have.

    In an open loop, requests keep arriving, so the queue that one cause brings about has no bound.
    """
    loss = sum(same.losses.values())
    is_slower = loss > _SLOWER_SERVICE
    is_unbounded = slower.is_open_loop and len(limits) + is_slower == 1
    if Culprit.CACHE in limits:
        return {Culprit.CACHE: 1}, math.inf if is_unbounded else slower.core_s(stretch)[:, PREFILL_STEP].sum()
    if limits in ({Culprit.BATCHING}, {Culprit.PREEMPTION}):
        return dict.fromkeys(limits, 1), math.inf
    if is_slower and not limits:
        losses = {culprit: own for culprit, own in same.losses.items() if own > 0}
        return losses, math.inf if is_unbounded else loss * slower.request_s(stretch)
    return {}, 0.0


@dataclass
class Diagnosis:
    """With no `culprit`, the evidence is mixed, or `why_unknown` says why there is none."""

    culprit: Culprit | None = None
    shares: dict[Culprit, float] = field(default_factory=dict)  # of the difference. A search has none.
    why_unknown: str = ""
    has_steps: bool = True  # on either side
    slower: CaseSteps | None = None
    faster: CaseSteps | None = None
    stretch: str = ""
    is_candidate_slower: bool = True
    is_at_limit: bool = False  # the culprit is a limit that differs between the two


def diagnose(difference: Difference, base: Case, candidate: Case) -> Diagnosis | None:
    """For a difference that is real. None for a figure that steps say nothing about, such as memory."""
    metric, key = difference.base.metric, difference.base.key
    if not (metric in _STRETCHES or metric in _OF_THE_SLO or metric.bounded_by):
        return None
    cases = (candidate, base) if difference.gain < 0 else (base, candidate)
    by_repeat = [_summaries(case, key.point) for case in cases]
    if not any(by_repeat):
        return Diagnosis(has_steps=False)
    if min(map(len, by_repeat)) < 2:
        return Diagnosis(why_unknown="one side has too few launches whose steps were recorded")
    slower, faster = (CaseSteps(case, list(own.values())) for case, own in zip(cases, by_repeat, strict=True))
    found = Diagnosis(slower=slower, faster=faster, is_candidate_slower=difference.gain < 0)
    limits, size = _limits(slower, faster), abs(difference.gain)
    if metric.bounded_by:
        launches = (CaseSteps(slower.case, [each]) for each in slower.summaries)
        seen = {_of_capacity(side, faster, limits, size) for side in (slower, *launches)}
        found.culprit = seen.pop() if len(seen) == 1 else None
    elif stretch := _stretch(key, difference, slower, faster):
        found.stretch, total_s = stretch, slower.total_s(stretch)
        is_shown = total_s > faster.total_s(stretch) * math.exp(0 if metric in _OF_THE_SLO else _LEAST_SHOWN * size)
        if not is_shown:
            return Diagnosis(why_unknown="little of it shows in the requests' mean times")
        added = _added_s(slower, faster, stretch, limits)
        found.shares = {culprit: seconds / sum(added.values()) for culprit, seconds in added.items()}
        first = max(added, key=added.__getitem__)
        is_paired = difference.may_pair and list(by_repeat[0]) == list(by_repeat[1])
        if (
            added[first] >= _DOMINANT * sum(seconds for seconds in added.values() if seconds > 0)
            and _is_beyond_noise(slower, faster, stretch, limits, first, is_paired)
            and not _may_mislead(slower, faster, stretch, first, added[first], first in limits)
        ):
            found.culprit = first
    else:
        return None
    found.is_at_limit = found.culprit in limits
    return found


def _summaries(case: Case, point: Point) -> dict[int, StepSummary]:
    """By the `repeat` of their launches."""
    found = {launch.record.keys.repeat: launch.steps[point] for launch in case.launches if point in launch.steps}
    return dict(sorted(found.items()))


def _stretch(key: FigureKey, difference: Difference, slower: CaseSteps, faster: CaseSteps) -> str:
    """For an SLO, that of its latencies whose tail has grown the most."""
    metric = difference.base.metric
    if metric in _OF_THE_SLO:
        names = [TAIL + name for name, limit in slower.case.record.slo_limits.items() if limit]
        names = [name for name in names if slower.has(name) and faster.has(name) and faster.total_s(name) > 0]
        return max(names, key=lambda name: slower.total_s(name) / faster.total_s(name), default="")
    is_tail = key.stat == "max" or (percentile_of(key.stat) or 0) >= 90
    names = [(TAIL if is_tail else "") + each.name for each in _STRETCHES[metric]]
    return next((name for name in names if slower.has(name) and faster.has(name)), "")


def _is_beyond_noise(
    slower: CaseSteps, faster: CaseSteps, stretch: str, limits: set[Culprit], culprit: Culprit, is_paired: bool
) -> bool:
    """Whether the launches agree that this cause adds time."""

    def share(slow: CaseSteps, fast: CaseSteps) -> float:
        return _added_s(slow, fast, stretch, limits)[culprit] / max(slow.total_s(stretch), fast.total_s(stretch), 1e-9)

    slow, fast = ([CaseSteps(side.case, [each]) for each in side.summaries] for side in (slower, faster))
    if is_paired:
        groups = [list(map(share, slow, fast))]
    else:
        groups = [[share(each, faster) for each in slow], [share(slower, each) for each in fast]]
    error = math.hypot(*map(standard_error, groups))
    return bool(np.mean(groups[0]) > half_width(error, min(len(slow), len(fast)) - 1, _DOUBT))


def _may_mislead(
    slower: CaseSteps, faster: CaseSteps, stretch: str, culprit: Culprit, added_s: float, is_at_limit: bool
) -> bool:
    """Whether what looks like this cause could as well follow from slower steps, or from something else."""
    same, by_activity_s = SameShapes.of(slower, faster), slower.core_s(stretch).sum(axis=0)
    if is_at_limit:
        return slower.is_open_loop and sum(same.losses.values()) > _SLOWER_SERVICE
    if culprit not in _BY_PLACE:
        return False
    smaller, larger = sorted(side.mean("mean_requests") for side in (slower, faster))
    if culprit == Culprit.BATCHING and larger < _NOTABLY_MORE * smaller:  # more steps, as with fewer accepted drafts
        return True
    if by_activity_s[IN_MODEL][~same.is_matched[IN_MODEL]].sum() > _NOTABLE * by_activity_s.sum():
        return True
    whole, loss = catalog.E2E_LATENCY.name, sum(same.losses.values())
    if slower.is_open_loop and loss > _SAME_SPEED:
        return True
    loss += (slower.front_end_s(whole) - faster.front_end_s(whole)) / slower.total_s(whole)
    return loss > _SAME_SPEED and added_s < _MOST_KNOCK_ON * loss * slower.request_s(stretch)


def _of_capacity(slower: CaseSteps, faster: CaseSteps, limits: set[Culprit], size: float) -> Culprit | None:
    """Two searches probe other rates, so only the pace of their steps and their limits can be compared."""
    same = SameShapes.of(slower, faster)
    losses = {culprit: max(0.0, loss) for culprit, loss in same.losses.items()}
    first, total = max(losses, key=losses.__getitem__), sum(losses.values())
    if not limits and total > max(_SLOWER_SERVICE, _LEAST_SHOWN * (1 - math.exp(-size))):
        return first if losses[first] >= _DOMINANT * total else None
    return next(iter(limits)) if len(limits) == 1 and same.is_matched.any() and total < _SAME_SPEED else None
