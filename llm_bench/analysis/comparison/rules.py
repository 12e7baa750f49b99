"""When two figures are not compared: the work, the hardware or the method behind them differs by enough to matter.

docs/comparing.md lists these rules for users.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from llm_bench.analysis import setup
from llm_bench.analysis.comparison.ratio import are_paired, ratio_of
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.names import point_keys
from llm_bench.analysis.results.cell import Case, Cell
from llm_bench.analysis.results.launch import LaunchResult
from llm_bench.analysis.results.work import START_TOKENS, Tokens, Work
from llm_bench.analysis.setup import Aspect, SetupChange
from llm_bench.config.options import each
from llm_bench.config.secrets import is_same
from llm_bench.records import ROUTED_BY_WEIGHTS, Better, Flag, Follows, Pooling
from llm_bench.records.findings import BUSY_WHILE_WAITING, FIELDS_NOT_SENT
from llm_bench.records.metrics import percentile_of
from llm_bench.records.words import counted

FAILURE_MARGIN = 0.01  # of all requests
# By how much a length may differ: if the figure follows it closely, if it does so loosely, and by the luck of a draw.
_CLOSE, _LOOSE, _MOST_LUCK = 0.02, 0.10, 0.25
_WHOLE = 0.99  # of the tokens that were asked for. A server's own count of a text may be a little lower than ours.
_SHAPE_REQUESTS = (
    "workload.", "scenario.name", "scenario.num_requests", "backend.model", "backend.endpoint", "backend.tokenizer",
)  # fmt: skip

_BEYOND_THE_STEPS = (
    "backend.model", "backend.serving_mode", "backend.core", "backend.endpoint", "backend.engine_args.hf_overrides",
    "backend.engine_args.async_scheduling", "workload.temperature", "workload.top_p", "workload.params",
)  # fmt: skip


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
    leaves_ratio: bool = False  # it can only flatter its side, so the ratio stands, but not in that side's favour
    check: str = ""  # the finding behind it
    change: SetupChange | None = None  # the same for a difference in the set-up
    may_be_chance: bool = False  # further launches may clear it

    def told(self, base: str = "the base", candidate: str = "the candidate") -> str:
        if self.side is None:
            return self.detail
        side, other = (base, candidate) if self.side == Side.BASE else (candidate, base)
        return self.detail.replace("{other}", other, 1).replace("{side}", side, 1)


def faults_of(case: Case | None, side: Side) -> Iterator[Obstacle]:
    if case is None:
        yield Obstacle(Kind.MISSING, "the case is missing from {side}", side)
        return
    for row in case.checks.values():
        if row.is_failure:
            yield Obstacle(Kind.INVALID, f"{{side}} has {row.check}: {row.detail}", side, check=row.check)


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

    def case(self, side: Side) -> Case:
        return self.cases[side == Side.CANDIDATE]

    def skipped_by(self, side: Side) -> int:
        """How many more requests than the other. For the same causes, one has only read further in the file."""
        own, other = self.cases[::-1] if side == Side.CANDIDATE else self.cases
        if own.skipped.keys() == other.skipped.keys() and is_same(own.record.model, other.record.model):
            return 0
        return max(0, sum(own.skipped.values()) - sum(other.skipped.values()))

    @cached_property
    def is_sampled(self) -> bool:
        """Whether a reply may be another each time. Made-up prompts may be new in each launch."""
        workloads = (case.record.config["workload"] for case in self.cases)
        return any(workload.get("temperature") or not workload.get("path") for workload in workloads)

    @cached_property
    def is_drawn(self) -> bool:
        return any(setup.has_random_lengths(case.record) for case in self.cases)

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
        if self.base.record.has_short_rounds != self.candidate.record.has_short_rounds:
            detail = "one side was measured by an earlier release, whose rounds started idle. Measure it again."
            found.append(Obstacle(Kind.METHOD, detail))
        records = self.base.record, self.candidate.record
        if len({each.schema_version > 2 for each in records if each.keys.scenario.name == "capacity"}) > 1:
            detail = "one side was measured by an earlier release, whose probes were shorter. Measure it again."
            found.append(Obstacle(Kind.METHOD, detail))
        if key := self._beyond_the_steps():
            found.append(Obstacle(Kind.METHOD, f"both have the same step times, which know nothing of {key}"))
        if side := self._only_one_has(FIELDS_NOT_SENT.name):
            found.append(Obstacle(Kind.PROMPTS, "{side} was not sent all the fields that {other} was", side))
        return found

    def _beyond_the_steps(self) -> str:
        """A key in which the two differ, though neither a table of steps nor three constants can show its effect."""
        old, new = (case.record for case in self.cases)
        keys = setup.changed_keys(old, new)
        is_blind = old.lacks_mode_cost and new.lacks_mode_cost and "backend.step_model" not in keys
        return next((key for key in keys if is_blind and key.startswith(_BEYOND_THE_STEPS)), "")

    def _only_one_has(self, check: str) -> Side | None:
        if any(case.record.settings is None for case in self.cases):
            return None
        sides = [side for side, case in zip(Side, self.cases, strict=True) if check in case.checks]
        return sides[0] if len(sides) == 1 else None

    def _refusal(self, aspect: Aspect, change: SetupChange) -> Obstacle | None:
        if aspect == Aspect.METHOD:
            return Obstacle(Kind.METHOD, str(change), change=change)
        if change.name == "scenario.num_requests" and change.old == change.new:  # only the ids differ
            return Obstacle(Kind.METHOD, "one side is from before serve sized itself, so measure it again")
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
    yield from pair.obstacles
    if base.metric.follows not in (Follows.NOTHING, Follows.START):
        yield from _less_work(candidate, base, Side.CANDIDATE, pair)
        yield from _less_work(base, candidate, Side.BASE, pair)
        yield from _unlike_experts(pair)
    yield from _unlike_measuring(base, candidate, pair)
    if pair.case(Side.CANDIDATE).record.has_short_rounds and base.key.point.get("rate"):
        detail = "an earlier release measured {side} in rounds that were too short for a queue to build up"
        yield Obstacle(Kind.METHOD, detail, Side.CANDIDATE, leaves_ratio=True)
    if row := pair.case(Side.CANDIDATE).checks.get(BUSY_WHILE_WAITING.name):  # it may have slowed the base
        yield Obstacle(Kind.METHOD, "for {side}, " + row.detail, Side.CANDIDATE, leaves_ratio=True, check=row.check)


def _unlike_experts(pair: Pair) -> Iterator[Obstacle]:
    """How many experts random weights reach is chance, and differs several times over between versions of vLLM."""
    old, new = (case.record for case in pair.cases)
    for side, own, other in ((Side.BASE, old, new), (Side.CANDIDATE, new, old)):
        routing = own.setting("expert_routing")
        # Earlier releases recorded no routing, and left it to the weights.
        is_unrecorded = routing is None and other.setting("expert_routing") and is_same(own.model, other.model)
        if own.no_weights and not own.simulated and (routing == ROUTED_BY_WEIGHTS or is_unrecorded):
            remedy = "Measure it again." if is_unrecorded else "Set backend.no_weights=false."
            yield Obstacle(
                Kind.METHOD, f"random weights chose {{side}}'s experts, so its work is unknown. {remedy}", side
            )


def _unlike_measuring(base: Cell, candidate: Cell, pair: Pair) -> Iterator[Obstacle]:
    metric, records = base.metric, [record for case in pair.cases for record in case.records.values()]
    if unknown := next((cell for cell in (base, candidate) if cell.value is None), None):
        yield Obstacle(Kind.UNKNOWN, f"the figure is unknown: {unknown.note}")
        return
    if len(methods := sorted({launch.method or "directly" for launch in (*base.known, *candidate.known)})) > 1:
        yield Obstacle(Kind.METHOD, f"it was measured in different ways: {', '.join(methods)}")
    if {cell.flags & (Flag.STEADY | Flag.LONG) for cell in (base, candidate)} == {Flag.STEADY, Flag.NONE}:
        detail = "one side was measured under lasting load, and the other in a short run from an idle engine"
        yield Obstacle(Kind.METHOD, f"{detail}. Measure both with the same keys and release.")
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


def _less_work(own: Cell, other: Cell, side: Side, pair: Pair) -> Iterator[Obstacle]:
    """In which ways `own`, which is of `side`, did less than `other`."""
    requests, others = (max(launch.work.requests for launch in cell.launches) for cell in (own, other))
    is_job, skipped = pair.case(side).record.is_job, pair.skipped_by(side)
    if is_job and 0 < requests < others and (skipped or not pair.asks_otherwise):
        detail = f"the jobs are not the same: {{side}} has {counted(requests, 'request')}, and {{other}} {others:,}"
        yield Obstacle(Kind.SKIPPED, detail, side)
    elif skipped and requests:
        detail = f"{{side}} skipped {counted(skipped, 'more request')} of the file than {{other}}"
        yield from _if_many(skipped / max(requests, others), own, Obstacle(Kind.SKIPPED, detail, side))

    shares = own.work.failed_share, other.work.failed_share
    detail = f"{shares[0]:.1%} of {{side}}'s requests failed, and {shares[1]:.1%} of {{other}}'s"
    # A candidate that mends the base's failures must still be able to pass.
    failing = Obstacle(Kind.FAILURES, f"{detail}, and the figures describe only the rest", side, side == Side.BASE)
    yield from _if_many(shares[0] - shares[1], own, failing)

    if own.work.served and other.work.served:
        yield from _shorter(_PROMPTS, own, other, side, pair)
        yield from _shorter(_REPLIES, own, other, side, pair)
        # Hits in a cache that was empty when the trial began are the engine's own doing.
        hits, others_hits = (cell.work.cached / cell.work.served for cell in (own, other))
        if 1 - hits < (1 - _PROMPTS.margin(own)) * (1 - others_hits) and not pair.case(side).record.resets_cache:
            detail = f"{{side}} found {hits:.0%} of its prompts in a prefix cache, and {{other}} {others_hits:.0%}"
            yield Obstacle(Kind.CACHE, detail, side)


def _if_many(share: float, cell: Cell, obstacle: Obstacle) -> Iterator[Obstacle]:
    """For this share of the requests. A tail is a small share itself, so fewer can hide it."""
    percentile = 100 if cell.key.stat == "max" else percentile_of(cell.key.stat) or 0
    if share > FAILURE_MARGIN:
        yield obstacle
    elif share > (100 - percentile) / 1000:  # a tenth of the tail
        yield obstacle._replace(leaves_ratio=True)


class _Length(NamedTuple):
    kind: Kind
    of: Callable[[Work], Tokens]
    followed_by: Follows

    def margin(self, cell: Cell) -> float:
        return _CLOSE if cell.metric.follows in (self.followed_by, Follows.WHOLE_REQUESTS) else _LOOSE


_PROMPTS = _Length(Kind.PROMPTS, lambda work: work.prompts, Follows.PROMPTS)
_REPLIES = _Length(Kind.REPLIES, lambda work: work.replies, Follows.REPLIES)


def _shorter(length: _Length, own: Cell, other: Cell, side: Side, pair: Pair) -> Iterator[Obstacle]:
    """Against a side that did all that it was asked, a shortfall is certain. Otherwise the mean lengths must tell."""
    mine, theirs, margin = length.of(own.work), length.of(other.work), length.margin(own)
    is_sampled = length is _REPLIES and pair.is_sampled
    sizes = f": {mine.mean:.4g} tokens against {theirs.mean:.4g}" if mine.mean < theirs.mean else " than was asked for"
    shorter = Obstacle(length.kind, f"{{side}}'s {length.kind} are shorter{sizes}", side)
    fell_short = mine.share < (1 - margin) * theirs.share
    if theirs.share > _WHOLE and fell_short:
        yield shorter
        return
    if theirs.share > _WHOLE and margin == _CLOSE and not is_sampled:
        cut = mine.cut / mine.requests - theirs.cut / theirs.requests
        yield from _if_many(cut, own, Obstacle(length.kind, f"{cut:.1%} of {{side}}'s {length.kind} were cut", side))

    skipped = pair.skipped_by(side)
    if pair.asks_otherwise and not (fell_short or skipped):
        return
    if mine.share > _WHOLE and theirs.share > _WHOLE and not skipped:
        # Each did what it was asked, but one may have got further through its requests in the time. That matters
        # only if it could explain much of the difference in the figure.
        margin = _LOOSE
        figures, means = _gap(own.value, other.value), _gap(mine.mean, theirs.mean)
        if (mine.requests != theirs.requests and figures > 2 * means) or theirs.mean - mine.mean <= START_TOKENS:
            return
    if not mine.mean < (1 - margin) * theirs.mean:
        return
    are_independent = is_sampled or pair.is_drawn
    if theirs.mean - mine.mean > min(_luck(length, own, other, are_independent), _MOST_LUCK * theirs.mean):
        yield shorter
    elif are_independent:
        old, new = ([length.of(each.work).mean for each in cell.known or cell.launches] for cell in (other, own))
        if ratio_of(old, new, pair.may_pair and are_paired(own, other) and len(old) == len(new)).interval()[1] < 1:
            yield shorter._replace(may_be_chance=True)


def _gap(one: float | None, other: float | None) -> float:
    return abs(math.log(one / other)) if one and other else math.inf


def _luck(length: _Length, own: Cell, other: Cell, are_independent: bool) -> float:
    """By how many tokens the two mean lengths may differ by chance, to judge from the scatter between requests."""
    mine, theirs = length.of(own.work), length.of(other.work)
    deviation = math.sqrt(max(0, mine.variance, theirs.variance))  # NaN, from an old baseline, counts as 0
    if are_independent:
        return 4 * deviation * math.sqrt(1 / mine.requests + 1 / theirs.requests)
    # Every launch has the same requests, and those of one side are the first of the other's.
    return 3 * deviation * math.sqrt(abs(len(own.launches) / mine.requests - len(other.launches) / theirs.requests))
