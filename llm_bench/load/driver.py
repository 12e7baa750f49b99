"""The one driver for every backend: it sends each job when it is due, and records when that was."""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llm_bench.backends.base import Backend
from llm_bench.load.backlog import Backlog, Task
from llm_bench.load.collector import Collector
from llm_bench.load.follow_ups import CHECK_S, FollowUps
from llm_bench.records import SYSTEM_CLOCK, Cause, Clock, Command, Done, Load, Reply, Window

_BEAT_S = 0.25
_OPEN_LOOP_STREAMS = 16  # how many an open loop will need is not known beforehand
_MOST_STREAMS = 4096


@dataclass(frozen=True)
class Plan:
    """One timed window. `tasks` come in the order in which they fall due."""

    tasks: Iterable[Task]
    load: Load | str = Load.BATCH  # tells the analysis which figures apply
    slots: int | None = None  # the most tasks in flight; a task and its follow-ups hold one slot
    lockstep: bool = False  # slots are given out again only when all are free
    side: Sequence[Task] = ()  # commands and canaries, which need no slot
    duration_s: float = math.inf  # nothing falls due later than this
    max_requests: int | None = None  # follow-ups included
    ahead: int | None = None  # how many tasks to prepare beforehand; all by default
    give_up: Callable[[Done], bool] | None = None  # sees each finished job, and stops the window by returning True
    keeps_cache: bool = False  # it continues the trial before it, so the prefix cache is not emptied first


def drive(
    backend: Backend,
    plan: Plan,
    ids: Iterator[int],
    timeout_s: float,
    beat: Callable[[int], None] = lambda finished: None,
    before: Callable[[], None] = lambda: None,
    clock: Clock = SYSTEM_CLOCK,
) -> Window:
    """Run a plan.

    `before` is called once the requests are prepared, just ahead of the window. `beat` gets the count of finished jobs
    now and then, for as long as the engine shows life.
    """
    backlog = Backlog(plan.tasks, backend.prepare, plan.ahead, lambda: beat(0))
    follow_ups = FollowUps(clock)
    try:
        before()
        most_streams = _OPEN_LOOP_STREAMS if plan.load == Load.OPEN else _MOST_STREAMS
        backend.expect(plan.slots or min(len(backlog), most_streams))
        return _Driver(backend, plan, backlog, follow_ups, ids, timeout_s, clock).run(beat)
    finally:
        Collector(backend).after_window()
        follow_ups.close()
        backlog.close()


class _InFlight(NamedTuple):
    task: Task
    on_side: bool
    due: float
    held_s: float


class _Deferred(NamedTuple):
    """A side task or a follow-up that is not due yet. `order` breaks ties in the heap."""

    due: float
    order: int
    task: Task
    on_side: bool


class _Deadline(NamedTuple):
    time: float
    id: int


