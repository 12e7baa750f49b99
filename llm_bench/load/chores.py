"""Work that a thread does beside the driver. It shares Python's one lock, so it must never hold that for long."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from llm_bench.records import now

_SWITCH_S = 0.0002  # Python would otherwise let a busy thread keep the driver waiting for 5 ms
_SLICE_S = 0.0002
_REST_S = 0.0003


class _SwitchInterval:
    """It belongs to the whole process, so the last chore to end puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chores = 0
        self._usual_s = 0.0

    @contextlib.contextmanager
    def shortened(self) -> Iterator[None]:
        with self._lock:
            if not self._chores:
                self._usual_s = sys.getswitchinterval()
                sys.setswitchinterval(_SWITCH_S)
            self._chores += 1
        try:
            yield
        finally:
            with self._lock:
                self._chores -= 1
                if not self._chores:
                    sys.setswitchinterval(self._usual_s)


interruptible = _SwitchInterval().shortened


class Slices:
    """Cuts a long chore into slices, with a rest after each in which the driver has the lock to itself."""

    def __init__(self) -> None:
        self._ends = now() + _SLICE_S

    def rest_if_due(self) -> None:
        if now() > self._ends:
            time.sleep(_REST_S)
            self._ends = now() + _SLICE_S
