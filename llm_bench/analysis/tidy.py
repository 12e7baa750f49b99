"""Lays figures out as tidy tables: one row for each statistic, beside the labels of what it describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from llm_bench.analysis.figures import Breakdown, Figure

BREAKDOWNS = list(Breakdown._fields)
FIGURE_COLUMNS = [*BREAKDOWNS, "metric", "stat", "unit"]  # together, they say which figure a row holds
_COLUMNS = [*FIGURE_COLUMNS, "value", "n", "method", "note"]
# On the simulated device, a figure with one of these methods says `simulated` instead. Host memory is real there.
_FROM_THE_ENGINE = ("", "engine", "scraped")


def method_of(figure: Figure, simulated: bool) -> str:
    return "simulated" if simulated and figure.method in _FROM_THE_ENGINE else figure.method


class TidyTable:
    """Collects rows. Labels are kept once for each group of figures, since a large sweep has millions of rows."""

    def __init__(self, first_columns: Sequence[str]) -> None:
        self._first_columns = first_columns
        self._labels: list[Mapping[str, Any]] = []
        self._rows: list[tuple[Any, ...]] = []

    def add(self, labels: Mapping[str, Any], figures: Iterable[Figure], simulated: bool) -> None:
        group = len(self._labels)
        self._labels.append(labels)
        for figure in figures:
            name, unit = figure.metric.name, figure.metric.unit
            method, remark = method_of(figure, simulated), figure.remark
            for stat, value in figure.stats().items():
                count = 0 if value is None else figure.n
                self._rows.append((group, *figure.part, name, stat, unit, value, count, method, remark))

    def frame(self) -> pd.DataFrame:
        figures = pd.DataFrame(self._rows, columns=["group", *_COLUMNS], dtype=object)
        figures = figures.astype({"group": int, "value": float, "n": int})
        labels = label_frame(self._first_columns, self._labels).take(figures.pop("group")).reset_index(drop=True)
        return pd.concat([labels, figures], axis=1)


def label_frame(first_columns: Sequence[str], labels: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    columns = dict.fromkeys([*first_columns, *(name for each in labels for name in each)])
    frame = pd.DataFrame(labels, columns=list(columns))
    # pandas makes floats of whole numbers that have empty cells beside them. A rate is a float even when whole.
    for name in frame.columns.drop("rate", errors="ignore"):
        if pd.api.types.is_float_dtype(frame[name]) and (frame[name].dropna() % 1 == 0).all():
            frame[name] = frame[name].astype("Int64")
    return frame


def whole_only(table: pd.DataFrame, breakdowns: Sequence[str] = tuple(BREAKDOWNS)) -> pd.DataFrame:
    """The rows of `Results.launches` that are about no single device, replica, adapter or phase."""
    return table[(table[list(breakdowns)] == "").all(axis=1)]


def blank_as_missing(table: pd.DataFrame) -> pd.DataFrame:
    """As `pandas.read_csv` would give it, so that one filter serves the API and the files."""
    for name in (*BREAKDOWNS, "method", "note"):
        table[name] = table[name].mask(table[name] == "")
    return table
