"""The ratio between two cases in one figure. Launches that took turns are compared round by round."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.comparison.ratio import Ratio, paired_ratio, ratio_of
from llm_bench.analysis.metrics.figure import WHOLE, Figure
from llm_bench.records import Point, Pooling, TrialKind
from llm_bench.store.run_record import Interleaving
from llm_bench.store.stored import Array, Trial

# A round is too short to have a tail or a peak of its own, so those are compared over whole launches.
_STATS_OF_A_ROUND = ("value", "mean", "p50")
_DISAGREEMENT = 0.02
_STALL = 5  # times as long as a usual round


class FigureKey(NamedTuple):
    point: Point
    metric: str
    stat: str


Rounds = dict[FigureKey, dict[int, float | None]]  # of one launch: each figure's value in each round


def rounds_of(by_trial: Iterable[tuple[Trial, list[Figure]]]) -> Rounds:
    rounds: Rounds = defaultdict(dict)
    for trial, figures in by_trial:
        if trial.round is None or trial.kind != TrialKind.MEASURE:
            continue
        for figure in figures:
            if figure.part == WHOLE and figure.metric.pooling != Pooling.SUM:
                for stat, value in figure.stats().items():
                    if stat in _STATS_OF_A_ROUND:
                        rounds[FigureKey(trial.point, figure.metric.name, stat)][trial.round] = value
    return dict(rounds)


class LaunchValue(NamedTuple):
    """One launch's value of a figure."""

    repeat: int
    value: float
    interleaving: Interleaving | None
    rounds: Mapping[int, float | None]


@dataclass(frozen=True)
class Estimate:
    """Candidate over base. `ratio` comes from the rounds where there are any, and `of_totals` from whole launches."""

    ratio: Ratio
    of_totals: Ratio
    paired: bool
    round_logs: list[Array] = field(default_factory=list)  # for each launch, the logarithm of each round's ratio

    @property
    def rounds(self) -> int:
        return sum(map(len, self.round_logs))


def estimate(base: Sequence[LaunchValue], candidate: Sequence[LaunchValue], stat: str, paired: bool) -> Estimate | None:
    """`paired` says that the two come from one sweep. None if a value is 0 or less, or a side has none."""
    if not base or not candidate or min(launch.value for launch in (*base, *candidate)) <= 0:
        return None
    by_repeat = {launch.repeat: launch for launch in base}
    pairs = [(by_repeat[launch.repeat], launch) for launch in candidate if launch.repeat in by_repeat]
    if not any(_took_turns(*pair) for pair in pairs):
        paired = paired and [launch.repeat for launch in base] == [launch.repeat for launch in candidate]
        ratio = ratio_of([launch.value for launch in base], [launch.value for launch in candidate], paired)
        return Estimate(ratio, ratio, paired)
    round_logs = [_round_logs(*pair) for pair in pairs]
    total_logs = [math.log(new.value / old.value) for old, new in pairs]
    launch_logs = [
        _centre(logs, stat) if len(logs) else total for logs, total in zip(round_logs, total_logs, strict=True)
    ]
    of_totals = paired_ratio(total_logs)
    # The rounds' ratios make light of a rare long stall, which the totals count in full. The totals are believed
    # where such a stall was seen, or where the two disagree in a way that the launches repeat.
    gap = paired_ratio(np.subtract(total_logs, launch_logs))
    disagree = abs(gap.log) > _DISAGREEMENT and abs(gap.log) > 2 * gap.error
    stalled = stat != "p50" and any(map(_has_stall, round_logs, total_logs))
    ratio = of_totals if disagree or stalled else paired_ratio(launch_logs)
    return Estimate(ratio, of_totals, True, [logs for logs in round_logs if len(logs)])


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
