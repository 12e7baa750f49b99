"""What the cause of a difference is found from: one launch's steps at one point, in so few numbers that a baseline
can hold them."""

from __future__ import annotations

from typing import Annotated

import msgspec

# A stretch of a request's life is split by where the request was, and by what its core did meanwhile.
QUEUED, RUNNING, PREEMPTED = PLACES = range(3)
DECODE_STEP, PREFILL_STEP, GAP, IDLE = ACTIVITIES = range(4)
IN_MODEL = [DECODE_STEP, PREFILL_STEP]

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_CELLS = len(PLACES) * len(ACTIVITIES)


class Stretch(msgspec.Struct, array_like=True):
    """The mean time that some requests took from one moment of their lives to another."""

    front_end_s: _Seconds
    core_s: Annotated[list[_Seconds], msgspec.Meta(min_length=_CELLS, max_length=_CELLS)]  # by place, then activity


class ShapeTimes(msgspec.Struct, array_like=True):
    """The steps of about one shape, with their mean times."""

    shape: int  # its lowest bit is their activity: DECODE_STEP or PREFILL_STEP
    steps: _Amount
    model_s: _Amount
    gap_s: _Amount


class StepSummary(msgspec.Struct, array_like=True):
    stretches: dict[str, Stretch]  # by the latency that each explains
    shapes: list[ShapeTimes]
    is_open_loop: bool
    core_bound: _Amount  # the share of the steps whose result was ready before the core came for it
    mean_requests: _Amount  # in a step
    most_running: _Amount
    most_tokens: _Amount  # in a step
    most_kv_cache_usage: _Amount
    preemptions: _Amount  # per request
    computed: _Amount  # the share of the prompts' tokens that no cache held
