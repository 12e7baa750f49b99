"""Charts of single launches: their requests, their course over time, their meters, and a capacity search's probes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.overview import CaseSeries, Overview, point_names
from llm_bench.analysis.results.probes import ProbeResult
from llm_bench.analysis.results.sketch import MOST_REQUESTS, SHARES, PointSketch, Timeline
from llm_bench.records import Point
from llm_bench.records.words import counted
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.figures import MOST_SERIES, look_of
from llm_bench.reporting.charts.parts import Chart, Json, Look, Panel
from llm_bench.reporting.numbers import show
from llm_bench.store.stored import Array

_MOST_POINTS = 144
_MOST_DRAWN_REQUESTS = 50_000  # over all timelines
_MOST_CURVES = 192
_POINT_LABELS = ("rate", "concurrency", "input_len", "output_len")
_WAITING, _DECODING, _COMMAND = "#e8a33c", "#2f7ed8", "#8e6bd8"
_MOST_PANELS = 12


class _Drawn(NamedTuple):
    look: Look
    name: str
    sketch: PointSketch


def _looks_by_variant(overview: Overview) -> dict[str, Look]:
    return {case.record.variant_id: look_of(series) for series in overview.series for case in series.cases}


def drawn_points(overview: Overview) -> tuple[list[_Drawn], str]:
    sketches, looks = overview.results.sketches, _looks_by_variant(overview)
    names = point_names([each.point for sketch in sketches for each in sketch.points])
    every = [
        _Drawn(looks[sketch.variant_id], f"{looks[sketch.variant_id].name} {names[each.point]}".strip(), each)
        for sketch in sketches
        for each in sketch.points
    ]
    shown, left_out = parts.at_most(every, _MOST_POINTS, "points")
    if later := sum(sketch.points_left_out for sketch in sketches):
        left_out += f" {later} later points are not drawn."
    return list(shown), left_out + _cases_left_out(overview)


def by_group(drawn: list[_Drawn]) -> list[tuple[str, _Drawn]]:
    """The cases stand together at each point. Each case has other probes, so those all stand together."""
    names = point_names([each.sketch.point for each in drawn])
    return [("probes" if each.sketch.point.is_probe else names[each.sketch.point], each) for each in drawn]


def _cases_left_out(overview: Overview) -> str:
    measured = {case.record.variant_id for series in overview.measured for case in series.cases}
    count = len(measured - {sketch.variant_id for sketch in overview.results.sketches})
    return f" {counted(count, 'more case is', 'more cases are')} not drawn." if count else ""


def distributions(overview: Overview) -> Chart | None:
    drawn, left_out = drawn_points(overview)
    panels: dict[tuple[str, str], Panel] = {}
    for group, (look, name, sketch) in by_group(drawn):
        for metric, quantiles_s in sketch.quantiles.items():
            layout = {"xaxis": parts.from_zero("ms"), "yaxis": parts.axis("% of served requests")}
            trace = look.trace(quantiles_s * 1000, SHARES * 100)
            hover = parts.values_on_hover(name, "%{y:.0f}% within %{x:,.4r} ms")
            panels.setdefault((group, metric), Panel(metric, [], layout, group=group)).data.append(trace | hover)
    caption = f"From the first launch of each case.{left_out}"
    looks = sorted({each.look for each in drawn})
    return Chart("distributions", "Latency distributions", caption, list(panels.values()), looks) if panels else None


def timelines(overview: Overview) -> Chart | None:
    drawn, left_out = drawn_points(overview)
    if not drawn:
        return None
    most = min(MOST_REQUESTS, _MOST_DRAWN_REQUESTS // len(drawn))
    caption = (
        "The last trial of each point, in the first launch of each case. "
        f"Of over {most} requests, an even sample is drawn.{left_out}"
    )
    panels = [_timeline(each.name, each.sketch.timeline, most) for each in drawn]
    return Chart("timeline", "Request timeline", caption, panels)


def _timeline(title: str, timeline: Timeline, most: int) -> Panel:
    kept = np.unique(np.linspace(0, len(timeline.rows) - 1, most).round().astype(int))
    rows, due, first, end, status = (column[kept] for column in timeline[:5])
    step = timeline.requests / len(rows)
    ok, cancelled = status == "ok", status == "cancelled"

    def bars(name: str, colour: str, mask: Array, start: Array, stop: Array) -> Json:
        return {
            "type": "bar",
            "orientation": "h",
            "showlegend": True,
            "y": (rows[mask] + 1).tolist(),
            "base": parts.numbers(start[mask].round(4), digits=10),
            "x": parts.numbers((stop - start)[mask], digits=4),
            "customdata": parts.numbers((stop - start)[mask] * 1000, digits=4),
            "width": 0.8 * step,
            "marker": {"color": colour, "line": {"width": 0}},
        } | parts.values_on_hover(name, "request %{y}: %{customdata:,} ms, from %{base:.3f} s")

    data = [
        bars("waiting", _WAITING, ok, due, first),
        bars("decoding", _DECODING, ok & (first < end), first, end),
        bars("failed", parts.MISSED, ~ok & ~cancelled, due, end),
        bars("cancelled", parts.GREY, cancelled, due, end),
    ]
    top = timeline.requests + step * max(1, len(rows) / 12)
    layout = {
        "xaxis": parts.from_zero("seconds since the trial began"),
        "yaxis": parts.axis("request", tickformat=",d", **({"dtick": 1} if timeline.requests < 12 else {})),
        "barmode": "overlay",
        "showlegend": True,
        "shapes": [_span(command.sent_s, command.end_s) for command in timeline.commands],
    }
    return Panel(
        title, [trace for trace in data if trace["y"]] + list(_commands(timeline, top)), layout, height=400, group=title
    )


def _span(start_s: float, end_s: float) -> Json:
    look = {"fillcolor": _COMMAND, "opacity": 0.25, "line": {"color": _COMMAND, "width": 1}}
    return {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "x0": start_s, "x1": end_s} | look


def _commands(timeline: Timeline, top: float) -> Iterator[Json]:
    symbols = ("triangle-down", "diamond", "square", "circle", "star")
    for place, command in enumerate(timeline.commands):
        name = f"{command.kind} {command.phase}".strip()
        text = parts.hover(name, f"{show(command.end_s - command.sent_s, 's')}, from {command.sent_s:.3f} s")
        marker = {"color": _COMMAND, "symbol": symbols[place % len(symbols)], "size": 11}
        where = {"x": [(command.sent_s + command.end_s) / 2], "y": [top], "mode": "markers", "marker": marker}
        yield {"type": "scatter", "name": parts.plain(name), "showlegend": True} | where | parts.on_hover([text])


def over_time(overview: Overview) -> Chart | None:
    results = overview.results
    if results.over_time.empty:
        return None
    table, looks = results.over_time, _looks_by_variant(overview)
    trials, left_out = parts.at_most(
        [rows for _, rows in table.groupby(["run_id", "trial"], sort=False)], MOST_SERIES, "long points"
    )
    telling = [name for name in (*_POINT_LABELS, "repeat") if name in table and table[name].nunique() > 1]
    unit, per_unit = ("min", 60) if table["end_s"].max() > 600 else ("s", 1)
    figures = [
        (catalog.OUTPUT_THROUGHPUT, "value"),
        (catalog.PROMPT_THROUGHPUT, "value"),
        (catalog.TTFT, "p50"),
        (catalog.TTFT, "p99"),
        (catalog.TPOT, "p50"),
        (catalog.E2E_LATENCY, "p99"),
        (catalog.REQUESTS_FAILED, "value"),
        (catalog.SLO_ATTAINMENT, "value"),
    ]
    own_looks = [looks[results.records[rows["run_id"].iloc[0]].variant_id] for rows in trials]
    panels = []
    for metric, stat in figures:
        factor, y_unit = parts.scale_of(metric.unit)
        data = []
        for look, rows in zip(own_looks, trials, strict=True):
            own = rows[(rows["metric"] == metric.name) & (rows["stat"] == stat)]
            name = f"{look.name} {Point(rows.iloc[0][telling].dropna().to_dict()).name}".strip()
            middles = (own["start_s"] + own["end_s"]).astype(float) / 2 / per_unit
            values = f"%{{y:,.4r}} {y_unit} at %{{x:,.3r}} {unit}"
            data.append(look.trace(middles, own["value"] * factor) | parts.values_on_hover(name, values))
        if any(value for trace in data for value in trace["y"]):
            layout = {"xaxis": parts.from_zero(unit), "yaxis": parts.from_zero(y_unit)}
            panels.append(Panel(f"{metric.name} {stat}".removesuffix(" value"), data, layout))
    caption = f"A line for each long point of each launch. over_time.csv has the values.{left_out}"
    return Chart("over-time", "Figures over time", caption, panels, sorted(set(own_looks))) if panels else None


def meters(overview: Overview) -> Chart | None:
    results, looks = overview.results, _looks_by_variant(overview)
    curves = [
        (f"{kind}: {name}", unit, sketch.variant_id, curve)
        for sketch in results.sketches
        for kind, unit, own in (("power", "W", sketch.power), ("memory", "bytes", sketch.memory))
        for name, curve in own.items()
        if len(curve.time)
    ]
    shown, left_out = parts.at_most(curves, _MOST_CURVES, "curves")
    panels: dict[str, Panel] = {}
    for title, unit, variant, curve in shown:
        factor, y_unit = parts.scale_of(unit)
        layout = {"xaxis": parts.from_zero("seconds since the launch"), "yaxis": parts.from_zero(y_unit)}
        trace = looks[variant].trace(curve.time, curve.value * factor)
        hover = parts.values_on_hover(results.names[variant].label, f"%{{y:,.3r}} {y_unit} at %{{x:,.1f}} s")
        panels.setdefault(title, Panel(title, [], layout)).data.append(trace | hover)
    caption = f"The first launch of each case.{left_out}{_cases_left_out(overview)}"
    own_looks = sorted({looks[variant] for _, _, variant, _ in shown})
    return Chart("meters", "Power and memory over time", caption, list(panels.values()), own_looks) if panels else None


def probes(overview: Overview) -> Chart | None:
    shown, left_out = parts.at_most(overview.series, MOST_SERIES, "cases")
    by_series = {series: own for series in shown if (own := capacity.probes_of(overview, series))}
    searches = point_names(list(dict.fromkeys(probe.search for own in by_series.values() for probe in own)))
    metrics = dict.fromkeys(name for series in by_series for name, limit in _limits(series).items() if limit)
    panels = [
        _panel(
            {series: [probe for probe in own if probe.search == search] for series, own in by_series.items()},
            metric,
            at,
        )
        for search, at in searches.items()
        for metric in metrics
    ]
    drawn, panels_left_out = parts.at_most(panels, _MOST_PANELS, "panels")
    caption = (
        "The latency that the required share of a probe's requests stayed within. A cross is a miss. A probe that was "
        "stopped once it had missed has no such latency, and stands in the strip at the top."
    )
    if any(probe.load_name != "rate" for own in by_series.values() for probe in own):
        caption += " If only a trace's hardest stretches ran, one may be over the limit while the whole trace is not."
    looks = [look_of(series) for series in by_series]
    return (
        Chart("probes", "Capacity probes", caption + left_out + panels_left_out, list(drawn), looks) if panels else None
    )


def _limits(series: CaseSeries) -> dict[str, float | None]:
    return series.cases[0].record.slo_limits


def _panel(by_series: dict[CaseSeries, list[ProbeResult]], metric: str, at: str) -> Panel:
    data = []
    for series, own in by_series.items():
        look = look_of(series)
        whole = [probe for probe in own if metric in probe.tails_s]
        met = [probe for probe in whole if probe.passed]
        data.append(_trace(look, met, metric, "lines+markers"))
        data.append(_trace(look, [probe for probe in whole if not probe.passed], metric, "markers"))
        data.append(
            _trace(look, [probe for probe in own if metric not in probe.tails_s], metric, "markers") | {"yaxis": "y2"}
        )
    limits = sorted(filter(None, {_limits(series).get(metric) for series in by_series}))
    name = next((probe.load_name for own in by_series.values() for probe in own), "rate")
    layout = {
        "xaxis": parts.from_zero("offered rate (requests/s)" if name == "rate" else capacity.LOAD_UNITS[name]),
        "yaxis": parts.from_zero("ms") | {"domain": [0, 0.84]},
        "yaxis2": {
            "domain": [0.9, 1],
            "range": [-1, 1],
            "tickvals": [0],
            "ticktext": ["stopped"],
            "fixedrange": True,
            "zeroline": False,
        },
        "shapes": [parts.level_line(limit * 1000, f"SLO {show(limit, 's')}") for limit in limits],
    }
    return Panel(f"{metric} {at}".strip(), data, layout, height=340)


def _trace(look: Look, own: Sequence[ProbeResult], metric: str, mode: str) -> Json:
    texts = [
        parts.hover(
            look.name,
            f"{probe.load:g} {capacity.LOAD_UNITS[probe.load_name]}: "
            + ("met" if probe.passed else f"missed, as {probe.reason}"),
            f"{metric} {show(probe.tails_s[metric], 's')}" if metric in probe.tails_s else "",
        )
        for probe in own
    ]
    tails_ms = [probe.tails_s.get(metric, 0) * 1000 for probe in own]
    trace = look.trace([probe.load for probe in own], tails_ms, mode, **parts.on_hover(texts))
    trace["marker"] |= {"symbol": [look.symbol if probe.passed else "x" for probe in own], "size": 9}
    return trace
