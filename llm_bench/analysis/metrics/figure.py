"""A measured figure, and the rules by which the trials of one launch combine."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llm_bench.records import Flag, Metric, Pooling
from llm_bench.records.metrics import PERCENTILES, percentile_of, stat_name
from llm_bench.records.words import counted
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Array

FORECAST = "forecast"
_SURVIVORS = "only of the requests that succeeded"
_PARTIAL = "partial: only of the requests that had finished when the launch was cut off"
# On the simulated device, a figure with one of these methods says `simulated` instead. Host memory is real there.
_FROM_THE_ENGINE = ("", "engine", "scraped")
_MOST_SAMPLES_APART = 20_000


class Breakdown(NamedTuple):
    """The part of a trial that a figure is about. With every field empty, it is about the whole."""

    device: str = ""
    replica: str = ""
    adapter: str = ""
    phase: str = ""


WHOLE = Breakdown()


@dataclass(slots=True)
class Figure:
    """One metric of one trial, or of several that were pooled.

    Its value is `amount` divided by `over`. The two are kept apart so that rates pool as a total over a total.
    A distribution has `samples` instead. If the figure is unknown, `note` says why.
    """

    metric: Metric
    amount: float | None = None
    over: float = 1.0
    samples: Array | None = None  # sorted
    n: int = 1  # how many samples or trials it rests on
    method: str = ""
    note: str = ""
    part: Breakdown = WHOLE
    is_of_survivors: bool = False  # some requests failed, and it describes the rest
    is_partial: bool = False  # its trial was cut off
    is_unsampled: bool = False  # it is unknown only because its meter took no sample in the window
    repeats: Array | None = None  # how often each of `samples` occurs, if they are kept as distinct values
    known_stats: dict[str, float | None] | None = None  # in place of `samples`, if it is never pooled
    steadiness: Flag = Flag.NONE  # STEADY or LONG, if it is of such a loop
    why_no_p99: str = ""
    why_empty: str = ""  # its note if `over` is 0, which that of a pooled figure need not be

    @property
    def key(self) -> tuple[Breakdown, str, Pooling]:
        """Figures with the same key and the same point are pooled."""
        return self.part, self.metric.name, self.metric.pooling

    def remark(self, stat: str) -> str:
        """Its cell in the `note` column."""
        note = (
            self._why_withheld(percentile_of(stat) or 0)
            or self.note
            or (self.why_empty if not self.over else "")
            or (_SURVIVORS if self.is_of_survivors else "")
        )
        return "; ".join(filter(None, [_PARTIAL, note])) if self.is_partial else note

    def _why_withheld(self, percentile: float) -> str:
        """A percentile needs a sample beyond it. Up to p99, that is asked only of a lasting load."""
        if percentile <= 90 or not self.n:
            return ""
        needed = math.ceil(round(100 / (100 - percentile), 6))
        if percentile != 99 and self.n < needed and (percentile > 99 or self.why_no_p99):
            return f"{stat_name(percentile)} rests on {counted(self.n, 'sample')}, and needs {needed:,} or more"
        if self.why_no_p99 and percentile > 95 and percentile != 99 and self.n >= 100:
            return f"{stat_name(percentile)} is empty for the same reason as p99: {self.why_no_p99}"
        return self.why_no_p99 if percentile >= 99 else ""

    @property
    def flags(self) -> Flag:
        bits = self.is_partial * Flag.PARTIAL + self.is_of_survivors * Flag.SURVIVORS
        return Flag(bits + self.is_unsampled * Flag.UNSAMPLED) | self.steadiness

    def method_in(self, record: RunRecord) -> str:
        if record.forecast:
            return FORECAST
        return "simulated" if record.simulated and self.method in _FROM_THE_ENGINE else self.method

    def stats(self, percentiles: Sequence[float] = ()) -> dict[str, float | None]:
        """Its rows in the tables, by `stat`."""
        if self.known_stats:
            return self.known_stats
        if self.samples is None:
            value = float(self.amount) / float(self.over) if self.amount is not None and self.over > 0 else None
            return {self.metric.main_stat: value}
        if not self.n:
            return dict.fromkeys(self.metric.stats(percentiles))
        ranks = None if self.repeats is None else self.repeats.cumsum()
        quantiles = {
            stat: None if self._why_withheld(each) else _quantile(self.samples, ranks, self.n, each / 100)
            for stat, each in _named(tuple(percentiles)).items()
        }
        total = self.samples.sum() if self.repeats is None else self.samples @ self.repeats
        return {"mean": float(total) / self.n, **quantiles, "max": float(self.samples[-1])}


@functools.cache
def _named(percentiles: tuple[float, ...]) -> dict[str, float]:
    return {stat_name(each): each for each in sorted({*PERCENTILES, *percentiles})}


def _quantile(ordered: Array, ranks: Array | None, count: int, share: float) -> float:
    """numpy's linear method. Calling numpy itself for each figure would dominate the time to read a large sweep."""
    index, fraction = divmod(share * (count - 1), 1)
    places = [int(index), min(int(index) + 1, count - 1)]
    low, high = map(ordered.item, places if ranks is None else ranks.searchsorted(places, "right"))
    return float(low + fraction * (high - low))


