"""The charts of a history: one panel for each figure, over the experiments in order."""

from __future__ import annotations

from collections.abc import Sequence

from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.parts import Chart, Json, Look, Panel
from llm_bench.reporting.numbers import show_time
from llm_bench.workflows.history.answer import figure_names, leading_changes, with_commit
from llm_bench.workflows.history.change_points import ChangeKind
from llm_bench.workflows.history.series import FigureHistory, FigureSample, Trends

_MOST_VALUES = 30_000  # on the page
_MOST_PANELS = 120
_MOST_LEADING = 6
_MOST_MARKS = 12
_MOST_TICKS = 2.3  # gaps along an axis, so that a phone has room for each date
_LONGEST_COMMIT = 9
_CAPTION = (
    "A dot for each experiment, and a line for the usual level. A ring stands out without lasting, and a "
    "cross does not count. A dashed upright marks a step, and a dotted one other hardware, work or failures."
)


def charts(trends: Trends) -> list[Chart]:
    """The first has the figures that stepped last, or else the first figures."""
    stepped = [change.figure for change in (*leading_changes(trends), *reversed(trends.changes)) if change.figure]
    figures = list(dict.fromkeys([*stepped, *trends.figures]))
    longest = max((len(figure.samples) for figure in figures), default=1)
    shown, left_out = parts.at_most(figures, max(1, min(_MOST_PANELS, _MOST_VALUES // longest)), "figures")
    names = figure_names(trends)
    panels = [_panel(trends, figure, names[figure]) for figure in shown]
    leading = min(len(set(stepped)) or _MOST_LEADING, _MOST_LEADING)
    found = [
        Chart("leading", "Figures over time", _CAPTION, panels[:leading]),
        Chart("others", "The other figures", f"history.csv has every value.{left_out}", panels[leading:]),
    ]
    return [chart for chart in found if chart.panels]


def _panel(trends: Trends, figure: FigureHistory, name: str) -> Panel:
    known = [sample for sample in figure.samples if sample.cell.value is not None]
    factor, unit = parts.scale_of(figure.metric.unit, max(sample.cell.value or 0 for sample in known))
    look = Look(0, name)

    def dots(samples: Sequence[FigureSample], symbol: str, colour: str, remark: str = "") -> Json:
        values = [(sample.cell.value or 0) * factor for sample in samples]
        texts = [
            parts.hover(
                with_commit(sample.observation), show_time(sample.observation.experiment.started_at), sample.doubt
            )
            for sample in samples
        ]
        marker = {"color": colour, "symbol": symbol, "size": 6 if symbol == "circle" else 9}
        template = f"%{{text}}<br>%{{y:,.4r}} {parts.plain(unit).replace('%{', '% {')}{remark}<extra></extra>"
        xs = [sample.observation.experiment.place + 1 for sample in samples]
        return look.trace(xs, values, "markers", marker=marker, text=texts, hovertemplate=template)

    data = [
        _levels(look, [sample for sample in known if sample.level is not None], factor),
        dots([sample for sample in known if sample.level is not None and not sample.is_odd], "circle", look.colour),
        dots([sample for sample in known if sample.is_odd], "circle-open", parts.MISSED, ", which stands out"),
        dots([sample for sample in known if sample.level is None], "x", parts.GREY),
    ]
    marks = []
    for change in trends.changes:
        place = change.first.experiment.place + 0.5
        if change.figure is figure and change.step and change.kind == ChangeKind.STEP:
            marks.append(
                parts.upright_line(
                    place, f"{change.step.ratio - 1:+.1%}", parts.MISSED if change.is_worse else "#1fa187"
                )
            )
    others = [change for change in trends.changes if change.case is figure.case and not change.figure][-_MOST_MARKS:]
    marks += [
        parts.upright_line(each.first.experiment.place + 0.5, each.kind.value, parts.GREY, "dot") for each in others
    ]
    for mark in marks:
        mark["label"]["xanchor"] = "left" if mark["x0"] < len(trends.experiments) / 2 else "right"
    return Panel(name, data, {"xaxis": _dates(trends, figure), "yaxis": parts.axis(unit), "shapes": marks})


def _dates(trends: Trends, figure: FigureHistory) -> Json:
    """The experiments are evenly spaced. A few have their date and commit, and among them is the latest step."""
    count, observations = len(trends.experiments), figure.case.observations
    steps = [each.first for each in trends.changes if each.figure is figure and each.kind == ChangeKind.STEP]
    ticks: dict[int, str] = {}
    for each in (*steps[::-1], observations[-1], *observations):
        if all(abs(each.experiment.place + 1 - other) >= count / _MOST_TICKS for other in ticks):
            date = show_time(each.experiment.started_at).partition(" ")[0]
            ticks[each.experiment.place + 1] = parts.hover(date, (each.commit or "")[:_LONGEST_COMMIT])
    reach = max(0.5, count / 8)  # for the outer labels
    ends = [1 - reach, count + reach]
    return {"range": ends, "tickvals": list(ticks), "ticktext": list(ticks.values()), "tickangle": 0}


def _levels(look: Look, samples: Sequence[FigureSample], factor: float) -> Json:
    xs: list[float | None] = []
    ys: list[float | None] = []
    for before, sample in zip([None, *samples], samples, strict=False):
        if before and before.setup != sample.setup:
            xs.append(None)
            ys.append(None)
        xs.append(sample.observation.experiment.place + 1)
        ys.append((sample.level or 0.0) * factor)
    return look.trace(xs, ys, hoverinfo="skip")