class _Driver:
    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        backlog: Backlog,
        follow_ups: FollowUps,
        ids: Iterator[int],
        timeout_s: float,
        clock: Clock,
    ) -> None:
        self.backend, self.plan, self.backlog = backend, plan, backlog
        self.follow_ups, self.collector = follow_ups, Collector(backend)
        self.ids, self.timeout_s, self.now = ids, timeout_s, clock.now
        self.next_task = backlog.pop()
        self.requests_left = plan.max_requests or math.inf
        self.in_flight: dict[int, _InFlight] = {}
        self.deadlines: deque[_Deadline] = deque()
        self.expired: set[int] = set()
        self.deferred: list[_Deferred] = []
        self.order = itertools.count()
        self.collector.during_window()
        self.cpu_before_s = time.process_time()
        self.window = Window(self.now(), load=plan.load, slots=plan.slots)
        self.last_due = self.window.start + plan.duration_s
        # For each free slot, the time since when it has been free. A plan with no slots leaves this empty.
        self.free_since = deque([self.window.start] * (plan.slots or 0))
        for task in plan.side:
            self.defer(task, self.window.start + (task.due_s or 0.0), on_side=True)

    def run(self, beat: Callable[[int], None]) -> Window:
        window, now = self.window, self.now
        next_beat = window.start + _BEAT_S
        showed_life = False
        while True:
            until = min(self.take_follow_ups(), self.send_deferred(), self.send_backlog(), self.cancel_overdue())
            until = min(until, next_beat)
            if not (self.in_flight or self.next_task or self.deferred or self.follow_ups):
                break
            for reply in self.backend.poll(until):
                self.finish(reply)
                if reply.status != "timeout":
                    showed_life = True
            if now() >= next_beat:
                if showed_life or not self.in_flight:
                    beat(len(window.done))
                self.collector.during_window()
                next_beat = now() + _BEAT_S
                showed_life = False
        window.end = max((done.reply.done for done in window.done), default=now())
        window.client_cpu_s = time.process_time() - self.cpu_before_s
        return window

    def defer(self, task: Task, due: float, on_side: bool) -> None:
        heapq.heappush(self.deferred, _Deferred(due, next(self.order), task, on_side))

    def take_follow_ups(self) -> float:
        """Schedule the turns that have been built, and return when to look for more."""
        if not self.follow_ups:
            return math.inf
        for reply, task, ready in self.follow_ups.take():
            due = max(reply.done + (task.due_s or 0.0), ready) if task else math.inf
            if task and self.requests_left > 0 and due <= self.last_due:
                self.requests_left -= 1
                self.defer(task, due, on_side=False)
            else:
                self.free_slot(ready)
        return self.now() + CHECK_S if self.follow_ups else math.inf

    def send_deferred(self) -> float:
        """Send the side tasks and follow-ups that are due, and return when the next one will be."""
        while self.deferred:
            if self.deferred[0].due > self.now():
                return self.deferred[0].due
            deferred = heapq.heappop(self.deferred)
            self.send(_InFlight(deferred.task, deferred.on_side, deferred.due, held_s=0.0))
        return math.inf

    def send_backlog(self) -> float:
        """Send the plan's tasks that are due and have a slot, and return when the next one will be due."""
        start, has_slots = self.window.start, bool(self.plan.slots)
        while (task := self.next_task) is not None:
            if has_slots and not self.free_since:
                break
            freed = self.free_since[0] if has_slots else start
            due = freed if task.due_s is None else start + task.due_s
            if due > self.last_due or self.requests_left <= 0:
                self.next_task = None
                break
            if due > self.now():
                return due
            if has_slots:
                self.free_since.popleft()
            self.requests_left -= 1
            self.send(_InFlight(task, on_side=False, due=due, held_s=max(0.0, freed - due)))
            self.next_task = self.backlog.pop()
        return math.inf

    def send(self, sent: _InFlight) -> None:
        id = next(self.ids)
        self.in_flight[id] = sent
        if not isinstance(sent.task.job, Command):
            self.deadlines.append(_Deadline(self.now() + self.timeout_s, id))
        self.backend.submit(id, sent.task.job)

    def cancel_overdue(self) -> float:
        """Cancel the requests that have run too long, and return when the next one will have."""
        while self.deadlines:
            deadline = self.deadlines[0]
            if deadline.id in self.in_flight:
                if deadline.time > self.now():
                    return deadline.time
                self.expired.add(deadline.id)
                self.backend.cancel(deadline.id)
            self.deadlines.popleft()
        return math.inf

    def finish(self, reply: Reply) -> None:
        sent = self.in_flight.pop(reply.id)
        reply.done = reply.done or self.now()
        done = Done.of(sent.task.job, reply, sent.due, sent.held_s, sent.task.probe)
        if self.timed_out(done):
            reply.status = "timeout"
            reply.error = f"not finished within scenario.timeout_s={self.timeout_s:g}"
        elif reply.status == "error" and reply.cause is None:
            reply.cause = Cause.of_text(reply.error, is_command=bool(done.command))
        self.window.done.append(done)
        if self.window.stopped:
            return
        if self.plan.give_up and self.plan.give_up(done):
            self.stop()
        else:
            self.follow_up(sent, reply)

    def timed_out(self, done: Done) -> bool:
        reply = done.reply
        if reply.status == "cancelled":
            return reply.id in self.expired
        # A backend that computes inside `poll` cannot be interrupted, so lateness is also judged afterwards.
        return reply.status == "ok" and not done.command and reply.done - (reply.sent or done.due) > self.timeout_s

    def follow_up(self, sent: _InFlight, reply: Reply) -> None:
        """Schedule what follows a finished task, or free its slot."""
        then = sent.task.then if reply.status == "ok" else None
        if sent.on_side:
            if then and (following := then(reply)):
                self.defer(following, reply.done + (following.due_s or 0.0), on_side=True)
        elif then:
            self.follow_ups.add(then, reply)
        else:
            self.free_slot(reply.done)

    def free_slot(self, since: float) -> None:
        if not self.plan.slots:
            return
        if not self.plan.lockstep:
            self.free_since.append(since)
        elif not self.in_flight:
            self.free_since.extend([since] * self.plan.slots)

    def stop(self) -> None:
        self.window.stopped = True
        self.next_task = None
        self.deferred.clear()
        self.follow_ups.close()
        for id in list(self.in_flight):
            self.backend.cancel(id)
