"""When a trial runs again, because the client held it up."""

from __future__ import annotations

import math
from typing import NamedTuple

from llm_bench.load.backlog import Pace
from llm_bench.records import Window

_MOST_RERUNS = 3
_SHORT_S = 30.0  # a longer trial keeps its figures, and leaves its stalls out
_MOST_PREBUILT = 100_000  # requests
_ROOM = 10  # a closed loop that is not starved gets further in its time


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
