"""Finds the steps, drifts and spells in one figure's values over time. docs/history.md has the method's error rates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from llm_bench.analysis.results.cell import half_width
from llm_bench.store.stored import Array

LASTING = 3  # experiments
SMALLEST_STEP = 0.01
_FALSE_ALARMS = 0.025  # for a whole history: half of what is promised, since setting values aside hides some noise
_LEAST_NOISE = 0.001
_LEAST_VALUE = 1e-3  # of the highest. It stands for 0, which has no logarithm.
_ODD = 4.0  # standard deviations from the values around it
_CLEAR = 3.0  # standard deviations from a level, beyond which a value is not of it
_PENALTY = 12  # for a step or a slope, in variances. It is low, since whatever is proposed is then tested.
_FINAL_PENALTY = 9  # the same between tested models
_SHORTEST_DRIFT = 5
_SMALLEST_SPELL, _LONGEST_LULL = 0.05, 4
# The gap between two normal values, in standard deviations, at two of its quantiles.
_GAPS = {0.8: 1.2816 * math.sqrt(2), 0.6: 0.8416 * math.sqrt(2)}


class ChangeKind(StrEnum):
    """Of a row in changes.csv."""

    STEP = "step"
    DRIFT = "drift"
    UNCONFIRMED = "unconfirmed"  # the latest values stand out, and have not stayed at one level for long enough
    INTERMITTENT = "intermittent"  # a second level, which comes and goes
    # These are not in the values.
    HARDWARE = "hardware"
    WORKLOAD = "workload"
    WORK = "work"
    METHOD = "method"
    FAILURES = "failures"


class Step(NamedTuple):
    """From one level to another: at once, gradually or for a spell, as its `kind` says."""

    kind: ChangeKind
    places: Sequence[int]  # of the values that show it. One of the kind STEP has only its first.
    before: float
    after: float
    low: float = math.nan  # the 95% interval of after over before
    high: float = math.nan

    @property
    def ratio(self) -> float:
        return self.after / self.before if self.before else math.inf


class Segmentation(NamedTuple):
    steps: list[Step]
    odd: list[int]  # the places of values that stand out, but did not last
    levels: list[float]  # the usual value at each place


class _Stretch(NamedTuple):
    """Values at one level, or on one line."""

    start: int
    is_sloped: bool = False


class _Fit:
    def __init__(self, places: Array, logs: Array, is_sloped: bool) -> None:
        self.first, self.last, self.is_sloped = int(places[0]), int(places[-1]), is_sloped
        self._count, self._middle, self._mean = len(logs), float(places.mean()), float(logs.mean())
        centred = places - self._middle
        self._spread = float(centred @ centred) if is_sloped else math.inf
        self.slope = float(centred @ logs) / self._spread
        self.squares = float(((logs - self._mean - self.slope * centred) ** 2).sum())
        self.rise, self.rise_weight = self.slope * np.ptp(places), np.ptp(places) / math.sqrt(self._spread)

    def at(self, place: int) -> float:
        return self._mean + self.slope * (place - self._middle)

    def variance_at(self, place: int) -> float:
        """As a share of one value's."""
        return 1 / self._count + (place - self._middle) ** 2 / self._spread


class _Model:
    """Some values, cut into stretches."""

    def __init__(self, places: Array, logs: Array, stretches: Sequence[_Stretch]) -> None:
        self.places, self.logs, self.stretches = places, logs, list(stretches)
        self.edges = [*(each.start for each in stretches), len(logs)]
        spans = zip(stretches, self.edges[1:], strict=True)
        self.fits = [_Fit(places[start:end], logs[start:end], is_sloped) for (start, is_sloped), end in spans]
        self.slopes = sum(each.is_sloped for each in stretches)
        self.freedom = max(1, len(logs) - len(stretches) - self.slopes)
        self.deviation = max(math.sqrt(sum(fit.squares for fit in self.fits) / self.freedom), _LEAST_NOISE)

    def cut(self, stretches: Sequence[_Stretch]) -> _Model:
        return _Model(self.places, self.logs, stretches)

    def reach(self, weight: float, tail: float = 0.025) -> float:
        return half_width(self.deviation * weight, self.freedom, tail)

    def level_edges(self) -> Iterator[int]:
        """The number of each stretch that is level, and follows one that is."""
        pairs = enumerate(itertools.pairwise(self.stretches), 1)
        return (number for number, (one, other) in pairs if not (one.is_sloped or other.is_sloped))


