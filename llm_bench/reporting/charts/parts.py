"""What charts are made of. Plotly reads its texts as markup, so every text goes through `plain`."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

# They stay apart on white and on black. With the dashes and symbols, 32 cases each have a look of their own.
_COLOURS = ("#2f7ed8", "#e8790c", "#1fa187", "#d6477f", "#8e6bd8", "#a8901a", "#35b3d6", "#8a8f98")
_DASHES = ("solid", "dash", "dot", "dashdot")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up")
_GLYPHS = "●■◆▲"
MISSED = "#e5484d"
GREY = "#8a8f98"
_LONGEST_LABEL = 40  # which a phone of 320 px still holds
_HOVER = 34  # characters in a line
_BAR_HEIGHT = 40


class Look(NamedTuple):
    """How one case is drawn in every chart of a page."""

    number: int
    name: str

    @property
    def colour(self) -> str:
        return _COLOURS[self.number % len(_COLOURS)]

    @property
    def _round(self) -> int:
        return self.number // len(_COLOURS) % len(_DASHES)

    @property
    def glyph(self) -> str:
        return _GLYPHS[self._round]

    @property
    def symbol(self) -> str:
        return _SYMBOLS[self._round]

    def trace(self, x: Iterable[Any], y: Iterable[Any], mode: str = "lines", **more: Any) -> Json:
        """The page's script hides a trace by its `case`."""
        return {
            "type": "scatter",
            "case": self.number,
            "name": plain(self.name),
            "mode": mode,
            "x": numbers(x),
            "y": numbers(y),
            "line": {"color": self.colour, "dash": _DASHES[self._round], "width": 2},
            "marker": {"color": self.colour, "symbol": self.symbol, "size": 8},
        } | more


GOOD, UNSURE, BAD = Look(2, "good"), Look(5, "unsure"), Look(3, "bad")  # green, ochre and red


@dataclass
class Panel:
    title: str
    data: list[Json]
    layout: Json
    height: int = 290
    group: str = ""  # of several groups, a list chooses the one to show


@dataclass
class Chart:
    id: str
    title: str
    caption: str
    panels: list[Panel]
    looks: list[Look] = field(default_factory=list)  # of the cases that can be hidden

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(panel.group for panel in self.panels))


def plain(text: str) -> str:
    return html.escape(text, quote=False)


def hover(*lines: str) -> str:
    """Its lines are short enough for a phone."""
    texts = (shortened(line, 2 * _LONGEST_LABEL) for line in lines)
    return "<br>".join(plain(part) for text in texts for part in textwrap.wrap(text, _HOVER, drop_whitespace=False))


def on_hover(texts: Sequence[str]) -> Json:
    """`texts` come from `hover`, one for each mark."""
    return {"hovertext": list(texts), "hoverinfo": "text"}


def values_on_hover(name: str, values: str) -> Json:
    """`values` is a template of Plotly's. The name stays out of it, so that it cannot be read as one."""
    return {
        "name": hover(name),
        "hovertemplate": "%{fullData.name}<br>" + values + "<extra></extra>",
    }


def shortened(text: str, longest: int = _LONGEST_LABEL) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"


