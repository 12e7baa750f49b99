"""The report's charts, as SVG. Each drawing function gives None if it has nothing to draw."""

from __future__ import annotations

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from llm_bench.analysis import catalog
from llm_bench.analysis.sketch import MOST_SKETCHES, SHARES, Curve, Sketch
from llm_bench.analysis.tables import Results
from llm_bench.analysis.tidy import whole_only
from llm_bench.records import Point

_STYLE = {
    "text.parse_math": False,  # a model's name is not a formula
    "svg.fonttype": "none",
    "svg.hashsalt": "llm-bench",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_DASHES = ("-", "--", ":", "-.")
_TITLES = {
    catalog.TTFT.name: "time to first token",
    catalog.TPOT.name: "time per output token",
    catalog.E2E_LATENCY.name: "end-to-end latency",
}
_THROUGHPUT = catalog.OUTPUT_THROUGHPUT.name
_MOST_COLUMNS = 3
_MOST_TIMELINES = 6


class Chart(NamedTuple):
    title: str
    caption: str
    image: str | None  # a data address


def charts(results: Results) -> list[Chart]:
    sketches = results.sketches
    points = sorted({sketch.point.name for sketch in sketches if sketch.timeline})
    which = f"The first launch of each case, at its last point ({'; '.join(points)})."
    sampled = f"{which} Of many requests, an even sample is drawn."
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        return [
            Chart("Latency distributions", which, _distributions(sketches)),
            Chart("Latency against throughput", "One mark for each point.", _curves(results)),
            *_over_time_chart(results),
            Chart("Request timeline", sampled, _timelines(sketches)),
            Chart("Energy and memory over time", "The first launch of each case.", _resources(sketches)),
        ]


def _panels(count: int) -> tuple[Figure, list[Any]]:
    columns = min(count, _MOST_COLUMNS)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(10, 3.1 * rows))
    # The margins are fixed, because matplotlib draws everything twice to work them out.
    figure.subplots_adjust(left=0.07, bottom=0.16 / rows, right=0.975, top=1 - 0.1 / rows, wspace=0.25, hspace=0.45)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _as_address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _short(label: str) -> str:
    return label if len(label) <= 48 else f"{label[:20]}…{label[-27:]}"


def _distributions(sketches: Sequence[Sketch]) -> str | None:
    metrics = [metric for metric in _TITLES if any(metric in sketch.quantiles for sketch in sketches)]
    if not metrics:
        return None
    figure, panels = _panels(len(metrics))
    for panel, metric in zip(panels, metrics, strict=True):
        for index, sketch in enumerate(sketches):
            if metric in sketch.quantiles:
                panel.plot(sketch.quantiles[metric] * 1000, SHARES * 100, f"C{index}", label=_short(sketch.label))
        panel.set(title=_TITLES[metric], xlabel="ms")
    panels[0].set_ylabel("% of requests")
    panels[0].legend()
    return _as_address(figure)


def _means_by_case(results: Results) -> dict[str, pd.DataFrame]:
    """For each case, a row for each point, with its throughput and median latencies as columns."""
    table = results.launches
    table = table[table["metric"].isin([_THROUGHPUT, *_TITLES]) & table["stat"].isin(["value", "p50"])]
    table = whole_only(table).dropna(subset="value")
    labels = table["run_id"].map({run_id: record.label for run_id, record in results.records.items()})
    return {
        label: table[labels == label].groupby(["point", "metric"])["value"].mean().unstack()
        for label in labels.unique()[:MOST_SKETCHES]
    }


def _curves(results: Results) -> str | None:
    cases = _means_by_case(results)
    metrics = [metric for metric in _TITLES if any(metric in means for means in cases.values())]
    if not metrics:
        return None
    figure, panels = _panels(len(metrics))
    for panel, metric in zip(panels, metrics, strict=True):
        for index, (label, means) in enumerate(cases.items()):
            points = means.reindex(columns=[_THROUGHPUT, metric]).sort_values(_THROUGHPUT)
            # Only points with the same lengths lie on one curve.
            for place, (_, curve) in enumerate(points.groupby(lambda point: str(Point.from_json(point).shape))):
                name = _short(label) if place == 0 else None
                panel.plot(curve[_THROUGHPUT], curve[metric] * 1000, f"C{index}o-", markersize=4, label=name)
        panel.set(title=f"median {_TITLES[metric]}", xlabel="output tokens/s", xlim=(0, None), ylim=(0, None))
    panels[0].set_ylabel("ms")
    panels[0].legend()
    return _as_address(figure)


