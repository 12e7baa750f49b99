"""The charts of a history: one panel for each figure, over the experiments in order."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.parts import Chart, Json, Look, Panel
from llm_bench.reporting.numbers import show_time
from llm_bench.workflows.history.answer import line_names, night_name
from llm_bench.workflows.history.experiments import Night
from llm_bench.workflows.history.series import History, Line, Sample

_MOST_VALUES = 30_000  # on the page
_MOST_PANELS = 120
_MOST_LEADING = 6
_MOST_MARKS = 12
_CAPTION = (
    "A dot for each experiment, and a line for the level of each stretch. A ring stands out without lasting, and a "
    "cross does not count. A dashed upright marks a step, and a dotted one a change of hardware or workload."
)


def charts(history: History) -> list[Chart]:
    """The first has the figures that stepped last, or else the first figures."""
    stepped = [shift.line for shift in reversed(history.shifts)]
    lines = list(dict.fromkeys([*stepped, *history.lines]))
    longest = max((len(line.samples) for line in lines), default=1)
    shown, left_out = parts.at_most(lines, max(1, min(_MOST_PANELS, _MOST_VALUES // longest)), "figures")
    names, places = line_names(history), {night: place for place, night in enumerate(history.nights, 1)}
    panels = [_panel(history, line, names[line], places) for line in shown]
    leading = min(len(set(stepped)) or _MOST_LEADING, _MOST_LEADING)
    found = [
        Chart("leading", "Figures over time", _CAPTION, panels[:leading]),
        Chart("others", "The other figures", f"history.csv has every value.{left_out}", panels[leading:]),
    ]
    return [chart for chart in found if chart.panels]


def _panel(history: History, line: Line, name: str, places: Mapping[Night, int]) -> Panel:
    known = [sample for sample in line.samples if sample.reading.value is not None]
    factor, unit = parts.scale_of(line.metric.unit, max(sample.reading.value or 0 for sample in known))
    look = Look(0, name)

    def dots(samples: Sequence[Sample], symbol: str, colour: str, remark: str = "") -> Json:
        values = [(sample.reading.value or 0) * factor for sample in samples]
        texts = [
            parts.hover(night_name(sample.entry), show_time(sample.entry.night.started_at), sample.reading.doubt)
            for sample in samples
        ]
        marker = {"color": colour, "symbol": symbol, "size": 6 if symbol == "circle" else 9}
        template = f"%{{text}}<br>%{{y:,.4r}} {parts.plain(unit).replace('%{', '% {')}{remark}<extra></extra>"
        xs = [places[sample.entry.night] for sample in samples]
        return look.trace(xs, values, "markers", marker=marker, text=texts, hovertemplate=template)

    data = [
        _levels(look, [sample for sample in known if sample.level is not None], places, factor),
        dots([sample for sample in known if sample.level is not None and not sample.is_odd], "circle", look.colour),
        dots([sample for sample in known if sample.is_odd], "circle-open", parts.MISSED, ", which stands out"),
        dots([sample for sample in known if sample.level is None], "x", parts.GREY),
    ]
    marks = [
        _upright(
            places[shift.after.night], f"{shift.ratio - 1:+.1%}", "dash", parts.MISSED if shift.is_worse else "#1fa187"
        )
        for shift in history.shifts
        if shift.line is line
    ]
    marks += [
        _upright(places[each.after.night], each.kind.value, "dot", parts.GREY)
        for each in line.track.switches[-_MOST_MARKS:]
    ]
    x_axis = parts.axis("experiment", range=[0, len(places) + 1], tickformat="d")
    return Panel(name, data, {"xaxis": x_axis, "yaxis": parts.axis(unit), "shapes": marks})


def _levels(look: Look, samples: Sequence[Sample], places: Mapping[Night, int], factor: float) -> Json:
    xs: list[float | None] = []
    ys: list[float | None] = []
    for level, group in itertools.groupby(samples, key=lambda sample: sample.level or 0.0):
        stretch = [places[sample.entry.night] for sample in group]
        xs += [stretch[0] - 0.5, stretch[-1] + 0.5, None]
        ys += [level * factor, level * factor, None]
    return look.trace(xs, ys, hoverinfo="skip")


def _upright(place: int, text: str, dash: str, colour: str) -> Json:
    label = {"text": text, "textposition": "end", "textangle": 0, "yanchor": "bottom", "font": {"color": colour}}
    where = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": place - 0.5, "x1": place - 0.5}
    return where | {"line": {"color": colour, "dash": dash, "width": 1.5}, "label": label}
