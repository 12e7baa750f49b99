"""When two figures are not compared: the work, the hardware or the method behind them differs by enough to matter.

docs/comparing.md lists these rules for users.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from llm_bench.analysis import setup
from llm_bench.analysis.comparison.ratio import are_paired, ratio_of
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.names import point_keys
from llm_bench.analysis.results.cell import Case, Cell
from llm_bench.analysis.results.launch import LaunchResult
from llm_bench.analysis.setup import Aspect, SetupChange
from llm_bench.config.options import each
from llm_bench.records import Better, Flag, Follows, Pooling

FAILURE_MARGIN = 0.01  # of all requests
# By how much a length may differ: if the figure follows it closely, if it does so loosely, and by the luck of a draw.
_CLOSE, _LOOSE, _LUCK = 0.02, 0.10, 0.25
_START_TOKENS = 2  # that a server may add to a prompt
# With one of these findings, taking turns may have made a slower candidate look like the base.
_HIDE_A_SLOWDOWN = ("queue_cut_short", "rounds_too_short", "busy_while_waiting")
_SHAPE_REQUESTS = ("workload.", "scenario.", "backend.model", "backend.endpoint", "backend.tokenizer")


class Side(StrEnum):
    BASE = "base"
    CANDIDATE = "candidate"


class Kind(StrEnum):
    MISSING = "missing"
    INVALID = "invalid"  # a launch failed, or has an error
    COPY = "copy"
    HARDWARE = "hardware"
    SUBJECT = "subject"
    METHOD = "method"
    UNKNOWN = "unknown"  # the figure has no value, or its value says nothing
    # In these, one side did less of the work.
    SKIPPED = "skipped"
    FAILURES = "failures"
    PROMPTS = "prompts"
    REPLIES = "replies"
    CACHE = "cache"

    @property
    def is_less_work(self) -> bool:
        return self in (Kind.SKIPPED, Kind.FAILURES, Kind.PROMPTS, Kind.REPLIES, Kind.CACHE)


class Obstacle(NamedTuple):
    """`side` is the one that is at fault or did less. In `detail`, {side} and {other} stand for the two names."""

    kind: Kind
    detail: str
    side: Side | None = None
    check: str = ""  # the finding behind it
    change: SetupChange | None = None  # the same for a difference in the set-up
    may_be_chance: bool = False  # further launches may clear it

    def told(self, base: str = "the base", candidate: str = "the candidate") -> str:
        if self.side is None:
            return self.detail
        side, other = (base, candidate) if self.side == Side.BASE else (candidate, base)
        return self.detail.replace("{other}", other, 1).replace("{side}", side, 1)


def failure_margin(stat: str) -> float:
    """A tail is a small share of the requests, so a smaller difference in those that are absent can hide it."""
    return {"p99": 0.001, "max": 0.0}.get(stat, FAILURE_MARGIN)


def faults_of(case: Case | None, side: Side) -> Iterator[Obstacle]:
    if case is None:
        yield Obstacle(Kind.MISSING, "the case is missing from {side}", side)
        return
    for row in case.checks.values():
        if row.is_failure:
            yield Obstacle(Kind.INVALID, f"{{side}} has {row.check}: {row.detail}", side, row.check)


class Pair:
    """Two cases, of which one is None if the other has no counterpart.

    `swept` says that they come from one experiment, so that the user chose the keys in which they differ. `across` has
    what else the user means them to differ in: `hardware`, `model` or config keys.
    """

    def __init__(self, base: Case | None, candidate: Case | None, swept: bool, across: Iterable[str] = ()) -> None:
        self.base, self.candidate, self.swept, self._across = base, candidate, swept, frozenset(across)
        self._changes = list(setup.setup_changes(base.record, candidate.record)) if base and candidate else []

    @property
    def cases(self) -> tuple[Case, Case]:
        assert self.base and self.candidate
        return self.base, self.candidate

    @cached_property
    def may_pair(self) -> bool:
        """Whether launches with the same `repeat` ran side by side, or had the same random traffic."""
        return self.swept or bool(self.base and self.candidate and setup.share_draws(*(c.record for c in self.cases)))

    @cached_property
    def changes(self) -> list[SetupChange]:
        """The differences in the set-up that stand in no way, and may explain a ratio."""
        return [change for aspect, change in self._changes if not self._refusal(aspect, change)]

    @cached_property
    def obstacles(self) -> list[Obstacle]:
        """Those to every figure."""
        found = [*faults_of(self.base, Side.BASE), *faults_of(self.candidate, Side.CANDIDATE)]
        found += filter(None, (self._refusal(*change) for change in self._changes))
        if not (self.base and self.candidate):
            return found
        if not self._changes and (_is_among(self.base, self.candidate) or _is_among(self.candidate, self.base)):
            found.append(Obstacle(Kind.COPY, "the two sides are the same launches, so one is a copy of the other"))
        if self._only_one_has("cut_into_rounds"):
            detail = "only one side was interleaved, and short rounds give other figures than one long trial"
            found.append(Obstacle(Kind.METHOD, detail))
        if side := self._only_one_has("fields_not_sent"):
            found.append(Obstacle(Kind.PROMPTS, "{side} was not sent all the fields that {other} was", side))
        return found

    def _only_one_has(self, check: str) -> Side | None:
        if any(case.record.settings is None for case in self.cases):
            return None
        sides = [side for side, case in zip(Side, self.cases, strict=True) if check in case.checks]
        return sides[0] if len(sides) == 1 else None

    def _refusal(self, aspect: Aspect, change: SetupChange) -> Obstacle | None:
        if aspect == Aspect.METHOD:
            return Obstacle(Kind.METHOD, str(change), change=change)
        if aspect == Aspect.HARDWARE or (aspect == Aspect.DEVICES and not self.swept):
            kind, word = Kind.HARDWARE, "hardware"
        elif aspect == Aspect.SERVED_MODEL or (change.name == "backend.model" and not self.swept):
            kind, word = Kind.SUBJECT, "model"
        elif aspect == Aspect.SUBJECT and not (self.swept or self._share_a_point(change.name)):
            kind, word = Kind.SUBJECT, change.name
        else:
            return None
        if {word, change.name} & self._across:
            return None
        what = (
            f"the two serve different models: {change.old} against {change.new}"
            if aspect == Aspect.SERVED_MODEL
            else change
        )
        return Obstacle(kind, f"{what}; if that is meant, add --across {word}", change=change)

    def _share_a_point(self, key: str) -> bool:
        """A key such as `scenario.batch_size` lists points, and each point is judged by itself."""
        old, new = (case.record for case in self.cases)
        if key not in point_keys(old) & point_keys(new):
            return False
        group, _, name = key.partition(".")
        before, after = (each(record.config[group].get(name)) for record in (old, new))
        return any(value in after for value in before)

    @cached_property
    def asks_otherwise(self) -> bool:
        """Whether the user means the requests themselves to differ, as with another workload or tokenizer."""
        return any(
            aspect == Aspect.SERVED_MODEL
            or (change.name.startswith(_SHAPE_REQUESTS) and not self._share_a_point(change.name))
            for aspect, change in self._changes
        )


def _is_among(case: Case, other: Case) -> bool:
    """Whether all its launches are also the other's. A baseline has rounded their figures."""

    def is_same(one: LaunchResult, two: LaunchResult) -> bool:
        if len({(each.run_id.rpartition("/")[2], each.record.started_at) for each in (one, two)}) > 1:
            return False
        shared = one.figures.keys() & two.figures.keys()
        return all(
            math.isclose(one.figures[key].value or 0, two.figures[key].value or 0, rel_tol=1e-8) for key in shared
        )

    return all(any(is_same(one, two) for two in other.launches) for one in case.launches)


