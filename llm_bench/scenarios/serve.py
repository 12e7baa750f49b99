"""Steady load: a closed loop, an open loop, or a trace at its own times."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llm_bench.analysis.metrics.slo import Slo
from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import AtOnceEach, Duration, Processes, RateEach, Total, Warmups, check_length
from llm_bench.config.options import Positive, each
from llm_bench.errors import UsageError
from llm_bench.load import rounds
from llm_bench.load.arrivals import Arrival, arrivals
from llm_bench.load.backlog import Pace, Task
from llm_bench.load.plan import Plan
from llm_bench.records import Finding, Load, Point, TrialKind, Window, unused_key
from llm_bench.scenarios.base import ENGINE_HEADLINE, REQUEST_HEADLINE, Scenario, first_turns, needs_clients, note_reuse
from llm_bench.scenarios.cache_room import Demand, demands
from llm_bench.workloads.base import Shape, Workload

_DEFAULT_REQUESTS = 100
_DEFAULT_CONCURRENCY = 8
_ROWS_SAMPLED = 50
_UNKNOWN_TASK_S = 0.1


def at_times(tasks: Iterable[Task], times: Iterable[float | None]) -> Iterator[Task]:
    return (dataclasses.replace(task, due_s=time) for time, task in zip(times, tasks, strict=False))


def warm_up(bench: Bench, shape: Shape, count: int, slots: int) -> Window | None:
    if not count:
        return None
    tasks = first_turns(bench.tasks(shape, count, warm=True), count)
    return bench.trial(Plan(tasks, Load.CLOSED, slots=min(slots, count)), shape, TrialKind.WARMUP, total=count)


def _request_length_s(bench: Bench, shape: Shape, warm: Window | None) -> float:
    """About how long a request takes, or 0 if there was no warm-up."""
    workload = bench.workload
    request_s = statistics.median(done.end - done.due for done in warm.done) if warm else 0.0
    if warm and workload.size and not workload.extras.embeds:  # a file's warm-up requests are cut short
        rows = itertools.islice(bench.tasks(shape), _ROWS_SAMPLED)
        warm_len = next(bench.tasks(shape, warm=True)).job.output_len
        request_s *= max(1.0, statistics.fmean(task.job.output_len for task in rows) / warm_len)
    return request_s


def _task_length_s(workload: Workload, request_s: float) -> float:
    """Of a request, or of a whole conversation."""
    return workload.turns_each * request_s + (workload.turns_each - 1) * workload.think_s


class _RoundLength(NamedTuple):
    arrivals_s: float
    latency_s: float  # the median

    @classmethod
    def of(cls, window: Window) -> _RoundLength:
        return cls(window.last_due - window.start, statistics.median(done.end - done.due for done in window.done))


def _check_round_length(bench: Bench, level: _Level, lengths: list[_RoundLength]) -> None:
    """The rounds of an open loop were planned from the warm-up, and requests may take far longer under load."""
    if len(lengths) < 2:
        return
    arrivals_s = statistics.fmean(length.arrivals_s for length in lengths)
    latency_s = statistics.median(length.latency_s for length in lengths)
    if arrivals_s < latency_s:
        detail = (
            f"at {level.point.name or 'this load'}, a round's arrivals ended before a request did, so the load never "
            "built up. Raise scenario.warmup, or set interleave=false."
        )
        bench.finding("rounds_too_short", "warning", detail)


class _Level(NamedTuple):
    """One point. A rate of None is a closed loop or a trace, and a cap of None is no limit on concurrency."""

    shape: Shape
    rate: float | None
    cap: int | None
    requests: int | None  # None if only the duration or the file limits them

    @property
    def point(self) -> Point:
        return Point({"rate": self.rate, "concurrency": self.cap, **self.shape})


def _about_late_prompts(window: Window, level: _Level) -> str:
    effect = "the load was lighter than asked for" if window.load == Load.CLOSED else "that wait is part of their TTFT"
    return (
        f"at {level.point.name or 'this load'}, {window.late_prompts:,} of {window.finished:,} requests had to wait "
        f"for their prompt to be built, so {effect}. Set scenario.prebuild=true."
    )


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
        *ENGINE_HEADLINE, *REQUEST_HEADLINE, "ttft:p99", "tpot:p99", "e2e_latency:p99", "steady_output_throughput",
        "goodput", "slo_attainment", "offered_rate", "measured_time",
    )  # fmt: skip
    brief_metrics = (
        "e2e_latency", "slo_attainment", "acceptance_rate", "valid_output_rate", "ttft", "ttft:p99", "tpot",
        "output_throughput", "energy_per_token",
    )  # fmt: skip
    main_metric = "e2e_latency"  # in an open loop, the throughput is only the rate that was offered
    point_keys = ("concurrency", "rate")
    measures_in_rounds = True

    concurrency: AtOnceEach | None = None
    rate: RateEach | None = None
    arrival: Arrival = "poisson"
    burstiness: Positive = 1.0
    num_requests: Total | None = None
    duration_s: Duration | None = None
    warmup: Warmups = 4
    slo: Slo = field(default_factory=Slo)
    clients: Processes = 1
    prebuild: bool = False

    def __post_init__(self) -> None:
        if self.burstiness != 1 and self.arrival != "gamma":
            raise UsageError("scenario.burstiness needs scenario.arrival=gamma")
        if self.rate and not self.duration_s:
            check_length(self.num_requests or _DEFAULT_REQUESTS, min(each(self.rate)))

    def unused_keys(self) -> Iterator[Finding]:
        if self.arrival != "poisson" and not self.rate:
            yield unused_key("scenario.arrival", "scenario.rate is not set")

    def cache_demands(self, bench: Bench) -> Iterator[Demand]:
        """Only a closed loop is sure to reach its concurrency."""
        if self.concurrency and not self.rate:
            caps = [cap for cap in each(self.concurrency) if cap <= (self.num_requests or cap)]
            yield from demands(bench, "concurrency", caps)

    def prepare(self, bench: Bench) -> Needs:
        if self.prebuild and self.duration_s and not (self.num_requests or self.rate or bench.workload.size):
            raise UsageError("scenario.prebuild needs to know how many prompts to build. Set scenario.num_requests.")
        bench.workload.check_waits(self._last_due_s(bench.workload))
        return needs_clients(bench, self.clients)

    def _last_due_s(self, workload: Workload) -> float | None:
        """When the last row of a trace will be sent. None if no trace's times are used."""
        return None if self.rate else workload.last_due_s(self.num_requests, self.duration_s or math.inf)

    def measure(self, bench: Bench) -> None:
        workload = bench.workload
        rates, caps = each(self.rate), each(self.concurrency)  # None stands for no rate, and for no cap
        if not (self.rate or self.concurrency or workload.timed):
            caps = [_DEFAULT_CONCURRENCY]
        if self.rate and workload.timed:
            bench.finding("trace_times_ignored", "info", "scenario.rate replaces the times in the file")
        if workload.size and len(caps) * len(rates) > 1:
            note_reuse(bench)
        points = len(workload.points()) * len(rates) * len(caps)
        for shape in workload.points():
            warm = warm_up(bench, shape, self.warmup, max(cap or _DEFAULT_CONCURRENCY for cap in caps))
            request_s = _request_length_s(bench, shape, warm)
            task_s = bench.turns.longest(_task_length_s(workload, request_s)) if bench.turns.interleaved else 0.0
            for rate, cap in itertools.product(rates, caps):
                level = _Level(shape, rate, cap, self._requests(workload, cap))
                if bench.turns.interleaved:
                    self._measure_in_rounds(bench, level, points, task_s)
                else:
                    self._measure_whole(bench, level, request_s)

    def _requests(self, workload: Workload, cap: int | None) -> int | None:
        if self.num_requests is None and self.duration_s is None and workload.size is None:
            return max(_DEFAULT_REQUESTS, 4 * (cap or 0))
        return self.num_requests

    def _measure_whole(self, bench: Bench, level: _Level, request_s: float) -> None:
        source = _Source(bench.tasks(level.shape, level.rate, level.cap))
        workload = bench.workload
        plan = self._plan(source, bench, level)
        plan = dataclasses.replace(
            plan,
            pace=self._pace(workload, plan, level, request_s),
            usual_request_s=request_s,
            usual_wait_s=workload.think_s * (1 - 1 / workload.turns_each),
        )
        window = bench.trial(plan, level.point, total=self._expected_requests(workload, level))
        if window.was_starved:
            bench.finding("prompts_late", "warning", _about_late_prompts(window, level))
        if source.ran_out:
            self._report_shortfall(bench, level, window.finished, window.last_due - window.start)

    def _pace(self, workload: Workload, plan: Plan, level: _Level, request_s: float) -> Pace | None:
        """Tokenising a file's texts may be slower than the engine. The file is in memory anyway, so they can be too."""
        if self.prebuild:
            return Pace(math.inf, math.inf)
        if not (workload.size and workload.has_text):
            return None
        if plan.load == Load.OPEN:
            return Pace(level.rate or workload.size / max(plan.expected_s or 0.0, 1e-3), math.inf)
        tasks_per_s = (level.cap or 1) / (_task_length_s(workload, request_s) or _UNKNOWN_TASK_S)
        return Pace(tasks_per_s, tasks_per_s * plan.duration_s)

    def _expected_requests(self, workload: Workload, level: _Level) -> int | None:
        """None if only the engine's speed, or a trace's times, decide how many fit into the duration."""
        of_file = round(workload.size * workload.turns_each) if workload.size else None
        by_rate = math.ceil(level.rate * self.duration_s) if level.rate and self.duration_s else None
        if self.duration_s and not (by_rate or level.requests):
            return None
        return min((count for count in (level.requests, of_file, by_rate) if count), default=None)

    def _measure_in_rounds(self, bench: Bench, level: _Level, points: int, task_s: float) -> None:
        """The first lap is the load that the config asks for. More follow if other launches or the gate go on."""
        for lap in itertools.count():
            source = _Source(bench.tasks(level.shape, level.rate, level.cap, lap, draw=lap))
            whole = self._plan(source, bench, level, lap)
            sent, measured_s, lengths = 0, 0.0, []
            for place, tasks in enumerate(_rounds_of(whole, bench.workload, level, task_s)):
                # Arrival times end an open loop, but only the time that has been measured can end a closed one.
                is_over = whole.load == Load.CLOSED and measured_s >= whole.duration_s
                if not bench.turns.another_round(level.point, points, wanted=lap == 0 and not is_over):
                    return
                if lap and bench.workload.size:
                    note_reuse(bench)
                window = bench.trial(Plan(tasks, whole.load, level.cap, keeps_cache=place > 0), level.point)
                sent, measured_s = sent + len(window.done), measured_s + window.length_s
                lengths.append(_RoundLength.of(window))
            if whole.load == Load.OPEN:
                _check_round_length(bench, level, lengths)
            if lap == 0 and source.ran_out:
                self._report_shortfall(bench, level, sent, measured_s)
            if not sent:  # as when the first row of a trace is due after `duration_s`
                return

    def _plan(self, source: Iterable[Task], bench: Bench, level: _Level, lap: int = 0) -> Plan:
        workload = bench.workload
        tasks: Iterator[Task] = itertools.islice(source, level.requests)
        duration_s = self.duration_s or math.inf
        load, expected_s = Load.OPEN, self._last_due_s(workload)
        if level.rate:
            starts_per_s = level.rate / workload.turns_each  # the rate counts every turn of a conversation
            starts = min(level.requests or math.inf, starts_per_s * duration_s, workload.size or math.inf)
            expected_s = min(starts / starts_per_s, (level.requests or math.inf) / level.rate)
            if starts == workload.size:
                starts += 1  # asking for one more shows that the file ran out
            seed = bench.arrival_seed(lap)
            tasks = at_times(tasks, arrivals(math.ceil(starts), starts_per_s, self.arrival, self.burstiness, seed))
        elif workload.timed:
            tasks = itertools.takewhile(lambda task: (task.due_s or 0) <= duration_s, tasks)
        else:
            load = Load.CLOSED
        return Plan(
            tasks,
            load,
            slots=level.cap,
            duration_s=duration_s,
            max_requests=level.requests,
            keeps_done=False,
            expected_s=expected_s,
        )

    def _report_shortfall(self, bench: Bench, level: _Level, sent: int, lasted_s: float) -> None:
        if level.requests and sent < level.requests:
            asked = f"{level.requests} requests"
        elif self.duration_s and lasted_s < 0.9 * self.duration_s:
            asked = f"{self.duration_s:g} s"
        else:
            return
        bench.finding("too_few_rows", "warning", f"the file gave {sent} request(s), fewer than the {asked} asked for")


def _rounds_of(whole: Plan, workload: Workload, level: _Level, task_s: float) -> Iterator[list[Task]]:
    """A conversation stays whole inside its round, so `level.requests` is met in whole conversations."""
    most_tasks = math.ceil(level.requests / workload.turns_each) if level.requests else None
    tasks = itertools.islice(whole.tasks, most_tasks)
    total = min((limit for limit in (most_tasks, workload.size) if limit), default=None)
    if whole.load == Load.CLOSED:
        return rounds.by_count(tasks, level.cap or _DEFAULT_CONCURRENCY, total)
    if not level.rate:  # a trace
        return rounds.by_time(tasks, rounds.round_length_s(task_s, total_s=None))
    total_s = min(whole.duration_s, (total or math.inf) * workload.turns_each / level.rate)
    return rounds.by_time(tasks, rounds.round_length_s(task_s, total_s))
