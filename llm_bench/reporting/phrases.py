"""The pieces that answers are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence

from llm_bench.analysis.judging import Judgement
from llm_bench.records import Better, Point

BUSY_HOST = "Other processes kept the host busy, so the answer may be different on an idle one."
NEGLIGIBLE = 0.01  # a smaller difference is not called one
_SPEED_UNITS = ("s", "tokens/s", "requests/s", "bytes/s")


def percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:,.0%}"


def bound(share: float) -> str:
    """Rounded up, since it follows words such as "within"."""
    digits = 3 if share < 0.1 else 2
    return percent(math.ceil(share * 10**digits - 1e-9) / 10**digits)


def furthest_from_equal(judgements: Sequence[Judgement]) -> float:
    """How large a difference their intervals allow, in either direction."""
    return max(max(each.row.ci_high - 1, 1 - each.row.ci_low) for each in judgements)


def is_worse(judgement: Judgement) -> bool:
    return (judgement.row.ratio < 1) == (judgement.row.better == Better.HIGHER)


def direction(judgement: Judgement) -> str:
    if judgement.row.unit in _SPEED_UNITS:
        return "slower" if is_worse(judgement) else "faster"
    return "worse" if is_worse(judgement) else "better"


def names(judgement: Judgement) -> tuple[str, str]:
    """Of the candidate and the base."""
    pair = judgement.pair
    if pair and pair.base and pair.candidate and pair.base.record.label != pair.candidate.record.label:
        return pair.candidate.record.label, pair.base.record.label
    return "the candidate", "the base"


def metric_name(judgement: Judgement) -> str:
    row = judgement.row
    return f"{row.metric}" if row.stat == "value" else f"{row.metric} {row.stat}"


def difference(judgement: Judgement, among: Sequence[Judgement]) -> str:
    """Such as "ttft p50 12% higher at batch_size=4 (95% interval 9.1% to 15%)", for an interval that leaves out 1."""
    row = judgement.row
    near, far = sorted(abs(edge - 1) for edge in (row.ci_low, row.ci_high))
    change = f"{percent(abs(row.ratio - 1))} {'higher' if row.ratio > 1 else 'lower'}"
    return f"{metric_name(judgement)} {change}{_at(judgement, among)} (95% interval {percent(near)} to {percent(far)})"


def _at(judgement: Judgement, among: Sequence[Judgement]) -> str:
    """Its point, by the labels that tell it from the others."""
    assert judgement.figure
    points = [other.figure.key.point for other in among if other.figure]
    own = judgement.figure.key.point
    telling = {name: value for name, value in own.items() if any(point.get(name) != value for point in points)}
    return f" at {Point(telling).name}" if telling else ""


def more_launches(count: int) -> str:
    return f"about {count} more {'launch' if count == 1 else 'launches'} of each case would settle it"


def sentence(text: str) -> str:
    """A case's label keeps its spelling at the start."""
    starts_with_our_word = text.startswith(("the candidate", "whether "))
    return (text[0].upper() + text[1:] if starts_with_our_word else text).rstrip(".") + "."