def segment(
    values: Sequence[float],
    figures: int,
    smallest: float = SMALLEST_STEP,
    higher_is_better: bool = False,
    jumps: bool = False,
) -> Segmentation:
    """`figures` counts those that share the history's chance of a false alarm. A change under `smallest` is none.

    A figure that `jumps` has two or three usual values, and only a lasting move among them is a change.
    """
    segmentation = _segment(values, figures, smallest, higher_is_better, jumps)
    # Where the latest values are far out, they hide that the ones before them had already moved.
    for latest in (each for each in segmentation.steps if each.kind == ChangeKind.UNCONFIRMED):
        earlier = segment(values[: latest.places[0]], figures, smallest, higher_is_better, jumps)
        for first in earlier.steps[-1:]:
            if first.kind == ChangeKind.UNCONFIRMED and (first.ratio > 1) == (latest.ratio > 1):
                whole = first._replace(
                    places=[*first.places, *latest.places], after=float(np.mean(values[first.places[0] :]))
                )
                levels = earlier.levels + earlier.levels[-1:] * len(latest.places)
                return Segmentation([*earlier.steps[:-1], whole], [*earlier.odd, *latest.places], levels)
    return segmentation


def _segment(
    values: Sequence[float], figures: int, smallest: float, higher_is_better: bool, jumps: bool
) -> Segmentation:
    least = _LEAST_VALUE * max(values) if min(values) <= 0 else 0.0
    if len(values) < 2 * LASTING or max(values) <= 0:
        return Segmentation([], [], [float(np.median(values))] * len(values))
    logs, smallest = np.log(np.maximum(values, least)), math.log1p(smallest)
    badness = -logs if higher_is_better else logs
    spells = _spells(badness, max(smallest, _SMALLEST_SPELL))
    spells = spells if spells and (not jumps or _are_new(spells, badness)) else []
    places = np.setdiff1d(np.arange(len(logs)), spells)
    noise = max(_noise(logs[places]), _size_of_jumps(logs[places]) if jumps else 0)
    places = places[np.abs(logs[places] - _running_median(logs[places])) <= max(_ODD * noise, smallest)]
    tail = _FALSE_ALARMS / 2 / figures / max(1, len(places) - 2 * LASTING + 1)  # for every place of every figure
    model = _best_model(places, logs[places], noise, tail, smallest)
    starts = _first_places(model, logs, noise)
    levels = np.array([fit.at(place) for fit, span in zip(model.fits, starts, strict=True) for place in span])

    # Among so many values, some are set aside by chance. Only one that is beyond that is called odd. The latest are
    # looked at whatever they are, and so need no such allowance.
    limits = np.full(len(logs), model.reach(1, _FALSE_ALARMS / 2 / figures / len(logs)))
    limits[1 - LASTING :] = model.reach(1, _FALSE_ALARMS / 2 / figures)
    is_odd = np.abs(logs - levels) > np.maximum(limits, smallest)
    is_odd[model.places], is_odd[spells] = False, True
    steps = list(_lasting(model, [span.start for span in starts], tail, smallest))
    latest = [] if len(logs) - 1 in spells else _latest_odd(np.sign(logs - levels) * is_odd)
    for kind, own in ((ChangeKind.INTERMITTENT, spells), (ChangeKind.UNCONFIRMED, latest)):
        if own:
            steps.append(Step(kind, own, float(levels[own].mean()), float(logs[own].mean())))

    def value(log: float) -> float:
        return math.exp(log) if math.exp(log) > 1.001 * least else 0.0

    steps = [each._replace(before=value(each.before), after=value(each.after)) for each in steps]
    return Segmentation(steps, np.flatnonzero(is_odd).tolist(), list(map(value, levels)))


def _noise(logs: Array) -> float:
    """From the gaps between neighbours. The second estimate is rougher, and stands where many gaps hold a change."""
    usual, robust = np.quantile(np.abs(np.diff(logs)), list(_GAPS)) / list(_GAPS.values())
    return max(float(min(usual, 2.5 * robust)), _LEAST_NOISE)


def _size_of_jumps(logs: Array) -> float:
    """The deviation that all gaps between neighbours show, but for the largest, which may be a step."""
    return math.sqrt((np.sort(np.diff(logs) ** 2)[:-1]).mean() / 2)


def _running_median(logs: Array) -> Array:
    """It follows a step at once, but not a spell that is too short to count as lasting."""
    width, margin = 2 * LASTING - 1, LASTING - 1
    if len(logs) < width:
        return logs
    medians = np.pad(np.median(sliding_window_view(logs, width), axis=1), margin, mode="edge")
    for window, end in ((logs[: width - 1], slice(margin)), (logs[1 - width :], slice(-margin, None))):
        gaps = np.diff(window) * np.sign(window[-1] - window[0])
        if gaps.min() > 0.3 * gaps.max():  # a drift that runs up to the end
            medians[end] = logs[end]
    return medians


