"""Intervals and verdicts. The unit is the launch, because the requests inside one are not independent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from scipy.special import stdtrit

# For a whole gate. Half of the 1% that is promised, since real noise is not quite log-normal.
FALSE_ALARMS = 0.005
_MOST_LAUNCHES = 1000


class Verdict(StrEnum):
    """From the worst to the best."""

    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"


def half_width(error: Any, freedom: Any, tail: float = 0.025) -> Any:
    """Of Student's interval, for one standard error or an array of them."""
    return stdtrit(freedom, 1 - tail) * error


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


def ratio(base: Sequence[float], candidate: Sequence[float], paired: bool) -> Ratio:
    """A paired t interval, or Welch's, on the logarithms."""
    base_logs, candidate_logs = np.log(base), np.log(candidate)
    log = float(candidate_logs.mean() - base_logs.mean())
    launches = min(len(base), len(candidate))
    if launches < 2:
        return Ratio(log, math.nan, math.nan, launches)
    if paired:
        error = float((candidate_logs - base_logs).std(ddof=1)) / math.sqrt(launches)
        return Ratio(log, error, launches - 1, launches)
    base_variance = float(base_logs.var(ddof=1)) / len(base)  # of its mean
    candidate_variance = float(candidate_logs.var(ddof=1)) / len(candidate)
    variance = base_variance + candidate_variance
    if not variance:
        return Ratio(log, 0.0, launches - 1, launches)
    freedom = variance**2 / (base_variance**2 / (len(base) - 1) + candidate_variance**2 / (len(candidate) - 1))
    return Ratio(log, math.sqrt(variance), freedom, launches)


def verdict(found: Ratio, higher_is_better: bool, tolerance: float, tests: int) -> Verdict:
    """A pass if the 95% interval is within the tolerance, and a regression if it is beyond it.

    A regression must also differ from no change over all `tests` (Bonferroni), which bounds false alarms.
    A pass needs no such allowance, since the gate passes only if every test does.
    """
    worse = -found.log if higher_is_better else found.log
    limit = -math.log1p(-tolerance) if higher_is_better else math.log1p(tolerance)
    reach = half_width(found.error, found.freedom)
    if worse + reach <= limit:
        return Verdict.PASS
    if worse - reach > limit and worse > half_width(found.error, found.freedom, FALSE_ALARMS / tests):
        return Verdict.REGRESSION
    return Verdict.INCONCLUSIVE


def more_launches(found: Ratio, higher_is_better: bool, tolerance: float, tests: int) -> int | None:
    """About how many more per side would settle it, if the ratio and the noise stay as seen. None if over 1,000."""
    if found.launches < 2:
        return 4  # nothing is known of the noise yet
    for total in range(found.launches + 1, _MOST_LAUNCHES):
        error = found.error * math.sqrt(found.launches / total)
        freedom = found.freedom * (total - 1) / (found.launches - 1)
        if verdict(Ratio(found.log, error, freedom, total), higher_is_better, tolerance, tests) != Verdict.INCONCLUSIVE:
            return total - found.launches
    return None
