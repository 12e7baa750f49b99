"""The chart of a capacity search: each probe at its offered rate, marked as met or missed."""

from __future__ import annotations

from collections.abc import Sequence

from llm_bench.analysis.results.overview import Overview, Series, point_names
from llm_bench.analysis.results.probes import Probe
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.figures import MOST_SERIES, look_of
from llm_bench.reporting.charts.parts import Chart, Json, Look, Panel
from llm_bench.reporting.numbers import show

_MOST_PANELS = 12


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
    looks = [look_of(series) for series in by_series]
    return (
        Chart("probes", "Capacity probes", caption + left_out + panels_left_out, list(drawn), looks) if panels else None
    )


def _limits(series: Series) -> dict[str, float | None]:
    return series.cases[0].record.slo_limits


def _panel(by_series: dict[Series, list[Probe]], metric: str, at: str) -> Panel:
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
    layout = {
        "xaxis": parts.from_zero("offered rate (requests/s)"),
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


def _trace(look: Look, own: Sequence[Probe], metric: str, mode: str) -> Json:
    texts = [
        parts.hover(
            look.name,
            f"{probe.rate:g} requests/s: " + ("met" if probe.passed else f"missed, as {probe.reason}"),
            f"{metric} {show(probe.tails_s[metric], 's')}" if metric in probe.tails_s else "",
        )
        for probe in own
    ]
    tails_ms = [probe.tails_s.get(metric, 0) * 1000 for probe in own]
    trace = look.trace([probe.rate for probe in own], tails_ms, mode, **parts.on_hover(texts))
    trace["marker"] |= {"symbol": [look.symbol if probe.passed else "x" for probe in own], "size": 9}
    return trace
