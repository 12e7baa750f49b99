"""A point of `serve` that stands for lasting load: how long it runs, and how it takes turns.

Its measured requests have a lead-in before them and a lead-out after them, whether it is one trial or many rounds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from llm_bench.analysis.metrics.queueing import P99_REQUESTS, has_a_tail, why_no_p99
from llm_bench.bench import Bench
from llm_bench.load import rounds
from llm_bench.load.arrivals import Arrival, gaps
from llm_bench.load.backlog import Pace, Task
from llm_bench.load.lead import Lead, arrivals_to_lead
from llm_bench.load.plan import Attempt, Plan
from llm_bench.records import Load, Point, Window
from llm_bench.records.clock import show_duration
from llm_bench.scenarios.loops import LATENCIES_TO_LAST, Timings, at_times, pilot
from llm_bench.workloads.base import Shape

TAIL_REQUESTS = 1000  # ten of them are beyond the p99
_SHORTEST_S = 10.0
_WAVES = 4
_MOST_FOR_ROUNDS = 0.6  # of what the engine can serve. Above it, a queue takes longer to build up than a round lasts.
_OVERLOAD, _OVERLOAD_LEAD = 1.2, 10
_MOST_AT_ONE_GO = 10_000
_MOST_PILOT_SLOTS = 4096


class Level(NamedTuple):
    """One point. A rate of None is a closed loop or a trace, and a cap of None is no limit on concurrency."""

    shape: Shape
    rate: float | None
    cap: int | None

    @property
    def point(self) -> Point:
        return Point({"rate": self.rate, "concurrency": self.cap, **self.shape})


class Size(NamedTuple):
    """What the user has asked for. With neither of the first two, the point sizes itself."""

    tasks: int | None
    duration_s: float | None
    time_limit_s: float

    @property
    def is_given(self) -> bool:
        return bool(self.tasks or self.duration_s)


class LastingLoad:
    def __init__(
        self, bench: Bench, level: Level, size: Size, arrival: Arrival, burstiness: float, request_s: float
    ) -> None:
        self._bench, self._level, self._size = bench, level, size
        self._arrival, self._burstiness, self._request_s = arrival, burstiness, request_s
        self._turns_each = bench.workload.outline.turns_each
        self._timings = Timings()
        self._has_enough = False
        self._load = math.nan  # the share of the engine that the rate takes, if a pilot has told
        self._stagger_s: list[float] = []
        self.sent, self.measured_s = 0, 0.0
        self._in_rounds = bench.turns.interleaved
        self._marks = self._plan_open_loop(level.rate) if level.rate else self._plan_closed_loop()
        self._blocks = [end - start for start, end in itertools.pairwise([0, *self._marks])]
        self._marks_left = [] if size.is_given else list(self._marks)

    # How long it runs. The marks count the tasks after which it may end.

    def _plan_closed_loop(self) -> list[int]:
        if self._size.is_given:
            return [self._size.tasks] if self._size.tasks else []
        cap = self._level.cap or 1
        least, most = (
            cap * math.ceil(max(requests, _WAVES * cap) / self._turns_each / cap)
            for requests in (P99_REQUESTS, TAIL_REQUESTS)
        )
        return _doubling(least, most)

    def _plan_open_loop(self, rate: float) -> list[int]:
        bench, size = self._bench, self._size
        self._in_rounds &= self._turns_each == 1 and self._burstiness >= 1
        load = 0.0
        if self._in_rounds or not size.is_given:
            enough = rate / _MOST_FOR_ROUNDS
            slots = min(16, math.ceil(1.2 * enough * self._request_s) or 1)
            load = rate / pilot(bench, self._level.shape, slots, self._level.cap or _MOST_PILOT_SLOTS, enough)
            self._load = load
        # Launches that take turns all plan for the slowest.
        load, self._request_s = bench.turns.longest(load), bench.turns.longest(self._request_s)
        self._in_rounds &= load <= _MOST_FOR_ROUNDS
        if size.is_given:
            by_time = math.ceil(size.duration_s * rate / self._turns_each) if size.duration_s else None
            return [min(filter(None, (size.tasks, by_time)))]
        served_per_s = rate / max(1.0, load)
        most = max(P99_REQUESTS, served_per_s * size.time_limit_s)
        least = min(most, max(TAIL_REQUESTS, served_per_s * max(_SHORTEST_S, LATENCIES_TO_LAST * self._request_s)))
        if load > _OVERLOAD:  # it has no tail to find
            most = least
        elif bench.turns.interleaved and not self._in_rounds:  # launches cannot agree to end a running trial
            least = most = max(least, min(most, _MOST_AT_ONE_GO))
        if self._load > 1:
            task_s = bench.workload.outline.task_s(self._request_s)
            bench.say_how_long(
                f"The engine serves about {rate / self._load:.3g} requests/s, so the overload at rate={rate:g} "
                f"will take about {show_duration(self._load * (most / rate + 3 * task_s))}."
            )
        return _doubling(*(math.ceil(requests / self._turns_each) for requests in (least, most)))

    def _is_enough(self, sent: int, measured_s: float) -> bool:
        size, is_closed = self._size, not self._level.rate
        if size.is_given:
            return is_closed and measured_s >= (size.duration_s or math.inf)
        self._has_enough |= is_closed and sent >= self._marks[0] and measured_s >= size.time_limit_s
        if self._marks_left and sent >= self._marks_left[0]:
            self._marks_left.pop(0)
            self._has_enough |= not self._marks_left or self._knows_the_tail()
        return self._has_enough

    def _knows_the_tail(self) -> bool:
        if not len(self._timings):  # every request fails, and more would too
            return True
        due, ttft_s, e2e_s, *_ = self._timings.columns()
        if self._level.rate:
            return not why_no_p99(due, ttft_s, self._arrival != "constant")
        return not (has_a_tail(ttft_s) or has_a_tail(e2e_s))

    # Its requests

    def _tasks(self, lap: int, attempt: int = 0) -> Iterator[Task]:
        """Those of every attempt have the same lengths and gaps."""
        level = self._level
        tasks = self._bench.tasks(level.shape, level.rate, level.cap, lap, attempt, draw=lap, again=attempt > 0)
        if not level.rate:
            return at_times(itertools.islice(tasks, self._marks[-1] if self._marks else None), itertools.repeat(None))
        blocks = (self._gaps(count, lap, block) for block, count in enumerate(self._blocks))
        return at_times(tasks, itertools.chain.from_iterable(blocks))

    def _gaps(self, count: int, *draw: int) -> Iterator[float]:
        assert self._level.rate
        seed = self._bench.arrival_seed(*draw)
        return gaps(count, self._level.rate / self._turns_each, self._arrival, self._burstiness, seed)

    def _others(self, lap: int) -> Iterator[Task]:
        """For the lead-ins and the lead-outs."""
        level = self._level
        tasks = self._bench.sample(
            level.shape, level.rate, level.cap, lap, "lead", count=TAIL_REQUESTS, draw=-1 - lap, again=True
        )
        if not level.rate:
            return at_times(tasks, itertools.repeat(None))
        blocks = (self._gaps(TAIL_REQUESTS, lap, block, 1) for block in itertools.count())
        return at_times(tasks, itertools.chain.from_iterable(blocks))

    def _rounds(self, tasks: Iterator[Task]) -> Iterator[list[Task]]:
        level = self._level
        for count in self._blocks or itertools.repeat(None, 1):
            block = itertools.islice(tasks, count)
            if level.rate:
                yield from rounds.of_open_loop(block, level.rate * self._request_s)
            else:
                yield from rounds.of_closed_loop(block, level.cap or 1, count)

    # Measuring

    def measure(self, points: int, pace: Pace | None) -> None:
        """The first lap is the load that the config asks for. More follow if other launches or the gate go on."""
        turns, point = self._bench.turns, self._level.point
        for lap in itertools.count():
            tasks, others, sent = self._tasks(lap), self._others(lap), 0
            for part in self._rounds(tasks) if self._in_rounds else [tasks]:
                wanted = lap == 0 and not self._is_enough(self.sent, self.measured_s)
                if not turns.another_round(point, points, wanted):
                    return
                window = self._trial(part, others, lap, sent, pace)
                sent += len(part) if isinstance(part, list) else window.finished
                if lap == 0:
                    self.sent, self.measured_s = sent, self.measured_s + window.length_s
            if not sent:
                return

    def _trial(self, part: Iterable[Task], others: Iterator[Task], lap: int, skip: int, pace: Pace | None) -> Window:
        level, before = self._level, len(self._timings)
        count = len(part) if isinstance(part, list) else self._marks[-1] if self._marks else None

        def plan_for(attempt: Attempt) -> Plan:
            self._timings.keep(before)
            tasks = part
            if attempt.number:
                tasks = itertools.islice(itertools.islice(self._tasks(lap, attempt.number), skip, None), count)
            first = arrivals_to_lead(count or 0) if level.rate else level.cap or 1
            if self._load > _OVERLOAD:  # its queue never settles, and a long lead-in would only add to it
                first = min(first, _OVERLOAD_LEAD)
            return Plan(
                tasks,
                Load.OPEN if level.rate else Load.CLOSED,
                slots=level.cap,
                keeps_cache=skip > 0,
                keeps_done=False,
                watch=None if self._size.is_given else self._timings.add,
                pace=attempt.pace or pace,
                usual_request_s=self._request_s,
                lead=Lead(others, first, self._ends_a_whole_point(), self._stagger_s, self._load <= _MOST_FOR_ROUNDS),
            )

        total = None if self._in_rounds or self._marks[1:] or not count else round(count * self._turns_each)
        window = self._bench.undisturbed_trial(plan_for, level.point, total)
        if not level.rate:  # slots that start together drift apart only slowly, so the next round goes on from here
            self._stagger_s = [due - window.last_dues[0] for due in window.last_dues]
        return window

    def _ends_a_whole_point(self) -> Callable[[int, float], bool] | None:
        if self._bench.turns.interleaved:
            return None
        self._has_enough, self._marks_left = False, list(self._marks)
        return self._is_enough


def _doubling(least: int, most: int) -> list[int]:
    return [*itertools.takewhile(lambda mark: mark < most, (least << step for step in itertools.count())), most]
