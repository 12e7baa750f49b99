"""Runs the launches of one repeat together: their engines stay loaded, and take turns at trials."""

from __future__ import annotations

import contextlib
import random
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from llm_bench.experiment import room
from llm_bench.experiment.extra_rounds import Allowance, RoundTimer
from llm_bench.experiment.freshness import freshness_of
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.launch import messages
from llm_bench.launch.parent import Launch, watch
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records import Footprint, Point, now
from llm_bench.store.layout import run_folder
from llm_bench.store.run_record import Interleaving

Q = TypeVar("Q", bound=messages.Question)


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
        except room.CannotInterleave:
            for folder in self._folders:
                shutil.rmtree(folder)
            raise

    def _asking(self, kind: type[Q]) -> dict[Launch, Q]:
        """The launches that wait for the answer to a question of this kind."""
        return {launch: launch.question for launch in self.launches if isinstance(launch.question, kind)}

    def _load(self) -> None:
        watch(self.launches)
        footprints = {launch: ready.footprint for launch, ready in self._asking(messages.ReadyToLoad).items()}
        room.require_room(list(footprints.values()), room.Free.now())
        if room.can_load_at_once(list(footprints.values())):
            for launch in footprints:
                launch.answer(messages.MayLoad())
            watch(self.launches)
            return
        measured: list[Footprint] = []
        for place, launch in enumerate(footprints):
            if launch.is_over:
                continue
            before = room.Free.now()
            left = list(footprints.values())[place:]
            room.require_room([room.assumed(footprint, measured) for footprint in left], before)
            launch.answer(messages.MayLoad())
            watch(self.launches)
            gpu_bytes = (before.gpu_bytes or 0) - (room.Free.now().gpu_bytes or 0)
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
