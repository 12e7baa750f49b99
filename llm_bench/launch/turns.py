"""Taking turns: the child's side of it, and the check that an engine really rests while it waits."""

from __future__ import annotations

import contextlib

from llm_bench.backends.base import Backend
from llm_bench.host.placement import Placement
from llm_bench.launch import messages
from llm_bench.launch.link import Link
from llm_bench.records import Finding, Point, now
from llm_bench.records.findings import BUSY_WHILE_WAITING

_LEAST_WAITED_S = 0.5  # the system counts CPU time in steps of 10 ms


class Turns:
    """For a launch that runs alone, nothing here waits or changes anything."""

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


class Waiting:
    """Its methods are given the CPU time that the launch's processes have used so far."""

    def __init__(self) -> None:
        self._began: tuple[float, float] | None = None
        self._waited_s = self._cpu_s = 0.0

    def begin(self, cpu_s: float) -> None:
        self._began = now(), cpu_s

    def end(self, cpu_s: float) -> None:
        if self._began:
            time, cpu_before_s = self._began
            self._waited_s += now() - time
            self._cpu_s += max(0.0, cpu_s - cpu_before_s)
        self._began = None

    def finding(self, cpu_count: int) -> Finding | None:
        """An engine that is busy during the others' trials slows them as much as itself, which hides its own cost."""
        if self._waited_s < _LEAST_WAITED_S or self._cpu_s / self._waited_s < max(0.25, 0.1 * cpu_count):
            return None
        detail = (
            f"the engine kept {self._cpu_s / self._waited_s:.1f} cores busy while it waited for its turn, which may "
            "have slowed the other cases. Set interleave=false."
        )
        return BUSY_WHILE_WAITING(detail)
