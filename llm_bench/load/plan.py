"""What the driver is to send in one timed window, and when that window runs again because the client held it up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llm_bench.load.backlog import Pace, Task
from llm_bench.load.lead import Lead
from llm_bench.records import Done, Load, Window

_MOST_RERUNS = 3
_SHORT_S = 30.0  # a longer trial keeps its figures, and leaves its stalls out
_MOST_PREBUILT = 100_000  # requests
_ROOM = 10  # a closed loop that is not starved gets further in its time


@dataclass(frozen=True)
class Plan:
    """One timed window. `tasks` come in the order in which they fall due."""

    tasks: Iterable[Task]
    load: Load | str = Load.BATCH  # tells the analysis which figures apply
    slots: int | None = None  # the most tasks in flight; a task and its follow-ups hold one slot
    lockstep: bool = False  # slots are given out again only when all are free
    side: Sequence[Task] = ()  # commands and canaries, which need no slot
    duration_s: float = math.inf  # nothing falls due later than this
    max_requests: int | None = None  # follow-ups included
    ahead: int | None = None  # how many tasks to prepare beforehand at least; by default all of a list or a batch
    give_up: Callable[[Done], bool] | None = None  # sees each finished job, and stops the window by returning True
    keeps_cache: bool = False  # it continues the trial before it, so the prefix cache is not emptied first
    keeps_done: bool = True  # otherwise the window's `done` stays empty, and memory does not grow with the trial
    expected_s: float | None = None  # when its last task falls due, if that is known. It gives the time left.
    pace: Pace | None = None  # if given, and building is too slow for it, its tasks are built beforehand
    usual_request_s: float | None = None  # as the warm-up showed
    usual_wait_s: float = 0.0  # for which a conversation keeps its slot between turns, for each request
    watch: Callable[[Done], None] | None = None  # sees each finished job
    lead: Lead | None = None  # for a loop that is to count only while its load is steady

    @property
    def is_loop(self) -> bool:
        """Whether it is a loop and nothing else, so that its sending can be held up."""
        return self.load in (Load.OPEN, Load.CLOSED) and not self.side


class Attempt(NamedTuple):
    number: int = 0
    pace: Pace | None = None  # if its prompts are to be built before it starts

    def after(self, window: Window) -> Attempt | None:
        """The next, if the trial of this one is void."""
        if window.was_starved and not self.pace and window.finished <= _MOST_PREBUILT:
            return Attempt(self.number + 1, Pace(math.inf, _ROOM * window.finished))
        if window.stalled_requests and window.length_s < _SHORT_S and self.number < _MOST_RERUNS:
            return self._replace(number=self.number + 1)
        return None
