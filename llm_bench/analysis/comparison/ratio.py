"""Intervals and verdicts. The unit is the launch, because the requests inside one are not independent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

_MOST_LAUNCHES = 1000


class Level(NamedTuple):
    """How strict one look at the results is."""

    tail: float  # the chance that the true ratio lies beyond one given end of the interval
    false_alarms: float  # the chance of a regression in any figure when nothing changed


# Half of the 1% of false alarms that is promised, since real noise is not quite log-normal.
ONE_LOOK = Level(tail=0.025, false_alarms=0.005)


class Verdict(StrEnum):
    """From the worst to the best."""

    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"


def half_width(error: Any, freedom: Any, tail: float = 0.025) -> Any:
    """Of Student's interval, for one standard error or an array of them."""
    if not tail:
        return math.inf
    return -stdtrit(freedom, tail) * error


@dataclass(frozen=True)
class Ratio:
    """Candidate over base, as a logarithm, with its standard error. With one launch the error is NaN."""

    log: float
    error: float
    freedom: float
    launches: int

    @property
    def value(self) -> float:
        return math.exp(self.log)

    def interval(self, tail: float = 0.025) -> tuple[float, float]:
        reach = float(half_width(self.error, self.freedom, tail))
        low, high = np.exp(np.clip([self.log - reach, self.log + reach], -700, 700))  # beyond that, exp overflows
        return float(low), float(high)

    def with_launches(self, launches: int) -> Ratio:
        """What so many launches would give, if the ratio and the noise stay as seen."""
        error = self.error * math.sqrt(self.launches / launches)
        return Ratio(self.log, error, self.freedom * (launches - 1) / (self.launches - 1), launches)


def paired_ratio(logs: Sequence[float] | np.ndarray) -> Ratio:
    """From the logarithm of each launch's own ratio."""
    launches = len(logs)
    if launches < 2:
        return Ratio(float(logs[0]), math.nan, math.nan, launches)
    return Ratio(float(np.mean(logs)), float(np.std(logs, ddof=1)) / math.sqrt(launches), launches - 1, launches)


def ratio_of(base: Sequence[float], candidate: Sequence[float], paired: bool) -> Ratio:
    """A paired t interval, or Welch's, on the logarithms."""
    base_logs, candidate_logs = np.log(base), np.log(candidate)
    log = float(candidate_logs.mean() - base_logs.mean())
    launches = min(len(base), len(candidate))
    if launches < 2:
        return Ratio(log, math.nan, math.nan, launches)
    if paired:
        return paired_ratio(candidate_logs - base_logs)
    base_variance = float(base_logs.var(ddof=1)) / len(base)  # of its mean
    candidate_variance = float(candidate_logs.var(ddof=1)) / len(candidate)
    variance = base_variance + candidate_variance
    if not variance:
        return Ratio(log, 0.0, launches - 1, launches)
    freedom = variance**2 / (base_variance**2 / (len(base) - 1) + candidate_variance**2 / (len(candidate) - 1))
    return Ratio(log, math.sqrt(variance), freedom, launches)


@dataclass(frozen=True)
class Rule:
    """How one of a comparison's `tests` figures is judged."""

    higher_is_better: bool
    tolerance: float
    tests: int
    level: Level = ONE_LOOK

    def _loss(self, found: Ratio) -> float:
        return -found.log if self.higher_is_better else found.log

    @property
    def _limit(self) -> float:
        return -math.log1p(-self.tolerance) if self.higher_is_better else math.log1p(self.tolerance)

    def is_beyond_tolerance(self, found: Ratio) -> bool:
        return self._loss(found) > self._limit

    def verdict(self, found: Ratio) -> Verdict:
        """A pass if the interval is within the tolerance, and a regression if it is beyond it.

        A regression must also differ from no change over all `tests` (Bonferroni), which bounds false alarms.
        A pass needs no such allowance, since the gate passes only if every test does.
        """
        loss, reach = self._loss(found), half_width(found.error, found.freedom, self.level.tail)
        if loss + reach <= self._limit:
            return Verdict.PASS
        is_real = loss > half_width(found.error, found.freedom, self.level.false_alarms / self.tests)
        return Verdict.REGRESSION if is_real and loss - reach > self._limit else Verdict.INCONCLUSIVE

    def more_launches(self, found: Ratio) -> int | None:
        """About how many more per side would settle it. None if it would take over a thousand."""
        if found.launches < 2:
            return 4  # nothing is known of the noise yet
        if not self.level.tail:
            return None
        for total in range(found.launches + 1, _MOST_LAUNCHES):
            if self.verdict(found.with_launches(total)) != Verdict.INCONCLUSIVE:
                return total - found.launches
        return None


def launches_to_narrow(found: Ratio, reach: float, tests: int) -> int:
    """About how many more per side would bring the half-width down to `reach`, for each of so many `tests`."""
    for total in range(found.launches, _MOST_LAUNCHES):
        later = found.with_launches(total)
        if half_width(later.error, later.freedom, ONE_LOOK.tail / tests) <= reach:
            break
    return total - found.launches
