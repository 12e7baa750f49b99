"""Finds the lasting steps in one figure's values over time. docs/history.md gives the method and its error rates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from ruptures import KernelCPD

from llm_bench.analysis.comparison.ratio import half_width
from llm_bench.store.stored import Array

LASTING = 3  # experiments
_FALSE_ALARMS = 0.025  # for a whole history: half of what is promised, since setting values aside hides some noise
_SMALLEST_STEP = 0.01
_LEAST_NOISE = 0.001
_ODD = 4.0  # standard deviations from the values around it
_CLEAR = 3.0  # standard deviations from a level, beyond which a value is not of it
_PENALTY = 12  # times the variance. It is low, since each step that is proposed is then tested.
_GAP_QUANTILE, _GAP_IN_DEVIATIONS = 0.8, 1.2816 * math.sqrt(2)  # of the gap between two normal values


class Step(NamedTuple):
    place: int  # of the first value at the new level
    before: float
    after: float
    low: float  # the 95% interval of after over before
    high: float


class Course(NamedTuple):
    steps: list[Step]
    odd: list[int]  # the places of values that stand out, but did not last
    levels: list[float]  # for each value, that of its stretch


def course_of(values: Sequence[float], figures: int) -> Course:
    """`values` are positive. `figures` counts all those of the history, which share its chance of a false alarm."""
    logs = np.log(values)
    if len(logs) < 2 * LASTING:
        return Course([], [], [math.exp(np.median(logs))] * len(logs))
    noise = max(float(np.quantile(np.abs(np.diff(logs)), _GAP_QUANTILE)) / _GAP_IN_DEVIATIONS, _LEAST_NOISE)
    is_usual = np.abs(logs - _running_median(logs)) <= _ODD * noise
    kept, usual = np.flatnonzero(is_usual), logs[is_usual]
    starts = _sharpened(usual, _placed(usual, _tested(usual, _proposed(usual / noise), figures)), noise)
    stretches = np.split(usual, starts)
    means = [float(stretch.mean()) for stretch in stretches]
    deviation, freedom = _pooled(stretches)
    steps = []
    for number, start in enumerate(starts):
        before, after = means[number : number + 2]
        place = int(kept[start])
        while place - 1 > kept[start - 1] and abs(logs[place - 1] - after) < min(
            2 * _ODD * noise, abs(logs[place - 1] - before)
        ):
            place -= 1  # a value that was set aside as odd is the first of the new level
        reach = half_width(deviation * _weight(*stretches[number : number + 2]), freedom)
        steps.append(
            Step(
                place,
                math.exp(before),
                math.exp(after),
                math.exp(after - before - reach),
                math.exp(after - before + reach),
            )
        )
    levels = np.repeat(means, np.diff([0, *(step.place for step in steps), len(logs)]))
    # Among so many values, some are set aside by chance. Only one that is beyond that is called odd.
    limit = half_width(deviation, freedom, _FALSE_ALARMS / 2 / figures / len(logs))
    odd = np.flatnonzero(~is_usual & (np.abs(logs - levels) > max(limit, _SMALLEST_STEP)))
    return Course(steps, odd.tolist(), np.exp(levels).tolist())


def _running_median(logs: Array) -> Array:
    """It follows a step at once, but not a spell that is too short to count as lasting."""
    medians = np.median(sliding_window_view(logs, 2 * LASTING - 1), axis=1)
    return np.pad(medians, LASTING - 1, mode="edge")


def _proposed(scaled: Array) -> list[int]:
    if len(scaled) < 2 * LASTING:
        return []
    search = KernelCPD(kernel="linear", min_size=LASTING).fit(scaled - scaled.mean())
    return [int(end) for end in search.predict(pen=_PENALTY)[:-1]]


def _pooled(stretches: Sequence[Array]) -> tuple[float, int]:
    """The standard deviation within them, and its degrees of freedom."""
    freedom = max(1, sum(map(len, stretches)) - len(stretches))
    squares = sum(float(stretch.var()) * len(stretch) for stretch in stretches)
    return max(math.sqrt(squares / freedom), _LEAST_NOISE), freedom


def _weight(before: Array, after: Array) -> float:
    return math.sqrt(1 / len(before) + 1 / len(after))


def _tested(logs: Array, starts: list[int], figures: int) -> list[int]:
    """Drops the weakest step until each passes a t test that allows for every place of every figure (Bonferroni)."""
    tail = _FALSE_ALARMS / 2 / figures / max(1, len(logs) - 2 * LASTING + 1)
    while starts:
        stretches = np.split(logs, starts)
        deviation, freedom = _pooled(stretches)
        strengths = []
        for before, after in itertools.pairwise(stretches):
            needed = max(half_width(deviation * _weight(before, after), freedom, tail), _SMALLEST_STEP)
            strengths.append(abs(after.mean() - before.mean()) / needed)
        if min(strengths) > 1:
            break
        del starts[int(np.argmin(strengths))]
        starts = _placed(logs, starts)
    return starts


def _placed(logs: Array, starts: list[int]) -> list[int]:
    """Moves each step to the median of its likelihood, which is far off less often than the likeliest place is."""
    deviation, _ = _pooled(np.split(logs, starts))
    edges = [0, *starts, len(logs)]
    for number in range(1, len(edges) - 1):
        own = logs[edges[number - 1] : edges[number + 1]]
        sizes = np.arange(LASTING, len(own) - LASTING + 1)
        sums = np.cumsum(own - own.mean())[sizes - 1]
        fits = sums**2 * len(own) / (sizes * (len(own) - sizes)) / (2 * deviation**2)
        likelihood = np.cumsum(np.exp(fits - fits.max()))
        edges[number] = edges[number - 1] + int(sizes[likelihood.searchsorted(likelihood[-1] / 2)])
    return edges[1:-1]


def _sharpened(logs: Array, starts: list[int], noise: float) -> list[int]:
    """Between two steps that are closer than `LASTING`, the stretch has borrowed a neighbour. This gives it back."""
    edges = [0, *starts, len(logs)]
    for number in range(1, len(edges) - 1):
        first, start, end = edges[number - 1 : number + 2]
        before, after = np.median(logs[first:start]), np.median(logs[start:end])
        if abs(logs[start] - after) > _CLEAR * noise + abs(logs[start] - before) and end - start == LASTING:
            edges[number] += 1
        elif abs(logs[start - 1] - before) > _CLEAR * noise + abs(logs[start - 1] - after) and start - first == LASTING:
            edges[number] -= 1
    return edges[1:-1]
