"""What an engine's core reports of its steps, and of each request's way through them. docs/steps.md defines it."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

STEP_FIELDS = (
    "core", "step", "start", "prefill_requests", "prefill_tokens", "prefill_pairs", "decode_requests", "decode_tokens",
    "decode_context", "model_s", "gap_s", "core_s", "running", "waiting", "preempted", "kv_cache_usage",
)  # fmt: skip
EVENT_FIELDS = ("core", "request", "sample", "event", "time", "tokens")


class Event(IntEnum):
    REACHED = 0  # the core has received the request
    SCHEDULED = 1  # its first step has started, or its first since it was preempted
    PREFILLED = 2  # the step that completed that prefill has ended
    PREEMPTED = 3
    FINISHED = 4


class StepBatch(NamedTuple):
    """Arrays of floats, with the columns of STEP_FIELDS and of EVENT_FIELDS. Each core's rows are in order."""

    steps: Any
    events: Any