def obstacles(base: Cell, candidate: Cell, pair: Pair) -> Iterator[Obstacle]:
    """Why these two have no ratio."""
    yield from pair.obstacles
    if base.metric.follows not in (Follows.NOTHING, Follows.START):
        yield from _less_work(base, candidate, pair)
    yield from _unlike_measuring(base, candidate, pair)


def doubts(base: Cell, candidate: Cell, pair: Pair) -> Iterator[Obstacle]:
    """What may make its `side` look too good. The ratio stands, but not in that side's favour."""
    if base.metric.follows not in (Follows.NOTHING, Follows.START):
        yield from _more_failures(base, candidate, Side.BASE)
    rows = (pair.cases[1].checks.get(check) for check in _HIDE_A_SLOWDOWN)
    yield from (Obstacle(Kind.METHOD, "for {side}, " + row.detail, Side.CANDIDATE, row.check) for row in rows if row)


def _unlike_measuring(base: Cell, candidate: Cell, pair: Pair) -> Iterator[Obstacle]:
    metric, records = base.metric, [record for case in pair.cases for record in case.records.values()]
    if unknown := next((cell for cell in (base, candidate) if cell.value is None), None):
        yield Obstacle(Kind.UNKNOWN, f"the figure is unknown: {unknown.note}")
        return
    if len(methods := sorted({launch.method or "directly" for launch in (*base.known, *candidate.known)})) > 1:
        yield Obstacle(Kind.METHOD, f"it was measured in different ways: {', '.join(methods)}")
    if metric.better == Better.HIGHER and base.value == candidate.value == 0:
        yield Obstacle(Kind.UNKNOWN, "it is 0 on both sides, so no loss could show")
    if metric.pooling == Pooling.PEAK and Flag.IDLE_NEIGHBOURS in base.flags | candidate.flags:
        detail = "it includes the idle engines of the other cases. Set interleave=false, or compare gpu_process_memory."
        yield Obstacle(Kind.METHOD, detail)
    if metric is catalog.UNLOAD_ADAPTER_LATENCY and len(set(map(setup.only_forgets_adapters, records))) > 1:
        yield Obstacle(Kind.METHOD, f"the modes do different work: {setup.ONLY_FORGETS}")
    if metric.follows == Follows.START:
        why = ""
        if any(record.interleaving for record in records):
            why = "other engines were loading or loaded at the time"
        elif pair.swept and not all(map(setup.sets_the_caches, records)):
            why = "the first launch warms caches for the others"
        elif len(set(map(setup.found_disk_cold, records))) > 1:
            why = "only some found the disk's cache cold"
        if why:
            yield Obstacle(Kind.METHOD, f"the starts were not alike, since {why}. Use scenario=startup.")


