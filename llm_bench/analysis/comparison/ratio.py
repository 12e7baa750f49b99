"""The ratio between two cases' values, and its interval. Launches that took turns are compared round by round."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from llm_bench.analysis.results.cell import Cell, half_width, standard_error
from llm_bench.analysis.results.launch import LaunchValue
from llm_bench.store.stored import Array

MOST_LAUNCHES = 1000  # that are ever suggested
_DISAGREEMENT = 0.02
_STALL = 5  # times as long as a usual round
_SURE = 1000.0  # degrees of freedom, for an error that no count of launches limits
_LARGEST_LOG = 700  # beyond it, exp overflows


@dataclass(frozen=True)
class Ratio:
    """Candidate over base. `centre` is its logarithm, with a standard `error` that is NaN for one launch.

    A value of 0 has no logarithm. `centre` is then the difference of the means, and `scale` is the base's mean.
    """

    centre: float
    error: float
    freedom: float
    launches: int
    scale: float | None = None
    brackets: tuple[float, float] = (1.0, 1.0)  # see `Cell.bracket`: the base's, and the candidate's
    is_forecast: bool = False  # so more launches would not narrow it

    def _at(self, centre: float) -> float:
        if math.isnan(centre):
            return math.nan
        if self.scale is None:
            return math.exp(min(max(centre, -_LARGEST_LOG), _LARGEST_LOG))
        if not self.scale:
            return math.inf if centre > 0 else float(centre == 0)
        return max(0.0, 1 + centre / self.scale)

    @property
    def value(self) -> float:
        return self._at(self.centre)

    @property
    def log(self) -> float:
        return min(max(math.log(self.value) if self.value else -math.inf, -_LARGEST_LOG), _LARGEST_LOG)

    def interval(self, tail: float = 0.025) -> tuple[float, float]:
        reach = half_width(self.error, self.freedom, tail) if self.launches > 1 else math.nan
        return self._at(self.centre - reach) / self.brackets[0], self._at(self.centre + reach) * self.brackets[1]

    def with_launches(self, launches: int) -> Ratio:
        """What so many launches would give, if the ratio and the noise stay as seen."""
        error = self.error * math.sqrt(self.launches / launches)
        freedom = self.freedom * (launches - 1) / (self.launches - 1)
        return Ratio(self.centre, error, freedom, launches, self.scale, self.brackets)

    def launches_to_narrow(self, reach: float, tail: float) -> int:
        """About how many more per side would bring the half-width of its logarithm down to `reach`."""
        for total in range(self.launches, MOST_LAUNCHES):
            later = self.with_launches(total)
            if half_width(later.error / (self.scale or 1), later.freedom, tail) <= reach:
                break
        return total - self.launches


def paired_ratio(logs: Sequence[float]) -> Ratio:
    """From the logarithm of each launch's own ratio."""
    return Ratio(statistics.fmean(logs), standard_error(logs), len(logs) - 1, len(logs))


def ratio_of(base: Sequence[float], candidate: Sequence[float], paired: bool) -> Ratio:
    """With a paired t interval, or Welch's."""
    scale = abs(statistics.fmean(base)) if min(*base, *candidate) <= 0 else None
    if scale is None:
        base, candidate = list(map(math.log, base)), list(map(math.log, candidate))
    if paired:
        return dataclasses.replace(
            paired_ratio([new - old for old, new in zip(base, candidate, strict=True)]), scale=scale
        )
    launches = min(len(base), len(candidate))
    parts = [(standard_error(side) ** 2, len(side) - 1) for side in (base, candidate)]
    variance = sum(part for part, _ in parts)
    freedom = variance**2 / sum(part**2 / count for part, count in parts) if variance > 0 else launches - 1
    return Ratio(statistics.fmean(candidate) - statistics.fmean(base), math.sqrt(variance), freedom, launches, scale)


@dataclass(frozen=True)
class Estimate:
    """`ratio` comes from the rounds where there are any, and `of_totals` from whole launches."""

    ratio: Ratio
    of_totals: Ratio
    paired: bool
    round_logs: list[Array] = field(default_factory=list)  # for each launch, the logarithm of each round's ratio

    @property
    def rounds(self) -> int:
        return sum(map(len, self.round_logs))


