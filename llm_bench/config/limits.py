"""The most that a config may ask for. Beyond these, a number is a slip that would fill the memory or wait for ever."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from llm_bench.errors import UsageError

MOST_LAUNCHES = 100_000
MOST_AT_ONCE = 1_000_000
MOST_REQUESTS = 1_000_000_000
MOST_TOKENS = 20_000_000  # in one prompt or reply
MOST_TOKENS_AT_ONCE = 250_000_000  # in the prompts of one batch
MOST_LEVELS = 40  # of mappings and lists inside one another
MOST_VALUES = 1_000_000  # in one config
MOST_COPIES = 5_000  # values that aliases or interpolations repeat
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

_NESTED = Mapping, list, tuple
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


def check_levels(levels: int, what: str) -> None:
    if levels > MOST_LEVELS:
        raise UsageError(f"{what} is nested more than {MOST_LEVELS} levels deep")


def check_override(override: str) -> None:
    """Before it is parsed, since Hydra's parser slows down with each level."""
    key, _, value = override.partition("=")
    levels = key.count(".")
    for sign in ["", *re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[][{}()]""", value)]:
        levels += (sign in ("[", "{", "(")) - (sign in ("]", "}", ")"))
        check_levels(levels, f"the override of {key[:60]}")


def check_tree(tree: Any, what: str) -> None:
    """A Python value may hold itself, or the same list over and over."""
    level, count = [tree], 0
    for levels in range(MOST_LEVELS + 2):
        check_levels(levels, what)
        inner = [each.values() if isinstance(each, Mapping) else each for each in level if isinstance(each, _NESTED)]
        if (count := count + sum(map(len, inner))) > MOST_VALUES:
            raise UsageError(f"{what} has more than {MOST_VALUES:,} values")
        if not (level := [item for items in inner for item in items]):
            return
