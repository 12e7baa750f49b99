"""How a case bore its load, and up to which load it met its SLO, in words."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.analysis.results.overview import CaseSeries, Row, label, main_column, point_names
from llm_bench.records import Metric, Point
from llm_bench.reporting import phrases
from llm_bench.reporting.answers.costs import cost_sentence
from llm_bench.reporting.figures import (
    figure_phrases,
    format_cells,
    in_full,
    marked,
    number,
    value_of,
)
from llm_bench.reporting.numbers import show

_MOST_POINTS = 2
_BESIDE_A_LOOP = ((catalog.TTFT, "p99"), (catalog.TPOT, "p50"))
_BESIDE_A_BATCH = ((catalog.PREFILL_LATENCY, ""), (catalog.DECODE_LATENCY, ""))
_BESIDE_EMBEDDINGS = ((catalog.REQUEST_THROUGHPUT, ""), (catalog.E2E_LATENCY, "p50"))
_MOST_CURVES = 3
_LOADS = ("rate", "speed", "concurrency", "batch_size")
_ATTAINMENT = 0.99  # `serve` has no key for it


def load_sentences(series: CaseSeries) -> list[str]:
    """For a scenario that has no operations."""
    column = main_column(series)
    loops = [row for row in series.rows.values() if row.cell(catalog.MEASURED_TIME)]
    batches = [row for row in series.rows.values() if row.cell(catalog.PREFILL_LATENCY)]
    if len(loops) == 1 and loops[0].cell(catalog.E2E_LATENCY):
        return [_one_loop(loops[0]), *cost_sentence(loops[0])]
    if _slo_curves(series):  # the SLO's own sentences say it
        return []
    if series.cases[0].record.embeds:
        throughput, of_loop, of_batch = catalog.PROMPT_THROUGHPUT, _BESIDE_EMBEDDINGS, _BESIDE_EMBEDDINGS
    else:
        throughput, of_loop, of_batch = catalog.OUTPUT_THROUGHPUT, _BESIDE_A_LOOP, _BESIDE_A_BATCH
    if peak := (loops and _peak(loops, throughput, of_loop)) or (batches and _peak(batches, throughput, of_batch)):
        return peak
    rows = [row for row in series.rows.values() if column in row.cells][:_MOST_POINTS]
    at = {row: f" at {row.point.name}" if row.point else "" for row in rows}
    return [f"{column.name} is {in_full(row.cells[column])}{at[row]}." for row in rows]


def _one_loop(row: Row) -> str:
    launches = len(row.cells[next(key for key in row.cells if key.metric == catalog.MEASURED_TIME.name)].launches)
    text = f"{row.work.served / launches:,.0f} requests{_about_file(row)} were served in "
    text += show(value_of(row, catalog.MEASURED_TIME), "s")
    if offered := row.cell(catalog.OFFERED_RATE):
        text += f", offered at {number(offered)}"
    if launches > 1:
        text += f", on average over {launches} launches"
    figures = [format_cells(row, (catalog.E2E_LATENCY, "Their e2e_latency p50 is {}"))]
    figures += figure_phrases(row, [(catalog.TTFT, "p99"), (catalog.OUTPUT_THROUGHPUT, "")])
    if row.case.record.embeds:
        figures += figure_phrases(row, [(catalog.REQUEST_THROUGHPUT, ""), (catalog.PROMPT_THROUGHPUT, "")])
    return f"{text}. {phrases.listed(figures)}."


def _about_file(row: Row) -> str:
    workload = row.case.record.config["workload"]
    if not workload.get("path"):
        return ""
    start_s, end_s, speed = (workload.get(key) for key in ("start_s", "end_s", "speed"))
    window = (
        [f"from {label(start_s or 0)} s to {f'{label(end_s)} s' if end_s else 'its end'}"] if start_s or end_s else []
    )
    if speed not in (None, 1):
        window.append(f"at {label(speed)} times its speed")
    return f" of {PurePath(str(workload['path'])).name}" + (f" ({', '.join(window)})" if window else "")


def _peak(rows: Sequence[Row], metric: Metric, beside: Sequence[tuple[Metric, str]]) -> list[str]:
    best = max(rows, key=lambda row: value_of(row, metric))
    throughput = best.cell(metric)
    if not (throughput and throughput.value):
        return []
    others = phrases.listed(figure_phrases(best, beside))
    name = metric.name.replace("_", " ").capitalize()
    if len(rows) == 1:
        return [f"{name} is {in_full(throughput)}{'; ' + others if others else ''}.", *cost_sentence(best)]
    at = point_names([row.point for row in rows])[best.point]
    text = f"{name} is highest at {at}, with {in_full(throughput)}{'; there, ' + others if others else ''}."
    return [text, *cost_sentence(best)]


class Curve(NamedTuple):
    """Rows that differ only in their load, from the lowest to the highest."""

    key: str
    rest: Point  # their other labels
    rows: list[Row]

    @property
    def met(self) -> list[Row]:
        """A miss ends them, even if a higher load happened to pass."""
        return list(itertools.takewhile(is_within_slo, self.rows))

    @property
    def reach(self) -> float:
        return float(self.met[-1].point[self.key]) if self.met else 0.0

    @property
    def goal(self) -> str:
        return f"{_ATTAINMENT:.0%} of requests met the SLO ({phrases.slo(self.rows[0].case.record.slo_limits)})"


def is_within_slo(row: Row) -> bool:
    """With no SLO, whether no request failed."""
    if not any(row.case.record.slo_limits.values()):
        return not row.work.failed
    return value_of(row, catalog.SLO_ATTAINMENT) >= _ATTAINMENT


def load_of(row: Row) -> str:
    return next((f"{key}={label(row.point[key])}" for key in _LOADS if key in row.point), row.point.name)


def latency_of(row: Row, metric: str, stat: str) -> Cell | None:
    """Whether or not it is a headline figure."""
    of_case = Point({name: value for name, value in row.point.items() if name != "speed"})
    return row.case.cell(FigureKey(of_case, metric, stat))


def over_their_limits(row: Row) -> list[Cell]:
    """For each SLO that a row has broken, its p99. The slowest request stands in where that does not show it."""
    for stat in () if is_within_slo(row) else ("p99", "max"):
        limits = {name: limit for name, limit in row.case.record.slo_limits.items() if limit}
        cells = filter(None, (latency_of(row, name, stat) for name in limits))
        if over := [cell for cell in cells if (cell.value or 0) > limits[cell.metric.name]]:
            return over
    return []


def _what_broke(row: Row) -> list[str]:
    causes = [f"{cell.key.name} is {marked(cell)}" for cell in over_their_limits(row)]
    return causes + ([f"{row.work.failed:,} requests failed"] if row.work.failed else [])


def slo_lead(every_series: Sequence[CaseSeries], names_cases: bool) -> list[str]:
    """What an answer with an SLO opens with. Nothing if there is none."""
    with_curves = [series for series in every_series if _slo_curves(series)]
    if len(with_curves) > _MOST_CURVES:
        found = slo_reach_of_many(with_curves)
    else:
        reaches = ((series, slo_reach(series)) for series in with_curves)
        found = [
            f"For {each.name}: {text}" if names_cases and text is own[0] else text
            for each, own in reaches
            for text in own
        ]
    single = [row for series in every_series if series not in with_curves for row in series.rows.values()]
    rows = [row for row in single if row.cell(catalog.SLO_ATTAINMENT)]
    return [*found, *_at_one_load(rows, names_cases)] if rows else found


def _at_one_load(rows: Sequence[Row], names_cases: bool) -> list[str]:
    points, slos = point_names([row.point for row in rows]), {phrases.slo(row.case.record.slo_limits) for row in rows}
    names = {row: " at ".join(filter(None, [row.series.name * names_cases, points[row.point]])) for row in rows}
    slo = f"the SLO ({slos.pop()}, for {_ATTAINMENT:.0%} of requests)" if len(slos) == 1 else "their SLOs"
    met = [row for row in rows if is_within_slo(row)]
    missed = sorted((row for row in rows if row not in met), key=lambda row: -value_of(row, catalog.SLO_ATTAINMENT))

    def standing(row: Row) -> str:
        causes = _what_broke(row) if row in missed else []
        return phrases.listed([format_cells(row, (catalog.SLO_ATTAINMENT, "{} of requests met it")), *causes])

    if len(rows) == 1:
        return [f"{names[rows[0]] or 'This load'} {'meets' if met else 'misses'} {slo}: {standing(rows[0])}."]
    if not missed:
        return [f"All {len(rows)} cases meet {slo}."]
    who = phrases.listed([names[row] for row in met]) if 0 < len(met) <= _MOST_CURVES else ""
    lead = f"Of {len(rows)} cases, {f'only {who}' if who else len(met) or 'none'} meet{'s' * (len(met) < 2)} {slo}."
    return [lead, *(f"For {names[row]}, {standing(row)}." for row in missed[:_MOST_POINTS])]


def _slo_curves(series: CaseSeries) -> list[Curve]:
    return curves_of(series, having=catalog.SLO_ATTAINMENT)


def curves_of(series: CaseSeries, having: Metric = catalog.OUTPUT_THROUGHPUT) -> list[Curve]:
    rows = [row for row in series.rows.values() if row.cell(having)]
    for key in _LOADS:
        by_rest = defaultdict(list)
        for row in sorted((row for row in rows if key in row.point), key=lambda row: row.point[key]):
            by_rest[Point({name: value for name, value in row.point.items() if name != key})].append(row)
        if any(len(own) > 1 for own in by_rest.values()):
            return [Curve(key, rest, own) for rest, own in by_rest.items()]
    return []


def slo_reach(series: CaseSeries) -> list[str]:
    """Nothing unless it has an SLO and several loads."""
    curves = _slo_curves(series)
    names = point_names([curve.rest for curve in curves])
    sentences = []
    for curve in curves[:_MOST_CURVES]:
        text = _told(curve)
        sentences.append(f"With {names[curve.rest]}, {text}" if names[curve.rest] else text[0].upper() + text[1:])
        sentences += cost_sentence(curve.met[-1], f"At {load_of(curve.met[-1])}, it") if curve.met else []
    return [*sentences, *phrases.others_in_the_table(len(curves) - _MOST_CURVES, "curve")]


def _told(curve: Curve) -> str:
    key, met = curve.key, curve.met
    if len(met) == len(curve.rows):
        return f"at least {curve.goal} at every {key} tried, up to {curve.reach:g}."
    miss = curve.rows[len(met)]
    causes = _what_broke(miss)
    attained = format_cells(miss, (catalog.SLO_ATTAINMENT, "{} did"))
    text = f"at {key}={miss.point[key]:g}, {phrases.listed([attained, *causes])}"
    if not met:
        return f"even at the lowest {key} tried, under {curve.goal}: {text}."
    return f"at least {curve.goal} up to {key}={curve.reach:g}; {text}."


def slo_reach_of_many(every_series: Sequence[CaseSeries]) -> list[str]:
    """The highest reach and the lowest, among the curves that are like the first."""
    curves = [curve for series in every_series for curve in _slo_curves(series)]
    if not curves:
        return []
    first = curves[0]
    alike = [curve for curve in curves if (curve.key, curve.rest, curve.goal) == (first.key, first.rest, first.goal)]
    name = point_names([curve.rest for curve in curves])[first.rest]
    highest, lowest = (pick(curve.reach for curve in alike) for pick in (max, min))

    def whose(reach: float) -> str:
        cases = [curve.rows[0].series.name for curve in alike if curve.reach == reach]
        load = f"up to {first.key}={reach:g}" if reach else f"at no {first.key} tried"
        return f"{load} for {cases[0]}" + (f" and {len(cases) - 1} more" if cases[1:] else "")

    reaches = whose(highest) if highest == lowest else f"{whose(highest)}, but {whose(lowest)}"
    text = f"{f'With {name}, at' if name else 'At'} least {first.goal} {reaches}."
    priced = [row for curve in alike for row in curve.met[-1:] if row.cell(catalog.COST_PER_MILLION_TOKENS)]
    cheapest = min(priced, key=lambda row: value_of(row, catalog.COST_PER_MILLION_TOKENS), default=None)
    costs = cost_sentence(cheapest, f"At {load_of(cheapest)}, {cheapest.series.name}") if cheapest else []
    worst = next(
        (curve.rows[len(curve.met)] for curve in alike if curve.reach == lowest and curve.met != curve.rows), None
    )
    broke = phrases.listed(_what_broke(worst)) if worst else ""
    why = [f"For {worst.series.name} at {load_of(worst)}, {broke}."] if worst and broke else []
    return [text, *why, *costs, *phrases.others_in_the_table(len(curves) - len(alike), "curve")]