def are_paired(base: Cell, candidate: Cell) -> bool:
    return [each.repeat for each in base.known] == [each.repeat for each in candidate.known]


def estimate(base: Cell, candidate: Cell, may_pair: bool) -> Estimate:
    """For cells that have values. `may_pair` says that launches with the same `repeat` belong together."""
    by_repeat = {launch.repeat: launch for launch in base.known}
    pairs = [(by_repeat[launch.repeat], launch) for launch in candidate.known if launch.repeat in by_repeat]
    if min(*base.values, *candidate.values) <= 0 or not any(_took_turns(*pair) for pair in pairs):
        paired = may_pair and are_paired(base, candidate)
        ratio = ratio_of(base.values, candidate.values, paired)
        ratio = _with_bands(dataclasses.replace(ratio, brackets=(base.bracket, candidate.bracket)), base, candidate)
        return Estimate(ratio, ratio, paired)
    stat = base.key.stat
    round_logs = [_round_logs(*pair) for pair in pairs]
    total_logs = [math.log(new.value / old.value) for old, new in pairs if new.value and old.value]
    launch_logs = [
        _centre(logs, stat) if len(logs) else total for logs, total in zip(round_logs, total_logs, strict=True)
    ]
    of_totals = paired_ratio(total_logs)
    # The rounds' ratios make light of a rare long stall, which the totals count in full. The totals are believed
    # where such a stall was seen, or where the two disagree in a way that the launches repeat.
    gap = paired_ratio([total - own for total, own in zip(total_logs, launch_logs, strict=True)])
    disagree = abs(gap.centre) > _DISAGREEMENT and abs(gap.centre) > 2 * gap.error
    stalled = stat != "p50" and any(map(_has_stall, round_logs, total_logs))
    ratio = of_totals if disagree or stalled else paired_ratio(launch_logs)
    return Estimate(_with_bands(ratio, base, candidate), of_totals, True, [logs for logs in round_logs if len(logs)])


def _with_bands(ratio: Ratio, *cells: Cell) -> Ratio:
    """Repeats of a forecast agree however wrong it is. Each side's error counts in full, since their steps differ."""
    bands = [(cell.value or 0.0, *cell.band) for cell in cells if cell.band]
    if not bands:
        return ratio
    reaches = [max(value - low, high - value) / (value if ratio.scale is None else 1) for value, low, high in bands]
    of_launches = half_width(ratio.error, ratio.freedom) if ratio.launches > 1 else 0.0
    error = math.hypot(of_launches, *reaches) / half_width(1, _SURE)
    return dataclasses.replace(ratio, error=error, freedom=_SURE, launches=max(2, ratio.launches), is_forecast=True)


def _has_stall(round_logs: Array, total_log: float) -> bool:
    """Whether one round was so far from the others that it has moved its launch's totals."""
    if not len(round_logs):
        return False
    is_far = np.abs(round_logs - np.median(round_logs)).max() > math.log(_STALL)
    return bool(is_far and abs(total_log - round_logs.mean()) > _DISAGREEMENT)


def _centre(logs: Array, stat: str) -> float:
    """A median ignores rare slow requests, so its ratio comes from the middle half of the rounds."""
    outer = len(logs) // 4 if stat == "p50" else 0
    return float(np.sort(logs)[outer : len(logs) - outer].mean())


def _took_turns(old: LaunchValue, new: LaunchValue) -> bool:
    return old.interleaving is not None and old.interleaving == new.interleaving


def _round_logs(old: LaunchValue, new: LaunchValue) -> Array:
    """Empty unless every round that both ran has a value, since those that happen to have one would be biased."""
    shared = sorted(old.rounds.keys() & new.rounds.keys()) if _took_turns(old, new) else []
    values = np.array([[launch.rounds[round] for round in shared] for launch in (old, new)], dtype=float)
    return np.log(values[1] / values[0]) if (values > 0).all() else np.empty(0)
