"""The decisions of a gate: measure, look, and stop or plan the next launch.

It knows nothing of engines or files, so benchmarks/gate_power.py can run the same decisions on simulated noise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from llm_bench.analysis.judging import Judgement
from llm_bench.analysis.sequential import Looks
from llm_bench.analysis.stats import ONE_LOOK, Level, Verdict
from llm_bench.experiment import gate_plan
from llm_bench.experiment.extra_rounds import Allowance, RoundTimer
from llm_bench.experiment.gate_plan import Cost

_FIRST_LOOK = 3  # launches. Two give an interval so wide that looking would only waste a share of the errors.
_FINISHING_SHARE = 0.02  # of the budget, which is kept for stopping the engines and writing the report
NO_LOOK = Level(tail=0.0, false_alarms=0.0)  # nothing is significant at this level


class Subject(Protocol):
    def launch(self, allowance: Allowance) -> RoundTimer | None:
        """Launch every case once more. Returns how long the rounds took, if the cases took turns."""

    def judge(self, level: Level) -> Sequence[Judgement]:
        """The verdicts on all the launches so far."""


@dataclass(frozen=True)
class Budget:
    seconds: float
    launches: int | None = None  # per side


def settle(subject: Subject, budget: Budget, now: Callable[[], float], began: float) -> Level:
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
        is_last = not can_settle or not gate_plan.another_fits(costs, deadline - now(), budget.launches)
        if is_last and launches < _FIRST_LOOK:
            return ONE_LOOK
        if launches >= _FIRST_LOOK:
            progress = max((now() - began) / budget.seconds, launches / budget.launches if budget.launches else 0.0)
            level = looks.next_level(launches, 1.0 if is_last else progress)
            if is_last or _is_settled(subject.judge(level)):
                return level
        estimates = [(each.figure.key.point, each.estimate) for each in judgements if each.figure and each.estimate]
        next_launch = gate_plan.plan(costs, estimates, deadline - now(), budget.launches)
        allowance = Allowance(next_launch.rounds_s, next_launch.shares, deadline)


def _cost(seconds: float, timer: RoundTimer | None) -> Cost:
    if timer is None:
        return Cost(fixed_s=seconds)
    return Cost(seconds - timer.total_s, timer.wanted_s, timer.round_s)


def _is_settled(judgements: Sequence[Judgement]) -> bool:
    has_regression = any(judgement.row.verdict == Verdict.REGRESSION for judgement in judgements)
    return has_regression or not any(judgement.is_open for judgement in judgements)
