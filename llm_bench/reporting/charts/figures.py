"""Charts of the headline figures: their ratios, their values, and their course over the load."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.metrics import catalog, selection
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.overview import CaseSeries, Column, Overview, Row, main_column, point_names
from llm_bench.records import Better, Metric, Point
from llm_bench.reporting.answers import capacity, loads
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.parts import Chart, Json, Look, Mark, Panel
from llm_bench.reporting.figures import (
    has_useful_interval,
    in_full,
    marked,
    ratio_text,
)
from llm_bench.reporting.numbers import show

MOST_SERIES = 48
_MOST_MARKS = 48
_MOST_PANELS = 12
_LOADS = {
    "rate": "offered rate (requests/s)",
    "concurrency": "concurrency",
    "speed": "times the trace's speed",
    "batch_size": "batch size",
}
_OF_A_LOOP = (
    (catalog.TTFT, "p99"), (catalog.TPOT, "p99"), (catalog.E2E_LATENCY, "p99"), (catalog.OUTPUT_THROUGHPUT, "value"),
    (catalog.PROMPT_THROUGHPUT, "value"), (catalog.SLO_ATTAINMENT, "value"), (catalog.TTFT, "p50"),
)  # fmt: skip
_OF_A_BATCH = tuple(
    (each, "value")
    for each in (catalog.OUTPUT_THROUGHPUT, catalog.PROMPT_THROUGHPUT, catalog.PREFILL_LATENCY, catalog.DECODE_LATENCY)
)
_OF_RESOURCES = (catalog.ENERGY_PER_TOKEN, catalog.GPU_MEMORY, catalog.HOST_MEMORY)


def look_of(series: CaseSeries) -> Look:
    return Look(series.place, series.name)


def _looks(rows: Sequence[Row]) -> list[Look]:
    return sorted({look_of(row.series) for row in rows})


def _labels(overview: Overview, rows: Sequence[Row]) -> dict[Row, str]:
    points = point_names(list(dict.fromkeys(row.point for row in rows)))
    names_cases = len(overview.series) > 1 or len(points) == 1
    return {row: f"{row.series.name if names_cases else ''} {points[row.point]}".strip() for row in rows}


def ratios(contrasts: Contrasts) -> Chart | None:
    """Of the figure that the first base is compared by, with the best case of each point first."""
    overview = contrasts.overview
    if not contrasts.bases:
        return None
    column = main_column(next(iter(contrasts.bases.values())))
    every = [contrast for row in overview.rows if (contrast := contrasts.to_base(row, column))]
    points = list(dict.fromkeys(each.row.point for each in every))
    every.sort(key=lambda each: (points.index(each.row.point), -each.gain if each.ratio else math.inf))
    found, left_out = parts.at_most(every, _MOST_MARKS, "ratios")
    rows = [each.row for each in found]
    if not any(map(ratio_text, found)):
        return None
    labels, marks = _labels(overview, rows), []
    for each in found:
        value = each.ratio.value if each.ratio and has_useful_interval(each) else None
        text = ratio_text(each) or "not compared"
        marks.append(Mark(look_of(each.row.series), labels[each.row], text, value, (each.low, each.high)))
    better = found[0].row.cells[column].metric.better
    panel = parts.ratios(f"{column.name} over that of {contrasts.base_name}", marks, better)
    caption = f"Each bar is a 95% interval. One that crosses 1 shows no difference.{left_out}"
    return Chart("ratios", "Ratios", caption, [panel], _looks(rows))


def _values(overview: Overview, column: Column) -> tuple[Panel, list[Row], str]:
    having = [row for row in overview.rows if column in row.cells]
    if column.metric in (catalog.MAX_RATE.name, catalog.MAX_SPEED.name):
        having.sort(key=lambda row: -capacity.max_rate(row))
    rows, left_out = parts.at_most(having, _MOST_MARKS, f"values of {column.name}")
    cells = [row.cells[column] for row in rows]
    metric, labels = cells[0].metric, _labels(overview, rows)
    factor, unit = parts.scale_of(metric.unit, max(cell.value or 0 for cell in cells))
    marks = []
    for row, cell in zip(rows, cells, strict=True):
        value = None if cell.value is None else cell.value * factor
        interval = (cell.interval[0] * factor, cell.interval[1] * factor) if cell.interval else None
        marks.append(Mark(look_of(row.series), labels[row], marked(cell), value, interval))
    title = f"{column.name} ({'higher' if metric.better == Better.HIGHER else 'lower'} is better)"
    return parts.listed(title, marks, parts.from_zero(unit), as_bars=True), list(rows), left_out


def _bars(overview: Overview, columns: Sequence[Column], id: str, title: str) -> Chart | None:
    present = [column for column in dict.fromkeys(columns) if any(column in row.cells for row in overview.rows)]
    drawn = [_values(overview, column) for column in present[:_MOST_PANELS]]
    if not drawn:
        return None
    rows = [row for _, own, _ in drawn for row in own]
    has_intervals = any(row.cells[column].interval for row in rows for column in present if column in row.cells)
    caption = "Means over the launches, with their 95% intervals." if has_intervals else "From one launch each."
    caption += "".join(left_out for _, _, left_out in drawn)
    return Chart(id, title, caption, [panel for panel, _, _ in drawn], _looks(rows))


def values(overview: Overview) -> Chart | None:
    """Of the figures that the gate would judge."""
    records = [series.cases[0].record for series in overview.measured]
    gated = [each for record in records for each in selection.with_stats(record, selection.gated(record))]
    mains = [main_column(series) for series in overview.measured]
    return _bars(overview, [*mains, *(Column(*selector) for selector in gated)], "values", "Main figures")


def against_slo(overview: Overview) -> Chart | None:
    """A panel for each latency that has a limit, beginning with those that broke it."""
    rows, left_out = parts.at_most(
        [row for row in overview.rows if row.cell(catalog.SLO_ATTAINMENT)], _MOST_MARKS, "rows"
    )
    limited = dict.fromkeys(name for row in rows for name, limit in row.case.record.slo_limits.items() if limit)
    broken = {cell.metric.name: cell.key.stat for row in rows for cell in loads.over_their_limits(row)}
    panels, labels = [], _labels(overview, rows)
    for name in sorted(limited, key=lambda name: name not in broken):
        for stat in broken.get(name, "p99"), "max":
            cells = {row: cell for row in rows if (cell := loads.latency_of(row, name, stat)) and cell.value}
            if len(cells) == len(rows):
                break
        marks = [Mark(look_of(row.series), labels[row], marked(cell), *_in_ms(cell)) for row, cell in cells.items()]
        limits = filter(None, (row.case.record.slo_limits.get(name) for row in rows))
        panel = parts.listed(f"{name} {stat}", marks, parts.from_zero("ms"), as_bars=True)
        if marks:
            panels.append(parts.with_limits(panel, marks, {each * 1000: f"SLO {show(each, 's')}" for each in limits}))
    caption = f"Means over the launches, with 95% intervals where there are several.{left_out}"
    return Chart("slo", "Tail latency against the SLO", caption, panels, _looks(rows)) if panels else None


def _in_ms(cell: Cell) -> tuple[float, tuple[float, float] | None]:
    return (cell.value or 0) * 1000, cell.interval and (cell.interval[0] * 1000, cell.interval[1] * 1000)


def failed_requests(overview: Overview) -> Chart | None:
    having = [row for row in overview.rows if row.work.served or row.work.failed]
    if not any(row.work.failed for row in having):
        return None
    if len(having) > _MOST_MARKS:
        having.sort(key=lambda row: -row.work.failed_share)
    rows, left_out = parts.at_most(having, _MOST_MARKS, "points")
    marks = []
    for row, label in _labels(overview, rows).items():
        total = row.work.failed + row.work.served
        marks.append(
            Mark(look_of(row.series), label, f"{row.work.failed:,} of {total:,}", 100 * row.work.failed / total)
        )
    panel = parts.listed("Requests that failed", marks, parts.axis("%", range=[0, 100]), as_bars=True)
    return Chart("failed", "Failed requests", f"Over all launches.{left_out}", [panel], _looks(rows))


def resources(overview: Overview) -> Chart | None:
    columns = [Column(metric.name, metric.main_stat) for metric in _OF_RESOURCES]
    return _bars(overview, columns, "resources", "Energy and memory")


def phases(overview: Overview) -> Chart | None:
    panels, drawn = [], []
    for metric in (catalog.STARTUP_TIME, catalog.CYCLE_TIME, catalog.JOB_TIME):
        rows = [row for row in overview.rows if row.cell(metric)]
        for row, label in _labels(overview, rows).items():
            own = {key.phase: cell for key, cell in row.cells.items() if key.phase and cell.metric is metric}
            marks = [
                Mark(look_of(row.series), phase, marked(cell), cell.value, cell.interval) for phase, cell in own.items()
            ]
            panels.append(parts.listed(f"{metric.name}: {label}", marks, parts.from_zero("s"), as_bars=True))
            drawn.append(row)
    shown, left_out = parts.at_most(panels, _MOST_PANELS, "such points")
    return Chart("phases", "Phases", f"Where the time goes.{left_out}", list(shown), _looks(drawn)) if panels else None


def over_load(overview: Overview) -> Chart | None:
    """Only points that differ in nothing but the load lie on one curve."""
    for key, title in _LOADS.items():
        curves: dict[tuple[CaseSeries, Point], list[Row]] = defaultdict(list)
        for row in overview.rows:
            if isinstance(row.point.get(key), int | float):
                curves[row.series, Point({name: row.point[name] for name in row.point if name != key})].append(row)
        if any(len(rows) > 1 for rows in curves.values()):
            shown, left_out = parts.at_most(list(curves), MOST_SERIES, "curves")
            names = point_names([rest for _, rest in shown])
            named = {
                (series, names[rest]): sorted(curves[series, rest], key=lambda row: row.point[key])
                for series, rest in shown
            }
            figures = _OF_A_BATCH if key == "batch_size" else _OF_A_LOOP
            limited = {
                name for series, _ in shown for name, limit in series.cases[0].record.slo_limits.items() if limit
            }
            broken = {
                cell.metric.name for own in named.values() for row in own for cell in loads.over_their_limits(row)
            }
            in_order = sorted(
                figures, key=lambda each: [each[0].name not in own or each[1] != "p99" for own in (broken, limited)]
            )
            panels = [panel for each in in_order if (panel := _curves(named, key, title, *each))]
            rows = [row for own in named.values() for row in own]
            caption = "Means over the launches, with 95% intervals where there are several."
            if any(row.work.failed for row in rows):
                caption += " A cross marks a point at which requests failed: its latencies describe only the rest."
            heading = "Figures against batch size" if key == "batch_size" else "Tail latency against offered load"
            return Chart("load", heading, caption + left_out, panels, _looks(rows)) if panels else None
    return None


def _curves(
    curves: dict[tuple[CaseSeries, str], list[Row]], key: str, x_title: str, metric: Metric, stat: str
) -> Panel | None:
    column = Column(metric.name, stat)
    known = [cell.value or 0 for rows in curves.values() for row in rows if (cell := row.cell(metric, stat))]
    if not known:
        return None
    factor, unit = parts.scale_of(metric.unit, max(known))
    data = [_curve(look_of(series), rest, rows, key, column, factor) for (series, rest), rows in curves.items()]
    limits = {rows[0].case.record.slo_limits.get(metric.name) for rows in curves.values()}
    lines = [parts.level_line(limit * factor, f"SLO {show(limit, 's')}") for limit in sorted(filter(None, limits))]
    y_axis = parts.from_zero(unit)
    if metric.unit == "s" and min(known) > 0 and max(known) > 20 * min(known):
        y_axis = parts.logarithmic(f"{unit} (log scale)", [value * factor for value in known])
    return Panel(column.name, data, {"xaxis": parts.from_zero(x_title), "yaxis": y_axis, "shapes": lines})


def _curve(look: Look, rest: str, rows: Sequence[Row], key: str, column: Column, factor: float) -> Json:
    cells = [row.cells.get(column) for row in rows]
    values = [cell.value * factor if cell and cell.value is not None else float("nan") for cell in cells]
    intervals = [
        (cell.interval[0] * factor, cell.interval[1] * factor) if cell and cell.interval else None for cell in cells
    ]
    texts = [
        parts.hover(
            look.name,
            f"{key}={row.point[key]:g} {rest}",
            f"{column.name} {in_full(cell)}" if cell else "",
            f"{row.work.failed:,} of {row.work.failed + row.work.served:,} requests failed" if row.work.failed else "",
        )
        for row, cell in zip(rows, cells, strict=True)
    ]
    trace = look.trace([row.point[key] for row in rows], values, "lines+markers", **parts.on_hover(texts))
    trace["marker"]["symbol"] = ["x" if row.work.failed else look.symbol for row in rows]
    trace["marker"]["size"] = [12 if row.work.failed else 8 for row in rows]
    return trace | {"error_y": parts.error_bars(values, intervals, look.colour)}
