"""The clock that every timestamp comes from."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

# All processes of a machine share this clock, so the parent's samples line up with the child's trials.
now = time.monotonic


@dataclass(frozen=True)
class Clock:
    """How the driver and the bench read the time and wait."""

    now: Callable[[], float]
    sleep: Callable[[float], None]


SYSTEM_CLOCK = Clock(now, time.sleep)


class VirtualTime:
    """It starts at 0, and passes only when it is told to."""

    def __init__(self) -> None:
        self._time = 0.0
        self.clock = Clock(self.now, self.sleep)

    def now(self) -> float:
        return self._time

    def sleep(self, seconds: float) -> None:
        self._time += seconds

    def advance_to(self, time: float) -> None:
        self._time = max(self._time, time)


def show_duration(seconds: float) -> str:
    """In its two largest units."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