def _less_work(base: Cell, candidate: Cell, pair: Pair) -> Iterator[Obstacle]:
    skipped = _skipped_more(pair)
    requests = [max(launch.work.requests for launch in cell.launches) for cell in (base, candidate)]
    if pair.cases[0].record.is_job and all(requests) and requests[0] != requests[1] and not pair.asks_otherwise:
        detail = (
            f"the jobs are not the same: {{side}} has {min(requests):,} request(s), and {{other}} {max(requests):,}"
        )
        yield Obstacle(Kind.SKIPPED, detail, Side.BASE if requests[0] < requests[1] else Side.CANDIDATE)
    elif skipped and skipped[1] > failure_margin(base.key.stat) * max(requests) > 0:
        side, count = skipped
        yield Obstacle(Kind.SKIPPED, f"{{side}} skipped {count:,} more request(s) of the file than {{other}}", side)
    yield from _more_failures(base, candidate, Side.CANDIDATE)
    if base.work.served and candidate.work.served:
        follows = base.metric.follows
        for_prompts = _CLOSE if follows in (Follows.PROMPTS, Follows.WHOLE_REQUESTS) else _LOOSE
        for_replies = _CLOSE if follows in (Follows.REPLIES, Follows.WHOLE_REQUESTS) else _LOOSE
        lengths = _Lengths(base, candidate, pair, same_rows=not skipped)
        yield from filter(
            None, [lengths.prompts(for_prompts), lengths.replies(for_replies), lengths.cache(for_prompts)]
        )


def _skipped_more(pair: Pair) -> tuple[Side, int] | None:
    """For the same causes, two cases skip the same rows, and one has only read further in the file."""
    base, candidate = (case.skipped for case in pair.cases)
    more = sum(candidate.values()) - sum(base.values())
    is_one_model = pair.cases[0].record.model == pair.cases[1].record.model
    if not more or (base.keys() == candidate.keys() and is_one_model):
        return None
    return Side.CANDIDATE if more > 0 else Side.BASE, abs(more)


