"""What is done about Python's garbage collector, whose full passes stop a process for tens of milliseconds."""

from __future__ import annotations

import gc

from llm_bench.backends.base import Backend


class Collector:
    """A process that only sends load is spared those passes, which would delay its sends and timestamps.

    A process that holds an engine is treated as vLLM's server treats its own: the heap is frozen once after the start,
    and the collector is then left alone. Sparing it too would favour the modes that run in this process.
    """

    def __init__(self, backend: Backend) -> None:
        self._holds_engine = backend.local and not backend.client_apart

    def after_start(self) -> None:
        if self._holds_engine:
            gc.collect()
            gc.freeze()

    def during_window(self) -> None:
        if not self._holds_engine:
            gc.freeze()

    def after_window(self) -> None:
        if not self._holds_engine:
            gc.unfreeze()
