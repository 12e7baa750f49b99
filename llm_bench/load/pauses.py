"""The times for which the client sends nothing: a pause that the user asked for, and a stall that nobody did."""

from __future__ import annotations

import math
import time

from llm_bench.records import Done, Pause, Stall, Window

LOOK_S = 0.02  # how often a driver that is running looks at the clock
_STALL_S = 0.1


class Pauses:
    """While the command is suspended, as by Ctrl-Z, the driver sends nothing, and what is in flight finishes."""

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


class Stalls:
    """Notices that the driver's thread has stood still, as when its process is stopped or gets no core."""

    def __init__(self, window: Window) -> None:
        self._stalls = window.stalls
        self._seen, self._cpu_s = window.start, time.thread_time()

    def look(self, now: float) -> float:
        """Returns the length of a stall that has just ended, or 0. A thread that was working is only too slow."""
        if (gap_s := now - self._seen) < LOOK_S / 2:
            return 0.0
        cpu_s = time.thread_time()
        stood_s = gap_s - (cpu_s - self._cpu_s)
        self._seen, self._cpu_s = now, cpu_s
        if stood_s < max(_STALL_S + LOOK_S, gap_s * 3 / 4):
            return 0.0
        self._stalls.append(Stall(now - gap_s, now))
        return gap_s

    def touched(self, done: Done) -> bool:
        """Whether a stall may have moved one of the times that its latencies come from."""
        for stall in reversed(self._stalls):
            if stall.settled < done.due:
                break
            times = done.due, done.reply.sent, done.first, done.end
            if any(time is not None and stall.began <= time <= stall.settled for time in times):
                return True
        return False
