"""A measured figure, and the rules by which the trials of one launch combine."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

BREAKDOWNS = ("device", "replica", "adapter", "phase")
_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


@dataclass(slots=True)
class Figure:
    """A `spread` is an array of samples; a `ratio` is `value` over `over`. A value of None is unknown."""

    metric: str
    unit: str
    value: Any
    kind: Literal["spread", "ratio", "sum", "peak"] = "ratio"
    over: float = 1.0
    method: str = ""
    note: str = ""
    device: str = ""
    replica: str = ""
    adapter: str = ""
    phase: str = ""
    stat: str = "value"
    n: int = 1

    @property
    def key(self) -> tuple[str, ...]:
        return self.device, self.replica, self.adapter, self.phase, self.metric

    def stats(self) -> list[tuple[str, float | None]]:
        if self.kind != "spread":
            known = self.value is not None and self.over > 0
            return [
                ("max" if self.kind == "peak" else self.stat, float(self.value) / float(self.over) if known else None)
            ]
        if not self.n:
            return [(stat, None) for stat in ("mean", *_QUANTILES, "max")]
        values = self.value
        found = [("mean", float(values.sum()) / self.n)]
        for stat, share in _QUANTILES.items():  # numpy's linear method, without its cost for each call
            below, part = divmod(share * (self.n - 1), 1)
            low, high = values.item(int(below)), values.item(min(int(below) + 1, self.n - 1))
            found.append((stat, low + part * (high - low)))
        return [*found, ("max", float(values[-1]))]


def spread(metric: str, unit: str, values: Any, why_empty: str = "no request succeeded", **labels: Any) -> Figure:
    """Takes `values` over, and sorts it in place."""
    values.sort()
    values = values[: values.searchsorted(np.inf)]  # NaN sorts last
    return Figure(metric, unit, values, "spread", n=len(values), note="" if len(values) else why_empty, **labels)


def pool(figures: Sequence[Figure]) -> Figure:
    """Samples are pooled, ratios add above and below the line, counts add up, and a peak is the highest seen."""
    first = figures[0]
    if len(figures) == 1:
        return first
    if first.kind == "spread":
        values = np.sort(np.concatenate([figure.value for figure in figures]))
        return dataclasses.replace(first, value=values, n=len(values), note="" if len(values) else first.note)
    known = [figure for figure in figures if figure.value is not None]
    if first.kind == "peak" and known:
        return dataclasses.replace(max(known, key=lambda figure: figure.value), n=len(known))
    if len(known) < len(figures):  # a mean of the trials that happen to be known would lean their way
        return next(figure for figure in figures if figure.value is None)
    over = 1.0 if first.kind == "sum" else sum(figure.over for figure in figures)
    return dataclasses.replace(first, value=sum(figure.value for figure in figures), over=over, n=len(figures))
