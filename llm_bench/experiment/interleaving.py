"""Runs the launches of one repeat together: their engines stay loaded if they fit, and take turns at trials."""

from __future__ import annotations

import contextlib
import math
import random
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from llm_bench.experiment.freshness import freshness_of
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.host import memory
from llm_bench.launch import messages
from llm_bench.launch.parent import Launch, watch
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records import Footprint, Point, now
from llm_bench.store.layout import run_folder
from llm_bench.store.run_record import Interleaving

_USABLE = 0.95  # of the free memory
_MOST_ROUNDS = 400  # at one point. More would cost more to analyse than they add.
_SHARE_OF_LOAD = 0.7
Q = TypeVar("Q", bound=messages.Question)


class CannotInterleave(Exception):
    """Its text completes the sentence "the cases do not take turns, because ..."."""


class Free(NamedTuple):
    host_bytes: int
    gpu_bytes: int | None  # None with no GPU

    @classmethod
    def now(cls) -> Free:
        card = memory.first_gpu()
        return cls(memory.free_host_bytes(), card.free_bytes if card else None)


def require_room(footprints: Sequence[Footprint], free: Free) -> None:
    """Raises CannotInterleave unless engines of these sizes can be loaded. An unknown size counts as nothing."""
    for footprint in footprints:
        if footprint.obstacle:
            raise CannotInterleave(footprint.obstacle)
    for kind, needed, available in (
        ("memory", sum(footprint.host_bytes or 0 for footprint in footprints), free.host_bytes),
        ("GPU memory", sum(footprint.gpu_bytes or 0 for footprint in footprints), free.gpu_bytes),
    ):
        if available is not None and needed > _USABLE * available:
            raise CannotInterleave(
                f"loading them all needs about {needed / 2**30:.1f} GiB more {kind}, and {available / 2**30:.1f} GiB "
                "is free. Sweep fewer cases, or make each engine's KV cache smaller"
            )


def can_load_at_once(footprints: Sequence[Footprint]) -> bool:
    """An engine of unknown size is measured as it loads. One on a GPU sizes itself by what it sees to be free."""
    return all(footprint.host_bytes is not None and footprint.gpu_bytes == 0 for footprint in footprints)


def assumed(footprint: Footprint, measured: Sequence[Footprint]) -> Footprint:
    """Where its size is unknown, an engine is taken to be as large as the largest that has loaded."""
    host_bytes, gpu_bytes = footprint.host_bytes, footprint.gpu_bytes
    if host_bytes is None:
        host_bytes = max((other.host_bytes or 0 for other in measured), default=0)
    if gpu_bytes is None:
        gpu_bytes = max((other.gpu_bytes or 0 for other in measured), default=0)
    return Footprint(host_bytes, gpu_bytes)


@dataclass(frozen=True)
class Allowance:
    """How long the rounds of one repeat may take, over all its points. `gate` adds rounds while this allows."""

    seconds: float | None = 0.0  # None: in proportion to the time that the engines took to load
    shares: Mapping[Point, float] = field(default_factory=dict)  # of those seconds; equal if there are none
    deadline: float = math.inf


class RoundTimer:
    """Follows the rounds of one repeat. Its methods are given the time."""

    def __init__(self, allowance: Allowance, load_s: float) -> None:
        self._allowance = allowance
        self._seconds = _SHARE_OF_LOAD * load_s if allowance.seconds is None else allowance.seconds
        self._rounds = Counter[Point]()
        self._began: dict[Point, float] = {}
        self._ends: dict[Point, float] = {}  # when each point's time is up
        self._wanted_until: dict[Point, float] = {}
        self._ended: dict[Point, float] = {}

    def allows_round(self, point: Point, points: int, wanted: bool, time: float) -> bool:
        """Whether another round runs at `point`, one of so many `points`. `wanted` says that a scenario asks for it."""
        if point not in self._began:
            self._ends[point] = time + self._seconds_for(point, points, time)
            self._began[point] = time
        if not wanted:
            self._wanted_until.setdefault(point, time)
        if wanted or (time < self._ends[point] and self._rounds[point] < _MOST_ROUNDS):
            self._rounds[point] += 1
            return True
        self._ended[point] = time
        return False

    def _seconds_for(self, point: Point, points: int, time: float) -> float:
        shares = self._allowance.shares
        if shares:
            share = shares.get(point, 0.0)
            share_left = sum(later for other, later in shares.items() if other not in self._began)
        else:
            share, share_left = 1 / points, max(1, points - len(self._began)) / points
        if not share:
            return 0.0
        return min(self._seconds * share, (self._allowance.deadline - time) * share / share_left)

    @property
    def wanted_s(self) -> float:
        """The time of the rounds that the scenarios asked for."""
        return sum(until - self._began[point] for point, until in self._wanted_until.items())

    @property
    def round_s(self) -> dict[Point, float]:
        """The mean time of a round at each point."""
        return {
            point: (ended - self._began[point]) / max(1, self._rounds[point]) for point, ended in self._ended.items()
        }

    @property
    def total_s(self) -> float:
        return sum(ended - self._began[point] for point, ended in self._ended.items())


