"""The search for the highest rate that passes, given only a way to try a rate."""

from __future__ import annotations

import math
from collections.abc import Callable


def search(
    passes: Callable[[float], bool | None], rate: float, precision: float, probes: int
) -> tuple[float | None, str]:
    """The highest rate that passed twice, with a miss within `precision` above it; or None, and why.

    `passes` gives None when requests miss even with the engine to themselves, so that no lower rate can help.
    """
    passed: list[float] = []
    missed = math.inf  # the lowest rate that did
    for _ in range(probes):
        outcome = passes(rate)
        if outcome is None and not passed:
            return None, "no rate met the SLOs: a request misses them even when it is alone"
        failed_to_confirm = not outcome and rate in passed
        if outcome:
            passed.append(rate)
        else:
            missed = rate
            passed = [lower for lower in passed if lower < missed]
        best = max(passed, default=0.0)
        if best * (1 + precision) >= missed:
            if passed.count(best) > 1:
                return best, ""
            rate = best  # to confirm it
        elif failed_to_confirm:  # it passed once, so the answer is just below
            rate = missed / (1 + precision * 0.99)
        elif missed == math.inf:
            rate = 2 * best
        elif not passed:
            rate = missed / 2
        else:
            rate = math.sqrt(best * missed)
    return None, _why_unsettled(passed, missed, probes)


def _why_unsettled(passed: list[float], missed: float, probes: int) -> str:
    if not passed:
        return f"no rate met the SLOs, down to {missed:.3g} requests/s"
    known = f"{max(passed):.3g} requests/s passed"
    if missed != math.inf:
        known += f" and {missed:.3g} missed"
    return f"not settled in {probes} probes: {known}. Raise scenario.max_probes."
