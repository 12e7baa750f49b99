"""vLLM's schedulers with a delay in each step, for benchmarks/causes.py."""

from __future__ import annotations

import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


class InTurn(Scheduler):
    """For an engine that does not schedule while its device works."""

    def schedule(self, *args: Any, **keys: Any) -> Any:
        time.sleep(0.002)
        return super().schedule(*args, **keys)


class Overlapping(AsyncScheduler):
    """Slower than a step, so that the device cannot hide it."""

    def schedule(self, *args: Any, **keys: Any) -> Any:
        time.sleep(0.014)
        return super().schedule(*args, **keys)