def turn_orders(count: int, seed: int) -> Iterator[list[int]]:
    """For each round, the order of `count` launches. A random order is followed by its reverse.

    Whatever it gains or costs to go first then falls on every launch equally often.
    """
    rng = random.Random(seed)
    while True:
        order = rng.sample(range(count), count)
        yield order
        yield order[::-1]


class InterleavedRepeat:
    def __init__(
        self, specs: Sequence[LaunchSpec], folder: Path, progress: ProgressDisplay, allowance: Allowance
    ) -> None:
        self._folders = [run_folder(folder, spec.run_id) for spec in specs]
        self._progress, self._allowance = progress, allowance
        interleaving = Interleaving(id=uuid.uuid4().hex, launches=len(specs))
        self.launches = [
            Launch(spec, home, progress.follow(spec.label), interleaving=interleaving, freshness=freshness)
            for spec, home, freshness in zip(specs, self._folders, freshness_of(specs), strict=True)
        ]
        self._orders = turn_orders(len(specs), seed=specs[0].repeat)
        self._round = 0
        self.timer = RoundTimer(allowance, load_s=0.0)

    def run(self) -> None:
        """If a launch fails, the others go on. Raises CannotInterleave before any trial, and then leaves no files."""
        began = now()
        try:
            with contextlib.ExitStack() as stack:
                for launch in self.launches:
                    stack.enter_context(launch.running())
                for launch in self.launches:
                    launch.neighbour_pids = [other.pid for other in self.launches if other is not launch]
                self._load()
                self.timer = RoundTimer(self._allowance, load_s=now() - began)
                self._progress.loaded(now() - began)
                self._take_turns()
        except CannotInterleave:
            for folder in self._folders:
                shutil.rmtree(folder)
            raise

    def _asking(self, kind: type[Q]) -> dict[Launch, Q]:
        """The launches that wait for the answer to a question of this kind."""
        return {launch: launch.question for launch in self.launches if isinstance(launch.question, kind)}

    def _load(self) -> None:
        watch(self.launches)
        footprints = {launch: ready.footprint for launch, ready in self._asking(messages.ReadyToLoad).items()}
        require_room(list(footprints.values()), Free.now())
        if can_load_at_once(list(footprints.values())):
            for launch in footprints:
                launch.answer(messages.MayLoad())
            watch(self.launches)
            return
        measured: list[Footprint] = []
        for place, launch in enumerate(footprints):
            if launch.is_over:
                continue
            before = Free.now()
            left = list(footprints.values())[place:]
            require_room([assumed(footprint, measured) for footprint in left], before)
            launch.answer(messages.MayLoad())
            watch(self.launches)
            gpu_bytes = (before.gpu_bytes or 0) - (Free.now().gpu_bytes or 0)
            measured.append(Footprint(launch.resident_bytes(), max(0, gpu_bytes)))

    def _take_turns(self) -> None:
        """A launch that has a question for all waits until the others have run their trials, and have one too."""
        while not all(launch.is_over for launch in self.launches):
            if self._asking(messages.ReadyForTrial):
                self._run_round()
            else:
                self._answer_proposals()
                self._answer_offers()
                watch(self.launches)

    def _run_round(self) -> None:
        ready = self._asking(messages.ReadyForTrial)
        for index in next(self._orders):
            if (launch := self.launches[index]) in ready and not launch.is_over:  # it may have died meanwhile
                launch.answer(messages.MayRun(self._round))
                watch(self.launches)
        self._round += 1

    def _answer_proposals(self) -> None:
        proposals = self._asking(messages.Proposal)
        for launch in proposals:
            launch.answer(messages.Agreed(max(proposal.seconds for proposal in proposals.values())))

    def _answer_offers(self) -> None:
        """The launches that are at the same point all go on, for as long as any of them wants to."""
        at_point: dict[Point, dict[Launch, messages.RoundOffer]] = defaultdict(dict)
        for launch, offer in self._asking(messages.RoundOffer).items():
            at_point[Point.from_json(offer.point)][launch] = offer
        for point, offers in at_point.items():
            wanted = any(offer.wanted for offer in offers.values())
            points = max(offer.points for offer in offers.values())
            go_on = self.timer.allows_round(point, points, wanted, now())
            for launch in offers:
                launch.answer(messages.RoundDecision(go_on))
