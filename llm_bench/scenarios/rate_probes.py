"""Tries a lasting load at one rate against the SLOs, for as long as that takes to tell."""

from __future__ import annotations

import itertools
import math

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.queueing import queue_grows
from llm_bench.analysis.metrics.slo import Slo
from llm_bench.bench import Bench
from llm_bench.load.arrivals import Arrival, gaps, typical_gaps
from llm_bench.load.lead import Lead, arrivals_to_lead
from llm_bench.load.plan import Attempt, Plan
from llm_bench.records import Done, Load, Point
from llm_bench.scenarios.loops import (
    LATENCIES_TO_LAST,
    TIME_LIMIT_S,
    Timings,
    at_times,
    warm_up,
)
from llm_bench.scenarios.slo_search import Served, SloSearch
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.synthetic import Synthetic

# How many misses a probe at the limit should expect. Its arrivals are chosen to be typical, but its lengths cannot be.
_MISSES_FOR_ARRIVALS, _MISSES_FOR_LENGTHS = 10, 40
_SHARE_OF_MISSES_FOR_LENGTHS = 0.5  # on known queues, this centres max_rate about 5% under the true limit
_MISSES_TO_END_EARLY = 2.5  # that it would have had by then, if it has had none
_FAR_BELOW = 1.3  # nearer to a rate that missed, a short calm between two bursts says little
_ALONE_TO_TELL = 3


class _Watch:
    """Sees the requests of a probe as they finish, so that it can stop as soon as too many have missed an SLO."""

    def __init__(self, slo: Slo, allowed: int) -> None:
        self._slo, self._allowed = slo, allowed
        self.timings = Timings()
        self.misses = 0
        self._leads = self._lead_misses = 0
        self._lives: list[tuple[float, float]] | None = []  # until a request meets the SLOs

    def has_failed_with(self, done: Done) -> bool:
        if done.stalled:
            return False
        self.timings.add(done)
        has_missed = not self._slo.met_by(done)
        if has_missed and self._lives is not None:
            self._lives.append((done.due, done.end))
        else:
            self._lives = None
        if done.is_lead:  # a lead-in can be long, and only a plain overload ends it
            self._leads, self._lead_misses = self._leads + 1, self._lead_misses + has_missed
            return self._lead_misses > max(self._allowed, _ALONE_TO_TELL, self._leads / 2)
        self.misses += has_missed
        return self.misses > self._allowed

    @property
    def misses_even_alone(self) -> bool:
        """Whether every request has missed, though several had the engine to themselves."""
        due, end = np.array(sorted(self._lives or [(0.0, 0.0)])).T
        is_apart = np.maximum.accumulate(end)[:-1] <= due[1:]
        return bool((np.append(True, is_apart)[:-1] & is_apart).sum() >= _ALONE_TO_TELL)


