"""Keeps a loop's load on before and after its measured tasks, so that they meet no idle or draining engine."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from llm_bench.load.backlog import Backlog, Task
from llm_bench.records import Done, Load, Window

_LATENCIES_TO_SETTLE = 2  # an engine that batches slows down as it fills, and then fills further
_MOST_GROWTH = 2  # if the tasks in progress multiply by this after the span, the engine is overloaded anyway
_FEW_TASKS = 16


class Lead(NamedTuple):
    """The lead-in lasts until the `first` tasks have ended, and the lead-out until the measured ones have.

    In an open loop, the `due_s` of every task is then the gap to the arrival after it.
    """

    tasks: Iterator[Task]  # without end, and like the measured ones
    first: int
    is_enough: Callable[[int, float], bool] | None = None  # given the measured tasks and seconds so far, may end them
    stagger_s: Sequence[float] = ()  # when each slot of a closed loop begins, if not all at once
    has_room: bool = False  # a pilot has shown that the engine can serve far more


def arrivals_to_lead(measured: int) -> int:
    """The `first` of an open loop. A long one may be near saturation, where a queue builds up slowly."""
    return max(min(10, math.ceil(measured / 4)), min(measured // 10, 200), 1)


class Part(Enum):
    FIRST = auto()
    LEAD = auto()
    MEASURED = auto()


class Led:
    """Stands in for the driver's backlog, and narrows the window to the span in which the measured tasks fall due."""

    def __init__(self, lead: Lead, others: Backlog, measured: Backlog, window: Window) -> None:
        self._lead, self._others, self._measured, self._window = lead, others, measured, window
        self._began, self._arrival_s = window.start, 0.0
        self._sent = dict.fromkeys(Part, 0)
        self._running = dict.fromkeys(Part, 0)
        self._first_latencies_s: list[float] = []
        self._last_due = window.start
        self._has_begun = self._has_all = False
        self._most_running = math.inf
        self.part = Part.FIRST  # of the task that `pop` gave last
        window.is_leading_in = True
        window.is_steady, window.has_room, window.last_dues = True, lead.has_room, deque(maxlen=window.slots or 0)

    def _choose(self) -> Backlog:
        self._has_begun = self._has_begun or self._has_settled
        if self._has_begun and not self._has_all:
            has_run_out = self._measured.has_all and not len(self._measured)
            is_enough, sent = self._lead.is_enough, self._sent[Part.MEASURED]
            so_far_s = self._last_due - self._window.start
            self._has_all = has_run_out or bool(is_enough and sent and is_enough(sent, so_far_s))
        return self._measured if self._has_begun and not self._has_all else self._others

    @property
    def _has_settled(self) -> bool:
        first, latencies_s = self._lead.first, self._first_latencies_s
        if self._window.load == Load.CLOSED and self._window.slots == 1:  # each task has the engine to itself anyway
            return True
        if self._sent[Part.FIRST] < first or self._running[Part.FIRST]:
            return False
        if self._window.load == Load.CLOSED:  # the first wave was sent all at once
            return self._sent[Part.LEAD] >= first
        return self._last_due - self._began >= _LATENCIES_TO_SETTLE * sum(latencies_s) / max(1, len(latencies_s))

    @property
    def is_behind(self) -> bool:
        return self._choose().is_behind

    def pop(self) -> Task | None:
        backlog = self._choose()
        task = backlog.pop()
        if backlog is self._measured:
            self.part = Part.MEASURED
            if task is None:
                return self.pop()
        else:
            self.part = Part.FIRST if self._sent[Part.FIRST] < self._lead.first else Part.LEAD
        if task and task.due_s is not None:
            task.due_s, self._arrival_s = self._arrival_s, self._arrival_s + task.due_s
        return task

    def admits(self, due: float) -> bool:
        """Whether to send the task that `pop` gave last, which is due now."""
        if self.part == Part.MEASURED and not self._sent[Part.MEASURED]:
            self._window.start, self._window.is_leading_in = due, False
        elif self._has_all and self._window.span_end is None:
            self._window.span_end = max(due, self._window.start)
            self._most_running = _MOST_GROWTH * sum(self._running.values()) + _FEW_TASKS
        if self.is_over or sum(self._running.values()) >= self._most_running:
            return False
        self._sent[self.part] += 1
        self._running[self.part] += 1
        self._last_due = due
        if self.part == Part.MEASURED:
            self._window.last_dues.append(due)
        return True

    def finished(self, part: Part, done: Done) -> None:
        """A request has, which may be one turn of its task."""
        if part == Part.FIRST:
            self._first_latencies_s.append(done.end - done.due)

    def ended(self, part: Part) -> None:
        self._running[part] -= 1

    @property
    def is_over(self) -> bool:
        return self._window.span_end is not None and not self._running[Part.MEASURED]
