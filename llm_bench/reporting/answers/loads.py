"""How a case bore its load, and up to which load it met its SLO, in words."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.overview import CaseSeries, Row, label, main_column, point_names
from llm_bench.records import Metric, Point
from llm_bench.reporting import phrases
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
_ATTAINMENT = 0.99  # `serve` has no key for it


def load_sentences(series: CaseSeries) -> list[str]:
    """For a scenario that has no operations."""
    column = main_column(series)
    loops = [row for row in series.rows.values() if row.cell(catalog.MEASURED_TIME)]
    batches = [row for row in series.rows.values() if row.cell(catalog.PREFILL_LATENCY)]
    if len(loops) == 1 and loops[0].cell(catalog.E2E_LATENCY):
        return [_one_loop(loops[0])]
    if reach := slo_reach(series):
        return reach
    if series.cases[0].record.embeds:
        throughput, of_loop, of_batch = catalog.PROMPT_THROUGHPUT, _BESIDE_EMBEDDINGS, _BESIDE_EMBEDDINGS
    else:
        throughput, of_loop, of_batch = catalog.OUTPUT_THROUGHPUT, _BESIDE_A_LOOP, _BESIDE_A_BATCH
    if loops and (peak := _peak(loops, throughput, of_loop)):
        return [peak]
    if batches and (peak := _peak(batches, throughput, of_batch)):
        return [peak]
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
    if met := row.cell(catalog.SLO_ATTAINMENT):
        figures.append(f"{marked(met)} of all requests met the SLO ({phrases.slo(row.case.record.slo_limits)})")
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


def _peak(rows: Sequence[Row], metric: Metric, beside: Sequence[tuple[Metric, str]]) -> str:
    best = max(rows, key=lambda row: value_of(row, metric))
    throughput = best.cell(metric)
    if not (throughput and throughput.value):
        return ""
    others = phrases.listed(figure_phrases(best, beside))
    name = metric.name.replace("_", " ").capitalize()
    if len(rows) == 1:
        return f"{name} is {in_full(throughput)}{'; ' + others if others else ''}."
    at = point_names([row.point for row in rows])[best.point]
    return f"{name} is highest at {at}, with {in_full(throughput)}{'; there, ' + others if others else ''}."


class _Curve(NamedTuple):
    """Rows that differ only in their load, from the lowest to the highest."""

    key: str
    rest: Point  # their other labels
    rows: list[Row]

    @property
    def met(self) -> list[Row]:
        """A miss ends them, even if a higher load happened to pass."""
        return list(itertools.takewhile(lambda row: value_of(row, catalog.SLO_ATTAINMENT) >= _ATTAINMENT, self.rows))

    @property
    def reach(self) -> float:
        return float(self.met[-1].point[self.key]) if self.met else 0.0

    @property
    def goal(self) -> str:
        return f"{_ATTAINMENT:.0%} of requests met the SLO ({phrases.slo(self.rows[0].case.record.slo_limits)})"


def _curves(series: CaseSeries) -> list[_Curve]:
    rows = [row for row in series.rows.values() if row.cell(catalog.SLO_ATTAINMENT)]
    for key in ("rate", "concurrency"):
        by_rest = defaultdict(list)
        for row in sorted((row for row in rows if key in row.point), key=lambda row: row.point[key]):
            by_rest[Point({name: value for name, value in row.point.items() if name != key})].append(row)
        if any(len(own) > 1 for own in by_rest.values()):
            return [_Curve(key, rest, own) for rest, own in by_rest.items()]
    return []


def slo_reach(series: CaseSeries) -> list[str]:
    """Nothing unless it has an SLO and several loads."""
    curves = _curves(series)
    names = point_names([curve.rest for curve in curves])
    sentences = []
    for curve in curves[:_MOST_CURVES]:
        text = _told(curve)
        sentences.append(f"With {names[curve.rest]}, {text}" if names[curve.rest] else text[0].upper() + text[1:])
    return [*sentences, *phrases.others_in_the_table(len(curves) - _MOST_CURVES, "curve")]


def _told(curve: _Curve) -> str:
    key, met = curve.key, curve.met
    if len(met) == len(curve.rows):
        return f"at least {curve.goal} at every {key} tried, up to {curve.reach:g}."
    miss = curve.rows[len(met)]
    limits = {name: limit for name, limit in miss.case.record.slo_limits.items() if limit}
    tails = [(catalog.BY_NAME[name], "p99") for name in limits]
    over = [tail for tail in tails if (cell := miss.cell(*tail)) and (cell.value or 0) > limits[tail[0].name]]
    causes = figure_phrases(miss, over) + ([f"{miss.work.failed:,} requests failed"] if miss.work.failed else [])
    attained = format_cells(miss, (catalog.SLO_ATTAINMENT, "{} did"))
    text = f"at {key}={miss.point[key]:g}, {phrases.listed([attained, *causes])}"
    if not met:
        return f"even at the lowest {key} tried, under {curve.goal}: {text}."
    return f"at least {curve.goal} up to {key}={curve.reach:g}; {text}."


def slo_reach_of_many(every_series: Sequence[CaseSeries]) -> list[str]:
    """The highest reach and the lowest, among the curves that are like the first."""
    curves = [curve for series in every_series for curve in _curves(series)]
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
    return [text, *phrases.others_in_the_table(len(curves) - len(alike), "curve")]
