"""How many replicas the traffic needs, what that assumes, and what it costs, in words."""

from __future__ import annotations

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.overview import Overview, Row, label, point_names
from llm_bench.records.findings import NO_FLEET
from llm_bench.records.words import counted
from llm_bench.reporting import phrases
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.answers.costs import cost_sentence
from llm_bench.reporting.figures import in_brackets
from llm_bench.reporting.numbers import show

_MOST_ROWS = 3


def sentences(overview: Overview) -> list[str]:
    """The cases that need the fewest come first."""
    rows = sorted((row for row in overview.rows if row.cell(catalog.REPLICAS_NEEDED)), key=_needed)
    failed = [each.detail for each in overview.results.check_rows if each.check == NO_FLEET.name]
    found = [f"In another launch, {failed[0]}."] if failed else []
    if failed and not rows:
        probes = overview.results.probes
        slo = capacity.slo_of(next(iter(overview.results.records.values())))
        found = [phrases.sentence(failed[0], ())]
        found += [f"The SLO is {slo}, and with {probes[-1].load:.0f} replicas, {probes[-1].reason}."] if probes else []
    if not rows:
        return found
    points = point_names(list(dict.fromkeys(row.point for row in rows)))
    told = []
    for row in rows[:_MOST_ROWS]:
        whose = " at ".join(filter(None, [row.series.name * (len(overview.series) > 1), points[row.point]]))
        first, *others = _about(overview, row)
        told += [f"For {whose}: {first}" if whose else first, *(others if row is rows[0] else cost_sentence(row))]
    has_turns = any(key.metric == catalog.CONVERSATION_TIME.name for key in rows[0].case.keys)
    units = "whole conversations" if has_turns else "single requests"
    routing = f"That assumes round robin of {units} over equal replicas, and no spare."
    return [*told, routing, *phrases.others_in_the_table(len(rows) - _MOST_ROWS, "case"), *found]


def _needed(row: Row) -> int:
    """If launches disagree, the most that one of them needed."""
    cell = row.cell(catalog.REPLICAS_NEEDED)
    assert cell
    return round(max(cell.values))


def _about(overview: Overview, row: Row) -> list[str]:
    cell, needed, record = row.cell(catalog.REPLICAS_NEEDED), _needed(row), row.case.record
    assert cell
    rate, speed = record.config["scenario"].get("rate"), record.config["workload"].get("speed")
    traffic = "The trace" if speed in (1, None) else f"The trace at {label(speed)} times its speed"
    traffic = f"A rate of {show(rate, 'requests/s')}" if rate else traffic
    remarks = cell.marks
    if (band := cell.band) and band[0] < band[1]:
        remarks.append(f"95% interval {band[0]:.0f} to {band[1]:.0f}")
    if min(cell.values) < needed:
        remarks.append(f"and only {min(cell.values):.0f} in another launch")
    replicas = counted(needed, "replica") + in_brackets(remarks)
    found = [f"{traffic} needs {replicas} to meet the SLO ({capacity.slo_of(record)})."]
    run_ids = row.case.records
    fewer = [each for each in overview.results.probes if each.run_id in run_ids and each.search == row.point]
    if reason := capacity.commonest_reason([each for each in fewer if each.load == needed - 1]):
        found.append(f"With {needed - 1}, {phrases.in_short(reason)}.")
    return [*found, *cost_sentence(row), *([phrases.sentence(cell.note, ())] if cell.note else [])]
