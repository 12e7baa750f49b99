"""A cell or a ratio in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from llm_bench.analysis.comparison.contrasts import Contrast
from llm_bench.analysis.comparison.difference import Standing
from llm_bench.analysis.results.cell import MARKED_METHODS, Cell
from llm_bench.analysis.results.overview import Row
from llm_bench.records import Metric
from llm_bench.reporting import phrases
from llm_bench.reporting.numbers import percent, show, show_ratio

_EXACT = 1e-6  # launches that differ by less differ only in their rounding
_WIDEST = 1000  # an interval beyond this says nothing


def number(cell: Cell) -> str:
    if cell.value is None:
        return f"unknown in {len(cell.gaps)} of {len(cell.launches)} launches"
    return show(cell.value, cell.metric.unit)


def method_marks(cells: Sequence[Cell]) -> list[str]:
    counts = Counter(cell.method for cell in cells if cell.method in MARKED_METHODS)
    return [method if count == len(cells) else f"partly {method}" for method, count in counts.items()]


def in_brackets(remarks: Sequence[str]) -> str:
    return f" ({', '.join(remarks)})" if remarks else ""


def marked(cell: Cell) -> str:
    return number(cell) + in_brackets(cell.marks)


def in_full(cell: Cell) -> str:
    """With its interval, for a sentence."""
    if not cell.interval:
        return marked(cell)
    low, high = (show(edge, cell.metric.unit) for edge in cell.interval)
    return number(cell) + in_brackets([*cell.marks, f"95% interval {low} to {high}"])


def spread(cell: Cell) -> str:
    """Its interval in short, or nothing."""
    if not cell.value or (reach := cell.half_width) is None or (not reach and cell.bracket == 1):
        return ""
    if cell.metric.unit == "share" and cell.interval:  # beside a percentage, ±3% would read as points
        return f"[{', '.join(show(edge, 'share') for edge in cell.interval)}]"
    share = reach / abs(cell.value) + cell.bracket - 1
    return f"±{percent(max(share, 0.001))}" if share > _EXACT else ""


def has_useful_interval(contrast: Contrast) -> bool:
    return contrast.standing is not None and contrast.high <= _WIDEST


def ratio_text(contrast: Contrast | None) -> str:
    if not (contrast and contrast.ratio and contrast.standing):
        return ""
    if not has_useful_interval(contrast):
        return Standing.WITHIN_NOISE if contrast.low <= 1 else contrast.standing
    return f"x{show_ratio(contrast.ratio.value, contrast.low, contrast.high)} {contrast.standing}"


def format_cells(row: Row, *parts: tuple[Metric, str]) -> str:
    """Fills in each part whose metric the row has. The first gets its interval."""
    cells = [(cell, text) for metric, text in parts if (cell := row.cell(metric))]
    texts = [text.format(marked(cell) if place else in_full(cell)) for place, (cell, text) in enumerate(cells)]
    return phrases.listed(texts)


def figure_phrases(row: Row, figures: Sequence[tuple[Metric, str]]) -> list[str]:
    cells = [(f"{metric.name} {stat}".strip(), row.cell(metric, stat)) for metric, stat in figures]
    return [f"{name} is {marked(cell)}" for name, cell in cells if cell]


def value_of(row: Row, metric: Metric) -> float:
    cell = row.cell(metric)
    return cell.value if cell and cell.value is not None else 0.0
