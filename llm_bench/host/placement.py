"""Starts each engine's turn on the same core.

The cores of a shared machine run at different speeds for seconds at a time, and a thread tends to stay on the core
where it last ran. Two engines that settle on different cores would be compared on different hardware.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil


def _cpu_seconds_by_thread() -> dict[int, float]:
    """Of this process and those below it."""
    seconds: dict[int, float] = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds |= {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
    return seconds


@contextlib.contextmanager
def _confined(thread: int, cores: set[int]) -> Iterator[None]:
    """It does nothing to a thread that has ended, or that its engine has bound to other cores."""
    allowed = None
    with contextlib.suppress(OSError):
        allowed = os.sched_getaffinity(thread)
        if allowed & cores:
            os.sched_setaffinity(thread, allowed & cores)
    try:
        yield
    finally:
        if allowed:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, allowed)


class Placement:
    def __init__(self) -> None:
        # With several memory nodes, moving a thread could take it away from its memory.
        self._applies = sys.platform == "linux" and not Path("/sys/devices/system/node/node1").exists()
        self._before_trials: dict[int, float] | None = None

    @contextlib.contextmanager
    def on_usual_core(self) -> Iterator[None]:
        """If the engine's busiest thread runs inside this context, it does so on the last core, and then tends to stay.

        Nothing is confined afterwards, so the trial itself is scheduled as it would be anyway.
        """
        if not self._applies:
            yield
            return
        seconds = _cpu_seconds_by_thread()
        before, self._before_trials = self._before_trials, self._before_trials or seconds
        if before is None:  # nothing is known yet of which thread works
            yield
            return
        cores, own = os.sched_getaffinity(0), threading.get_native_id()
        usual, others = {max(cores)}, cores - {max(cores)}
        busiest = max(seconds, key=lambda thread: seconds[thread] - before.get(thread, 0.0))
        with _confined(busiest, usual), _confined(own, usual if busiest == own else others):
            yield
        for thread in _cpu_seconds_by_thread().keys() - seconds.keys():  # it has inherited its starter's confinement
            with contextlib.suppress(OSError):
                if os.sched_getaffinity(thread) in (usual, others):
                    os.sched_setaffinity(thread, cores)
