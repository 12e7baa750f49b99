"""The one driver: sends each job when it is due, and records when that was."""

from __future__ import annotations

import gc
import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from llm_bench.backends.base import Backend
from llm_bench.load.backlog import Backlog, Task
from llm_bench.records import Command, Done, Reply, Window, now

_BEAT_S = 0.25


@dataclass(frozen=True)
class Plan:
    """One timed window. `tasks` come in the order in which they fall due."""

    tasks: Iterable[Task]
    load: str = "batch"  # or closed, open: tells the analysis which figures apply
    slots: int | None = None  # a task and its follow-ups hold one slot
    lockstep: bool = False  # slots are given out again only when all are free
    side: Sequence[Task] = ()  # commands and probes, which need no slot
    duration_s: float = math.inf  # nothing falls due later than this
    max_requests: int | None = None  # follow-ups included
    ahead: int | None = None  # how many tasks to prepare beforehand; all by default
    give_up: Callable[[Done], bool] | None = None


def drive(
    backend: Backend,
    plan: Plan,
    ids: Iterator[int],
    timeout_s: float,
    beat: Callable[[int], None] = lambda finished: None,
    before: Callable[[], None] = lambda: None,
) -> Window:
    """Run a plan. `beat` gets the count of finished jobs now and then, for as long as the engine shows life."""
    backlog = Backlog(plan.tasks, backend.prepare, plan.ahead, lambda: beat(0))
    try:
        before()
        backend.expect(plan.slots or min(len(backlog), 16 if plan.load == "open" else 4096))
        return _Driver(backend, plan, backlog, ids, timeout_s).run(beat)
    finally:
        gc.unfreeze()
        backlog.close()


class _Driver:
    def __init__(self, backend: Backend, plan: Plan, backlog: Backlog, ids: Iterator[int], timeout_s: float) -> None:
        self.backend, self.plan, self.backlog, self.ids, self.timeout_s = backend, plan, backlog, ids, timeout_s
        self.head = backlog.pop()
        self.allowance = plan.max_requests or math.inf
        self.flight: dict[int, tuple[Task, bool, float, float]] = {}  # task, holds a slot, due, held by the cap
        self.deadlines: deque[tuple[float, int]] = deque()
        self.expired: set[int] = set()
        self.later: list[tuple[float, int, Task, bool]] = []
        self.order = itertools.count()
        # A full collection would stop the clock-watching for tens of milliseconds.
        gc.freeze()
        self.cpu_s = time.process_time()
        self.window = Window(now(), load=plan.load, slots=plan.slots)
        self.last_due = self.window.start + plan.duration_s
        self.free = deque([self.window.start] * plan.slots) if plan.slots else None
        for task in plan.side:
            self.defer(task, self.window.start, holds=False)

    def run(self, beat: Callable[[int], None]) -> Window:
        window, poll = self.window, self.backend.poll
        next_beat, alive = window.start + _BEAT_S, False
        while True:
            until = min(self.send_due(), self.expire(), next_beat)
            if not (self.flight or self.head or self.later):
                break
            for reply in poll(until):
                self.finish(reply)
                alive = alive or reply.status != "timeout"
            if now() >= next_beat:
                if alive or not self.flight:
                    beat(len(window.done))
                gc.freeze()
                next_beat, alive = now() + _BEAT_S, False
        window.end = max((done.reply.done for done in window.done), default=now())
        window.client_cpu_s = time.process_time() - self.cpu_s
        return window

    def defer(self, task: Task, after: float, holds: bool) -> None:
        heapq.heappush(self.later, (after + (task.due_s or 0.0), next(self.order), task, holds))

    def send_due(self) -> float:
        """Send what is due, and say when the next job will be."""
        while self.later and self.later[0][0] <= now():
            due, _, task, holds = heapq.heappop(self.later)
            self.send(task, holds, due, 0.0)
        upcoming = self.later[0][0] if self.later else math.inf
        free = self.free
        while (task := self.head) and (free is None or free):  # type: ignore[assignment]
            freed = free[0] if free else self.window.start
            due = freed if task.due_s is None else self.window.start + task.due_s
            if due > self.last_due or self.allowance <= 0:
                self.head = None
            elif due > now():
                return min(due, upcoming)
            else:
                if free:
                    free.popleft()
                self.allowance -= 1
                self.send(task, True, due, max(0.0, freed - due))
                self.head = self.backlog.pop()
        return upcoming

    def send(self, task: Task, holds: bool, due: float, held_s: float) -> None:
        id = next(self.ids)
        self.flight[id] = task, holds, due, held_s
        if not isinstance(task.job, Command):
            self.deadlines.append((now() + self.timeout_s, id))
        self.backend.submit(id, task.job)

    def expire(self) -> float:
        """Cancel what has run too long, and say when the next request will have."""
        deadlines = self.deadlines
        while deadlines:
            deadline, id = deadlines[0]
            if id in self.flight:
                if deadline > now():
                    return deadline
                self.expired.add(id)
                self.backend.cancel(id)
            deadlines.popleft()
        return math.inf

    def finish(self, reply: Reply) -> None:
        task, holds, due, held_s = self.flight.pop(reply.id)
        reply.done = reply.done or now()
        done = Done.of(task.job, reply, due, held_s, task.probe)
        # A backend that computes inside `poll` cannot be interrupted, so lateness is also judged afterwards.
        late = not done.command and reply.status == "ok" and reply.done - (reply.sent or due) > self.timeout_s
        if late or (reply.status == "cancelled" and reply.id in self.expired):
            reply.status, reply.error = "timeout", f"not finished within scenario.timeout_s={self.timeout_s:g}"
        self.window.done.append(done)
        if self.window.stopped:
            return
        if self.plan.give_up and self.plan.give_up(done):
            return self.stop()
        follow = task.then(reply) if task.then and reply.status == "ok" else None
        if holds and task.then:
            reply.text = reply.token_ids = None  # the next turn has taken what it needs
        if follow and not holds:
            self.defer(follow, reply.done, holds)
        elif follow and self.allowance > 0 and reply.done + (follow.due_s or 0.0) <= self.last_due:
            self.allowance -= 1
            self.defer(follow, reply.done, holds)
        elif holds and self.free is not None:
            if not self.plan.lockstep:
                self.free.append(reply.done)
            elif not self.flight:
                self.free.extend([reply.done] * (self.plan.slots or 0))

    def stop(self) -> None:
        self.window.stopped, self.head = True, None
        self.later.clear()
        for id in list(self.flight):
            self.backend.cancel(id)
