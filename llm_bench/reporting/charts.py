"""The report's charts, as SVG."""

from __future__ import annotations

import base64
import io
import json
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from llm_bench.analysis.sketch import MOST_SKETCHES, SHARES, Sketch
from llm_bench.analysis.tables import Results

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
_TITLES = {"ttft": "time to first token", "tpot": "time per output token", "e2e_latency": "end-to-end latency"}


def _panels(count: int, columns: int = 3) -> tuple[Any, list[Any]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(10, 3.1 * rows))
    # Fixed margins: working them out draws everything twice.
    figure.subplots_adjust(0.07, 0.16 / rows, 0.975, 1 - 0.1 / rows, wspace=0.25, hspace=0.45)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _short(label: str) -> str:
    return label if len(label) <= 48 else f"{label[:20]}…{label[-27:]}"


def _distributions(sketches: list[Sketch]) -> Any:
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
    return figure


def _curves(results: Results) -> Any:
    table = results.launches
    table = table[table["device"] + table["replica"] + table["adapter"] + table["phase"] == ""]
    table = table[table["metric"].isin(["output_throughput", *_TITLES]) & table["stat"].isin(["value", "p50"])]
    table = table.dropna(subset="value")
    table = table.assign(label=table["run_id"].map({id: info["label"] for id, info in results.infos.items()}))
    means = table.groupby(["label", "point", "metric"])["value"].mean().unstack() if len(table) else table
    metrics = [metric for metric in _TITLES if metric in means.columns]
    if not metrics:
        return None
    figure, panels = _panels(len(metrics))
    for panel, metric in zip(panels, metrics, strict=True):
        for index, label in enumerate(list(dict.fromkeys(table["label"]))[:MOST_SKETCHES]):
            points = means.loc[label].sort_values("output_throughput")
            # Only points with the same lengths lie on one curve.
            lengths = [
                str([json.loads(point).get(key) for key in ("input_len", "output_len")]) for point in points.index
            ]
            for place, (_, curve) in enumerate(points.assign(lengths=lengths).groupby("lengths")):
                name = None if place else _short(label)
                panel.plot(curve["output_throughput"], curve[metric] * 1000, f"C{index}o-", markersize=4, label=name)
        panel.set(title=f"median {_TITLES[metric]}", xlabel="output tokens/s", xlim=(0, None), ylim=(0, None))
    panels[0].set_ylabel("ms")
    panels[0].legend()
    return figure


def _timelines(sketches: list[Sketch]) -> Any:
    drawn = [sketch for sketch in sketches if sketch.timeline][:6]
    if not drawn:
        return None
    figure, panels = _panels(len(drawn))
    for panel, sketch in zip(panels, drawn, strict=True):
        rows, due, first, end, ok = sketch.timeline
        width = min(8, 120 / len(rows))
        panel.hlines(rows[ok], due[ok], first[ok], "#e69f00", linewidth=width, label="waiting for the first token")
        panel.hlines(rows[ok], first[ok], end[ok], "#0072b2", linewidth=width, label="decoding")
        if not ok.all():
            panel.hlines(rows[~ok], due[~ok], end[~ok], "#cc0000", linewidth=width, label="not served")
        panel.set(title=_short(sketch.label), xlabel="s", ylim=(-1, sketch.requests * 1.3))
        panel.yaxis.get_major_locator().set_params(integer=True)
    panels[0].set_ylabel("request")
    panels[0].legend(loc="upper left")
    return figure


def _resources(sketches: list[Sketch]) -> Any:
    kinds = [
        (kind, unit, scale)
        for kind, unit, scale in (("power", "W", 1), ("memory", "GiB", 1 << 30))
        if any(getattr(s, kind) for s in sketches)
    ]
    if not kinds:
        return None
    figure, panels = _panels(len(kinds))
    for panel, (kind, unit, scale) in zip(panels, kinds, strict=True):
        for index, sketch in enumerate(sketches):
            for place, (name, (time, values)) in enumerate(getattr(sketch, kind).items()):
                label = f"{_short(sketch.label)}: {name}"
                panel.plot(time, values / scale, f"C{index}", linestyle=_DASHES[place % 4], label=label)
        panel.set(title=kind, xlabel="s since the launch", ylabel=unit, ylim=(0, None))
        panel.legend(fontsize=7)
    return figure


def charts(results: Results) -> Iterator[tuple[str, str, str | None]]:
    """Each chart's title, caption and data address. The address is None where there is nothing to draw."""
    sketches = results.sketches
    points = sorted({" ".join(f"{name}={value}" for name, value in s.point.items()) for s in sketches if s.timeline})
    which = f"The first launch of each case, at its last point ({'; '.join(points)})."
    for title, caption, draw in (
        ("Latency distributions", which, lambda: _distributions(sketches)),
        ("Latency against throughput", "One mark for each point.", lambda: _curves(results)),
        ("Request timeline", f"{which} Of many requests, an even sample is drawn.", lambda: _timelines(sketches)),
        ("Energy and memory over time", "The first launch of each case.", lambda: _resources(sketches)),
    ):
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
            image, figure = io.BytesIO(), draw()
            if figure:
                figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        yield title, caption, figure and f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
