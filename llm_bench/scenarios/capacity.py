"""The highest arrival rate at which the chosen share of requests meets the SLOs."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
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
from llm_bench.records import Done, Fact, Finding, Load, Point, TrialKind, Window, unused_key
from llm_bench.scenarios.base import Scenario, note_reuse, single_turns
from llm_bench.scenarios.overload import queue_grows
from llm_bench.scenarios.rate_search import Search, find_bracket
from llm_bench.scenarios.serve import at_times, warm_up
from llm_bench.workloads.base import Shape

_ESTIMATE_SLOTS = 32
_MOST_PROBES = 16
_LATENCIES_IN_A_PROBE = 20  # in that time, an overload of 5% doubles a request's latency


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
    headline_metrics = ("load_time", "max_rate", "min_missed_rate", "probe_passed", "slo_attainment", "ttft:p99")
    gated_metrics = ("max_rate",)

    slo: Slo = field(default_factory=Slo)
    attainment: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.99
    arrival: Arrival = "constant"
    burstiness: Positive = 1.0
    rate: Positive | None = None  # of the first probe
    duration_s: Positive = 10.0
    num_requests: Count = 100
    precision: Positive = 0.05
    max_probes: Count | None = None
    warmup: Whole = 4

    def __post_init__(self) -> None:
        if not self.slo:
            raise UsageError("scenario=capacity needs scenario.slo.ttft, .tpot or .e2e_latency, in seconds")

    def unused_keys(self) -> Iterator[Finding]:
        if self.burstiness != 1 and self.arrival != "gamma":
            yield unused_key("scenario.burstiness", "scenario.arrival is not gamma")
        if self.max_failure_rate:
            yield unused_key("scenario.max_failure_rate", "the search counts a failed request as a miss")

    def measure(self, bench: Bench) -> None:
        if bench.workload.size:
            note_reuse(bench)
        for shape in bench.workload.points():
            self._find_max_rate(bench, shape)

    def judge(self, bench: Bench) -> None:
        """Failures under overload are what the search looks for, and each has already counted as a miss."""

    def _find_max_rate(self, bench: Bench, shape: Shape) -> None:
        warm_up(bench, shape, self.warmup, self.warmup)
        windows: list[Window] = []

        def passes(rate: float) -> bool | None:
            if windows and windows[-1].stopped:  # a server may still be working on the requests that were cancelled
                warm_up(bench, shape, count=1, slots=1)
            outcome, window = self._probe(bench, shape, rate, number=len(windows) + 1)
            windows.append(window)
            return outcome

        point = Point({"arrival": self.arrival, **shape})
        try:
            first_rate = self.rate or self._estimate(bench, shape)
            found = find_bracket(passes, first_rate, self.precision, self.max_probes or _MOST_PROBES)
        except RunError:
            bench.result(point, _facts(Search(why_not="the launch failed during the search")))
            raise
        bench.result(point, _facts(found))
        if found.bracket is None:
            bench.finding("no_max_rate", "error", found.why_not)
            return
        for rate in found.contradicted:
            detail = f"at {rate:.3g} requests/s one probe passed and another missed, as if the engine had paused"
            bench.finding("probes_disagree", "info", detail)
        last_at_answer = max(place for place, probe in enumerate(found.probes) if probe == (found.bracket.passed, True))
        self._check_length(bench, windows[last_at_answer].requests)

    def _check_length(self, bench: Bench, requests: list[Done]) -> None:
        """A short probe ends before a slight overload has built up a queue, or before a rare miss has happened."""
        lasted_s = max(done.end for done in requests) - min(done.due for done in requests)
        needed_s = _LATENCIES_IN_A_PROBE * statistics.median(done.end - done.due for done in requests)
        needed_requests = math.ceil(1 / (1 - self.attainment) - 1e-9) if self.attainment < 1 else 0
        remedies = []
        if lasted_s < needed_s:
            remedies.append(f"scenario.duration_s={math.ceil(needed_s)}")
        if len(requests) < needed_requests:
            remedies.append(f"scenario.num_requests={needed_requests}")
        if remedies:
            detail = (
                f"probes of {len(requests)} requests in {lasted_s:.3g} s are too short to show a slight overload, so "
                f"max_rate may be too high. Set {' and '.join(remedies)} or more."
            )
            bench.finding("short_probes", "warning", detail)

    def _estimate(self, bench: Bench, shape: Shape) -> float:
        """A first guess from a short closed loop, which saves the probes that would climb up to it."""
        count = min(2 * _ESTIMATE_SLOTS, self.num_requests)
        plan = Plan(single_turns(_endless_tasks(bench, shape, probe=0), count), Load.CLOSED, slots=_ESTIMATE_SLOTS)
        window = bench.trial(plan, shape, TrialKind.WARMUP, total=count)
        served = sum(done.reply.status == "ok" for done in window.done)
        if not served:
            raise RunError(f"every request failed: {window.done[0].reply.error}")
        return 0.8 * served / window.length_s

    def _probe(self, bench: Bench, shape: Shape, rate: float, number: int) -> tuple[bool | None, Window]:
        """Whether the rate passes. None if every request missed though none had to share the engine."""
        count = max(self.num_requests, math.ceil(rate * self.duration_s))
        misses = _Misses(self.slo, allowed=math.floor((1 - self.attainment) * count + 1e-9))
        turns, seed = bench.workload.turns_each, bench.arrival_seed(number)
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
            return None, trial.window
        return not failure, trial.window


def search(
    passes: Callable[[float], bool | None], rate: float, precision: float, probes: int
) -> tuple[float | None, str]:
    """The highest rate that passes, or None and why. It is `find_bracket` as the first release offered it."""
    found = find_bracket(passes, rate, precision, probes)
    return found.bracket.passed if found.bracket else None, found.why_not


def _facts(found: Search) -> list[Fact]:
    passed, missed = found.bracket or (None, None)
    facts = [
        catalog.MAX_RATE.fact(passed, note=found.why_not),
        catalog.MIN_MISSED_RATE.fact(missed, note=found.why_not),
    ]
    return [*facts, catalog.PROBES.fact(len(found.probes))] if found.probes else facts


def _endless_tasks(bench: Bench, shape: Shape, probe: int) -> Iterator[Task]:
    for lap in itertools.count():
        if lap:
            bench.finding("too_few_rows", "warning", "a probe needs more rows than the file has, and repeats them")
        yield from bench.tasks(shape, probe, lap, draw=probe)


def _none_overlap(requests: list[Done]) -> bool:
    in_order = sorted(requests, key=lambda done: done.due)
    return all(earlier.end <= later.due for earlier, later in itertools.pairwise(in_order))
