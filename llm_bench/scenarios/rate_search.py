"""The search for the highest rate that passes, given only a way to try a rate. A trace's speed stands for one.

One probe can mislead, as when the server pauses during it. Both rates that bound the answer are therefore tried until
two probes agree.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Probe(NamedTuple):
    rate: float
    passed: bool


class Bracket(NamedTuple):
    passed: float
    missed: float


@dataclass
class Search:
    """`bracket` is None if the search did not settle, and `why_not` then says why."""

    probes: list[Probe] = field(default_factory=list)
    bracket: Bracket | None = None
    why_not: str = ""

    def count(self, rate: float, passed: bool) -> int:
        return self.probes.count(Probe(rate, passed))

    @property
    def lowest_miss(self) -> float:
        """A rate with one probe of each outcome counts as passed, until a third decides."""
        missed = (rate for rate, _ in self.probes if self.count(rate, False) > self.count(rate, True))
        return min(missed, default=math.inf)

    @property
    def highest_pass(self) -> float:
        return max((rate for rate, _ in self.probes if rate < self.lowest_miss), default=0.0)

    @property
    def contradicted(self) -> list[float]:
        """The rates that both passed and missed."""
        return sorted({rate for rate, passed in self.probes if self.count(rate, not passed)})

    @property
    def pooled(self) -> Bracket | None:
        """From all probes: a pass speaks for every lower rate too, and a miss against every higher one."""

        def votes_for(rate: float) -> int:
            return sum(1 if ok else -1 for other, ok in self.probes if (other >= rate if ok else other <= rate))

        passed = max((rate for rate, ok in self.probes if ok and votes_for(rate) >= 2), default=math.inf)
        missed = [rate for rate, ok in self.probes if not ok and rate > passed and votes_for(rate) < 0]
        return Bracket(passed, min(missed)) if missed else None

    def probes_since(self, rate: float) -> int:
        return [probe.rate for probe in reversed(self.probes)].index(rate)


def find_bracket(
    passes: Callable[[float], bool | None],
    rate: float,
    precision: float,
    most_probes: int,
    what: str = "rate",
    unit: str = "requests/s",
) -> Search:
    """Finds a rate that passed twice, and one within `precision` above it that missed twice.

    `passes` gives None when requests miss even with the engine to themselves, so that no lower rate can help.
    """
    state = Search()
    while len(state.probes) < most_probes:
        outcome = passes(rate)
        state.probes.append(Probe(rate, bool(outcome)))
        if outcome is None and not state.highest_pass:
            state.why_not = f"no {what} met the SLOs: a request misses them even when it is alone"
            state.why_not += ", or beside only those that are due with it" * (what == "speed")
            return state
        next_rate = _next_rate(state, precision)
        if next_rate is None:
            state.bracket = Bracket(state.highest_pass, state.lowest_miss)
            return state
        rate = next_rate
    # Probes that scatter by more than the precision may never agree on so narrow a bracket.
    state.bracket = state.pooled if len(state.contradicted) > 1 else None
    state.why_not = "" if state.bracket else _why_unsettled(state, what, unit)
    return state


def _next_rate(state: Search, precision: float) -> float | None:
    """None once the bracket is narrow and confirmed."""
    low, high = state.highest_pass, state.lowest_miss
    if high == math.inf:
        is_far_below = len(state.probes) > 1 and all(probe.passed for probe in state.probes)
        return low * (4 if is_far_below else 2)
    if not low:
        return high / 2
    unconfirmed = [rate for rate, passed in ((low, True), (high, False)) if state.count(rate, passed) < 2]
    if low * (1 + precision) >= high:
        # The rate that was tried longer ago goes first, so that one disturbance is unlikely to hit both its probes.
        return max(unconfirmed, key=state.probes_since, default=None)
    if state.count(high, True):  # it passed once, so the answer is just below
        return high / (1 + precision * 0.99)
    if high in unconfirmed and state.probes_since(high) >= 2:  # a search below a false miss finds only passes
        return high
    return math.sqrt(low * high)


def _why_unsettled(state: Search, what: str, unit: str) -> str:
    low, high = state.highest_pass, state.lowest_miss
    if not low:
        return f"no {what} met the SLOs, down to {high:.3g} {unit}"
    if high == math.inf and what == "speed" and low > 1e6:
        return "the trace is too short to tell, since it meets the SLOs even when all of it comes at once"
    known = f"{low:.3g} {unit} passed"
    if high != math.inf:
        known += f" and {high:.3g} missed"
    return f"not settled in {len(state.probes)} probes: {known}. Raise scenario.max_probes."
