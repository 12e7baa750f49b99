"""The one place where two figures are compared. The console, the pages and every command use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from llm_bench.analysis.comparison import rules
from llm_bench.analysis.comparison.ratio import Estimate, estimate
from llm_bench.analysis.comparison.rules import Obstacle, Pair, Side
from llm_bench.analysis.results.cell import Cell
from llm_bench.records import Better
from llm_bench.store.manifest import GateRecord

NEGLIGIBLE = 0.01  # a smaller difference is not called one


class ConfidenceLevel(NamedTuple):
    """How strict one look at the results is."""

    tail: float  # the chance that the true ratio lies beyond one given end of the interval
    false_alarms: float  # the chance of a regression in any figure when nothing changed

    @classmethod
    def after(cls, gate: GateRecord | None) -> ConfidenceLevel:
        """For the launches of this gate, or of an ordinary experiment."""
        return cls(gate.tail, gate.false_alarms) if gate else ONE_LOOK


# Half of the 1% of false alarms that is promised, since real noise is not quite log-normal.
ONE_LOOK = ConfidenceLevel(tail=0.025, false_alarms=0.005)


class Standing(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    NEGLIGIBLE = "negligible"
    WITHIN_NOISE = "within noise"
    CHANCE = "may be chance"  # its interval leaves out 1, as some do among so many


@dataclass(frozen=True)
class Difference:
    """The candidate against the base: an `estimate` of their ratio, or else `obstacles`."""

    base: Cell
    candidate: Cell
    obstacles: Sequence[Obstacle] = ()
    doubts: Sequence[Obstacle] = ()  # each may make its side look too good
    may_pair: bool = True
    is_reversed: bool = False  # the user seeks the opposite of what is usually better

    @cached_property
    def estimate(self) -> Estimate | None:
        return None if self.obstacles else estimate(self.base, self.candidate, self.may_pair)

    @property
    def higher_is_better(self) -> bool:
        return (self.base.metric.better == Better.HIGHER) != self.is_reversed

    @property
    def gain(self) -> float:
        """The logarithm of its ratio, positive where the candidate is the better."""
        assert self.estimate
        return self.estimate.ratio.log * (1 if self.higher_is_better else -1)

    def against(self, side: Side) -> list[Obstacle]:
        """Why nothing may be concluded in this side's favour."""
        return [*self.obstacles, *(doubt for doubt in self.doubts if doubt.side == side)]

    def standing(self, tail: float = ONE_LOOK.tail, tests: int = 1) -> Standing | None:
        """Among so many `tests`, if there are no `objections`. None without an interval, as for one launch."""
        if self.estimate is None or self.estimate.ratio.launches < 2:
            return None
        ratio = self.estimate.ratio
        (low, high), (widest_low, widest_high) = ratio.interval(tail), ratio.interval(tail / tests)
        if abs(ratio.value - 1) < NEGLIGIBLE and max(high - 1, 1 - low) < 2 * NEGLIGIBLE:
            return Standing.NEGLIGIBLE
        if low <= 1 <= high:
            return Standing.WITHIN_NOISE
        if widest_low <= 1 <= widest_high:
            return Standing.CHANCE
        return Standing.BETTER if self.gain > 0 else Standing.WORSE

    def objections(self, standing: Standing | None) -> list[Obstacle]:
        if standing is None:
            return list(self.obstacles)
        return self.against(Side.BASE if standing == Standing.WORSE else Side.CANDIDATE)

    @property
    def did_less(self) -> dict[Side, Obstacle]:
        """Each side that certainly did less of the work than the other in some way, and how."""
        found = reversed([*self.obstacles, *self.doubts])
        return {each.side: each for each in found if each.side and each.kind.is_less_work and not each.may_be_chance}


def compare(base: Cell, candidate: Cell, pair: Pair) -> Difference:
    """`pair` has the cases that the two cells belong to."""
    found = list(rules.obstacles(base, candidate, pair))
    obstacles, doubts = ([each for each in found if each.leaves_ratio == leaves] for leaves in (False, True))
    return Difference(base, candidate, obstacles, doubts, pair.may_pair)
