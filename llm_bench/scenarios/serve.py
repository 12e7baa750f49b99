"""Steady load: a closed loop, an open loop, or a trace at its own times."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llm_bench.analysis.metrics.queueing import P99_REQUESTS
from llm_bench.analysis.metrics.slo import Slo
from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import AtOnceEach, Duration, Processes, RateEach, Total, Warmups, check_length
from llm_bench.config.options import Positive, each
from llm_bench.errors import UsageError
from llm_bench.load.arrivals import Arrival, arrivals
from llm_bench.load.backlog import Pace, Task
from llm_bench.load.plan import Attempt, Plan
from llm_bench.records import Load, unused_key
from llm_bench.records.clock import show_duration
from llm_bench.records.findings import TOO_FEW_ROWS
from llm_bench.records.words import counted
from llm_bench.scenarios.base import ENGINE_HEADLINE, REQUEST_HEADLINE, Scenario, check_waits, needs_clients
from llm_bench.scenarios.cache_room import Demand, demands
from llm_bench.scenarios.lasting_load import TAIL_REQUESTS, LastingLoad, Level, Size
from llm_bench.scenarios.loops import PILOT_LATENCIES, TIME_LIMIT_S, at_times, request_length_s, warm_up
from llm_bench.workloads.base import Workload

_DEFAULT_CONCURRENCY = 8
_UNKNOWN_TASK_S = 0.1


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
        "e2e_latency", "conversation_time", "slo_attainment", "acceptance_rate", "valid_output_rate", "ttft",
        "ttft:p99", "tpot", "output_throughput", "cost_per_million_tokens", "energy_per_token",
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
    time_limit_s: Duration | None = None

    def __post_init__(self) -> None:
        if self.burstiness != 1 and self.arrival != "gamma":
            raise UsageError("scenario.burstiness needs scenario.arrival=gamma")
        if self.rate and not self.duration_s:
            check_length(self.num_requests or P99_REQUESTS, min(each(self.rate)))

    def _report_unused_keys(self, bench: Bench) -> None:
        if self.arrival != "poisson" and not self.rate:
            bench.finding(*unused_key("scenario.arrival", "scenario.rate is not set"))
        if self.time_limit_s and (self.num_requests or self.duration_s):
            bench.finding(*unused_key("scenario.time_limit_s", "scenario.num_requests or .duration_s gives the size"))

    def cache_demands(self, bench: Bench) -> Iterator[Demand]:
        """Only a closed loop is sure to reach its concurrency."""
        if self.concurrency and not self.rate:
            caps = [cap for cap in each(self.concurrency) if cap <= (self.num_requests or cap)]
            yield from demands(bench, "concurrency", caps)

    def prepare(self, bench: Bench) -> Needs:
        self._report_unused_keys(bench)
        if self.prebuild and self.duration_s and not (self.num_requests or self.rate or bench.workload.outline.size):
            raise UsageError("scenario.prebuild needs to know how many prompts to build. Set scenario.num_requests.")
        check_waits(bench, self._last_due_s(bench.workload))
        return needs_clients(bench, self.clients)

    def _last_due_s(self, workload: Workload) -> float | None:
        """When the last row of a trace will be sent. None if no trace's times are used."""
        return None if self.rate else workload.outline.last_due_s(self.num_requests, self.duration_s or math.inf)

    def measure(self, bench: Bench) -> None:
        workload = bench.workload
        rates, caps = each(self.rate), each(self.concurrency)  # None stands for no rate, and for no cap
        if not (self.rate or self.concurrency or workload.outline.is_timed):
            caps = [_DEFAULT_CONCURRENCY]
        points, size = len(workload.points()) * len(rates) * len(caps), self._size(workload)
        for shape in workload.points():
            warm = warm_up(bench, shape, self.warmup, max(cap or _DEFAULT_CONCURRENCY for cap in caps))
            request_s = request_length_s(bench, shape, warm)
            levels = [Level(shape, rate, cap) for rate, cap in itertools.product(rates, caps)]
            if not (size.is_given or workload.outline.is_timed) and shape == workload.points()[0]:
                self._announce(bench, levels, size, request_s)
            for level in levels:
                if self._needs_a_lead(bench, level, size):
                    load = LastingLoad(bench, level, size, self.arrival, self.burstiness, request_s)
                    load.measure(points, self._pace(workload, level, request_s))
                    self._report_shortfall(bench, round(load.sent * workload.outline.turns_each), load.measured_s)
                    continue
                for lap in itertools.count():
                    if not bench.turns.another_round(level.point, points, wanted=lap == 0):
                        break
                    self._measure_from_idle(bench, level, request_s, lap)

    def _size(self, workload: Workload) -> Size:
        """Conversations stay whole."""
        asked = math.ceil(self.num_requests / workload.outline.turns_each) if self.num_requests else None
        tasks = min(filter(None, (asked, workload.outline.size)), default=None)
        return Size(tasks, self.duration_s, self.time_limit_s or TIME_LIMIT_S)

    def _needs_a_lead(self, bench: Bench, level: Level, size: Size) -> bool:
        """Otherwise it sends just what the user has asked for, to an idle engine."""
        if not level.rate and (bench.workload.outline.is_timed or (size.tasks or math.inf) <= (level.cap or 0)):
            return False  # a trace has its own ups and downs, and one wave is a batch
        has_later_turns = bool(level.rate) and bench.workload.outline.turns_each > 1  # their rate builds up slowly
        return bench.turns.interleaved or has_later_turns or not size.is_given

    def _announce(self, bench: Bench, levels: list[Level], size: Size, request_s: float) -> None:
        task_s, shapes = bench.workload.outline.task_s(request_s), len(bench.workload.points())
        least_s = most_s = 0.0
        for level in levels:
            rate = level.rate or (level.cap or 1) * bench.workload.outline.turns_each / (task_s or _UNKNOWN_TASK_S)
            longest_s, lead_s = max(P99_REQUESTS / rate, size.time_limit_s), 4 * task_s
            lead_s += PILOT_LATENCIES * request_s if level.rate else 0
            least_s += min((TAIL_REQUESTS if level.rate else P99_REQUESTS) / rate, longest_s) + lead_s
            most_s += 1.1 * longest_s + lead_s
        least, most = (show_duration(shapes * seconds) for seconds in (least_s, most_s))
        bench.say_how_long(
            f"Measuring until the tail is known takes about {least} to {most}, or longer under overload."
        )

    def _measure_from_idle(self, bench: Bench, level: Level, request_s: float, lap: int) -> None:
        workload, sources = bench.workload, []

        def plan_for(attempt: Attempt) -> Plan:
            key = (level.rate, level.cap, *((lap, attempt.number) if lap or attempt.number else ()))
            sources.append(_Source(bench.tasks(level.shape, *key, draw=lap)))
            plan = self._plan(sources[-1], bench, level, lap)
            pace = attempt.pace or self._pace(workload, level, request_s)
            wait_s = workload.outline.wait_s * (1 - 1 / workload.outline.turns_each)
            return dataclasses.replace(plan, pace=pace, usual_request_s=request_s, usual_wait_s=wait_s)

        window = bench.undisturbed_trial(plan_for, level.point, self._expected_requests(workload, level))
        if sources[-1].ran_out and not lap:
            self._report_shortfall(bench, window.finished, window.last_due - window.start)

    def _pace(self, workload: Workload, level: Level, request_s: float) -> Pace | None:
        """Tokenising a file's texts may be slower than the engine. The file is in memory anyway, so they can be too."""
        if self.prebuild:
            return Pace(math.inf, math.inf)
        if not (workload.outline.size and workload.has_text):
            return None
        if level.rate or workload.outline.is_timed:
            return Pace(level.rate or workload.outline.size / max(self._last_due_s(workload) or 0.0, 1e-3), math.inf)
        tasks_per_s = (level.cap or 1) / (workload.outline.task_s(request_s) or _UNKNOWN_TASK_S)
        return Pace(tasks_per_s, tasks_per_s * (self.duration_s or math.inf))

    def _expected_requests(self, workload: Workload, level: Level) -> int | None:
        """None if only the engine's speed, or a trace's times, decide how many fit into the duration."""
        by_rate = math.ceil(level.rate * self.duration_s) if level.rate and self.duration_s else None
        if self.duration_s and not (by_rate or self.num_requests):
            return None
        return min(filter(None, (self.num_requests, workload.outline.requests, by_rate)), default=None)

    def _plan(self, source: Iterable[Task], bench: Bench, level: Level, lap: int) -> Plan:
        workload = bench.workload
        tasks: Iterator[Task] = itertools.islice(source, self.num_requests)
        duration_s = self.duration_s or math.inf
        load, expected_s = Load.OPEN, self._last_due_s(workload)
        if level.rate:
            count = min(self.num_requests or math.inf, level.rate * duration_s, workload.outline.size or math.inf)
            expected_s = count / level.rate
            if count == workload.outline.size:
                count += 1  # asking for one more shows that the file ran out
            seed = bench.arrival_seed(lap)
            tasks = at_times(tasks, arrivals(math.ceil(count), level.rate, self.arrival, self.burstiness, seed))
        elif workload.outline.is_timed:
            tasks = itertools.takewhile(lambda task: (task.due_s or 0) <= duration_s, tasks)
        else:
            load = Load.CLOSED
        return Plan(
            tasks,
            load,
            slots=level.cap,
            duration_s=duration_s,
            max_requests=self.num_requests,
            keeps_done=False,
            expected_s=expected_s,
        )

    def _report_shortfall(self, bench: Bench, sent: int, lasted_s: float) -> None:
        lacks_requests = self.num_requests is None or sent < self.num_requests
        lacks_time = self.duration_s is None or lasted_s < 0.9 * self.duration_s
        if bench.workload.outline.size and (self.num_requests or self.duration_s) and lacks_requests and lacks_time:
            asked = f"{self.num_requests} requests" if self.num_requests else f"{self.duration_s:g} s"
            detail = f"the file gave {counted(sent, 'request')}, fewer than the {asked} asked for"
            bench.finding(*TOO_FEW_ROWS(detail))