def runs_of(is_bad: Sequence[bool]) -> list[list[list[int]]]:
    """The places of each bad spell. One that lasted stands alone, and short ones with short lulls form a run."""
    runs: list[list[list[int]]] = []
    for spell in (list(group) for key, group in itertools.groupby(range(len(is_bad)), is_bad.__getitem__) if key):
        if runs and max(len(spell), len(runs[-1][-1])) < LASTING and spell[0] - runs[-1][-1][-1] <= _LONGEST_LULL:
            runs[-1].append(spell)
        else:
            runs.append([spell])
    return runs


def _spells(badness: Array, smallest: float) -> list[int]:
    """The places of the latest run of short bad spells, if the values fall clearly into a good and a bad group."""
    for count in dict.fromkeys(min(count, len(badness)) for count in (len(badness), 24, 12)):
        ordered = np.sort(badness[-count:])
        sizes = np.arange(LASTING, count - LASTING + 1)
        sums = np.cumsum(ordered - ordered.mean())[sizes - 1]
        good, bad = np.split(ordered, [sizes[(sums**2 / sizes / (count - sizes)).argmax()]])
        gap, spread = bad.mean() - good.mean(), math.sqrt((good.var() * len(good) + bad.var() * len(bad)) / count)
        if gap > max(smallest, (3.5 + 40 / count) * spread):  # any noise splits into groups 3 deviations apart
            runs = runs_of((badness > good.mean() + gap / 2).tolist())
            if lasting := [run for run in runs if len(run) >= LASTING]:
                return [place for spell in lasting[-1] for place in spell]
    return []


def _are_new(spells: Sequence[int], badness: Array) -> bool:
    """Whether so long a time without them came first that it is hardly chance."""
    first, count = spells[0], len(badness)
    is_unlikely = math.comb(count - first, len(spells)) < _FALSE_ALARMS * math.comb(count, len(spells))
    return is_unlikely and badness[:first].max() < (np.median(badness[:first]) + badness[spells].mean()) / 2


def _best_model(places: Array, logs: Array, noise: float, tail: float, smallest: float) -> _Model:
    def proposed(count: int, scale: float, with_slopes: bool) -> _Model:
        stretches = _proposed(places[:count], (logs[:count] - logs.mean()) / scale, with_slopes)
        return _Model(places[:count], logs[:count], stretches)

    def cost(model: _Model) -> float:
        terms = len(model.stretches) + model.slopes + (len(model.logs) < len(logs))
        return 2 * len(logs) * math.log(model.deviation) + _FINAL_PENALTY * terms

    models = [proposed(len(logs), noise, with_slopes=True)]
    if models[0].slopes:  # steps in quick succession look like a drift, above all if the last is too new to have lasted
        counts = range(max(len(logs) - LASTING + 1, 2 * LASTING), len(logs) + 1)
        models += [proposed(count, min(noise, models[0].deviation) / 2, with_slopes=False) for count in counts]
    return min((_sharpened(_placed(_tested(model, tail, smallest)), noise) for model in models), key=cost)


def _proposed(places: Array, scaled: Array, with_slopes: bool) -> list[_Stretch]:
    """The stretches with the least squared error and penalties (optimal partitioning)."""
    terms = np.array([np.ones(len(places)), places, scaled, places**2, places * scaled, scaled**2])
    sums = np.pad(terms.cumsum(axis=1), ((0, 0), (1, 0)))
    costs, lasts = np.full(len(places) + 1, np.inf), {}
    costs[0] = 0
    for end in range(LASTING, len(places) + 1):
        count, x, y, xx, xy, yy = sums[:, end, None] - sums[:, : end - LASTING + 1]
        gains = (xy - x * y / count) ** 2 / (xx - x * x / count) - _PENALTY
        gains *= with_slopes & (gains > 0) & (count >= _SHORTEST_DRIFT)
        totals = costs[: len(count)] + yy - y * y / count - gains + _PENALTY
        start = int(totals.argmin())
        costs[end], lasts[end] = totals[start], _Stretch(start, bool(gains[start] > 0))
    stretches = [lasts.get(len(places), _Stretch(0))]
    while stretches[0].start:
        stretches.insert(0, lasts[stretches[0].start])
    return stretches


def _edge_weight(before: _Fit, after: _Fit) -> float:
    return math.sqrt(before.variance_at(before.last) + after.variance_at(after.first))


def _step_strength(model: _Model, number: int, tail: float, smallest: float) -> float:
    """Above 1 if stretch `number` begins with a step: a jump that neither the noise nor a slope beside it explains."""
    before, after = model.fits[number - 1 : number + 1]
    jump = after.at(after.first) - before.at(before.last)
    of_slopes = (
        2 * max(0.0, *(math.copysign(1, jump) * fit.slope for fit in (before, after))) * (after.first - before.last)
    )
    return (abs(jump) - of_slopes) / max(model.reach(_edge_weight(before, after), tail), smallest)


