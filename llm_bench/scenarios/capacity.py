"""The highest arrival rate at which the chosen share of requests meets the SLOs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
import numpy as np

from llm_bench.analysis.slo import Slo
from llm_bench.bench import Bench
from llm_bench.config.options import Count, Positive, Whole
from llm_bench.errors import RunError, UsageError
from llm_bench.load.arrivals import Arrival, arrival_times
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Done, Fact, Window, now
from llm_bench.scenarios.base import Scenario, note_reuse, single_turns
from llm_bench.scenarios.serve import at_times, warm_up
from llm_bench.workloads.base import Shape

# Arrivals x% above what the engine serves make the wait grow by x% of the time that passes.
_GROWTH = 0.025
_ESTIMATE_SLOTS = 32


def search(
    passes: Callable[[float], bool | None], rate: float, precision: float, probes: int
) -> tuple[float | None, str]:
    """The highest rate that passed twice, with a miss within `precision` above it; or None, and why.

    `passes` gives None when requests miss even with the engine to themselves, so that no lower rate can help.
    """
    passed: list[float] = []
    missed = math.inf
    for _ in range(probes):
        if (outcome := passes(rate)) is None and not passed:
            return None, "no rate met the SLOs: a request misses them even when it is alone"
        if outcome:
            passed.append(rate)
        else:
            retreat = rate in passed  # a confirmation failed, so the answer is just below
            missed, passed = rate, [lower for lower in passed if lower < rate]
            if retreat and max(passed, default=0) * (1 + precision) < missed:
                rate = missed / (1 + precision * 0.99)
                continue
        best = max(passed, default=0.0)
        if best * (1 + precision) >= missed:
            if passed.count(best) > 1:
                return best, ""
            rate = best
        else:
            rate = 2 * best if missed == math.inf else math.sqrt(best * missed) if best else missed / 2
    if not passed:
        return None, f"no rate met the SLOs, down to {missed:.3g} requests/s"
    above = "" if missed == math.inf else f" and {missed:.3g} missed"
    return (
        None,
        f"not settled in {probes} probes: {max(passed):.3g} requests/s passed{above}. Raise scenario.max_probes.",
    )


def queue_grows(requests: list[Done]) -> bool:
    """Whether waiting rose steadily once the load had built up. SLOs alone miss an overload in a short probe."""
    served = sorted((done for done in requests if done.first is not None), key=lambda done: done.due)
    served = served[len(served) // 4 :]
    last_due = served[-1].due if served else 0.0
    first_token = [(done.due, (done.first or 0) - done.due) for done in served]
    # A batching engine admits everything and slows down. Requests that end after the last arrival had it easier.
    longest_s = max((done.end - done.due for done in served), default=0.0)
    whole = [(done.due, done.end - done.due) for done in served if done.due + longest_s <= last_due]
    for pairs in (first_token, whole):
        if len(pairs) >= 8:
            due, wait_s = np.array(pairs).T
            (slope, _), covariance = np.polyfit(due - due[0], wait_s, 1, cov=True)
            if slope > max(_GROWTH, 4 * math.sqrt(covariance[0, 0])):
                return True
    return False


@dataclass
class Capacity(Scenario):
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
            self._find(bench, shape)

    def _find(self, bench: Bench, shape: Shape) -> None:
        warm_up(bench, shape, self.warmup, self.warmup)
        numbers = itertools.count(1)
        first = self.rate or self._estimate(bench, shape)
        rate, why = search(
            lambda r: self._probe(bench, shape, r, next(numbers)), first, self.precision, self.max_probes
        )
        facts = [Fact("max_rate", "requests/s", rate, note=why), Fact("probes", "count", next(numbers) - 1)]
        bench.files.add_trial("result", {"arrival": self.arrival, **shape}, Window(now(), now()), facts)
        if rate is None:
            bench.finding("no_max_rate", "error", why)

    def _tasks(self, bench: Bench, shape: Shape, *key: object) -> Iterator[Task]:
        for lap in itertools.count():
            if lap:
                bench.finding("too_few_rows", "warning", "a probe needs more rows than the file has, and repeats them")
            yield from bench.tasks(shape, *key, lap)

    def _estimate(self, bench: Bench, shape: Shape) -> float:
        """A first guess from a short closed loop, which saves the probes that would climb up to it."""
        count = min(2 * _ESTIMATE_SLOTS, self.num_requests)
        plan = Plan(single_turns(self._tasks(bench, shape, "estimate"), count), "closed", slots=_ESTIMATE_SLOTS)
        window = bench.trial(plan, shape, "warmup", total=count)
        served = sum(done.reply.status == "ok" for done in window.done)
        if not served:
            raise RunError(f"every request failed: {window.done[0].reply.error}")
        return 0.8 * served / (window.end - window.start)

    def _probe(self, bench: Bench, shape: Shape, rate: float, number: int) -> bool | None:
        count = max(self.num_requests, math.ceil(rate * self.duration_s))
        allowed, misses, passed = math.floor((1 - self.attainment) * count + 1e-9), 0, False

        def hopeless(done: Done) -> bool:
            nonlocal misses
            misses += not self.slo.met_by(done)
            return misses > allowed

        def conclude(window: Window) -> list[Fact]:
            nonlocal passed
            grows = not window.stopped and queue_grows(window.requests)
            passed = not (window.stopped or grows)
            why = "the queue grew" if grows else "too many requests missed an SLO" if window.stopped else ""
            return [Fact("probe_passed", "count", int(passed), note=why)]

        turns, seed = bench.workload.turns_each, (bench.workload.seed or 0) + number
        times = arrival_times(math.ceil(count / turns), rate / turns, self.arrival, self.burstiness, seed)
        plan = Plan(at_times(self._tasks(bench, shape, number), times), "open", give_up=hopeless)
        point = {"probe": number, "rate": float(f"{rate:.4g}"), "arrival": self.arrival, **shape}
        done = sorted(bench.trial(plan, point, conclude=conclude, total=count).done, key=lambda each: each.due)
        alone = all(first.end <= second.due for first, second in itertools.pairwise(done))
        return None if alone and misses == len(done) > 1 else passed

    def judge(self, bench: Bench) -> None:
        """Failures under overload are what the search looks for, and each has already counted as a miss."""
