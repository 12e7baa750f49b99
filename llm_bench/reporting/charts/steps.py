"""Charts from the engine's steps: where a request's time went, and the engine's state over a trial."""

from __future__ import annotations

from collections import defaultdict

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.analysis.results.overview import Overview, Row, point_names
from llm_bench.records import Metric, Point
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.figures import MOST_SERIES, look_of
from llm_bench.reporting.charts.launches import by_group, drawn_points
from llm_bench.reporting.charts.parts import Chart, Mark, Panel
from llm_bench.reporting.numbers import percent, show

_MOST_POINTS = 24
_LEAST_S = 1e-6  # the resolution of the raw files
_PARTS = {
    catalog.FRONT_END_TIME: ("front end", "#8e6bd8"),
    catalog.QUEUE_TIME: ("queue", "#e8a33c"),
    catalog.PREFILL_TIME: ("own prefill", "#1fa187"),
    catalog.DECODE_TIME: ("decoding", "#2f7ed8"),
    catalog.BEHIND_PREFILL_TIME: ("others' prefill", "#35b3d6"),
    catalog.PREEMPTED_TIME: ("preempted", parts.MISSED),
    catalog.BETWEEN_STEPS_TIME: ("between steps", parts.GREY),
}
_STATES = {
    catalog.REQUESTS_RUNNING.name: ("batch size", "requests", 1),
    catalog.REQUESTS_WAITING.name: ("queue", "requests", 1),
    catalog.KV_CACHE_USAGE.name: ("KV cache use", "%", 100),
}


def _means_s(row: Row) -> dict[Metric, float]:
    cells = {metric: row.case.cell(FigureKey(row.point, metric.name, "mean")) for metric in _PARTS}
    return {metric: cell.value for metric, cell in cells.items() if cell and cell.value is not None}


def where_time_went(overview: Overview) -> Chart | None:
    by_point: dict[Point, dict[Row, dict[Metric, float]]] = defaultdict(dict)
    for row in overview.rows:
        if catalog.FRONT_END_TIME in (means_s := _means_s(row)) and len(by_point[row.point]) < MOST_SERIES:
            by_point[row.point][row] = means_s
    if not by_point:
        return None
    points, left_out = parts.at_most(list(by_point), _MOST_POINTS, "points")
    names = point_names(points)
    caption = "The mean latency of a request, over all launches."
    if any(catalog.BETWEEN_STEPS_TIME not in own for rows in by_point.values() for own in rows.values()):
        caption += " A running server's own totals give only four parts, which include the others."
    panels = [_bars(names[point] or "e2e_latency", by_point[point]) for point in points]
    return Chart("time", "Where the time went", caption + left_out, panels)


def _bars(title: str, rows: dict[Row, dict[Metric, float]]) -> Panel:
    totals_s = [sum(own.values()) for own in rows.values()]
    factor, unit = parts.scale_of("s", max(totals_s))
    labels = [
        Mark(look_of(row.series), row.series.name, show(total_s, "s"), None)
        for row, total_s in zip(rows, totals_s, strict=True)
    ]
    panel = parts.listed(title, labels, parts.from_zero(unit), as_bars=True)
    for metric, (name, colour) in _PARTS.items():
        times_s = [own.get(metric, 0.0) for own in rows.values()]
        texts = [
            parts.hover(row.series.name, f"{name}: {show(time_s, 's')}, or {percent(time_s / total_s)}")
            for row, time_s, total_s in zip(rows, times_s, totals_s, strict=True)
        ]
        if max(times_s) > _LEAST_S:
            bar = {"type": "bar", "orientation": "h", "width": 0.3, "name": name, "marker": {"color": colour}}
            where = {"x": parts.numbers(time_s * factor for time_s in times_s), "y": list(range(len(rows)))}
            panel.data.append(bar | where | {"showlegend": True} | parts.on_hover(texts))
    for label in panel.layout["annotations"]:
        del label["case"]  # no control hides one of these bars
    panel.layout |= {"barmode": "stack", "showlegend": True, "legend": {"traceorder": "normal"}}
    panel.height += 60
    return panel


def engine_states(overview: Overview) -> Chart | None:
    drawn, left_out = drawn_points(overview)
    panels: dict[tuple[str, str], Panel] = {}
    for group, (look, name, sketch) in by_group(drawn):
        for gauge, curve in sketch.states.items():
            title, unit, factor = _STATES[gauge]
            layout = {"xaxis": parts.from_zero("seconds since the trial began"), "yaxis": parts.from_zero(unit)}
            trace = look.trace(parts.numbers(curve.time, 4), parts.numbers(curve.value * factor, 3))
            hover = parts.values_on_hover(name, f"%{{y:,.3r}} {unit} at %{{x:,.3r}} s")
            panels.setdefault((group, gauge), Panel(title, [], layout, group=group)).data.append(trace | hover)
    caption = f"Over the last trial of each point, in the first launch of each case.{left_out}"
    looks = sorted({each.look for each in drawn if each.sketch.states})
    return Chart("engine", "Batch size, queue and KV cache", caption, list(panels.values()), looks) if panels else None
