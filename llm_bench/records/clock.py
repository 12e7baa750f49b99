"""The clock that every timestamp comes from."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

# All processes of a machine share this clock, so the parent's samples line up with the child's trials.
now = time.monotonic


@dataclass(frozen=True)
class Clock:
    """How the driver and the bench read the time and wait. Tests give them one that only their backend advances."""

    now: Callable[[], float]
    sleep: Callable[[float], None]


SYSTEM_CLOCK = Clock(now, time.sleep)
