"""What an experiment shows, in a few plain sentences. The console and the page both open with them."""

from __future__ import annotations

from collections import defaultdict

from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.outputs import Agreement, Total, all_of
from llm_bench.analysis.results.overview import CaseSeries, Overview, point_names
from llm_bench.records.words import counted
from llm_bench.reporting import phrases
from llm_bench.reporting.answers import capacity, fleet, loads
from llm_bench.reporting.answers.calibration import calibration_sentences
from llm_bench.reporting.answers.modes import ModeCosts
from llm_bench.reporting.answers.operations import operation_sentences
from llm_bench.reporting.answers.ranking import ranking
from llm_bench.reporting.figures import (
    in_full,
    marked,
)
from llm_bench.store.manifest import are_repeats

_MOST_CASES = 3
_MOST_NAMES = 3
_WIDE_OPEN = 0.25  # so wide an interval could hide a mode that slows the model's steps


def answer(contrasts: Contrasts) -> list[str]:
    overview = contrasts.overview
    if overview.series and all(series.has_failed for series in overview.series):
        before = " The figures are of what ran before that." if overview.measured else ""
        return [f"Every launch failed, so there is no answer.{before}"]
    rates, winner = [*fleet.sentences(overview), *capacity.sentences(contrasts)], ranking(contrasts)
    whole = [series for series in overview.measured if series not in contrasts.doing_less] or overview.measured
    calibrated = [own for each in overview.measured if (own := _named(overview, each, calibration_sentences(each)))]
    if calibrated:
        sentences = [*(text for own in calibrated[:_MOST_CASES] for text in own[:-1]), calibrated[0][-1]]
    elif rates:
        sentences = [*rates, *winner]
    elif winner:
        sentences = [*_about_modes(contrasts, winner), *_named(overview, whole[0], operation_sentences(whole[0]))]
    else:
        sentences = _about_each_case(overview)
    sentences = [*loads.slo_lead(whole, names_cases=len(overview.series) > 1), *sentences]
    if not sentences:
        return ["There is no answer, since the figures that it needs were not measured."]
    sentences += _about_outputs(overview)
    if overview.results.host_was_busy:
        sentences.append(phrases.BUSY_HOST)
    return sentences


def _about_modes(contrasts: Contrasts, ranked: list[str]) -> list[str]:
    """The model's noise hides the modes' own costs from a ranking, so those stand in for one that shows nothing."""
    modes, tests = ModeCosts(contrasts.overview), contrasts.tests
    found = [each for series, base in contrasts.bases.items() for each in contrasts.against(series, base, tests)]
    if modes.are_settled and not any(each.differs or each.why_not for each in found):
        is_wide_open = any(each.reach > _WIDE_OPEN for each in found)
        return [*modes.sentences(may_advise=True), *(ranked if is_wide_open else ())]
    return [*ranked, *modes.sentences(may_advise=False)]


def _about_each_case(overview: Overview) -> list[str]:
    found, sound = [], [series for series in overview.measured if not series.has_failed]
    for series in sound[:_MOST_CASES]:
        found += _named(overview, series, operation_sentences(series) or loads.load_sentences(series))
    if not found:
        return []
    return [*found, *phrases.others_in_the_table(len(sound) - _MOST_CASES, "case")]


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
        others = (
            f", and {counted(len(differing) - 1, 'more case differs', 'more cases differ')} too"
            if differing[1:]
            else ""
        )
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
