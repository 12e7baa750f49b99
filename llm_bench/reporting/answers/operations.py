"""What a swap, a sync, a sleep, a start or a job costs in one case, in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.overview import CaseSeries, Column, Row
from llm_bench.records import Metric
from llm_bench.records.findings import ROWS_SKIPPED
from llm_bench.reporting.figures import (
    format_cells,
    marked,
    number,
)

_MOST_POINTS = 2


def operation_sentences(series: CaseSeries) -> list[str]:
    rows = list(series.rows.values())
    return [*_swaps(rows), *_syncs(rows), *_sleeps(rows), *_starts(rows), *_jobs(rows)]


def _having(rows: Sequence[Row], metric: Metric) -> list[Row]:
    return [row for row in rows if row.cell(metric)][:_MOST_POINTS]


def _swaps(rows: Sequence[Row]) -> Iterator[str]:
    under_load = [row for row in rows if row.point.get("operation") == "swap"]
    for row in _having(under_load or rows, catalog.SWAP_TTFT):
        costs = format_cells(
            row,
            (catalog.LOAD_ADAPTER_LATENCY, "takes {} to load"),
            (catalog.SWAP_TTFT, "gives its first token after {}"),
            (catalog.STALL, "stalls the running requests by {}"),
        )
        rank = f" of rank {row.point['rank']}" if "rank" in row.point else ""
        yield f"{'Swapped in under load, an' if under_load else 'An'} adapter{rank} {costs}."
    mixes = [row for row in rows if "adapters" in row.point and row.cell(catalog.OUTPUT_THROUGHPUT)]
    if len(mixes) > 1:
        without, most = (pick(mixes, key=lambda row: row.point["adapters"]) for pick in (min, max))
        low, high = (format_cells(row, (catalog.OUTPUT_THROUGHPUT, "{}")) for row in (without, most))
        fewest, count = without.point["adapters"] or "no", most.point["adapters"]
        yield f"Output throughput is {low} with {fewest} adapters, and {high} with {count}."
    for row in _having([row for row in rows if "operation" in row.point], catalog.CYCLE_TIME):
        yield f"A cycle of training and generating {format_cells(row, (catalog.CYCLE_TIME, 'takes {}'))}."


def _syncs(rows: Sequence[Row]) -> Iterator[str]:
    for row in _having(rows, catalog.SYNC_TTFT):
        costs = format_cells(
            row,
            (catalog.SYNC_WEIGHTS_LATENCY, "takes {}"),
            (catalog.SYNC_TTFT, "gives its first token after {}"),
            (catalog.STALL, "stalls the running requests by {}"),
        )
        yield f"A weight sync{' by ' + str(row.point['transport']) if 'transport' in row.point else ''} {costs}."


def _sleeps(rows: Sequence[Row]) -> Iterator[str]:
    for row in _having(rows, catalog.SLEEP_LATENCY):
        costs = format_cells(
            row,
            (catalog.SLEEP_LATENCY, "takes {}"),
            (catalog.MEMORY_FREED, "frees {}"),
            (catalog.WAKE_TTFT, "leaves {} from waking to the first token"),
        )
        yield f"Sleep{' at level ' + str(row.point['level']) if 'level' in row.point else ''} {costs}."


def _starts(rows: Sequence[Row]) -> Iterator[str]:
    for row in _having(rows, catalog.STARTUP_TIME):
        takes = format_cells(row, (catalog.STARTUP_TIME, "takes {} to its first token"))
        text = f"A {row.point.get('start', 'new')} start {takes}"
        phases = {
            key.phase: cell for key, cell in row.cells.items() if key.phase and cell.metric is catalog.STARTUP_TIME
        }
        if phases:
            longest = max(phases, key=lambda phase: phases[phase].value or 0.0)
            text += f", and its longest phase is {longest}, with {marked(phases[longest])}"
        yield f"{text}."


def _jobs(rows: Sequence[Row]) -> Iterator[str]:
    for row in _having(rows, catalog.JOB_TIME):
        text = f"The job {format_cells(row, (catalog.JOB_TIME, 'takes {}'))}"
        load, work = (row.cells.get(Column(catalog.JOB_TIME.name, "value", phase)) for phase in ("load", "work"))
        text += ", without the engine's start" if row.case.record.forecast else ""
        yield f"{text}: {number(load)} to load and {number(work)} to work." if load and work else f"{text}."
        counts = [(catalog.PROMPT_TOKENS, "prompt"), (catalog.OUTPUT_TOKENS, "output")]
        tokens = [f"{number(cell)} {side} tokens" for metric, side in counts if (cell := row.cell(metric))]
        parts = [f"has {' and '.join(tokens)}"] if tokens else []
        cost, is_by_hour = row.cell(catalog.JOB_COST), row.case.record.keys.meters.price_per_hour
        if energy := row.cell(catalog.JOB_ENERGY):
            price = f", which costs {number(cost)} at meters.price_per_kwh" if cost and not is_by_hour else ""
            parts.append(f"uses {marked(energy)}{price}")
        if cost and is_by_hour:
            parts.append(f"costs {marked(cost)}")
        if parts:
            yield f"It {', and '.join(parts)}."
        if skipped := row.case.checks.get(ROWS_SKIPPED.name):
            yield f"It {skipped.detail}."
