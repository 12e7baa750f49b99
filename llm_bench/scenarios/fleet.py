"""The fewest replicas that serve a trace or a rate within the SLOs, from one engine that gets one replica's share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from llm_bench.analysis.metrics import catalog
from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.errors import UsageError
from llm_bench.records import Fact, Point
from llm_bench.records.findings import NO_FLEET
from llm_bench.scenarios.loops import pilot, request_length_s, warm_up
from llm_bench.scenarios.rate_probes import RateProber
from llm_bench.scenarios.slo_search import PILOT_SLOTS, SloSearch
from llm_bench.scenarios.trace_probes import TraceProber
from llm_bench.workloads.base import Shape

_MOST_REPLICAS = 10_000
_LIKELY_LOAD = 0.7


@dataclass
class Fleet(SloSearch):
    """Its `rate` is that of the whole fleet."""

    headline_metrics = ("replicas_needed", "cost_per_month", *catalog.UNIT_COSTS, "request_throughput", "probes")
    brief_metrics = ("replicas_needed", "cost_per_month", *catalog.UNIT_COSTS)
    gated_metrics = ("replicas_needed",)

    def prepare(self, bench: Bench) -> Needs:
        if not (self.replays or self.rate):
            raise UsageError(
                "scenario=fleet needs scenario.rate, or a workload file with times and no scenario.arrival"
            )
        return super().prepare(bench)

    def measure(self, bench: Bench) -> None:
        if (replicas := bench.settings.get("replicas") or 1) > 1:
            raise UsageError(f"scenario=fleet measures one replica, and this backend has {replicas}")
        for shape in bench.workload.points():
            request_s = request_length_s(bench, shape, warm_up(bench, shape, self.warmup, self.warmup))
            facts = self._for_a_trace(bench, request_s) if self.replays else self._for_a_rate(bench, shape, request_s)
            bench.result(Point({"arrival": self.arrival, **shape}), facts)
            if facts[0].value is None:
                bench.finding(*NO_FLEET(facts[0].note))

    def _for_a_trace(self, bench: Bench, request_s: float) -> list[Fact]:
        prober = TraceProber(self, bench, request_s)
        needed, probes = fewest(prober.passes_with, prober.likely_replicas())
        if needed is None:
            return _no_answer(probes)
        note = prober.what_was_replayed(prober.speed, needed)
        return [*_answer(needed, probes, note), *prober.served_at(prober.speed).facts()]

    def _for_a_rate(self, bench: Bench, shape: Shape, request_s: float) -> list[Fact]:
        assert self.rate
        prober = RateProber(self, bench, shape, request_s)
        each_takes = _LIKELY_LOAD * pilot(bench, shape, *PILOT_SLOTS, enough=self.rate / _LIKELY_LOAD)
        needed, probes = fewest(prober.passes_with, math.ceil(self.rate / each_takes))
        if needed is None:
            return _no_answer(probes)
        return [*_answer(needed, probes, prober.doubt_of(self.rate / needed)), *prober.served_at(self.rate).facts()]


def fewest(passes: Callable[[int], bool | None], likely: int) -> tuple[int | None, int]:
    """The count that passed where one fewer missed, and the probes that it took.

    `passes` gives None when requests miss even with a replica to themselves, so that no count can help.
    """
    missed, passed, probes = 0, None, 0
    count = max(1, min(likely, _MOST_REPLICAS))
    while passed is None or passed > missed + 1:
        outcome, probes = passes(count), probes + 1
        if not outcome and passed is None and (outcome is None or count == _MOST_REPLICAS):
            return None, probes
        missed, passed = (missed, count) if outcome else (count, passed)
        count = (missed + passed + 1) // 2 if passed else min(2 * count, _MOST_REPLICAS)
    return passed, probes


def _answer(needed: int, probes: int, note: str) -> list[Fact]:
    return [catalog.REPLICAS_NEEDED.fact(needed, note=note), catalog.PROBES.fact(probes)]


def _no_answer(probes: int) -> list[Fact]:
    why = "no number of replicas meets the SLOs: too many requests miss them even when each has a replica to itself"
    return [catalog.REPLICAS_NEEDED.fact(None, note=why), catalog.PROBES.fact(probes)]
