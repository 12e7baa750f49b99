"""The decisions of a bisection: which two values to gate next, and what the gates so far prove.

They depend on nothing but the gates' results, so a search resumes by going through the stored ones again, and
benchmarks/bisection.py can run them on simulated noise.
"""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from llm_bench.analysis.comparison.verdict import Judgement, Verdict
from llm_bench.workflows.gate.bisect.state import GateResult, Purpose

_LARGEST_TOLERANCE = 0.9
_MOST_CONFIRMATIONS = 3
_MOST_STEPS_OF_A_VALUE = 2
# It takes the purpose, the base, the candidate, and a tolerance in place of the user's, if there is one.
Gating = Callable[[Purpose, int, int, float | None], GateResult]


def surest_loss(judgements: Sequence[Judgement], tolerance: float) -> Judgement | None:
    """Of those that are really worse and seem to be beyond the tolerance, the one that is easiest to follow."""
    worse = [each for each in judgements if each.verdict == Verdict.REGRESSION]
    worse = worse or [each for each in judgements if each.losses[0] > 0 and each.loss > tolerance]
    return max(worse, key=lambda each: each.losses[0], default=None)


class Search:
    """After `run`, the first bad value lies in `suspects`."""

    def __init__(self, count: int, gate: Gating) -> None:
        self._gate = gate
        self.first, self.last = 0, count - 1  # the outermost values that can be measured
        self.ends: GateResult | None = None
        self.confirmation: GateResult | None = None  # the latest
        self.skipped: dict[int, str] = {}
        self.steps: dict[int, list[GateResult]] = defaultdict(list)
        self._cleared: set[tuple[int, int]] = set()  # neighbours that are shown not to differ by much

    def run(self) -> None:
        while self.ends is None and self.first < self.last:
            result = self._gate(Purpose.ENDS, self.first, self.last, None)
            self.skipped |= result.unusable
            self.ends = None if result.unusable else result
            self.first += self.first in self.skipped
            self.last -= self.last in self.skipped
        for _ in range(_MOST_CONFIRMATIONS if self.ends_differ else 0):
            if (pair := self._narrow()) in self._cleared:
                return
            result = self.confirmation = self._gate(Purpose.CONFIRMATION, *pair, self.tolerance(share=0.5))
            if result.verdict == Verdict.REGRESSION:
                return
            if result.verdict == Verdict.PASS:
                self._cleared.add(pair)
            for place in pair:  # a step may have gone the wrong way
                is_doubted = result.verdict == Verdict.PASS or place not in self._sure()
                if is_doubted and 0 < len(self.steps.get(place, ())) < _MOST_STEPS_OF_A_VALUE:
                    self._step(place)

    @property
    def ends_differ(self) -> bool:
        return bool(self.ends and self.ends.differs)

    def tolerance(self, share: float = 1.0) -> float | None:
        """A step's lies halfway between the ends."""
        assert self.ends
        return self.ends.loss and share * min(self.ends.loss / 2, _LARGEST_TOLERANCE)

    def _step(self, place: int) -> None:
        result = self._gate(Purpose.STEP, self.first, place, self.tolerance())
        if result.unusable:
            self.skipped |= result.unusable
            self.steps.pop(place, None)
        else:
            self.steps[place].append(result)

    def _narrow(self) -> tuple[int, int]:
        """Until only skipped values lie between the two. A broken build is seldom alone, so it steps away from them."""
        while True:
            good, bad = _bracket(self._leaning() | self._sure())
            known = [good, *sorted(place for place in self.skipped if good < place < bad), bad]
            low, high = max(itertools.pairwise(known), key=lambda gap: gap[1] - gap[0])
            if high - low < 2:
                return good, bad
            self._step((low + high) // 2)

    def _sure(self) -> dict[int, bool]:
        """Whether each is bad, of those whose gates settled it and agree."""
        found = {self.first: False, self.last: True}
        for place, results in self.steps.items():
            if len(verdicts := {each.verdict for each in results} - {Verdict.INCONCLUSIVE}) == 1:
                found[place] = Verdict.REGRESSION in verdicts
        return found

    def _leaning(self) -> dict[int, bool]:
        """An unsettled value counts as the end that it is nearer to. That steers the search, and proves nothing."""
        tolerance = self.tolerance() or 0.0
        return {
            place: statistics.fmean(each.loss or 0 for each in own) > tolerance for place, own in self.steps.items()
        }

    @property
    def is_confirmed(self) -> bool:
        return bool(self.confirmation and self.confirmation.verdict == Verdict.REGRESSION)

    @property
    def proven(self) -> dict[int, bool]:
        """Whether each is bad. Two steps that put a difference where a confirmation found none prove nothing."""
        if not self.ends_differ:
            is_same = self.first == 0 and self.ends and self.ends.verdict == Verdict.PASS
            return dict.fromkeys((self.first, self.last), False) if is_same else {}
        sure = self._sure()
        if self.confirmation and self.is_confirmed:
            return sure | {self.confirmation.base: False, self.confirmation.candidate: True}
        while (pair := _bracket(sure)) in self._cleared and (inner := set(pair) - {self.first, self.last}):
            sure = {place: is_bad for place, is_bad in sure.items() if place not in inner}
        return sure

    @property
    def suspects(self) -> range:
        """Empty unless the ends differ."""
        if not self.ends_differ:
            return range(0)
        good, bad = _bracket(self.proven)
        return range(good + 1, bad + 1)

    @property
    def first_bad(self) -> int | None:
        return self.suspects[0] if self.is_confirmed and len(self.suspects) == 1 else None


def _bracket(is_bad: Mapping[int, bool]) -> tuple[int, int]:
    """The first bad value, and the last good one before it."""
    bad = min(place for place in is_bad if is_bad[place])
    return max(place for place in is_bad if place < bad), bad
