"""Steady load: a closed loop, an open loop, or a trace at its own times."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llm_bench.analysis.slo import Slo
from llm_bench.bench import Bench
from llm_bench.config.options import Count, Counts, Positive, Rates, Whole, each
from llm_bench.errors import UsageError
from llm_bench.load.arrivals import Arrival, arrival_times
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Load, Point, TrialKind, Window
from llm_bench.scenarios.base import ENGINE_HEADLINE, REQUEST_HEADLINE, Scenario, note_reuse, single_turns
from llm_bench.workloads.base import Shape, Workload

_DEFAULT_REQUESTS = 100
_DEFAULT_CONCURRENCY = 8


def at_times(tasks: Iterable[Task], times: Iterable[float | None]) -> Iterator[Task]:
    return (dataclasses.replace(task, due_s=time) for time, task in zip(times, tasks, strict=False))


def warm_up(bench: Bench, shape: Shape, count: int, slots: int) -> None:
    if count:
        tasks = single_turns(bench.tasks(shape, count, warm=True), count)
        bench.trial(Plan(tasks, Load.CLOSED, slots=min(slots, count)), shape, TrialKind.WARMUP, total=count)


class _Source:
    """A workload's tasks, and whether more were asked for than it has."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = tasks
        self.ran_out = False

    def __iter__(self) -> Iterator[Task]:
        yield from self._tasks
        self.ran_out = True


@dataclass
class Serve(Scenario):
    headline_metrics = (
        *ENGINE_HEADLINE, *REQUEST_HEADLINE, "ttft:p99", "steady_output_throughput", "goodput", "slo_attainment",
    )  # fmt: skip
    point_keys = ("concurrency", "rate")

    concurrency: Counts | None = None
    rate: Rates | None = None
    arrival: Arrival = "poisson"
    burstiness: Positive = 1.0
    num_requests: Count | None = None
    duration_s: Positive | None = None
    warmup: Whole = 4
    slo: Slo = field(default_factory=Slo)

    def __post_init__(self) -> None:
        if self.burstiness != 1 and self.arrival != "gamma":
            raise UsageError("scenario.burstiness needs scenario.arrival=gamma")

    def measure(self, bench: Bench) -> None:
        workload = bench.workload
        rates, caps = each(self.rate), each(self.concurrency)  # None stands for no rate, and for no cap
        if not (self.rate or self.concurrency or workload.timed):
            caps = [_DEFAULT_CONCURRENCY]
        if self.rate and workload.timed:
            bench.finding("trace_times_ignored", "info", "scenario.rate replaces the times in the file")
        if workload.size and len(caps) * len(rates) > 1:
            note_reuse(bench)
        for shape in workload.points():
            warm_up(bench, shape, self.warmup, max(cap or _DEFAULT_CONCURRENCY for cap in caps))
            for rate, cap in itertools.product(rates, caps):
                self._measure_point(bench, shape, rate, cap)

    def _measure_point(self, bench: Bench, shape: Shape, rate: float | None, cap: int | None) -> None:
        workload, count = bench.workload, self.num_requests
        if count is None and self.duration_s is None and workload.size is None:
            count = max(_DEFAULT_REQUESTS, 4 * (cap or 0))
        source = _Source(bench.tasks(shape, rate, cap))
        plan = self._plan(itertools.islice(source, count), workload, rate, cap, count)
        window = bench.trial(plan, Point({"rate": rate, "concurrency": cap, **shape}), total=count or workload.size)
        if source.ran_out and (asked := self._unmet(window, count)):
            detail = f"the file gave {len(window.done)} request(s), fewer than the {asked} asked for"
            bench.finding("too_few_rows", "warning", detail)

    def _plan(
        self, tasks: Iterator[Task], workload: Workload, rate: float | None, cap: int | None, count: int | None
    ) -> Plan:
        duration_s = self.duration_s or math.inf
        load, ahead = Load.OPEN, None
        if rate:
            starts_per_s = rate / workload.turns_each  # the rate counts every turn of a conversation
            arrivals = min(count or math.inf, starts_per_s * duration_s, workload.size or math.inf)
            if arrivals == workload.size:
                arrivals += 1  # asking for one more shows that the file ran out
            times = arrival_times(math.ceil(arrivals), starts_per_s, self.arrival, self.burstiness, workload.seed or 0)
            tasks = at_times(tasks, times)
        elif workload.timed:
            tasks = itertools.takewhile(lambda task: (task.due_s or 0) <= duration_s, tasks)
        else:
            load = Load.CLOSED
            if count is None and self.duration_s:  # how many tasks the loop will take is not known
                ahead = max(2048, 8 * (cap or 0))
        return Plan(tasks, load, slots=cap, duration_s=duration_s, max_requests=count, ahead=ahead)

    def _unmet(self, window: Window, count: int | None) -> str:
        """What was asked for, if the trial fell short of it."""
        if count and len(window.done) < count:
            return f"{count} requests"
        last_due_s = max((done.due for done in window.done), default=0) - window.start
        if self.duration_s and last_due_s < 0.9 * self.duration_s:
            return f"{self.duration_s:g} s"
        return ""
