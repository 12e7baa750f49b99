"""Checks that an engine really rests while it waits for its turn."""

from __future__ import annotations

from llm_bench.records import Finding, now
from llm_bench.records.findings import BUSY_WHILE_WAITING

_LEAST_WAITED_S = 0.5  # the system counts CPU time in steps of 10 ms


class Waiting:
    """Its methods are given the CPU time that the launch's processes have used so far."""

    def __init__(self) -> None:
        self._began: tuple[float, float] | None = None
        self._waited_s = self._cpu_s = 0.0

    def begin(self, cpu_s: float) -> None:
        self._began = now(), cpu_s

    def end(self, cpu_s: float) -> None:
        if self._began:
            time, cpu_before_s = self._began
            self._waited_s += now() - time
            self._cpu_s += max(0.0, cpu_s - cpu_before_s)
        self._began = None

    def finding(self, cpu_count: int) -> Finding | None:
        """An engine that is busy during the others' trials slows them as much as itself, which hides its own cost."""
        if self._waited_s < _LEAST_WAITED_S or self._cpu_s / self._waited_s < max(0.25, 0.1 * cpu_count):
            return None
        detail = (
            f"the engine kept {self._cpu_s / self._waited_s:.1f} cores busy while it waited for its turn, which may "
            "have slowed the other cases. Set interleave=false."
        )
        return BUSY_WHILE_WAITING(detail)
