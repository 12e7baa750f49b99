"""What a loop's latencies tell of the engine's queue: whether it grows, and whether its worst bursts have been seen."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # the scenarios import this, and a bad config must be refused without pandas
    from llm_bench.store.stored import Requests, Trial

# Arrivals x% above what the engine serves make the wait grow by x% of the time that passes.
_LEAST_GROWTH = 0.025
_LEAST_RISE_S = 0.01
_LEAST_REQUESTS = 8
_SAMPLED_REQUESTS = 10_000
P99_REQUESTS = 100
_BURSTS_NEEDED = 50
_SLOW = 1.25  # times the median
_QUEUEING = 2  # a p99 within this factor of the median shows hardly any queue
# Slow requests that mostly come singly, and not just after another arrival, are slow for some other reason.
_SINGLE, _CLOSE = 0.75, 0.4


def rises(time: np.ndarray, wait_s: np.ndarray, least_growth: float = _LEAST_GROWTH) -> bool:
    """Whether a fitted line's slope is both large enough to matter and four standard errors above zero."""
    if len(time) < _LEAST_REQUESTS or np.ptp(time) < 1e-6:
        return False
    (slope, _), covariance = np.polyfit(time - time[0], wait_s, 1, cov=True)
    return bool(slope > max(least_growth, 4 * math.sqrt(covariance[0, 0])))


def keeps_rising(time: np.ndarray, wait_s: np.ndarray) -> bool:
    """Whether the wait rises, and never comes down again as it does after a burst or a pause. `time` is sorted.

    A slow rise counts too, once it is large beside the wait itself. So does a rise for only some of the requests, as
    when one of several replicas is overloaded.
    """
    return _floor_rises(time, wait_s) or _top_rises(time, wait_s)


def _top_rises(time: np.ndarray, wait_s: np.ndarray) -> bool:
    if len(time) < _LEAST_REQUESTS:
        return False
    tops_s = [np.quantile(quarter, 0.9) for quarter in np.array_split(wait_s, 4)]
    return bool((np.diff(tops_s) > _LEAST_GROWTH * np.ptp(time) / 4).all())


def _floor_rises(time: np.ndarray, wait_s: np.ndarray) -> bool:
    if not rises(time, wait_s, least_growth=0.0):
        return False
    quarter = len(time) // 4
    first_floor_s, last_floor_s = wait_s[:quarter].min(), wait_s[-quarter:].min()
    needed_s = min(_LEAST_GROWTH * (time[-quarter] - time[0]), max(first_floor_s / 2, _LEAST_RISE_S))
    return bool(last_floor_s - first_floor_s > needed_s)


def never_settles(served: Requests) -> bool:
    """Whether the queue grew for as long as requests arrived. A single step up is only drift."""
    some = served[np.random.default_rng(0).choice(len(served), min(len(served), _SAMPLED_REQUESTS), replace=False)]
    some = some[~some.stalled]
    some = some[np.argsort(some.due_s)[len(some) // 4 :]]  # the load has to build up first
    due_s = some.due_s
    waits_s = (np.nan_to_num(some.first_s - due_s), some.end_s - due_s)
    halves = np.array_split(np.arange(len(due_s)), 2)
    return any(
        keeps_rising(due_s, wait_s) and all(rises(due_s[half], wait_s[half]) for half in halves) for wait_s in waits_s
    )


def falls_behind(trial: Trial) -> bool:
    """Whether a steady open loop has more work left at its end than at its start, beyond chance.

    The later turns of conversations wait after the lead-out has been cut, so their latencies do not show this.
    """
    ok = trial.served.requests
    left = (~ok.lead & (ok.end_s > trial.end)).sum()
    inherited = (ok.lead & (ok.end_s > trial.start) & (ok.end_s <= trial.end)).sum()
    return bool(left - inherited > 5 * math.sqrt(left + inherited))


def has_a_tail(latency_s: np.ndarray) -> bool:
    p50, p99 = np.quantile(latency_s, [0.5, 0.99])
    return bool(p99 > _QUEUEING * p50)


def why_no_p99(due: np.ndarray, ttft_s: np.ndarray, arrivals_are_random: bool) -> str:
    """Nothing if these requests, in the order of their arrival, can tell the p99 of a lasting load.

    When arrivals bunch up, slow requests come in bursts. The worst bursts are rare, so a short trial reads too low.
    """
    if len(ttft_s) < P99_REQUESTS:
        return f"p99 rests on {len(ttft_s)} requests, and needs {P99_REQUESTS} or more"
    if not (arrivals_are_random and has_a_tail(ttft_s)):
        return ""
    p50, p90 = np.quantile(ttft_s, [0.5, 0.9])
    is_slow, gaps_s = ttft_s >= max(p90, _SLOW * p50), np.diff(due, prepend=due[0])
    bursts = int((np.diff(is_slow.astype(int), prepend=0) > 0).sum())
    is_from_a_queue = bursts < _SINGLE * is_slow.sum() or np.median(gaps_s[is_slow]) < _CLOSE * np.median(gaps_s)
    if bursts >= _BURSTS_NEEDED or not is_from_a_queue:
        return ""
    return f"p99 rests on {bursts} bursts of slow requests, and needs {_BURSTS_NEEDED} or more"


def queue_grows(
    due: np.ndarray, ttft_s: np.ndarray, latency_s: np.ndarray, sizes: list[np.ndarray], rate: float
) -> bool:
    """For a probe, whose load stayed on until its last request had ended. Its SLOs alone would miss a slight overload.

    An engine that batches admits everything and slows down, which only the whole latency shows. Near the limit, a burst
    makes waiting rise too, but the engine then ends requests faster than they arrive on average.
    """
    if not any(
        keeps_rising(due, each) and keeps_rising(due, _at_mean_size(each, sizes)) for each in (ttft_s, latency_s)
    ):
        return False
    *_, earlier, later = np.array_split(due + latency_s, 6)
    took_s = max(np.quantile(later, share) - np.quantile(earlier, share) for share in (0.5, 0.8))
    return bool((len(earlier) + len(later)) / 2 < rate * took_s)


def _at_mean_size(wait_s: np.ndarray, sizes: list[np.ndarray]) -> np.ndarray:
    """Without what the requests' own sizes explain, since a file's rows may grow longer as it goes on."""
    excess = np.column_stack([size - size.mean() for size in sizes])
    return wait_s - excess @ np.linalg.lstsq(excess, wait_s - wait_s.mean(), rcond=None)[0]
