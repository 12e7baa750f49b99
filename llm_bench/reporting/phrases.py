"""The pieces that answers are made of."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from llm_bench.records.words import counted
from llm_bench.reporting.numbers import percent, rounded_ratio, show

BUSY_HOST = "Other processes kept the host busy, so the answer may be different on an idle one."
SPEED_UNITS = ("s", "tokens/s", "requests/s", "bytes/s", "times")
_LONGEST_ASIDE = 200
_LARGEST_BOUND = 1e6


def bound(share: float) -> str:
    """Rounded up, since it follows words such as "within"."""
    if share > _LARGEST_BOUND:
        return "any size"
    digits = 3 if share < 0.1 else 2
    return percent(math.ceil(share * 10**digits - 1e-9) / 10**digits)


def word_for(unit: str | None, is_worse: bool) -> str:
    if unit in SPEED_UNITS:
        return "slower" if is_worse else "faster"
    return "worse" if is_worse else "better"


def change(ratio: float, low: float, high: float, point: str = "") -> str:
    if math.isinf(ratio):
        return f"above 0{' at ' + point if point else ''}, where it was 0"
    decimals, *edges = rounded_ratio(ratio, low, high)
    shares = abs(round(ratio, decimals) - 1), *sorted(abs(edge - 1) for edge in edges)
    size, near, far = (f"{share:,.{decimals - 2}%}" if share < math.inf else "any size" for share in shares)
    return f"{size} {'higher' if ratio > 1 else 'lower'}{point and ' at '}{point} (95% interval {near} to {far})"


def slo(limits: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {show(limit, 's')}" for name, limit in limits.items() if limit)


def listed(parts: Sequence[str]) -> str:
    if len(parts) < 3:
        return " and ".join(parts)
    return f"{', '.join(parts[:-1])}, and {parts[-1]}"


def in_short(reason: str) -> str:
    """For the middle of a sentence."""
    return textwrap.shorten(reason, _LONGEST_ASIDE, placeholder="…").rstrip(".")


def others_in_the_table(count: int, what: str) -> list[str]:
    """The sentence that says what an answer leaves out, if it does."""
    return [f"The table has {counted(count, f'more {what}')}."] if count > 0 else []


def more_launches(count: int) -> str:
    return f"about {counted(count, 'more launch')} of each case would settle it"


def sentence(text: str, names: Iterable[str]) -> str:
    """One of the cases' `names` keeps its spelling at the start."""
    starts_with_name = any(text.startswith(f"{name} ") for name in names)
    return (text if starts_with_name else text[0].upper() + text[1:]).rstrip(".") + "."