def _over_time_chart(results: Results) -> list[Chart]:
    table = results.over_time
    if table.empty:
        return []
    table = table[table["stat"].isin(["value", "p50", "p99"]) & table["metric"].isin([_THROUGHPUT, *_TITLES])]
    trials = [rows for _, rows in table.groupby(["run_id", "trial"], sort=False)]
    figure, panels = _panels(1 + len(_TITLES))
    unit, per_unit = ("min", 60) if table["end_s"].max() > 600 else ("s", 1)
    for panel, metric in zip(panels, [_THROUGHPUT, *_TITLES], strict=True):
        for index, rows in enumerate(trials[:MOST_SKETCHES]):
            for stat, of_stat in rows[rows["metric"] == metric].groupby("stat"):
                middles = (of_stat["start_s"] + of_stat["end_s"]).astype(float) / 2 / per_unit
                values = of_stat["value"] * (1 if metric == _THROUGHPUT else 1000)
                name = _short(_name_of_trial(results, rows))
                panel.plot(middles, values, f"C{index}", linestyle=":" if stat == "p99" else "-", label=name)
        is_throughput = metric == _THROUGHPUT
        panel.set(title=_TITLES.get(metric, "output throughput"), xlabel=unit)
        panel.set_ylim(0, 1.15 * panel.get_ylim()[1])
        panel.set_ylabel("tokens/s" if is_throughput else "ms")
    panels[0].legend(fontsize=7)
    caption = "Each long point, with its medians as lines and its p99 dotted. over_time.csv has the values."
    if len(trials) > MOST_SKETCHES:
        caption += f" Of {len(trials)} such points, the first {MOST_SKETCHES} are drawn."
    return [Chart("Figures over time", caption, _as_address(figure))]


def _name_of_trial(results: Results, rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    labels = [name for name in ("rate", "concurrency", "input_len", "output_len", "repeat") if name in rows]
    telling = [name for name in labels if results.over_time[name].nunique() > 1 and pd.notna(first[name])]
    return " ".join([results.records[first["run_id"]].label, *(f"{name}={first[name]:g}" for name in telling)])


def _timelines(sketches: Sequence[Sketch]) -> str | None:
    drawn = [(sketch, sketch.timeline) for sketch in sketches if sketch.timeline][:_MOST_TIMELINES]
    if not drawn:
        return None
    figure, panels = _panels(len(drawn))
    for panel, (sketch, timeline) in zip(panels, drawn, strict=True):
        rows, due, first, end, ok = timeline
        width = min(8, 120 / len(rows))
        panel.hlines(rows[ok], due[ok], first[ok], "#e69f00", linewidth=width, label="waiting for the first token")
        panel.hlines(rows[ok], first[ok], end[ok], "#0072b2", linewidth=width, label="decoding")
        if not ok.all():
            panel.hlines(rows[~ok], due[~ok], end[~ok], "#cc0000", linewidth=width, label="not served")
        panel.set(title=_short(sketch.label), xlabel="s", ylim=(-1, sketch.requests * 1.3))
        panel.yaxis.get_major_locator().set_params(integer=True)
    panels[0].set_ylabel("request")
    panels[0].legend(loc="upper left")
    return _as_address(figure)


class _Resource(NamedTuple):
    title: str
    unit: str
    per_unit: float
    curves: list[Mapping[str, Curve]]  # of each sketch


def _resources(sketches: Sequence[Sketch]) -> str | None:
    power = _Resource("power", "W", 1, [sketch.power for sketch in sketches])
    memory = _Resource("memory", "GiB", 1 << 30, [sketch.memory for sketch in sketches])
    resources = [resource for resource in (power, memory) if any(resource.curves)]
    if not resources:
        return None
    figure, panels = _panels(len(resources))
    for panel, resource in zip(panels, resources, strict=True):
        for index, (sketch, curves) in enumerate(zip(sketches, resource.curves, strict=True)):
            for place, (name, curve) in enumerate(curves.items()):
                style = {"linestyle": _DASHES[place % len(_DASHES)], "label": f"{_short(sketch.label)}: {name}"}
                panel.plot(curve.time, curve.value / resource.per_unit, f"C{index}", **style)
        panel.set(title=resource.title, xlabel="s since the launch", ylabel=resource.unit, ylim=(0, None))
        panel.legend(fontsize=7)
    return _as_address(figure)
