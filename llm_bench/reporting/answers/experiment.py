"""What an experiment shows, in a few plain sentences. The console and the page both open with them."""

from __future__ import annotations

from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.results.overview import Overview, Series
from llm_bench.reporting import phrases
from llm_bench.reporting.answers import capacity, loads, outputs
from llm_bench.reporting.answers.loads import slo_reach, slo_reach_of_many
from llm_bench.reporting.answers.operations import of_operations
from llm_bench.reporting.answers.ranking import ranking

_MOST_CASES = 3


def answer(contrasts: Contrasts) -> list[str]:
    overview = contrasts.overview
    rates, winner = capacity.sentences(contrasts), ranking(contrasts)
    if rates:
        sentences = [*rates, *winner]
    elif winner:
        sentences = [*winner, *_beside_a_ranking(contrasts)]
    else:
        sentences = _of_each_case(overview)
    if not sentences:
        return ["There is no answer, since the figures that it needs were not measured."]
    sentences += outputs.sentences(overview)
    if overview.results.host_was_busy:
        sentences.append(phrases.BUSY_HOST)
    return sentences


def _beside_a_ranking(contrasts: Contrasts) -> list[str]:
    """How far the cases reach within their SLO, or else what the first case's operations cost."""
    overview = contrasts.overview
    cases = [series for series in overview.measured if series not in contrasts.doing_less] or overview.measured
    if len(cases) > _MOST_CASES:
        reaches = slo_reach_of_many(cases)
    else:
        reaches = [text for series in cases for text in _named(overview, series, slo_reach(series))]
    return reaches or _named(overview, cases[0], of_operations(cases[0]))


def _of_each_case(overview: Overview) -> list[str]:
    found = []
    for series in overview.measured[:_MOST_CASES]:
        found += _named(overview, series, of_operations(series) or loads.of_load(series))
    if not found:
        return []
    return [*found, *phrases.others_in_the_table(len(overview.measured) - _MOST_CASES, "case")]


def _named(overview: Overview, series: Series, sentences: list[str]) -> list[str]:
    if sentences and len(overview.series) > 1:
        return [f"For {series.name}: {sentences[0]}", *sentences[1:]]
    return sentences


def about_base(overview: Overview) -> list[str]:
    """Nothing unless the case that was to be the base has no results."""
    if len(overview.measured) < 2:
        return []
    base, first_run = overview.measured[0], overview.results.run_ids[0]
    stems = {run_id.rpartition("-r")[0] for case in base.cases for run_id in case.records}
    if first_run not in overview.results.records and first_run.rpartition("-r")[0] not in stems:
        return [f"The first launch, {first_run}, has no results, so {base.name} is the base."]
    if base is not overview.series[0]:
        return [f"The first case, {overview.series[0].name}, has no results, so {base.name} is the base."]
    return []