def distribution(
    metric: Metric, values: Array, why_empty: str = "no request succeeded", method: str = "", part: Breakdown = WHOLE
) -> Figure:
    """Sorts `values` in place, since there can be millions, and leaves out those that are NaN."""
    values.sort()
    known = values[: values.searchsorted(np.inf)]  # NaN sorts last
    return Figure(metric, samples=known, n=len(known), method=method, note="" if len(known) else why_empty, part=part)


def summarised(figure: Figure, percentiles: Sequence[float]) -> Figure:
    """A distribution without its samples."""
    return dataclasses.replace(figure, samples=None, known_stats=figure.stats(percentiles))


def with_repeats_counted(gaps: Figure) -> Figure:
    """Gaps between chunks are whole microseconds, so however many there are, few are distinct."""
    if gaps.n <= _MOST_SAMPLES_APART:
        return gaps
    samples, repeats = _counted([gaps])
    return dataclasses.replace(gaps, samples=samples, repeats=repeats)


def _counted(figures: Sequence[Figure]) -> tuple[Array, Array]:
    samples, repeats = [], []
    for figure in figures:
        assert figure.samples is not None
        if figure.repeats is None:
            values, counts = np.unique(figure.samples.round(6), return_counts=True)
        else:
            values, counts = figure.samples, figure.repeats
        samples.append(values)
        repeats.append(counts)
    distinct, places = np.unique(np.concatenate(samples), return_inverse=True)
    return distinct, np.bincount(places, np.concatenate(repeats)).astype(int)


def pool(figures: Sequence[Figure]) -> Figure:
    """The figure of several trials together, by the rule of their metric."""
    if len(figures) == 1:
        return figures[0]
    pooled = _pool(figures)
    return dataclasses.replace(pooled, is_partial=True) if any(each.is_partial for each in figures) else pooled


def _pool(figures: Sequence[Figure]) -> Figure:
    first = figures[0]
    if first.metric.pooling == Pooling.DISTRIBUTION:
        repeats = None
        if any(figure.repeats is not None for figure in figures):
            samples, repeats = _counted(figures)
        else:
            samples = np.concatenate([figure.samples for figure in figures if figure.samples is not None])
            samples.sort()
        note = next((figure.note for figure in figures if figure.n and figure.note), "") if len(samples) else first.note
        of_survivors = any(figure.is_of_survivors for figure in figures)
        count = sum(figure.n for figure in figures)
        return dataclasses.replace(
            first, samples=samples, repeats=repeats, n=count, note=note, is_of_survivors=of_survivors
        )
    amounts = [figure.amount for figure in figures if figure.amount is not None]
    if first.metric.pooling == Pooling.PEAK and amounts:
        highest = next((figure for figure in figures if figure.amount == max(amounts)), first)
        return dataclasses.replace(highest, n=len(amounts))
    if len(amounts) < len(figures):  # a mean of only the trials that happen to be known would be biased
        return next(figure for figure in figures if figure.amount is None)
    over = 1.0 if first.metric.pooling == Pooling.SUM else sum(figure.over for figure in figures)
    of_survivors = any(figure.is_of_survivors for figure in figures)
    return dataclasses.replace(first, amount=sum(amounts), over=over, n=len(figures), is_of_survivors=of_survivors)
