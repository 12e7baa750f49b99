"""When a sender of load stands still: in a stall, as when it gets no core, or in a pause, as by Ctrl-Z."""

from __future__ import annotations

import math
import time

from llm_bench.records import Pause, Reply, Stall, Window

LOOK_S = 0.02  # how often a thread that is running must look
_STALL_S = 0.1


class Stalls:
    def __init__(self, now: float) -> None:
        self._stalls: list[Stall] = []
        self._seen, self._cpu_s = now, time.thread_time()

    def look(self, now: float) -> Stall | None:
        """Returns a stall that has just ended. A thread that was working has not stalled, but is too slow."""
        if (gap_s := now - self._seen) < LOOK_S / 2:
            return None
        cpu_s = time.thread_time()
        stood_s = gap_s - (cpu_s - self._cpu_s)
        self._seen, self._cpu_s = now, cpu_s
        if stood_s < max(_STALL_S + LOOK_S, gap_s * 3 / 4):
            return None
        self._stalls.append(Stall(now - gap_s, now))
        return self._stalls[-1]

    def touching(self, reply: Reply, due: float) -> Stall | None:
        """One that may have moved a time that the reply's latencies come from."""
        for stall in reversed(self._stalls):
            if stall.settled < due:
                break
            times = due, reply.sent or due, *reply.times[:1], *reply.times[-1:], reply.done
            if any(stall.began <= each <= stall.settled for each in times):
                return stall
        return None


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
