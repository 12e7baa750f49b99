"""While the command is suspended, as by Ctrl-Z, the driver sends nothing, and what is in flight finishes."""

from __future__ import annotations

import math

from llm_bench.records import Pause, Window


class Pauses:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._began: float | None = None
        self.resumed_at = -math.inf

    @property
    def is_on(self) -> bool:
        return self._began is not None

    def begin(self, time: float) -> None:
        self._began = time

    def end(self, time: float, has_requests_in_flight: bool) -> float:
        """Returns how long it lasted."""
        assert self._began is not None
        began, self._began, self.resumed_at = self._began, None, time
        idle_s = 0.0 if has_requests_in_flight else time - max(began, self._window.end)
        self._window.pauses.append(Pause(began, time, idle_s))
        return time - began
