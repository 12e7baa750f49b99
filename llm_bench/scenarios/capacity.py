"""The highest arrival rate at which the chosen share of requests meets the SLOs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from llm_bench.analysis import catalog
from llm_bench.analysis.slo import Slo
from llm_bench.bench import Bench
from llm_bench.config.options import Count, Positive, Whole
from llm_bench.errors import RunError, UsageError
from llm_bench.load.arrivals import Arrival, arrival_times
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Done, Load, Point, TrialKind
from llm_bench.scenarios.base import Scenario, note_reuse, single_turns
from llm_bench.scenarios.overload import queue_grows
from llm_bench.scenarios.rate_search import search
from llm_bench.scenarios.serve import at_times, warm_up
from llm_bench.workloads.base import Shape

_ESTIMATE_SLOTS = 32


@dataclass
class _Misses:
    """Counts the requests of a probe that miss an SLO, so that it can stop as soon as it has failed."""

    slo: Slo
    allowed: int
    count: int = 0

    def too_many_with(self, done: Done) -> bool:
        if not self.slo.met_by(done):
            self.count += 1
        return self.count > self.allowed


@dataclass
class Capacity(Scenario):
    headline_metrics = ("load_time", "max_rate", "slo_attainment", "ttft:p99")
    gated_metrics = ("max_rate",)

    slo: Slo = field(default_factory=Slo)
    attainment: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.99
    arrival: Arrival = "constant"
    burstiness: Positive = 1.0
    rate: Positive | None = None  # of the first probe
    duration_s: Positive = 10.0
    num_requests: Count = 100
    precision: Positive = 0.05
    max_probes: Count = 12
    warmup: Whole = 4

    def __post_init__(self) -> None:
        if not self.slo:
            raise UsageError("scenario=capacity needs scenario.slo.ttft, .tpot or .e2e_latency, in seconds")

    def measure(self, bench: Bench) -> None:
        if bench.workload.size:
            note_reuse(bench)
        for shape in bench.workload.points():
            self._find_max_rate(bench, shape)

    def judge(self, bench: Bench) -> None:
        """Failures under overload are what the search looks for, and each has already counted as a miss."""

    def _find_max_rate(self, bench: Bench, shape: Shape) -> None:
        warm_up(bench, shape, self.warmup, self.warmup)
        tried: list[float] = []

        def passes(rate: float) -> bool | None:
            tried.append(rate)
            return self._probe(bench, shape, rate, number=len(tried))

        max_rate, why = search(passes, self.rate or self._estimate(bench, shape), self.precision, self.max_probes)
        facts = [catalog.MAX_RATE.fact(max_rate, note=why), catalog.PROBES.fact(len(tried))]
        bench.result(Point({"arrival": self.arrival, **shape}), facts)
        if max_rate is None:
            bench.finding("no_max_rate", "error", why)

    def _estimate(self, bench: Bench, shape: Shape) -> float:
        """A first guess from a short closed loop, which saves the probes that would climb up to it."""
        count = min(2 * _ESTIMATE_SLOTS, self.num_requests)
        plan = Plan(single_turns(_endless_tasks(bench, shape, "estimate"), count), Load.CLOSED, slots=_ESTIMATE_SLOTS)
        window = bench.trial(plan, shape, TrialKind.WARMUP, total=count)
        served = sum(done.reply.status == "ok" for done in window.done)
        if not served:
            raise RunError(f"every request failed: {window.done[0].reply.error}")
        return 0.8 * served / window.length_s

    def _probe(self, bench: Bench, shape: Shape, rate: float, number: int) -> bool | None:
        """Whether the rate passes. None if every request missed though none had to share the engine."""
        count = max(self.num_requests, math.ceil(rate * self.duration_s))
        misses = _Misses(self.slo, allowed=math.floor((1 - self.attainment) * count + 1e-9))
        turns, seed = bench.workload.turns_each, (bench.workload.seed or 0) + number
        times = arrival_times(math.ceil(count / turns), rate / turns, self.arrival, self.burstiness, seed)
        plan = Plan(at_times(_endless_tasks(bench, shape, number), times), Load.OPEN, give_up=misses.too_many_with)
        point = Point({"probe": number, "rate": float(f"{rate:.4g}"), "arrival": self.arrival, **shape})
        with bench.checked_trial(plan, point, total=count) as trial:
            if trial.window.stopped:
                failure = "too many requests missed an SLO"
            elif queue_grows(trial.window.requests):
                failure = "the queue grew"
            else:
                failure = ""
            trial.facts.append(catalog.PROBE_PASSED.fact(0 if failure else 1, note=failure))
        done = trial.window.done
        if len(done) > 1 and misses.count == len(done) and _none_overlap(done):
            return None
        return not failure


def _endless_tasks(bench: Bench, shape: Shape, *key: object) -> Iterator[Task]:
    for lap in itertools.count():
        if lap:
            bench.finding("too_few_rows", "warning", "a probe needs more rows than the file has, and repeats them")
        yield from bench.tasks(shape, *key, lap)


def _none_overlap(requests: list[Done]) -> bool:
    in_order = sorted(requests, key=lambda done: done.due)
    return all(earlier.end <= later.due for earlier, later in itertools.pairwise(in_order))
