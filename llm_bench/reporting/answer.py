"""What an experiment shows, in a few plain sentences. The console and the page both open with them."""

from __future__ import annotations

from llm_bench.analysis.comparison import compare_within
from llm_bench.reporting import capacity, costs, phrases
from llm_bench.reporting.contrasts import Contrasts
from llm_bench.reporting.gate_answer import gate_answer
from llm_bench.reporting.overview import Overview
from llm_bench.reporting.ranking import ranking

_MOST_CASES = 3


def answer(contrasts: Contrasts) -> list[str]:
    overview = contrasts.overview
    results = overview.results
    if gate := results.gate:
        return gate_answer(compare_within(results, gate.key, gate.criteria, results.level))
    rates, winner = capacity.sentences(overview), ranking(contrasts)
    sentences = [*rates, *winner] if rates else [*winner, *_of_single_cases(overview, were_compared=bool(winner))]
    if not sentences:
        return ["There is no answer, since the figures that it needs were not measured."]
    if results.host_was_busy:
        sentences.append(phrases.BUSY_HOST)
    return sentences


def _of_single_cases(overview: Overview, were_compared: bool) -> list[str]:
    """Beside a comparison, only the operations of its first case are told."""
    found = []
    for series in overview.measured[: 1 if were_compared else _MOST_CASES]:
        own = costs.of_operations(series) or ([] if were_compared else costs.of_load(series))
        if own and len(overview.series) > 1:
            own[0] = f"For {series.name}: {own[0]}"
        found += own
    return found
