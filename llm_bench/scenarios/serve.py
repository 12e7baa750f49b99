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
from llm_bench.scenarios.base import Scenario, note_reuse, single_turns
from llm_bench.workloads.base import Shape

_DEFAULT_REQUESTS = 100
_DEFAULT_CONCURRENCY = 8


def at_times(tasks: Iterable[Task], times: Iterable[float | None]) -> Iterator[Task]:
    return (dataclasses.replace(task, due_s=time) for time, task in zip(times, tasks, strict=False))


def warm_up(bench: Bench, shape: Shape, count: int, slots: int) -> None:
    if count:
        tasks = single_turns(bench.tasks(shape, count, warm=True), count)
        bench.trial(Plan(tasks, "closed", slots=min(slots, count)), shape, "warmup", total=count)


@dataclass
class Serve(Scenario):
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
        caps: list[int | None] = list(each(self.concurrency)) if self.concurrency else [None]
        rates: list[float | None] = list(each(self.rate)) if self.rate else [None]
        if caps == rates == [None] and not workload.timed:
            caps = [_DEFAULT_CONCURRENCY]
        if self.rate and workload.timed:
            bench.finding("trace_times_ignored", "info", "scenario.rate replaces the times in the file")
        if workload.size and len(caps) * len(rates) > 1:
            note_reuse(bench)
        for shape in workload.points():
            warm_up(bench, shape, self.warmup, max(cap or _DEFAULT_CONCURRENCY for cap in caps))
            for rate, cap in itertools.product(rates, caps):
                self._point(bench, shape, rate, cap)

    def _point(self, bench: Bench, shape: Shape, rate: float | None, cap: int | None) -> None:
        workload, count = bench.workload, self.num_requests
        if count is None and self.duration_s is None and workload.size is None:
            count = max(_DEFAULT_REQUESTS, 4 * (cap or 0))
        ran_out = False

        def source() -> Iterator[Task]:
            nonlocal ran_out
            yield from bench.tasks(shape, rate, cap)
            ran_out = True

        tasks: Iterator[Task] = itertools.islice(source(), count)
        duration_s, ahead = self.duration_s or math.inf, None
        if rate:
            starts = rate / workload.turns_each  # the rate counts every turn of a conversation
            arrivals = min(count or math.inf, starts * duration_s, workload.size or math.inf)
            wanted = math.ceil(arrivals) + (arrivals == workload.size)  # one more shows that the file ran out
            tasks = at_times(tasks, arrival_times(wanted, starts, self.arrival, self.burstiness, workload.seed or 0))
        elif workload.timed:
            tasks = itertools.takewhile(lambda task: (task.due_s or 0) <= duration_s, tasks)
        elif count is None and self.duration_s:
            ahead = max(2048, 8 * (cap or 0))  # how many the loop will take is not known
        load = "open" if rate or workload.timed else "closed"
        plan = Plan(tasks, load, slots=cap, duration_s=duration_s, max_requests=count, ahead=ahead)
        window = bench.trial(plan, {"rate": rate, "concurrency": cap, **shape}, total=count or workload.size)
        sent, last_s = len(window.done), max((done.due for done in window.done), default=0) - window.start
        if ran_out and ((count and sent < count) or (self.duration_s and last_s < 0.9 * self.duration_s)):
            asked = f"{count} requests" if count and sent < count else f"{self.duration_s:g} s"
            bench.finding(
                "too_few_rows", "warning", f"the file gave {sent} request(s), fewer than the {asked} asked for"
            )
