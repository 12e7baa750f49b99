"""How one case bore its load, in words."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from llm_bench.analysis import catalog
from llm_bench.records import Metric
from llm_bench.reporting import phrases, slo_reach
from llm_bench.reporting.numbers import show
from llm_bench.reporting.overview import Row, Series, label, main_column, point_names
from llm_bench.reporting.row_phrases import figures_of, said, value_of

_MOST_POINTS = 2
_BESIDE_A_LOOP = ((catalog.TTFT, "p99"), (catalog.TPOT, "p50"))
_BESIDE_A_BATCH = ((catalog.PREFILL_LATENCY, ""), (catalog.DECODE_LATENCY, ""))
_BESIDE_EMBEDDINGS = ((catalog.REQUEST_THROUGHPUT, ""), (catalog.E2E_LATENCY, "p50"))


def of_load(series: Series) -> list[str]:
    """For a scenario that has no operations."""
    column = main_column(series)
    loops = [row for row in series.rows.values() if row.cell(catalog.MEASURED_TIME)]
    batches = [row for row in series.rows.values() if row.cell(catalog.PREFILL_LATENCY)]
    if len(loops) == 1 and loops[0].cell(catalog.E2E_LATENCY):
        return [_one_loop(loops[0])]
    if reach := slo_reach.of_case(series):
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
    return [f"{column.name} is {row.cells[column].in_full}{at[row]}." for row in rows]


def _one_loop(row: Row) -> str:
    launches = len(row.cells[next(key for key in row.cells if key.metric == catalog.MEASURED_TIME.name)].rows)
    text = f"{row.served / launches:,.0f} requests{_of_file(row)} were served in "
    text += show(value_of(row, catalog.MEASURED_TIME), "s")
    if offered := row.cell(catalog.OFFERED_RATE):
        text += f", offered at {offered.number}"
    if launches > 1:
        text += f", on average over {launches} launches"
    figures = [said(row, (catalog.E2E_LATENCY, "Their e2e_latency p50 is {}"))]
    figures += figures_of(row, [(catalog.TTFT, "p99"), (catalog.OUTPUT_THROUGHPUT, "")])
    if row.case.record.embeds:
        figures += figures_of(row, [(catalog.REQUEST_THROUGHPUT, ""), (catalog.PROMPT_THROUGHPUT, "")])
    if met := row.cell(catalog.SLO_ATTAINMENT):
        figures.append(f"{met.text} of all requests met the SLO ({phrases.slo(row.case.record.slo_limits)})")
    return f"{text}. {phrases.listed(figures)}."


def _of_file(row: Row) -> str:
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
    others = phrases.listed(figures_of(best, beside))
    name = metric.name.replace("_", " ").capitalize()
    if len(rows) == 1:
        return f"{name} is {throughput.in_full}{'; ' + others if others else ''}."
    at = point_names([row.point for row in rows])[best.point]
    return f"{name} is highest at {at}, with {throughput.in_full}{'; there, ' + others if others else ''}."
