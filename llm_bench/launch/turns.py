"""The child's side of taking turns. For a launch that runs alone, nothing here waits or changes anything."""

from __future__ import annotations

import contextlib

from llm_bench.backends.base import Backend
from llm_bench.host.placement import Placement
from llm_bench.launch import messages
from llm_bench.launch.link import Link
from llm_bench.records import Point


class Turns:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.interleaved = link.takes_turns
        self._placement = Placement()

    def wait_to_load(self, backend: Backend) -> None:
        if self.interleaved:
            self._link.ask(messages.ReadyToLoad(backend.estimate_footprint()), messages.MayLoad)

    def wait_for_trial(self) -> int | None:
        """Returns the number of the trial's round, once every other engine is idle."""
        if not self.interleaved:
            return None
        return self._link.ask(messages.ReadyForTrial(), messages.MayRun).round

    def placed(self) -> contextlib.AbstractContextManager[None]:
        """Around the untimed start of a turn, which wakes the engine."""
        return self._placement.on_usual_core() if self.interleaved else contextlib.nullcontext()

    def another_round(self, point: Point, points: int, wanted: bool) -> bool:
        """Whether to run one more trial at `point`, which is one of so many `points`.

        `wanted` says that this launch needs one. It also gets one if another launch does, or if the gate has time.
        """
        if not self.interleaved:
            return wanted
        return self._link.ask(messages.RoundOffer(point.json, points, wanted), messages.RoundDecision).go_on

    def longest(self, seconds: float) -> float:
        """The longest of the times that the launches give here, so that all of them can plan with the same one."""
        if not self.interleaved:
            return seconds
        return self._link.ask(messages.Proposal(seconds), messages.Agreed).seconds
