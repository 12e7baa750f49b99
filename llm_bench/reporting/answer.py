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
    """Beside a comparison, only each case's reach within its SLO is told, or the operations of the first case."""
    found = []
    for place, series in enumerate(overview.measured[:_MOST_CASES]):
        if not were_compared:
            own = costs.of_operations(series) or costs.of_load(series)
        elif len(overview.measured) <= _MOST_CASES and (within_slo := costs.within_slo(series)):
            own = [within_slo]
        else:
            own = [] if place else costs.of_operations(series)
        if own and len(overview.series) > 1:
            own[0] = f"For {series.name}: {own[0]}"
        found += own
    return found