def _told_apart(labels: Sequence[str]) -> list[str]:
    """Shortened. Where that makes two look alike, each shows the place at which it parts from its nearest."""
    short = [shortened(label) for label in labels]
    for place, label in enumerate(labels):
        alike = [other for other in labels if other != label and shortened(other) == shortened(label)]
        if alike:
            start = max(0, max(_shared_start(label, other) for other in alike) - _LONGEST_LABEL // 3)
            short[place] = "…" + shortened(label[start:])
    return short


def _shared_start(one: str, other: str) -> int:
    return next((place for place, char in enumerate(one) if other[place : place + 1] != char), len(one))


def numbers(values: Iterable[Any], digits: int = 7) -> list[Any]:
    def number(value: Any) -> Any:
        if value is None or isinstance(value, str):
            return value
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None

    return [number(value) for value in values]


def axis(title: str, **more: Any) -> Json:
    return {"title": {"text": plain(title)}} | more


def from_zero(title: str) -> Json:
    return axis(title, rangemode="tozero")


def logarithmic(title: str, values: Sequence[float]) -> Json:
    """Each tick has its whole number. Plotly's own would read 9, 10, 2, 3."""
    low, high = (math.floor(math.log10(pick(values))) for pick in (min, max))
    ticks = [digit * 10.0**power for power in range(low, high + 2) for digit in ((1, 2, 5) if high - low < 3 else (1,))]
    return axis(title, type="log", tickvals=ticks, ticktext=[f"{tick:,.10g}" for tick in ticks])


def scale_of(unit: str, largest: float = 0.0) -> tuple[float, str]:
    """The factor and the unit in which an axis shows such values."""
    if unit == "s" and largest < 10:
        return 1000, "ms"
    if unit.startswith("bytes"):
        return 1 / (1 << 30), unit.replace("bytes", "GiB")
    return (100, "%") if unit == "share" else (1, unit)


def level_line(value: float, text: str) -> Json:
    """A limit, such as an SLO, across a panel."""
    label = {"text": plain(text), "textposition": "start", "yanchor": "top", "font": {"color": MISSED}}
    line = {"color": MISSED, "dash": "dash", "width": 1.5}
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": value, "y1": value, "line": line, "label": label}


def upright_line(value: float, text: str, colour: str = MISSED, dash: str = "dash") -> Json:
    """Its label stands above the panel."""
    label = {"text": plain(text), "textposition": "end", "textangle": 0, "yanchor": "bottom", "font": {"color": colour}}
    where = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": value, "x1": value}
    return where | {"line": {"color": colour, "dash": dash, "width": 1.5}, "label": label}


def error_bars(values: Sequence[float], intervals: Sequence[tuple[float, float] | None], colour: str) -> Json:
    edges = [interval or (math.nan, math.nan) for interval in intervals]
    above = numbers(high - value for value, (_, high) in zip(values, edges, strict=True))
    below = numbers(value - low for value, (low, _) in zip(values, edges, strict=True))
    return {"type": "data", "symmetric": False, "array": above, "arrayminus": below, "color": colour, "thickness": 1.5}


class Mark(NamedTuple):
    """One line of a panel that lists its values from top to bottom."""

    look: Look
    label: str
    text: str  # its value in words
    value: float | None
    interval: tuple[float, float] | None = None


def listed(title: str, marks: Sequence[Mark], x_axis: Json, as_bars: bool) -> Panel:
    """Each label stands above its mark and not beside it, which leaves a narrow window its width."""
    data, labels = [], []
    takes_two_lines = any(len(mark.label + mark.text) > _LONGEST_LABEL for mark in marks)
    gap, height = ("<br>", _BAR_HEIGHT + 18) if takes_two_lines else ("  ", _BAR_HEIGHT)
    short_labels = _told_apart([mark.label for mark in marks])
    for place, mark in enumerate(marks):
        text = f"{plain(short_labels[place])}{gap}<b>{plain(shortened(mark.text))}</b>"
        where = {
            "xref": "paper",
            "x": 0,
            "xanchor": "left",
            "y": place - 7 / height,
            "yanchor": "bottom",
            "borderpad": 0,
        }
        labels.append({"case": mark.look.number, "text": text, "showarrow": False, "align": "left"} | where)
        if mark.value is None:
            continue
        trace = mark.look.trace([mark.value], [place], "markers", **on_hover([hover(mark.label, mark.text)]))
        trace["error_x"] = error_bars([mark.value], [mark.interval], GREY if as_bars else mark.look.colour)
        if as_bars:
            trace |= {"type": "bar", "orientation": "h", "width": 13 / height, "marker": {"color": mark.look.colour}}
        data.append(trace)
    y_axis = {"range": [len(marks) - 0.6, -0.8], "visible": False, "fixedrange": True}
    layout = {"xaxis": x_axis, "yaxis": y_axis, "annotations": labels, "barmode": "overlay", "margin": {"l": 10}}
    return Panel(title, data, layout, 70 + height * len(marks))


def with_limits(panel: Panel, marks: Sequence[Mark], limits: Mapping[float, str]) -> Panel:
    """For a `listed` panel of bars. The axis leaves room for each limit's label."""
    top = max(*limits, *((mark.interval or (0, mark.value or 0))[1] for mark in marks))
    panel.layout["xaxis"]["range"] = [0, max(1.03 * top, 1.25 * max(limits))]
    panel.layout["shapes"] = [upright_line(value, text) for value, text in limits.items()]
    for shape in panel.layout["shapes"]:
        shape["label"]["xanchor"] = "left" if shape["x0"] < top / 4 else "center"
    return panel


def ratios(title: str, marks: Sequence[Mark], better: str, limit: tuple[float, str] | None = None) -> Panel:
    """An interval that reaches far beyond every value runs off the panel."""
    widest = 3 * max([1.0, *(mark.value or 0 for mark in marks)])
    marks = [
        mark._replace(interval=mark.interval and (mark.interval[0], min(mark.interval[1], 2 * widest)))
        for mark in marks
    ]
    edges = [edge for mark in marks if mark.value is not None for edge in mark.interval or [mark.value]]
    edges += [0.95, 1.05, *(limit[:1] if limit else ())]
    low, high = min(edges), min(max(edges), widest)
    x_axis = axis(f"ratio ({better} is better)", range=[low - 0.05 * (high - low), high + 0.05 * (high - low)])
    panel = listed(title, marks, x_axis, as_bars=False)
    panel.layout["shapes"] = [upright_line(1, "", GREY, "dot")]
    if limit:
        panel.layout["shapes"].append(line := upright_line(*limit))
        line["label"]["xanchor"] = "left" if limit[0] < (low + high) / 2 else "right"
    return panel


def at_most(items: list[T], most: int, what: str) -> tuple[list[T], str]:
    """With the sentence for a caption that says what is left out."""
    return items[:most], f" Of {len(items)} {what}, the first {most} are drawn." if len(items) > most else ""
