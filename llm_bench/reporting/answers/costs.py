"""What a load costs, in words."""

from __future__ import annotations

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.overview import Row
from llm_bench.reporting import phrases
from llm_bench.reporting.figures import in_brackets
from llm_bench.reporting.numbers import show


def cost_sentence(row: Row, subject: str = "That") -> list[str]:
    """Nothing without `meters.price_per_hour`."""
    record = row.case.record
    units = {
        catalog.COST_PER_MONTH: "a month",
        catalog.COST_PER_MILLION_TOKENS: f"per million {'prompt' if record.embeds else 'output'} tokens",
        catalog.COST_PER_MILLION_TOTAL_TOKENS: "" if record.embeds else "per million tokens in and out",
        catalog.COST_PER_THOUSAND_REQUESTS: "per thousand requests",
    }
    cells = [(cell, unit) for metric, unit in units.items() if unit and (cell := row.cell(metric))]
    if not cells or (price := record.keys.meters.price_per_hour) is None:
        return []
    # A fleet is as large as the launch that needed the most.
    value_of = (lambda cell: max(cell.values)) if row.cell(catalog.COST_PER_MONTH) else (lambda cell: cell.value)
    costs = phrases.listed([f"{show(value_of(cell), 'currency')} {unit}" for cell, unit in cells])
    first = cells[0][0]
    remarks = in_brackets([*first.marks, *filter(None, [first.note])])
    return [f"{subject} costs {costs}{remarks}, at {price:g} an hour for a replica."]
