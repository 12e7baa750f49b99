"""The highest arrival rate at which the chosen share of requests meets the SLOs."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.slo import Slo
from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import Duration, Processes, Rate, Total, Warmups
from llm_bench.config.options import Count, Positive
from llm_bench.errors import RunError, UsageError
from llm_bench.load.arrivals import Arrival, arrivals
from llm_bench.load.backlog import Pace, Task
from llm_bench.load.plan import Plan
from llm_bench.load.tally import Sample
from llm_bench.records import Done, Fact, Finding, Load, Point, TrialKind, unused_key
from llm_bench.scenarios.base import Scenario, needs_clients, note_reuse, single_turns
from llm_bench.scenarios.overload import Timing, queue_grows
from llm_bench.scenarios.rate_search import Search, find_bracket
from llm_bench.scenarios.serve import at_times, warm_up
from llm_bench.workloads.base import Shape

_ESTIMATE_SLOTS = 32
_MOST_PROBES, _AT_PRECISION = 16, 0.05
_LATENCIES_IN_A_PROBE = 20  # in that time, an overload of 5% doubles a request's latency
_SAMPLED_REQUESTS = 10_000


class _Watch:
    """Sees the requests of a probe as they finish, so that it can stop as soon as too many have missed an SLO."""

    def __init__(self, slo: Slo, allowed: int) -> None:
        self._slo, self._allowed = slo, allowed
        self.misses = 0
        self.timings = Sample[Timing](_SAMPLED_REQUESTS)

    def has_failed_with(self, done: Done) -> bool:
        self.timings.add(Timing(done.due, done.first, done.end))
        self.misses += not self._slo.met_by(done)
        return self.misses > self._allowed


class _Probe(NamedTuple):
    requests: int
    lasted_s: float
    latency_s: float  # the median
    was_stopped: bool
    was_prebuilt: bool
    was_starved: bool
    is_void: bool


@dataclass
class Capacity(Scenario):
    headline_metrics = ("load_time", "max_rate", "min_missed_rate", "probes")
    brief_metrics = ("max_rate", "min_missed_rate")
    gated_metrics = ("max_rate",)

    slo: Slo = field(default_factory=Slo)
    attainment: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.99
    arrival: Arrival = "constant"
    burstiness: Positive = 1.0
    rate: Rate | None = None  # of the first probe
    duration_s: Duration = 10.0
    num_requests: Total = 100
    precision: Positive = 0.05
    max_probes: Count | None = None
    warmup: Warmups = 4
    clients: Processes = 1

    def __post_init__(self) -> None:
        if not self.slo:
            raise UsageError("scenario=capacity needs scenario.slo.ttft, .tpot or .e2e_latency, in seconds")

    def unused_keys(self) -> Iterator[Finding]:
        if self.burstiness != 1 and self.arrival != "gamma":
            yield unused_key("scenario.burstiness", "scenario.arrival is not gamma")
        if self.max_failure_rate:
            yield unused_key("scenario.max_failure_rate", "the search counts a failed request as a miss")

    def prepare(self, bench: Bench) -> Needs:
        bench.workload.check_waits(last_due_s=None)
        return needs_clients(bench, self.clients)

    def measure(self, bench: Bench) -> None:
        if bench.workload.size:
            note_reuse(bench)
        for shape in bench.workload.points():
            self._find_max_rate(bench, shape)

    def judge(self, bench: Bench) -> None:
        """Failures under overload are what the search looks for, and each has already counted as a miss."""

    def _find_max_rate(self, bench: Bench, shape: Shape) -> None:
        warm_up(bench, shape, self.warmup, self.warmup)
        probes: list[_Probe] = []

        def passes(rate: float) -> bool | None:
            if probes and probes[-1].was_stopped:  # a server may still be working on the requests that were cancelled
                warm_up(bench, shape, count=1, slots=1)
            number, prebuilds = len(probes) + 1, bool(probes and probes[-1].was_prebuilt)
            for attempt in itertools.count():
                outcome, probe = self._probe(bench, shape, rate, number, attempt, prebuilds)
                if not probe.is_void:
                    break
                prebuilds |= probe.was_starved
                warm_up(bench, shape, count=1, slots=1)
            probes.append(probe)
            return outcome

        point = Point({"arrival": self.arrival, **shape})
        try:
            first_rate = self.rate or self._estimate(bench, shape)
            found = find_bracket(passes, first_rate, self.precision, self.max_probes or self._usual_max_probes)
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
        self._check_length(bench, probes[last_at_answer])

    @property
    def _usual_max_probes(self) -> int:
        """Each halving of the bracket takes a probe, and perhaps a second to confirm it."""
        return _MOST_PROBES + 2 * max(0, math.ceil(math.log2(_AT_PRECISION / self.precision)))

    def _check_length(self, bench: Bench, probe: _Probe) -> None:
        """A short probe ends before a slight overload has built up a queue, or before a rare miss has happened."""
        lasted_s, needed_s = probe.lasted_s, _LATENCIES_IN_A_PROBE * probe.latency_s
        needed_requests = math.ceil(1 / (1 - self.attainment) - 1e-9) if self.attainment < 1 else 0
        remedies = []
        if lasted_s < needed_s:
            remedies.append(f"scenario.duration_s={math.ceil(needed_s)}")
        if probe.requests < needed_requests:
            remedies.append(f"scenario.num_requests={needed_requests}")
        if remedies:
            detail = (
                f"probes of {probe.requests} requests in {lasted_s:.3g} s are too short to show a slight overload, so "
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

    def _probe(
        self, bench: Bench, shape: Shape, rate: float, number: int, attempt: int, prebuilds: bool
    ) -> tuple[bool | None, _Probe]:
        """Whether the rate passes. None if every request missed though none had to share the engine.

        A probe says nothing of the engine if it was suspended, or if its prompts were not built in time.
        """
        count = max(self.num_requests, math.ceil(rate * self.duration_s))
        watch = _Watch(self.slo, allowed=math.floor((1 - self.attainment) * count + 1e-9))
        turns, seed = bench.workload.turns_each, bench.arrival_seed(number)
        times = arrivals(math.ceil(count / turns), rate / turns, self.arrival, self.burstiness, seed)
        plan = Plan(
            at_times(_endless_tasks(bench, shape, number, attempt), times),
            Load.OPEN,
            give_up=watch.has_failed_with,
            keeps_done=False,
            expected_s=count / rate,
            pace=Pace(math.inf, math.inf) if prebuilds else None,
        )
        point = Point({"probe": number, "rate": float(f"{rate:.4g}"), "arrival": self.arrival, **shape})
        with bench.checked_trial(plan, point, total=count) as trial:
            trial.is_void = bool(trial.window.pauses) or trial.window.was_starved
            if trial.window.stopped:
                failure = "too many requests missed an SLO"
            elif queue_grows(watch.timings.items):
                failure = "the queue grew"
            else:
                failure = ""
            trial.facts.append(catalog.PROBE_PASSED.fact(0 if failure else 1, note=failure))
            trial.remark = f"missed, since {failure}" if failure else "passed"
        window, timings = trial.window, watch.timings
        latency_s = statistics.median(timing.end - timing.due for timing in timings.items)
        probe = _Probe(
            window.finished, window.length_s, latency_s, window.stopped, prebuilds, window.was_starved, trial.is_void
        )
        all_missed = watch.misses == window.finished > 1
        if all_missed and timings.is_whole and _none_overlap(timings.items):
            return None, probe
        return not failure, probe


def _facts(found: Search) -> list[Fact]:
    passed, missed = found.bracket or (None, None)
    facts = [
        catalog.MAX_RATE.fact(passed, note=found.why_not),
        catalog.MIN_MISSED_RATE.fact(missed, note=found.why_not),
    ]
    return [*facts, catalog.PROBES.fact(len(found.probes))] if found.probes else facts


def _endless_tasks(bench: Bench, shape: Shape, probe: int, attempt: int = 0) -> Iterator[Task]:
    for lap in itertools.count():
        if lap:
            bench.finding("too_few_rows", "warning", "a probe needs more rows than the file has, and repeats them")
        key = (probe, lap, attempt) if attempt else (probe, lap)  # a server remembers the prompts of a void probe
        yield from bench.tasks(shape, *key, draw=probe)


def _none_overlap(requests: list[Timing]) -> bool:
    in_order = sorted(requests, key=lambda done: done.due)
    return all(earlier.end <= later.due for earlier, later in itertools.pairwise(in_order))
