"""A row's figures as parts of a sentence."""

from __future__ import annotations

from collections.abc import Sequence

from llm_bench.records import Metric
from llm_bench.reporting import phrases
from llm_bench.reporting.overview import Row


def said(row: Row, *parts: tuple[Metric, str]) -> str:
    """Fills in each part whose metric the row has. The first gets its interval."""
    cells = [(cell, text) for metric, text in parts if (cell := row.cell(metric))]
    texts = [text.format(cell.text if place else cell.in_full) for place, (cell, text) in enumerate(cells)]
    return phrases.listed(texts)


def figures_of(row: Row, figures: Sequence[tuple[Metric, str]]) -> list[str]:
    cells = [(f"{metric.name} {stat}".strip(), row.cell(metric, stat)) for metric, stat in figures]
    return [f"{name} is {cell.text}" for name, cell in cells if cell]


def value_of(row: Row, metric: Metric) -> float:
    cell = row.cell(metric)
    return cell.value if cell and cell.value is not None else 0.0