def _more_failures(base: Cell, candidate: Cell, side: Side) -> Iterator[Obstacle]:
    own, other = (cell.work.failed_share for cell in ((base, candidate) if side == Side.BASE else (candidate, base)))
    if own - other > failure_margin(base.key.stat):
        shares = f"{own:.1%} of {{side}}'s requests failed, and {other:.1%} of {{other}}'s"
        yield Obstacle(Kind.FAILURES, f"{shares}, and the figures describe only the rest", side)


class _Lengths:
    """Holds the tokens that two sides really had against each other.

    A side's shortfall from what it was asked for is the same whichever requests it drew, and so has a narrow margin.
    The lengths themselves also differ with how far each side got in its time, and have a loose one.
    """

    def __init__(self, base: Cell, candidate: Cell, pair: Pair, same_rows: bool) -> None:
        self._cells, self._pair, self._same_rows = (base, candidate), pair, same_rows
        records = [case.record for case in pair.cases]
        workloads = [record.config["workload"] for record in records]
        self._is_sampled = any(workload.get("temperature") or not workload.get("path") for workload in workloads)
        self._is_drawn = any(map(setup.has_random_lengths, records))

    def prompts(self, margin: float) -> Obstacle | None:
        base, candidate = self._totals("prompt_len")
        if abs(base - candidate) <= _START_TOKENS and self._totals("prompt_share") == (1, 1):
            return None
        return self._shorter(Kind.PROMPTS, "prompt_share", "prompt_len", margin, share_varies=False)

    def replies(self, margin: float) -> Obstacle | None:
        are_free = not any(share == 1 for share in self._totals("reply_share"))
        return self._shorter(Kind.REPLIES, "reply_share", "reply_len", margin, are_free and self._is_sampled)

    def cache(self, margin: float) -> Obstacle | None:
        """Hits in a cache that was empty when the trial began are the engine's own doing."""
        shares = self._totals("cached_share")
        more = int(shares[1] > shares[0])
        if 1 - shares[more] >= (1 - margin) * (1 - shares[1 - more]) or self._pair.cases[more].record.resets_cache:
            return None
        found = (
            f"{{side}} found {shares[more]:.0%} of its prompts in a prefix cache, and {{other}} {shares[1 - more]:.0%}"
        )
        return Obstacle(Kind.CACHE, found, list(Side)[more])

    def _shorter(self, kind: Kind, share: str, length: str, margin: float, share_varies: bool) -> Obstacle | None:
        shares, lengths = self._totals(share), self._totals(length)
        length_varies = share_varies or self._is_drawn
        found = self._less(share, margin, share_varies)
        if self._pair.asks_otherwise:
            found = found and self._less(length, margin, length_varies)
        elif not found:
            is_judged = self._same_rows and not any(map(math.isnan, shares))
            found = self._less(length, _LOOSE if is_judged else margin, length_varies)
        if not found:
            if any(map(math.isnan, lengths)) and any(map(math.isnan, shares)) and any(s < 1 - margin for s in shares):
                return Obstacle(kind, f"one side's {kind} fell short, and the other's are unknown")
            return None
        less, may_be_chance = found
        sizes = f"{lengths[less]:.4g} tokens against {lengths[1 - less]:.4g}"
        if any(map(math.isnan, lengths)):
            sizes = f"{shares[less]:.0%} of the tokens that were asked for"
        return Obstacle(kind, f"{{side}}'s {kind} are shorter: {sizes}", list(Side)[less], may_be_chance=may_be_chance)

    def _totals(self, name: str) -> tuple[float, float]:
        return getattr(self._cells[0].work, name), getattr(self._cells[1].work, name)

    def _less(self, name: str, margin: float, varies: bool) -> tuple[int, bool] | None:
        """The place of the side that has less by over `margin`, and whether that may be chance.

        What `varies` by chance must also differ beyond its scatter from launch to launch.
        """
        totals = self._totals(name)
        less = int(totals[1] < totals[0])
        if not totals[less] < (1 - margin) * totals[1 - less]:
            return None
        if not varies or totals[less] < (1 - _LUCK) * totals[1 - less]:
            return less, False
        base, candidate = ([getattr(each.work, name) for each in cell.known or cell.launches] for cell in self._cells)
        paired = self._pair.may_pair and are_paired(*self._cells) and len(base) == len(candidate)
        low, high = ratio_of(base, candidate, paired).interval()
        return (less, True) if low > 1 or high < 1 else None