def _tested(model: _Model, tail: float, smallest: float) -> _Model:
    """Drops the weakest step or slope until each passes a t test."""
    while True:
        strengths = {(number, False): _step_strength(model, number, tail, smallest) for number in model.level_edges()}
        for number, fit in enumerate(model.fits):
            if fit.is_sloped:  # both its ends were chosen, and so it needs more evidence
                strengths[number, True] = abs(fit.rise) / max(model.reach(fit.rise_weight, tail / 4), smallest)
        if min(strengths.values(), default=2) > 1:
            return model
        (number, is_slope), stretches = min(strengths, key=strengths.__getitem__), list(model.stretches)
        stretches[number : number + 1] = [_Stretch(stretches[number].start)] if is_slope else []
        model = _placed(model.cut(stretches))


def _placed(model: _Model) -> _Model:
    """Moves each step to the median of its likelihood, which is far off less often than the likeliest place is."""
    edges, stretches = list(model.edges), list(model.stretches)
    for number in model.level_edges():
        own = model.logs[edges[number - 1] : edges[number + 1]]
        sizes = np.arange(LASTING, len(own) - LASTING + 1)
        sums = np.cumsum(own - own.mean())[sizes - 1]
        fits = sums**2 * len(own) / (sizes * (len(own) - sizes)) / (2 * model.deviation**2)
        likelihood = np.cumsum(np.exp(fits - fits.max()))
        edges[number] = edges[number - 1] + int(sizes[likelihood.searchsorted(likelihood[-1] / 2)])
        stretches[number] = _Stretch(edges[number])
    return model.cut(stretches)


def _sharpened(model: _Model, noise: float) -> _Model:
    """Between two steps that are closer than `LASTING`, the stretch has borrowed a neighbour. This gives it back."""
    logs, edges, stretches = model.logs, list(model.edges), list(model.stretches)
    for number in model.level_edges():
        first, start, end = edges[number - 1 : number + 2]
        before, after = np.median(logs[first:start]), np.median(logs[start:end])
        if abs(logs[start] - after) > _CLEAR * noise + abs(logs[start] - before) and end - start == LASTING:
            edges[number] += 1
        elif abs(logs[start - 1] - before) > _CLEAR * noise + abs(logs[start - 1] - after) and start - first == LASTING:
            edges[number] -= 1
        stretches[number] = _Stretch(edges[number])
    return model.cut(stretches)


def _first_places(model: _Model, logs: Array, noise: float) -> list[range]:
    """The places of each stretch among all the values. One that was set aside may be the first of a new level."""
    starts = [0]
    for before, after in itertools.pairwise(model.fits):
        place = after.first
        while place - 1 > before.last and abs(logs[place - 1] - after.at(place - 1)) < min(
            2 * _ODD * noise, abs(logs[place - 1] - before.at(place - 1))
        ):
            place -= 1
        starts.append(place)
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(logs)])))


def _lasting(model: _Model, starts: Sequence[int], tail: float, smallest: float) -> Iterator[Step]:
    """Their levels are still logarithms."""

    def step(kind: ChangeKind, places: Sequence[int], before: float, after: float, weight: float) -> Step:
        low, high = (math.exp(min(after - before + sign * model.reach(weight), 700)) for sign in (-1, 1))
        return Step(kind, places, before, after, low, high)

    fits, level_edges = model.fits, set(model.level_edges())
    has_step = [
        0 < number < len(fits) and (number in level_edges or _step_strength(model, number, tail, smallest) > 1)
        for number in range(len(fits) + 1)
    ]
    for number, fit in enumerate(fits):
        if has_step[number]:
            before = fits[number - 1]
            yield step(
                ChangeKind.STEP, [starts[number]], before.at(before.last), fit.at(fit.first), _edge_weight(before, fit)
            )

    def is_joined(number: int) -> bool:
        return 0 < number < len(fits) and not has_step[number]

    # A drift reaches from the level before it to the level after it, through any slopes in the same direction.
    for start, fit in enumerate(fits):
        if not fit.is_sloped or (is_joined(start) and fits[start - 1].slope * fit.slope > 0):
            continue
        end = start + 1
        while is_joined(end) and fits[end].slope * fit.slope > 0:
            end += 1
        old, first = (fits[start - 1], fits[start - 1].last) if is_joined(start) else (fit, fit.first)
        new, last = (fits[end], fits[end].first) if is_joined(end) else (fits[end - 1], fits[end - 1].last)
        weight = fit.rise_weight if old is new else math.sqrt(old.variance_at(first) + new.variance_at(last))
        yield step(ChangeKind.DRIFT, range(first, last + 1), old.at(first), new.at(last), weight)


def _latest_odd(signs: Array) -> list[int]:
    """The places of the last values, as far as they all stand out in one direction."""
    places = itertools.takewhile(lambda place: signs[place] == signs[-1] != 0, reversed(range(len(signs))))
    return sorted(places)
