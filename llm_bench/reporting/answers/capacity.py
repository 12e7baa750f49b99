"""A capacity search in words: the highest rate within the SLO, what stopped the next, and each probe."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.analysis.results.overview import CaseSeries, Overview, Row, point_names
from llm_bench.analysis.results.probes import ProbeResult
from llm_bench.records import Metric
from llm_bench.records.findings import NO_MAX_RATE
from llm_bench.reporting import phrases
from llm_bench.reporting.answers.costs import cost_sentence
from llm_bench.reporting.figures import (
    in_full,
    marked,
    number,
)
from llm_bench.store.run_record import RunRecord

LOAD_UNITS = {"rate": "requests/s", "speed": "times the trace's speed", "replicas": "replicas"}
_MOST_SEARCHES = 3


class RateTried(NamedTuple):
    load: float
    met: int  # how many probes did
    missed: int
    reason: str  # the commonest


def probes_of(overview: Overview, series: CaseSeries) -> list[ProbeResult]:
    """By rate."""
    run_ids = {run_id for case in series.cases for run_id in case.records}
    return sorted((probe for probe in overview.results.probes if probe.run_id in run_ids), key=lambda probe: probe.load)


def rates_tried(probes: list[ProbeResult]) -> list[RateTried]:
    by_rate = defaultdict(list)
    for probe in probes:
        by_rate[probe.load].append(probe)
    return [
        RateTried(
            rate, sum(each.passed for each in alike), sum(not each.passed for each in alike), commonest_reason(alike)
        )
        for rate, alike in by_rate.items()
    ]


def commonest_reason(probes: list[ProbeResult]) -> str:
    reasons = Counter(probe.reason for probe in probes if not probe.passed)
    return next((reason for reason, _ in reasons.most_common(1)), "")


def what_stopped(overview: Overview, row: Row) -> str:
    """Why each launch's lowest missed rate missed."""
    key = FigureKey(row.point, _sought(row).bounded_by, "value")
    rates = {each.run_id: rate.value for each in row.case.launches if (rate := each.figures.get(key)) and rate.value}
    own = [probe for probe in overview.results.probes if probe.run_id in rates and probe.search == row.point]
    return commonest_reason([probe for probe in own if math.isclose(probe.load, rates[probe.run_id], rel_tol=6e-4)])


def _sought(row: Row) -> Metric:
    return catalog.MAX_SPEED if row.point.get("arrival") == "trace" else catalog.MAX_RATE


def highest(row: Row) -> Cell | None:
    """Its `max_rate` or its `max_speed`."""
    return row.cell(_sought(row))


def _lowest_missed(row: Row) -> Cell | None:
    return row.cell(catalog.BY_NAME[_sought(row).bounded_by])


def slo_of(record: RunRecord) -> str:
    share = record.config["scenario"].get("attainment")
    return phrases.slo(record.slo_limits) + (f", for {share * 100:g}% of requests" if share else "")


def max_rate(row: Row) -> float:
    cell = highest(row)
    return cell.value if cell and cell.value is not None else -1.0


def _may_reach(row: Row, rate: float) -> bool:
    missed = _lowest_missed(row)
    return max_rate(row) >= rate or bool(missed and missed.value and missed.value > rate)


def sentences(contrasts: Contrasts) -> list[str]:
    overview = contrasts.overview
    rows = [row for row in overview.rows if highest(row) and row.series not in contrasts.doing_less]
    names = point_names(list(dict.fromkeys(row.point for row in rows)))
    found = []
    for point, name in list(names.items())[:_MOST_SEARCHES]:
        ranked = sorted((row for row in rows if row.point == point), key=lambda row: -max_rate(row))
        found.append(_sentence(overview, ranked, f" at {name}" if name else "", not contrasts.doing_less))
        if point.get("arrival") == "trace":
            speed = max_rate(ranked[0])
            found.append(
                f"So it takes {f'{speed:.3g} times' if speed >= 1 else f'only {speed:.0%} of'} the recorded traffic."
            )
        found += cost_sentence(ranked[0], f"There, {ranked[0].series.name}" if ranked[1:] else "That load")
    return [*found, *phrases.others_in_the_table(len(names) - _MOST_SEARCHES, "point"), *_unanswered(overview)]


def _unanswered(overview: Overview) -> list[str]:
    failed = [row for row in overview.results.check_rows if row.check == NO_MAX_RATE.name]
    if not failed:
        return []
    which = "One search" if len(failed) == 1 else f"{len(failed)} searches"
    if len(overview.results.records) == 1 and not any(highest(row) for row in overview.rows):
        which = "The search"
    elif len(overview.series) > 1:
        whose = next(series for series in overview.series for case in series.cases if failed[0].run_id in case.records)
        which += f"{', the first' if failed[1:] else ''} of {whose.name}{',' if failed[1:] else ''}"
    return [f"{which} found no highest rate: {phrases.in_short(failed[0].detail)}."]


def _sentence(overview: Overview, ranked: list[Row], at: str, is_of_all: bool) -> str:
    best, last = ranked[0], ranked[-1]
    top, lowest = highest(best), highest(last)
    assert top and lowest
    arrival, slo = best.point.get("arrival"), slo_of(best.case.record)
    lead = "The" if is_of_all else "Leaving out the cases that did less of the work, the"
    if arrival == "trace":
        text = f"{lead} highest speed of the trace within the SLO ({slo}) is {in_full(top)}"
    else:
        arrival = best.case.record.config["scenario"].get("arrival")
        text = f"{lead} highest rate within the SLO ({slo}){at} is {in_full(top)}"
        text += f" with {arrival} arrivals" if arrival and "arrival" not in at else ""
    if len(overview.series) > 1:
        tied = sum(_may_reach(row, max_rate(best)) for row in ranked[1:])
        text += f", reached by {best.series.name}"
        text += f" (and by {tied} more, to the search's precision)" if tied else ""
    missed = _lowest_missed(best)
    if missed and (reason := what_stopped(overview, best)):
        text += f"; at {number(missed)}, {phrases.in_short(reason)}"
    if top.note:
        text += f"; {top.note}"
    if not _may_reach(last, max_rate(best)):
        text += f". The lowest is {marked(lowest)}, by {last.series.name}"
    return f"{text}."
