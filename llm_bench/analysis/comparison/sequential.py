"""Lets a gate look at its result after every launch, and still err no more often than if it had looked once.

This is Lan and DeMets's alpha spending, for Student's t. A single look may wrongly rule out the true ratio on one side
in 2.5% of gates. Here that 2.5% is spent over the looks. The early ones get at most a quarter of it, in proportion to
the square of the share of the budget that is used. They therefore need strong evidence, and the last look is nearly as
sharp as a single one. How strict a look must be depends on the looks before it, and is found on simulated gates.
"""

from __future__ import annotations

import functools

import numpy as np

from llm_bench.analysis.comparison.difference import ONE_LOOK, ConfidenceLevel
from llm_bench.store.stored import Array

_GATES = 200_000
_EARLY_SHARE = 0.25


@functools.lru_cache(maxsize=2)
def _sums(launches: int) -> tuple[Array, Array]:
    """For each simulated gate with no true difference, the sum of its launches' values and of their squares."""
    if not launches:
        return np.zeros(_GATES), np.zeros(_GATES)
    total, squares = _sums(launches - 1)
    values = np.random.default_rng(launches).standard_normal(_GATES)
    return total + values, squares + values**2


@functools.cache
def _most_misled(launches: int) -> Array:
    """The simulated gates that a single look after so many launches would mislead, from the most misleading down."""
    total, squares = _sums(launches)
    t = total / np.sqrt(squares * launches - total**2)  # but for a constant factor
    return np.argsort(-t)[: round(ONE_LOOK.tail * _GATES)].astype(np.int32)


class Looks:
    def __init__(self) -> None:
        self._misled = np.zeros(_GATES, bool)  # by an earlier look
        self._misled_count = 0
        self._spent = 0.0

    def next_level(self, launches: int, progress: float) -> ConfidenceLevel:
        """The level of a look after so many launches per side. `progress` is 1 at the last look, and less before."""
        spent = 1.0 if progress >= 1 else _EARLY_SHARE * progress**2
        step, self._spent = spent - self._spent, spent
        ranking = _most_misled(launches)
        allowed = int(ONE_LOOK.tail * spent * _GATES) - self._misled_count
        places = np.flatnonzero(~self._misled[ranking])[:allowed]
        self._misled[ranking[places]] = True
        self._misled_count += len(places)
        # Bonferroni's level is always safe. It serves where too few simulated gates are misled to tell a better one.
        simulated = places[-1] / _GATES if len(places) >= 100 else 0.0
        return ConfidenceLevel(
            tail=max(float(simulated), ONE_LOOK.tail * step), false_alarms=ONE_LOOK.false_alarms * step
        )
