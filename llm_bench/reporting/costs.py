"""What one case achieved, in words: how it bore its load, and what a swap, a sync, a sleep or a start costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from llm_bench.analysis import catalog
from llm_bench.records import Metric
from llm_bench.reporting import phrases
from llm_bench.reporting.numbers import show
from llm_bench.reporting.overview import Row, Series, label, main_column, point_names

_MOST_POINTS = 2
_ATTAINMENT = 0.99  # `serve` has no key for it


def of_operations(series: Series) -> list[str]:
    rows = list(series.rows.values())
    return [*_swaps(rows), *_syncs(rows), *_sleeps(rows), *_starts(rows)]


def of_load(series: Series) -> list[str]:
    """For a scenario that has no operations."""
    column = main_column(series)
    loops = [row for row in series.rows.values() if row.cell(catalog.MEASURED_TIME) and row.cell(catalog.E2E_LATENCY)]
    batches = [row for row in series.rows.values() if row.cell(catalog.PREFILL_LATENCY)]
    if len(loops) == 1:
        return [_one_loop(loops[0])]
    if reach := within_slo(series):
        return [reach]
    if loops and (peak := _peak(loops, [(catalog.TTFT, "p99"), (catalog.TPOT, "p50")])):
        return [peak]
    if batches and (peak := _peak(batches, [(catalog.PREFILL_LATENCY, ""), (catalog.DECODE_LATENCY, "")])):
        return [peak]
    rows = [row for row in series.rows.values() if column in row.cells][:_MOST_POINTS]
    at = {row: f" at {row.point.name}" if row.point else "" for row in rows}
    return [f"{column.name} is {row.cells[column].in_full}{at[row]}." for row in rows]


def _having(rows: Sequence[Row], metric: Metric) -> list[Row]:
    return [row for row in rows if row.cell(metric)][:_MOST_POINTS]


def _said(row: Row, *parts: tuple[Metric, str]) -> str:
    """Fills in each part whose metric the row has. The first gets its interval."""
    cells = [(cell, text) for metric, text in parts if (cell := row.cell(metric))]
    texts = [text.format(cell.text if place else cell.in_full) for place, (cell, text) in enumerate(cells)]
    return phrases.listed(texts)


def _figures(row: Row, figures: Sequence[tuple[Metric, str]]) -> list[str]:
    cells = [(f"{metric.name} {stat}".strip(), row.cell(metric, stat)) for metric, stat in figures]
    return [f"{name} is {cell.text}" for name, cell in cells if cell]


def _value(row: Row, metric: Metric) -> float:
    cell = row.cell(metric)
    return cell.value if cell and cell.value is not None else 0.0


def _swaps(rows: Sequence[Row]) -> Iterator[str]:
    under_load = [row for row in rows if row.point.get("operation") == "swap"]
    for row in _having(under_load or rows, catalog.SWAP_TTFT):
        costs = _said(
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
        low, high = (_said(row, (catalog.OUTPUT_THROUGHPUT, "{}")) for row in (without, most))
        fewest, count = without.point["adapters"] or "no", most.point["adapters"]
        yield f"Output throughput is {low} with {fewest} adapters, and {high} with {count}."
    for row in _having([row for row in rows if "operation" in row.point], catalog.CYCLE_TIME):
        yield f"A cycle of training and generating {_said(row, (catalog.CYCLE_TIME, 'takes {}'))}."


def _syncs(rows: Sequence[Row]) -> Iterator[str]:
    for row in _having(rows, catalog.SYNC_TTFT):
        costs = _said(
            row,
            (catalog.SYNC_WEIGHTS_LATENCY, "takes {}"),
            (catalog.SYNC_TTFT, "gives its first token after {}"),
            (catalog.STALL, "stalls the running requests by {}"),
        )
        yield f"A weight sync{' by ' + str(row.point['transport']) if 'transport' in row.point else ''} {costs}."


def _sleeps(rows: Sequence[Row]) -> Iterator[str]:
    for row in _having(rows, catalog.SLEEP_LATENCY):
        costs = _said(
            row,
            (catalog.SLEEP_LATENCY, "takes {}"),
            (catalog.MEMORY_FREED, "frees {}"),
            (catalog.WAKE_TTFT, "leaves {} from waking to the first token"),
        )
        yield f"Sleep{' at level ' + str(row.point['level']) if 'level' in row.point else ''} {costs}."


def _starts(rows: Sequence[Row]) -> Iterator[str]:
    for row in _having(rows, catalog.STARTUP_TIME):
        takes = _said(row, (catalog.STARTUP_TIME, "takes {} to its first token"))
        text = f"A {row.point.get('start', 'new')} start {takes}"
        phases = {
            key.phase: cell for key, cell in row.cells.items() if key.phase and cell.metric is catalog.STARTUP_TIME
        }
        if phases:
            longest = max(phases, key=lambda phase: phases[phase].value or 0.0)
            text += f", and its longest phase is {longest}, with {phases[longest].text}"
        yield f"{text}."


def _one_loop(row: Row) -> str:
    launches = len(row.cells[next(key for key in row.cells if key.metric == catalog.MEASURED_TIME.name)].rows)
    text = f"{row.served / launches:,.0f} requests{_of_file(row)} were served in "
    text += show(_value(row, catalog.MEASURED_TIME), "s")
    if offered := row.cell(catalog.OFFERED_RATE):
        text += f", offered at {offered.number}"
    if launches > 1:
        text += f", on average over {launches} launches"
    figures = [_said(row, (catalog.E2E_LATENCY, "Their e2e_latency p50 is {}"))]
    figures += _figures(row, [(catalog.TTFT, "p99"), (catalog.OUTPUT_THROUGHPUT, "")])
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


def within_slo(series: Series) -> str:
    """For a curve over one kind of load. A miss ends it, even if a higher load happened to pass."""
    rows = [row for row in series.rows.values() if row.cell(catalog.SLO_ATTAINMENT)]
    names = point_names([row.point for row in rows])
    keys = [
        key
        for key in ("rate", "concurrency")
        if all(names[row.point] == f"{key}={label(row.point.get(key))}" for row in rows)
    ]
    if not keys or len(rows) < 2:
        return ""
    key = keys[0]
    rows.sort(key=lambda row: row.point[key])
    met = next(
        (place for place, row in enumerate(rows) if _value(row, catalog.SLO_ATTAINMENT) < _ATTAINMENT), len(rows)
    )
    goal = f"{_ATTAINMENT:.0%} of requests met the SLO ({phrases.slo(rows[0].case.record.slo_limits)})"
    if met == len(rows):
        return f"At least {goal} at every {key} tried, up to {rows[-1].point[key]:g}."
    miss = rows[met]
    limits = {name: limit for name, limit in miss.case.record.slo_limits.items() if limit}
    tails = [(catalog.BY_NAME[name], "p99") for name in limits]
    over = [tail for tail in tails if (cell := miss.cell(*tail)) and (cell.value or 0) > limits[tail[0].name]]
    causes = _figures(miss, over) + ([f"{miss.failed:,} requests failed"] if miss.failed else [])
    text = f"at {key}={miss.point[key]:g}, {phrases.listed([_said(miss, (catalog.SLO_ATTAINMENT, '{} did')), *causes])}"
    if not met:
        return f"Even at the lowest {key} tried, under {goal}: {text}."
    return f"At least {goal} up to {key}={rows[met - 1].point[key]:g}; {text}."


def _peak(rows: Sequence[Row], beside: Sequence[tuple[Metric, str]]) -> str:
    best = max(rows, key=lambda row: _value(row, catalog.OUTPUT_THROUGHPUT))
    if not (throughput := best.cell(catalog.OUTPUT_THROUGHPUT)):
        return ""
    others = phrases.listed(_figures(best, beside))
    if len(rows) == 1:
        return f"Output throughput is {throughput.in_full}{'; ' + others if others else ''}."
    at = point_names([row.point for row in rows])[best.point]
    return f"Output throughput is highest at {at}, with {throughput.in_full}{'; there, ' + others if others else ''}."
