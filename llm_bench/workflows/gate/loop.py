"""The decisions of a gate: measure, look, and stop or plan the next launch.

More rounds average out the machine's noise, but only more launches average out what differs from one start to the next.
It knows nothing of engines or files, so benchmarks/gate_power.py can run the same decisions on simulated noise.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from llm_bench.analysis.comparison.difference import ONE_LOOK, ConfidenceLevel
from llm_bench.analysis.comparison.ratio import Estimate
from llm_bench.analysis.comparison.sequential import Looks
from llm_bench.analysis.comparison.verdict import Judgement, Verdict
from llm_bench.analysis.results.cell import half_width
from llm_bench.experiment.interleaving import Allowance, RoundTimer
from llm_bench.records import Point

_FIRST_LOOK = 3  # launches. Two give an interval so wide that looking would only waste a share of the errors.
_FINISHING_SHARE = 0.02  # of the budget, which is kept for stopping the engines and writing the report
NO_LOOK = ConfidenceLevel(tail=0.0, false_alarms=0.0)  # nothing is significant at this level
# A few launches say little of how much starts differ, so what they say is blended with this guess.
_GUESSED_LAUNCH_SPREAD = 0.01
_WEIGHT_OF_GUESS = 4  # in launches
_PRECISION_NEEDED = 0.02  # of one launch, as a share of the difference
_MOST_LAUNCHES = 200
_MARGIN = 1.05  # on the time that the next launch is expected to take


class Subject(Protocol):
    def launch(self, allowance: Allowance) -> RoundTimer | None:
        """Launch every case once more. Returns how long the rounds took, if the cases took turns."""

    def judge(self, level: ConfidenceLevel) -> Sequence[Judgement]:
        """The verdicts on all the launches so far."""

    def estimates(self) -> Sequence[tuple[Point, Estimate]]:
        """Of the figures that the rounds are planned for."""


@dataclass(frozen=True)
class Budget:
    seconds: float
    launches: int | None = None  # per side


def settle(subject: Subject, budget: Budget, now: Callable[[], float], began: float) -> ConfidenceLevel:
    """Launch until the verdict is settled or the budget is spent. Returns the level of the last look."""
    deadline = began + budget.seconds * (1 - _FINISHING_SHARE)
    allowance = Allowance(seconds=None, deadline=deadline)
    looks, costs = Looks(), []
    while True:
        launched = now()
        timer = subject.launch(allowance)
        judgements = subject.judge(NO_LOOK)
        costs.append(_cost(now() - launched, timer))
        launches = len(costs)
        can_settle = any(judgement.is_open for judgement in judgements)
        is_last = not can_settle or not another_fits(costs, deadline - now(), budget.launches)
        if is_last and launches < _FIRST_LOOK:
            return ONE_LOOK
        if launches >= _FIRST_LOOK:
            progress = max((now() - began) / budget.seconds, launches / budget.launches if budget.launches else 0.0)
            level = looks.next_level(launches, 1.0 if is_last else progress)
            if is_last or _is_settled(subject.judge(level)):
                return level
        next_launch = plan_next(costs, subject.estimates(), deadline - now(), budget.launches)
        allowance = Allowance(next_launch.rounds_s, next_launch.shares, deadline)


def _cost(seconds: float, timer: RoundTimer | None) -> Cost:
    if timer is None:
        return Cost(fixed_s=seconds)
    return Cost(seconds - timer.total_s, timer.wanted_s, timer.round_s)


def _is_settled(judgements: Sequence[Judgement]) -> bool:
    has_regression = any(judgement.verdict == Verdict.REGRESSION for judgement in judgements)
    return has_regression or not any(judgement.is_open for judgement in judgements)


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


def plan_next(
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
        return float(half_width(math.sqrt(variance) / (done + more), done + more - 1))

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
