"""The most that a config may ask for. Beyond these, a number is a slip that would fill the memory or wait for ever."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from llm_bench.errors import UsageError

MOST_LAUNCHES = 100_000
MOST_AT_ONCE = 1_000_000
MOST_REQUESTS = 1_000_000_000
MOST_TOKENS = 20_000_000  # in one prompt or reply
MOST_TOKENS_AT_ONCE = 250_000_000  # in the prompts of one batch
LONGEST_WAIT_S = 100_000  # a little over a day
LONGEST_POINT_S = 366 * 86_400

AtOnce = Annotated[int, msgspec.Meta(ge=1, le=MOST_AT_ONCE)]
AtOnceEach = AtOnce | Annotated[list[AtOnce], msgspec.Meta(min_length=1)]
Warmups = Annotated[int, msgspec.Meta(ge=0, le=MOST_AT_ONCE)]
Total = Annotated[int, msgspec.Meta(ge=1, le=MOST_REQUESTS)]
Length = Annotated[int, msgspec.Meta(ge=1, le=MOST_TOKENS)]
Lengths = Length | Annotated[list[Length], msgspec.Meta(min_length=1)]
Few = Annotated[int, msgspec.Meta(ge=1, le=10_000)]
FewEach = Few | Annotated[list[Few], msgspec.Meta(min_length=1)]
Processes = Annotated[int, msgspec.Meta(ge=1, le=256)]
Wait = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_WAIT_S)]
Duration = Annotated[float, msgspec.Meta(gt=0, le=LONGEST_POINT_S)]
DurationOrZero = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_POINT_S)]
Rate = Annotated[float, msgspec.Meta(ge=1 / LONGEST_WAIT_S, le=1_000_000)]
RateEach = Rate | Annotated[list[Rate], msgspec.Meta(min_length=1)]

_PREPARED_TOGETHER = ("batch_size", "concurrency", "train_batch_size")


def _largest(value: Any) -> int:
    """A user's own scenario or workload may give these keys any type."""
    return max((item for item in (value if isinstance(value, list) else [value]) if type(item) is int), default=0)


def check_tokens_at_once(scenario: Mapping[str, Any], workload: Mapping[str, Any]) -> None:
    input_len = _largest(workload.get("input_len"))
    total = _largest(scenario.get("num_requests")) or MOST_AT_ONCE
    for key in _PREPARED_TOGETHER:
        count = min(_largest(scenario.get(key)), total)
        if count * input_len > MOST_TOKENS_AT_ONCE:
            raise UsageError(
                f"scenario.{key}={count} with workload.input_len={input_len} makes {count * input_len:,} prompt tokens "
                f"at once, and the limit is {MOST_TOKENS_AT_ONCE:,}. Lower one of them."
            )


def check_length(requests: int, rate: float) -> None:
    if (days := requests / rate / 86_400) > LONGEST_POINT_S / 86_400:
        raise UsageError(
            f"{requests:,} requests at scenario.rate={rate:g} take {days:,.0f} days, and the limit is "
            f"{LONGEST_POINT_S // 86_400}. Raise the rate, or set scenario.duration_s."
        )


def check_launches(count: float, what: str) -> None:
    if count > MOST_LAUNCHES:
        raise UsageError(f"{what} makes {count:,.0f} launches, and the limit is {MOST_LAUNCHES:,}")
