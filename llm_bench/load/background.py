"""Keeps Python from delaying the driver: threads beside it share its one lock, and the collector stops them all."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator

from llm_bench.backends.base import Backend
from llm_bench.records import now

_SWITCH_S = 0.0002  # Python would otherwise let a busy thread keep the driver waiting for 5 ms
_SLICE_S = 0.0002
_REST_S = 0.0003


class _SwitchInterval:
    """It belongs to the whole process, so the last thread to end puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0
        self._usual_s = 0.0

    @contextlib.contextmanager
    def shortened(self) -> Iterator[None]:
        with self._lock:
            if not self._threads:
                self._usual_s = sys.getswitchinterval()
                sys.setswitchinterval(_SWITCH_S)
            self._threads += 1
        try:
            yield
        finally:
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    sys.setswitchinterval(self._usual_s)


interruptible = _SwitchInterval().shortened


class Slices:
    """Cuts long work into slices, with a rest after each in which the driver has the lock to itself."""

    def __init__(self) -> None:
        self._ends = now() + _SLICE_S

    def rest_if_due(self) -> None:
        if now() > self._ends:
            time.sleep(_REST_S)
            self._ends = now() + _SLICE_S


class Collector:
    """A process that only sends load is spared those passes, which would delay its sends and timestamps.

    A process that holds an engine is treated as vLLM's server treats its own: the heap is frozen once after the start,
    and the collector is then left alone. Sparing it too would favour the modes that run in this process.
    """

    def __init__(self, backend: Backend) -> None:
        self._holds_engine = backend.local and not backend.client_apart
        self._is_virtual = backend.virtual

    def after_start(self) -> None:
        if self._holds_engine:
            gc.collect()
            gc.freeze()
        if self._is_virtual:  # no figure depends on it, and collecting would only slow the replay
            gc.set_threshold(100_000)

    def during_window(self) -> None:
        if not self._holds_engine:
            gc.freeze()

    def after_window(self) -> None:
        if not self._holds_engine:
            gc.unfreeze()
