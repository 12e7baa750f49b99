"""Spends a gate's time: whether another launch fits, and how long its rounds should take.

More rounds average out the machine's noise, but only more launches average out what differs from one start to the next.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llm_bench.analysis import stats
from llm_bench.analysis.pairing import Estimate
from llm_bench.records import Point

# A few launches say little of how much starts differ, so what they say is blended with this guess.
_GUESSED_LAUNCH_SPREAD = 0.01
_WEIGHT_OF_GUESS = 4  # in launches
_PRECISION_NEEDED = 0.02  # of one launch, as a share of the difference
_MOST_LAUNCHES = 200
_MARGIN = 1.05  # on the time that the next launch is expected to take


@dataclass(frozen=True)
class Cost:
    """What one launch of every case took."""

    fixed_s: float  # loading, warming up, stopping and analysing
    wanted_s: float = 0.0  # the rounds that the scenario asks for
    round_s: Mapping[Point, float] | None = None  # one round at each point; None if the cases did not take turns


@dataclass(frozen=True)
class NextLaunch:
    rounds_s: float
    shares: dict[Point, float]  # of `rounds_s`


def another_fits(costs: Sequence[Cost], left_s: float, launch_limit: int | None) -> bool:
    if len(costs) >= min(launch_limit or _MOST_LAUNCHES, _MOST_LAUNCHES):
        return False
    return left_s >= _MARGIN * max(cost.fixed_s + cost.wanted_s for cost in costs[-3:])


def plan(
    costs: Sequence[Cost], estimates: Sequence[tuple[Point, Estimate]], left_s: float, launch_limit: int | None
) -> NextLaunch:
    """Divides the time left into the number of launches that would give the narrowest interval in the end."""
    noise = _noise_by_point(costs[-1].round_s or {}, estimates)
    total_noise = sum(noise.values())
    if not total_noise:
        return NextLaunch(0.0, {})
    done = len(costs)
    fixed_s = _MARGIN * statistics.fmean(cost.fixed_s for cost in costs)
    least_s = max(statistics.fmean(cost.wanted_s for cost in costs), 1e-3)
    launch_variance = _launch_variance([estimate for _, estimate in estimates])
    variance_so_far = launch_variance + statistics.fmean(_round_variance(estimate) for _, estimate in estimates)
    # Rounds add nothing once they are more precise than a start, or than a plain difference in every figure needs.
    smallest_difference = min(abs(estimate.ratio.log) for _, estimate in estimates)
    enough_variance = max(launch_variance / 2, (_PRECISION_NEEDED * smallest_difference) ** 2)
    most_s = max(least_s, total_noise / enough_variance)

    def rounds_s(more: int) -> float:
        return min(max(left_s / more - fixed_s, least_s), most_s)

    def final_width(more: int) -> float:
        variance = done * variance_so_far + more * (launch_variance + total_noise / rounds_s(more))
        return float(stats.half_width(math.sqrt(variance) / (done + more), done + more - 1))

    most = min(int(left_s / (fixed_s + least_s)), (launch_limit or _MOST_LAUNCHES) - done)
    best = min(range(1, max(most, 1) + 1), key=final_width)
    # Time in proportion to the noise makes every point equally precise.
    return NextLaunch(rounds_s(best), {point: share / total_noise for point, share in noise.items()})


def _noise_by_point(round_s: Mapping[Point, float], estimates: Sequence[tuple[Point, Estimate]]) -> dict[Point, float]:
    """The variance that one second of rounds leaves in the noisiest figure of each point."""
    noise: dict[Point, float] = {}
    for point, estimate in estimates:
        variances = [logs.var(ddof=1) for logs in estimate.round_logs if len(logs) > 1]
        if variances and point in round_s:
            noise[point] = max(noise.get(point, 0.0), statistics.fmean(variances) * round_s[point])
    return noise


def _round_variance(estimate: Estimate) -> float:
    """How much of the variance of a launch's ratio is due to its having only so many rounds."""
    variances = [logs.var(ddof=1) / len(logs) for logs in estimate.round_logs if len(logs) > 1]
    return statistics.fmean(variances) if variances else 0.0


def _launch_variance(estimates: Sequence[Estimate]) -> float:
    """The rest of that variance, which more rounds cannot remove. It is taken to be the same in every figure."""
    several = [estimate for estimate in estimates if estimate.ratio.launches > 1]
    excess = [each.ratio.error**2 * each.ratio.launches - _round_variance(each) for each in several]
    seen = max(0.0, statistics.fmean(excess)) if several else 0.0
    weight = min((estimate.ratio.launches - 1 for estimate in several), default=0)
    return (weight * seen + _WEIGHT_OF_GUESS * _GUESSED_LAUNCH_SPREAD**2) / (weight + _WEIGHT_OF_GUESS)