class RateProber:
    """Runs the probes of one search, each for as long as it needs."""

    def __init__(self, keys: SloSearch, bench: Bench, shape: Shape, request_s: float) -> None:
        self._keys, self._bench, self._shape = keys, bench, shape
        self._turns_each = bench.workload.outline.turns_each
        self._request_s = self._latency_s = request_s  # alone, and under the load that last passed
        self._for_a_miss = 1 / ((1 - keys.attainment) or 0.01)  # the requests among which one may miss
        self._for_arrivals = self._for_a_miss * (1 if keys.arrival == "constant" else _MISSES_FOR_ARRIVALS)
        self._for_lengths = self._for_arrivals
        if _lengths_vary(bench.workload):
            self._for_lengths = self._for_a_miss * _MISSES_FOR_LENGTHS
        self._depth = 0.0  # the requests that waited at the worst, under the load that last passed
        self._rates: list[float] = []
        self._lowest_miss = math.inf
        self._attempt = Attempt()
        self._was_stopped = False
        self._replicas: int | None = None
        self._sizes = np.empty((2, 0))  # the input and output tokens of the requests that last passed

    def passes_with(self, replicas: int) -> bool | None:
        """Whether one of so many replicas can take its turns of `scenario.rate`."""
        assert self._keys.rate
        self._replicas = replicas
        return self.passes(self._keys.rate / replicas, is_final=True)

    def served_at(self, rate: float) -> Served:
        prompt, output = self._sizes.mean(axis=1)
        return Served(rate, rate * prompt, rate * output)

    def _requests_at(self, rate: float) -> int:
        """Enough for a slight overload to build up a queue, and for the rare misses to happen."""
        keys, limit_s = self._keys, self._keys.time_limit_s or TIME_LIMIT_S
        wanted = max(min(self._for_lengths, rate * limit_s), self._for_arrivals)
        if keys.arrival != "constant":  # a queue takes about the square of its depth in requests to come and go
            wanted = max(wanted, min(4 * self._depth**2, max(_MISSES_FOR_LENGTHS * self._for_a_miss, rate * limit_s)))
        wanted = keys.num_requests or min(wanted, rate * (keys.time_limit_s or math.inf))
        lasting_s = max(LATENCIES_TO_LAST * self._request_s, min(LATENCIES_TO_LAST * self._latency_s, limit_s))
        return math.ceil(max(wanted, self._for_a_miss, rate * max(keys.duration_s, lasting_s)) - 1e-6)

    def _misses_allowed(self, requests: int) -> int:
        """A probe meets too few of the worst runs of long requests, more so if time cuts it short. Hence a margin."""
        margin = 1.0 if self._keys.num_requests else min(1.0, math.sqrt(requests / self._for_lengths))
        if self._for_lengths > self._for_arrivals and not self._keys.num_requests:
            margin = min(0.75 * margin, _SHARE_OF_MISSES_FOR_LENGTHS)
        return math.floor((1 - self._keys.attainment) * requests * margin + 1e-9)

    def doubt_of(self, rate: float) -> str:
        if (requests := self._requests_at(rate)) >= self._for_arrivals - 1:
            return ""
        return f"it may be too high, since the probes were cut to {requests:,} of {self._for_arrivals:,.0f} requests"

    def seconds_at(self, rate: float) -> float:
        task_s = self._bench.workload.outline.task_s(self._request_s)
        return 1.1 * self._requests_at(rate) / rate + 2 * task_s

    def passes(self, rate: float, is_final: bool = False) -> bool | None:
        """None if every request missed, even those that did not have to share the engine."""
        may_end_early = not is_final and rate not in self._rates and _FAR_BELOW * rate < self._lowest_miss
        may_end_early &= isinstance(self._bench.workload, Synthetic)  # a part of a file's sample may be lighter
        self._rates.append(rate)
        self._attempt = self._attempt._replace(number=0)
        while True:
            if self._was_stopped:  # a server may still be working on the requests that were cancelled
                warm_up(self._bench, self._shape, 1, 1, len(self._rates), self._attempt.number)
            failure, watch, following = self._probe(rate, may_end_early)
            if following is None:
                self._lowest_miss = min(self._lowest_miss, rate if failure else math.inf)
                return None if failure and watch.misses_even_alone else not failure
            self._attempt = following

    def _probe(self, rate: float, may_end_early: bool) -> tuple[str, _Watch, Attempt | None]:
        """Why it missed, what it saw, and the attempt that takes its place if it is void."""
        keys, attempt, requests = self._keys, self._attempt, self._requests_at(rate)
        watch = _Watch(keys.slo, self._misses_allowed(requests))
        plan = self._plan(rate, requests, watch, may_end_early)
        labels = {"probe": len(self._rates), **({"replicas": self._replicas} if self._replicas else {})}
        point = Point({**labels, "rate": float(f"{rate:.4g}"), "arrival": keys.arrival, **self._shape})
        with self._bench.checked_trial(plan, point, total=requests) as trial:
            window, (due, ttft_s, latency_s, *sizes) = trial.window, watch.timings.columns()
            self._was_stopped = window.stopped
            failure = "too many requests missed an SLO" if window.stopped else ""
            failure = failure or ("the queue grew" if queue_grows(due, ttft_s, latency_s, sizes, rate) else "")
            if not failure and len(latency_s):
                self._latency_s, self._sizes = float(np.median(latency_s)), np.array(sizes)
                self._depth = rate * float(np.quantile(ttft_s, keys.attainment) - ttft_s.min())
            following = self._bench.attempt_after(attempt, window)
            if not following and (window.pauses or (not failure and self._requests_at(rate) > 1.25 * requests)):
                following = attempt._replace(number=attempt.number + 1)
            trial.is_void = following is not None
            trial.facts.append(catalog.PROBE_PASSED.fact(0 if failure else 1, note=failure))
            trial.remark = f"missed, since {failure}" if failure else "passed"
        return failure, watch, following

    def _arrivals(self) -> tuple[Arrival, float]:
        """In round robin a replica gets every Nth arrival, and N gamma gaps add up to one of N times the shape."""
        keys = self._keys
        if keys.arrival == "constant":
            return "constant", 1.0
        shape = (keys.burstiness if keys.arrival == "gamma" else 1.0) * (self._replicas or 1)
        return "gamma", shape

    def _plan(self, rate: float, requests: int, watch: _Watch, may_end_early: bool) -> Plan:
        keys, bench, number = self._keys, self._bench, len(self._rates)
        count, key = math.ceil(requests / self._turns_each), (number, self._attempt.number)
        process = rate / self._turns_each, *self._arrivals()
        tasks = bench.sample(self._shape, *key, count=count, draw=number)
        own_gaps = typical_gaps(count, *process, bench.arrival_seed(number), min(keys.attainment, 1 - 1 / requests))
        others = bench.sample(self._shape, *key, "lead", count=count, draw=-number, again=True)
        blocks = (gaps(count, *process, bench.arrival_seed(number, block, 1)) for block in itertools.count())
        others = at_times(others, itertools.chain.from_iterable(blocks))
        early = max(count / 4, _MISSES_TO_END_EARLY * self._for_a_miss / self._turns_each)
        early_s = max(keys.duration_s, LATENCIES_TO_LAST * self._latency_s)

        def is_plainly_easy(sent: int, lasted_s: float) -> bool:
            """Such a rate is tried again in full before it can be the answer."""
            return may_end_early and sent >= early and lasted_s >= early_s and not watch.misses

        return Plan(
            at_times(tasks, own_gaps),
            Load.OPEN,
            give_up=watch.has_failed_with,
            keeps_done=False,
            expected_s=requests / rate,
            pace=self._attempt.pace and self._attempt.pace._replace(tasks=count),
            lead=Lead(others, arrivals_to_lead(count), is_plainly_easy),
        )


def _lengths_vary(workload: Workload) -> bool:
    is_fixed = isinstance(workload, Synthetic) and not (workload.input_spread or workload.output_spread)
    return not is_fixed
