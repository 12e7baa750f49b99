"""Rounds beyond those that a scenario asks for, which `gate` adds while its time allows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from llm_bench.records import Point

_MOST_ROUNDS = 400  # at one point. More would cost more to analyse than they add.
_SHARE_OF_LOAD = 0.7


@dataclass(frozen=True)
class Allowance:
    """How long the rounds of one repeat may take, over all its points."""

    seconds: float | None = 0.0  # None: in proportion to the time that the engines took to load
    shares: Mapping[Point, float] = field(default_factory=dict)  # of those seconds; equal if there are none
    deadline: float = math.inf


class RoundTimer:
    """Follows the rounds of one repeat. Its methods are given the time."""

    def __init__(self, allowance: Allowance, load_s: float) -> None:
        self._allowance = allowance
        self._seconds = _SHARE_OF_LOAD * load_s if allowance.seconds is None else allowance.seconds
        self._rounds = Counter[Point]()
        self._began: dict[Point, float] = {}
        self._ends: dict[Point, float] = {}  # when each point's time is up
        self._wanted_until: dict[Point, float] = {}
        self._ended: dict[Point, float] = {}

    def allows_round(self, point: Point, points: int, wanted: bool, time: float) -> bool:
        """Whether another round runs at `point`, one of so many `points`. `wanted` says that a scenario asks for it."""
        if point not in self._began:
            self._ends[point] = time + self._seconds_for(point, points, time)
            self._began[point] = time
        if not wanted:
            self._wanted_until.setdefault(point, time)
        if wanted or (time < self._ends[point] and self._rounds[point] < _MOST_ROUNDS):
            self._rounds[point] += 1
            return True
        self._ended[point] = time
        return False

    def _seconds_for(self, point: Point, points: int, time: float) -> float:
        shares = self._allowance.shares
        if shares:
            share = shares.get(point, 0.0)
            share_left = sum(later for other, later in shares.items() if other not in self._began)
        else:
            share, share_left = 1 / points, max(1, points - len(self._began)) / points
        if not share:
            return 0.0
        return min(self._seconds * share, (self._allowance.deadline - time) * share / share_left)

    @property
    def wanted_s(self) -> float:
        """The time of the rounds that the scenarios asked for."""
        return sum(until - self._began[point] for point, until in self._wanted_until.items())

    @property
    def round_s(self) -> dict[Point, float]:
        """The mean time of a round at each point."""
        return {
            point: (ended - self._began[point]) / max(1, self._rounds[point]) for point, ended in self._ended.items()
        }

    @property
    def total_s(self) -> float:
        return sum(ended - self._began[point] for point, ended in self._ended.items())
