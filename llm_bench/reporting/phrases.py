"""The pieces that answers are made of."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence

from llm_bench.records import Metric
from llm_bench.reporting import phrases
from llm_bench.reporting.numbers import percent, show
from llm_bench.reporting.overview import Row

BUSY_HOST = "Other processes kept the host busy, so the answer may be different on an idle one."
SPEED_UNITS = ("s", "tokens/s", "requests/s", "bytes/s")
_LONGEST_ASIDE = 200


def bound(share: float) -> str:
    """Rounded up, since it follows words such as "within"."""
    digits = 3 if share < 0.1 else 2
    return percent(math.ceil(share * 10**digits - 1e-9) / 10**digits)


def word_for(unit: str | None, is_worse: bool) -> str:
    if unit in SPEED_UNITS:
        return "slower" if is_worse else "faster"
    return "worse" if is_worse else "better"


def change(ratio: float, low: float, high: float, point: str = "") -> str:
    near, far = sorted(abs(edge - 1) for edge in (low, high))
    size = f"{percent(abs(ratio - 1))} {'higher' if ratio > 1 else 'lower'}"
    return f"{size}{' at ' + point if point else ''} (95% interval {percent(near)} to {percent(far)})"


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
    if count < 1:
        return []
    plural = "es" if what.endswith("ch") else "s"
    return [f"The table has {count} more {what}{plural if count > 1 else ''}."]


def more_launches(count: int) -> str:
    return f"about {count} more {'launch' if count == 1 else 'launches'} of each case would settle it"


def sentence(text: str) -> str:
    """A case's label keeps its spelling at the start."""
    starts_with_our_word = text.startswith(("the candidate", "the other cases", "whether ", "about "))
    return (text[0].upper() + text[1:] if starts_with_our_word else text).rstrip(".") + "."


def format_cells(row: Row, *parts: tuple[Metric, str]) -> str:
    """Fills in each part whose metric the row has. The first gets its interval."""
    cells = [(cell, text) for metric, text in parts if (cell := row.cell(metric))]
    texts = [text.format(cell.text if place else cell.in_full) for place, (cell, text) in enumerate(cells)]
    return phrases.listed(texts)


def figure_phrases(row: Row, figures: Sequence[tuple[Metric, str]]) -> list[str]:
    cells = [(f"{metric.name} {stat}".strip(), row.cell(metric, stat)) for metric, stat in figures]
    return [f"{name} is {cell.text}" for name, cell in cells if cell]


def value_of(row: Row, metric: Metric) -> float:
    cell = row.cell(metric)
    return cell.value if cell and cell.value is not None else 0.0
