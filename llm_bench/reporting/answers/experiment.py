"""What an experiment shows, in a few plain sentences. The console and the page both open with them."""

from __future__ import annotations

from collections import defaultdict

from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.outputs import Agreement, Total, all_of
from llm_bench.analysis.results.overview import CaseSeries, Overview, point_names
from llm_bench.reporting import phrases
from llm_bench.reporting.answers import capacity, loads
from llm_bench.reporting.answers.loads import slo_reach, slo_reach_of_many
from llm_bench.reporting.answers.operations import operation_sentences
from llm_bench.reporting.answers.ranking import ranking
from llm_bench.reporting.figures import (
    in_full,
    marked,
)
from llm_bench.store.manifest import are_repeats

_MOST_CASES = 3
_MOST_NAMES = 3


def answer(contrasts: Contrasts) -> list[str]:
    overview = contrasts.overview
    rates, winner = capacity.sentences(contrasts), ranking(contrasts)
    if rates:
        sentences = [*rates, *winner]
    elif winner:
        sentences = [*winner, *_beside_a_ranking(contrasts)]
    else:
        sentences = _about_each_case(overview)
    if not sentences:
        return ["There is no answer, since the figures that it needs were not measured."]
    sentences += _about_outputs(overview)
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
    return reaches or _named(overview, cases[0], operation_sentences(cases[0]))


def _about_each_case(overview: Overview) -> list[str]:
    found = []
    for series in overview.measured[:_MOST_CASES]:
        found += _named(overview, series, operation_sentences(series) or loads.load_sentences(series))
    if not found:
        return []
    return [*found, *phrases.others_in_the_table(len(overview.measured) - _MOST_CASES, "case")]


def _named(overview: Overview, series: CaseSeries, sentences: list[str]) -> list[str]:
    if sentences and len(overview.series) > 1:
        return [f"For {series.name}: {sentences[0]}", *sentences[1:]]
    return sentences


def about_base(overview: Overview) -> list[str]:
    """Nothing unless the case that was to be the base has no results."""
    if len(overview.measured) < 2:
        return []
    base, first_run = overview.measured[0], overview.results.run_ids[0]
    is_of_base = any(are_repeats(first_run, run_id) for case in base.cases for run_id in case.records)
    if first_run not in overview.results.records and not is_of_base:
        return [f"The first launch, {first_run}, has no results, so {base.name} is the base."]
    if base is not overview.series[0]:
        return [f"The first case, {overview.series[0].name}, has no results, so {base.name} is the base."]
    return []


def _about_outputs(overview: Overview) -> list[str]:
    return [*_agreement(overview), *_validity(overview), *_acceptance(overview)]


def _agreement(overview: Overview) -> list[str]:
    results = overview.results
    by_names: dict[tuple[str, str], list[Agreement]] = defaultdict(list)
    for each in results.agreements:
        name, base = (results.names[results.records[id].variant_id].label for id in (each.run_id, each.base_id))
        by_names[name, base].append(each)
    totals = {names: Total.of(parts) for names, parts in by_names.items()}
    known = {names: total for names, total in totals.items() if not (total.why_unknown or total.why_too_few)}
    differing = sorted((names for names in known if known[names].first), key=lambda names: known[names].share)
    same = [names for names in known if not known[names].first]
    found = []
    if differing:
        (name, base), total = differing[0], known[differing[0]]
        others = f", and {len(differing) - 1} more case(s) differ too" if differing[1:] else ""
        found.append(
            f"{name} gave the same output as {base} for {total.agreed:,} of {total.compared:,} requests{others}."
        )
    if same:
        found.append(_all_the_same({names: known[names] for names in same}))
    unknown = [names for names in totals if names not in known]
    if unknown and (found or any(record.is_job for record in results.records.values())):
        (name, base), total = unknown[0], totals[unknown[0]]
        why = phrases.in_short(total.why_unknown or total.why_too_few)
        found.append(f"Whether {name} gave the same outputs as {base} is not known ({why}).")
    return found


def _all_the_same(totals: dict[tuple[str, str], Total]) -> str:
    names, bases = [name for name, _ in totals], {base for _, base in totals}
    subject = phrases.listed(names) if len(names) <= _MOST_NAMES else f"{len(names)} cases"
    base = bases.pop() if len(bases) == 1 else "the first case with the same requests"
    counts = {total.compared for total in totals.values()}
    requests = all_of(counts.pop()) if len(counts) == 1 else "all the requests"
    served = "that both served" if any(total.failed for total in totals.values()) else "that could be compared"
    return f"{subject} gave the same output as {base} for {requests} {served}."


def _validity(overview: Overview) -> list[str]:
    cells = {row: cell for row in overview.rows if (cell := row.cell(catalog.VALID_OUTPUT_RATE))}
    if not cells:
        return []
    worst = min(cells, key=lambda row: cells[row].value or 0.0)
    if cells[worst].value == 1 and all(cell.is_whole for cell in cells.values()):
        return ["Every output met its JSON schema."]
    name = worst.series.name if len(overview.series) > 1 else ""
    where = " at ".join(filter(None, [name, point_names([row.point for row in cells])[worst.point]]))
    return [
        f"{marked(cells[worst])} of the outputs met their JSON schema{f' in the worst case, {where}' if where else ''}."
    ]


def _acceptance(overview: Overview) -> list[str]:
    rows = [row for row in overview.rows if row.cell(catalog.ACCEPTANCE_RATE)]
    if not rows:
        return []
    row = rows[0]
    rate, length = row.cell(catalog.ACCEPTANCE_RATE), row.cell(catalog.MEAN_ACCEPTED_LENGTH)
    assert rate and length
    name = row.series.name if len(overview.series) > 1 else "The engine"
    point = point_names([each.point for each in rows])[row.point]
    at = f" at {point}" if point else ""
    return [f"{name} accepted {in_full(rate)} of the drafted tokens{at}, so a step with a draft gave {marked(length)}."]
