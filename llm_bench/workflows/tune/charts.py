"""The charts of a search. But for that of the fresh launches, each mark is one launch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llm_bench.analysis.names import short_keys
from llm_bench.analysis.results.cell import Cell
from llm_bench.records import Selector
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.parts import Chart, Json, Look, Mark, Panel
from llm_bench.reporting.figures import in_brackets, method_marks
from llm_bench.reporting.numbers import show
from llm_bench.workflows.tune.answer import (
    effect_text,
    figure_text,
    setting_text,
    value_text,
)
from llm_bench.workflows.tune.result import Conclusion, SettingResult, Tuning
from llm_bench.workflows.tune.scores import Score, Status
from llm_bench.workflows.tune.state import Limit

_MOST_NEAREST = 5
_TRIED, _START, _WINNER = Look(0, "tried"), Look(9, "starting settings"), Look(18, "winner")
_BEST_TRIED = Look(20, "best tried")  # not in the winner's green
_OVER, _FAILED = Look(7, "broke a limit"), Look(27, "no result")


def charts(tuning: Tuning) -> list[Chart]:
    """The first shows the answer."""
    measured = [entry for entry in tuning.entries if entry.score.is_measured]
    if not measured:
        return []
    drawn = [
        _fresh(tuning) or _nearest_to_limits(tuning, measured) or _course(tuning, measured),
        _effects(tuning),
        _trade_off(tuning, measured),
        _by_key(tuning, measured),
        _course(tuning, measured),
    ]
    return list({chart.id: chart for chart in drawn if chart}.values())


def _scale(cells: Sequence[Cell]) -> tuple[float, str]:
    """The factor, and the title of the axis."""
    factor, unit = parts.scale_of(cells[0].metric.unit, max(cell.value or 0 for cell in cells))
    return factor, cells[0].key.name + in_brackets([unit, *method_marks(cells)])


def _sought(tuning: Tuning, scores: Sequence[Score]) -> tuple[float, str]:
    return _scale([score.known(tuning.goal.selector) for score in scores])


def _look(tuning: Tuning, entry: SettingResult) -> Look:
    if not entry.score.is_measured:
        return _FAILED
    if entry is tuning.start or entry is tuning.winner:
        return _START if entry is tuning.start else _WINNER if tuning.has_won else _BEST_TRIED
    return _OVER if entry.score.status == Status.OVER_LIMIT else _TRIED


def _looks(tuning: Tuning, entries: Sequence[SettingResult]) -> list[Look]:
    """The starting settings and the winner come last, and so lie on top."""
    present = {_look(tuning, entry) for entry in entries}
    return [look for look in (_TRIED, _OVER, _FAILED, _START, _BEST_TRIED, _WINNER) if look in present]


def _marks(
    tuning: Tuning,
    entries: Sequence[SettingResult],
    x: Callable[[SettingResult], Any],
    y: Callable[[SettingResult], float],
) -> list[Json]:
    traces = []
    for look in _looks(tuning, entries):
        own = [entry for entry in entries if _look(tuning, entry) is look]
        texts = [
            parts.hover(
                setting_text(tuning, entry),
                figure_text(entry.score) if entry.score.is_measured else "",
                entry.score.why,
            )
            for entry in own
        ]
        traces.append(look.trace(map(x, own), map(y, own), "markers", cliponaxis=False, **parts.on_hover(texts)))
        traces[-1]["marker"]["size"] = 12 if look in (_START, _BEST_TRIED, _WINNER) else 8
    return traces


def _fresh(tuning: Tuning) -> Chart | None:
    """The figure that is sought, and each that has a limit. The one that decided the verdict comes first."""
    if not (tuning.confirmation and tuning.winner):
        return None
    both = (tuning.start, tuning.confirmation.start), (tuning.winner, tuning.confirmation.winner)
    sides = [(entry, score) for entry, score in both if score.has_figures]
    if not sides:
        return None
    broken = [limit for limit in tuning.goal.limits if _excess(limit, [score for _, score in sides]) > 0]
    decided = broken if tuning.verdict in (Conclusion.NEEDED, Conclusion.NO_WINNER) else []
    panels = [_sides(tuning, sides, limit) for limit in dict.fromkeys([*decided, None, *tuning.goal.limits])]
    return Chart("fresh", "The gain", "On fresh launches. Each line goes from the lowest to the highest.", panels)


def _nearest_to_limits(tuning: Tuning, measured: Sequence[SettingResult]) -> Chart | None:
    """For a search in which no setting kept them."""
    if tuning.winner or not tuning.goal.limits:
        return None
    others = [entry for entry in measured if entry is not tuning.start]
    nearest = sorted(others, key=lambda entry: max(entry.score.excess))[:_MOST_NEAREST]
    sides = [(entry, entry.score) for entry in measured if entry is tuning.start or entry in nearest]
    limits = sorted(tuning.goal.limits, key=lambda limit: -_excess(limit, [score for _, score in sides]))
    caption = "The settings that came nearest to the limits, on one launch each."
    return Chart("limits", "The limits", caption, [_sides(tuning, sides, limit) for limit in limits])


def _excess(limit: Limit, scores: Sequence[Score]) -> float:
    return max(limit.excess(score.value_of(limit.selector, limit)) for score in scores)


def _sides(tuning: Tuning, sides: Sequence[tuple[SettingResult, Score]], limit: Limit | None) -> Panel:
    """With no `limit`, in the figure that is sought."""
    cells = [score.known(limit.selector, limit) if limit else score.known(tuning.goal.selector) for _, score in sides]
    (factor, title), unit = _scale(cells), cells[0].metric.unit
    marks = []
    for (entry, score), cell in zip(sides, cells, strict=True):
        look, setting = _look(tuning, entry), setting_text(tuning, entry._replace(score=score))
        role = {_START: "start: ", _WINNER: "winner: ", _BEST_TRIED: "best tried: "}.get(look, "")
        extremes = min(cell.values) * factor, max(cell.values) * factor
        marks.append(Mark(look, role + setting, show(cell.value, unit), (cell.value or 0) * factor, extremes))
    panel = parts.listed(cells[0].key.name, marks, parts.from_zero(title), as_bars=True)
    return (
        parts.with_limits(panel, marks, {limit.value * factor: f"limit {show(limit.value, unit)}"}) if limit else panel
    )


def _effects(tuning: Tuning) -> Chart | None:
    if not tuning.effects:
        return None
    names = short_keys(tuning.keys)
    marks = [
        Mark(_TRIED, names[each.key], effect_text(each), 100 * (each.factor - 1))
        if each.is_clear
        else Mark(_OVER, names[each.key], "no clear effect", None)
        for each in tuning.effects
    ]
    panel = parts.listed("From each key's worst value to its best", marks, parts.from_zero("change (%)"), as_bars=True)
    caption = (
        "Estimated from the settings that were measured, with a curve for each key. It misses what keys do only "
        "together, and what a key does by making launches fail."
    )
    return Chart("effects", "Which keys mattered", caption, [panel])


def _trade_off(tuning: Tuning, measured: Sequence[SettingResult]) -> Chart | None:
    throughput, latency = tuning.trade_off
    entries = [entry for entry in measured if entry.score.figure(throughput) and entry.score.figure(latency)]
    if not entries:
        return None

    def along(selector: Selector) -> tuple[Callable[[SettingResult], float], float, str]:
        factor, title = _scale([entry.score.known(selector) for entry in entries])
        limit = next((limit for limit in tuning.goal.limits if limit.selector == selector), None)

        return lambda entry: factor * entry.score.value_of(selector, limit), factor, title

    (x, _, x_title), (y, y_factor, y_title) = along(throughput), along(latency)
    front: list[SettingResult] = []
    for entry in sorted(entries, key=lambda entry: (-x(entry), y(entry))):
        if not front or y(entry) < y(front[-1]):
            front.append(entry)
    line = _TRIED.trace(map(x, front), map(y, front), hoverinfo="skip")
    limits = [
        parts.level_line(each.value * y_factor, "limit") for each in tuning.goal.limits if each.selector == latency
    ]
    layout = {"xaxis": parts.from_zero(x_title), "yaxis": parts.from_zero(y_title), "shapes": limits}
    panel = Panel("Lower and further right is better", [line, *_marks(tuning, entries, x, y)], layout, height=360)
    caption = "Each mark is one launch. The line joins the settings that no other beat in both."
    return Chart("trade-off", "Throughput against latency", caption, [panel], _looks(tuning, entries))


def _by_key(tuning: Tuning, measured: Sequence[SettingResult]) -> Chart:
    factor, title = _sought(tuning, [entry.score for entry in measured])
    panels = []
    for key, name in short_keys(tuning.keys).items():
        entries = [entry for entry in tuning.entries if entry.value_of(key) is not None]
        numbers = [value for entry in entries if type(value := entry.value_of(key)) in (int, float)]
        is_numeric = bool(numbers) and len(numbers) == len(entries)
        x_axis = parts.axis(name, type="linear" if is_numeric else "category")
        if is_numeric and 0 < 16 * min(numbers) < max(numbers):
            x_axis = parts.logarithmic(name, numbers)

        def x(entry: SettingResult, key: str = key, is_numeric: bool = is_numeric) -> Any:
            return entry.value_of(key) if is_numeric else parts.plain(parts.shortened(value_text(entry, key)))

        data = _marks(tuning, entries, x, lambda entry: entry.score.value * factor if entry.score.is_measured else 0)
        panels.append(Panel(name, data, {"xaxis": x_axis, "yaxis": parts.from_zero(title)}))
    caption = "The other keys differ from mark to mark. A setting with no result lies on the axis."
    return Chart("by-key", "Each key", caption, panels, _looks(tuning, tuning.entries))


def _course(tuning: Tuning, measured: Sequence[SettingResult]) -> Chart:
    factor, title = _sought(tuning, [entry.score for entry in measured])
    places = {id(entry): place for place, entry in enumerate(tuning.entries)}
    kept = [entry for entry in measured if entry.score.status == Status.OK]
    best = itertools.accumulate((entry.score.value * factor for entry in kept), max if tuning.goal.maximize else min)
    line = _TRIED.trace([places[id(entry)] for entry in kept], best, hoverinfo="skip")
    line["line"]["shape"] = "hv"
    marks = _marks(tuning, measured, lambda entry: places[id(entry)], lambda entry: entry.score.value * factor)
    layout = {"xaxis": parts.axis("setting", tickformat="d"), "yaxis": parts.from_zero(title)}
    caption = "The line is the best so far. If it was still improving at the end, a higher --launches may find more."
    return Chart(
        "course",
        "The course of the search",
        caption,
        [Panel("In order", [line, *marks], layout)],
        _looks(tuning, measured),
    )
