"""The highest arrival rate, or speed of a trace, at which the chosen share of requests meets the SLOs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from llm_bench.analysis.metrics import catalog
from llm_bench.bench import Bench
from llm_bench.config.options import Count, Positive
from llm_bench.errors import RunError
from llm_bench.records import Fact, Point
from llm_bench.records.clock import show_duration
from llm_bench.records.findings import NO_MAX_RATE
from llm_bench.scenarios.loops import pilot, request_length_s, warm_up
from llm_bench.scenarios.rate_probes import RateProber
from llm_bench.scenarios.rate_search import Search, find_bracket
from llm_bench.scenarios.slo_search import SloSearch
from llm_bench.scenarios.trace_probes import TraceProber
from llm_bench.workloads.base import Shape

_PILOT_SLOTS = 4, 64
_MOST_PROBES, _AT_PRECISION = 24, 0.05
_FULL_PROBES = 8  # about what a search costs


@dataclass
class Capacity(SloSearch):
    """Its `rate` is that of the first probe."""

    headline_metrics = ("load_time", "max_rate", "min_missed_rate", "probes", *catalog.UNIT_COSTS)
    brief_metrics = ("max_rate", "min_missed_rate", *catalog.UNIT_COSTS)
    gated_metrics = ("max_rate",)

    precision: Positive = 0.05
    max_probes: Count | None = None

    def measure(self, bench: Bench) -> None:
        for shape in bench.workload.points():
            request_s = request_length_s(bench, shape, warm_up(bench, shape, self.warmup, self.warmup))
            point = Point({"arrival": self.arrival, **shape})
            try:
                found, facts = (self._search_speeds if self.replays else self._search_rates)(bench, shape, request_s)
            except RunError:
                bench.result(point, self._facts(Search(why_not="the launch failed during the search")))
                raise
            bench.result(point, facts)
            if found.bracket is None:
                bench.finding(*NO_MAX_RATE(found.why_not))

    def _search_rates(self, bench: Bench, shape: Shape, request_s: float) -> tuple[Search, list[Fact]]:
        prober = RateProber(self, bench, shape, request_s)
        first_rate = self.rate or 0.7 * pilot(bench, shape, *_PILOT_SLOTS)
        bench.say_how_long(f"The search will take about {show_duration(_FULL_PROBES * prober.seconds_at(first_rate))}.")
        found = find_bracket(prober.passes, first_rate, self.precision, self._most_probes)
        if not found.bracket:
            return found, self._facts(found)
        rate = found.bracket.passed
        return found, [*self._facts(found, prober.doubt_of(rate)), *prober.served_at(rate).facts()]

    def _search_speeds(self, bench: Bench, shape: Shape, request_s: float) -> tuple[Search, list[Fact]]:
        prober = TraceProber(self, bench, request_s)
        found = find_bracket(prober.passes, prober.likely_speed(), self.precision, self._most_probes, "speed", "times")
        if not found.bracket:
            return found, self._facts(found)
        speed = found.bracket.passed
        return found, [*self._facts(found, prober.what_was_replayed(speed)), *prober.served_at(speed).facts()]

    @property
    def _most_probes(self) -> int:
        """Each halving of the bracket takes a probe, and perhaps two more to confirm it."""
        return self.max_probes or _MOST_PROBES + 3 * max(0, math.ceil(math.log2(_AT_PRECISION / self.precision)))

    def _facts(self, found: Search, remark: str = "") -> list[Fact]:
        passed, missed = found.bracket or (None, None)
        highest = catalog.MAX_SPEED if self.replays else catalog.MAX_RATE
        facts = [
            highest.fact(passed, note=found.why_not or remark),
            catalog.BY_NAME[highest.bounded_by].fact(missed, note=found.why_not),
        ]
        return [*facts, catalog.PROBES.fact(len(found.probes))] if found.probes else facts
