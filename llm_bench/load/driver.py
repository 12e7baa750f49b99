"""The one driver for every backend: it sends each job when it is due, and records when that was."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llm_bench.backends.base import Backend
from llm_bench.backends.client_hooks import hooks_of
from llm_bench.host.process import waited_for_core_s
from llm_bench.host.stalls import LOOK_S, Pauses, Stalls
from llm_bench.load.background import Collector
from llm_bench.load.backlog import CHECK_S, Backlog, FollowUps, Task
from llm_bench.load.lead import Led, Part
from llm_bench.load.plan import Plan
from llm_bench.load.slots import Outage, Slots
from llm_bench.records import SYSTEM_CLOCK, Clock, Command, Done, Load, Reply, Unfinished, Window

_BEAT_S = 0.25
_OPEN_LOOP_STREAMS = 16  # how many an open loop will need is not known beforehand
_MOST_STREAMS = 4096
_PAUSED_BEAT_S = 0.05
_LATE_S = 0.005
_LEAD_AHEAD = 256  # few, since those that are not sent were built in vain


class Observer:
    """What the driver tells as it goes. Every call is on the driver's thread, and must be quick."""

    def began(self, window: Window) -> None: ...

    def finished(self, done: Done) -> None: ...

    def tick(self) -> None:
        """A few times a second."""

    def wants_pause(self) -> bool:
        return False


def drive(
    backend: Backend,
    plan: Plan,
    ids: Iterator[int],
    timeout_s: float,
    beat: Callable[[int], None] = lambda finished: None,
    before: Callable[[], None] = lambda: None,
    clock: Clock = SYSTEM_CLOCK,
    observer: Observer | None = None,
) -> Window:
    """Run a plan.

    `before` is called once the first requests are prepared, just ahead of the window. `beat` gets the count of finished
    jobs now and then, for as long as the engine shows life.
    """
    with contextlib.ExitStack() as stack:

        def backlog_of(tasks: Iterable[Task], **size: int) -> Backlog:
            pace = None if size else plan.pace
            made = Backlog(tasks, backend.prepare, _prepared_beforehand(plan), lambda: beat(0), pace, **size)
            return stack.enter_context(contextlib.closing(made))

        backlog = backlog_of(plan.tasks)
        others = backlog_of(plan.lead.tasks, most=_LEAD_AHEAD) if plan.lead else None
        follow_ups = stack.enter_context(contextlib.closing(FollowUps(clock)))
        stack.callback(Collector(backend).after_window)
        stack.callback(hooks_of(backend).hand_over_to, None)
        before()
        hooks_of(backend).expect(_streams(plan, backlog if others is None else others))
        driver = _Driver(backend, plan, backlog, others, follow_ups, ids, timeout_s, clock, observer or Observer())
        return driver.run(beat)


def _prepared_beforehand(plan: Plan) -> int | None:
    is_whole = isinstance(plan.tasks, Collection) and not plan.lead
    if plan.ahead is None and (is_whole or plan.load not in (Load.OPEN, Load.CLOSED)):
        return None
    first_wave = plan.slots if plan.load == Load.CLOSED else 1
    return max(plan.ahead or 1, first_wave or 1)


def _streams(plan: Plan, backlog: Backlog) -> int:
    """How many requests will soon be in flight."""
    most = _OPEN_LOOP_STREAMS if plan.load == Load.OPEN else plan.slots or _MOST_STREAMS
    return min(most, plan.slots or most, len(backlog))


@dataclass(slots=True)
class _Chain:
    """A task with all that follows it or runs beside it. They hold one slot until the last has ended."""

    part: Part = Part.MEASURED
    branches: int = 1


class _InFlight(NamedTuple):
    task: Task
    on_side: bool
    due: float
    held_s: float
    chain: _Chain


class _Deferred(NamedTuple):
    """A side task or a follow-up that is not due yet. `order` breaks ties in the heap."""

    due: float
    order: int
    task: Task
    on_side: bool
    chain: _Chain


class _Deadline(NamedTuple):
    time: float
    id: int


class _Driver:
    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        backlog: Backlog,
        others: Backlog | None,
        follow_ups: FollowUps,
        ids: Iterator[int],
        timeout_s: float,
        clock: Clock,
        observer: Observer,
    ) -> None:
        self.backend, self.plan = backend, plan
        self.follow_ups, self.collector, self.observer = follow_ups, Collector(backend), observer
        self.ids, self.timeout_s, self.now = ids, timeout_s, clock.now
        self.has_real_time = clock is SYSTEM_CLOCK  # no time passes on another clock while the backlog is filled
        self.next_task: Task | None = None
        self.has_more = True  # the backlog may have a task that is still to be sent
        self.requests_left = plan.max_requests or math.inf
        self.in_flight: dict[int, _InFlight] = {}
        self.deadlines: deque[_Deadline] = deque()
        self.expired: set[int] = set()
        self.deferred: list[_Deferred] = []
        self.order = itertools.count()
        self.outage = Outage(plan)
        self.awaits_prompt = False
        self.prompt_came_at = -math.inf  # when the backlog last caught up
        self.showed_life = False  # since the last beat
        self.until = math.inf  # when the backend's `poll` is to return
        self.collector.during_window()
        self.cpu_before_s, self.waited_before_s = self.cpu_s(), waited_for_core_s()
        self.window = Window(self.now(), load=plan.load, slots=plan.slots)
        self.origin = self.window.start  # of the tasks' due times. A pause moves it.
        self.pauses = Pauses(self.window)
        # Only in a process that holds no part of the engine is a stall sure to be the client's.
        self.stalls = Stalls(self.origin) if backend.client_apart and self.has_real_time else None
        self.led = Led(plan.lead, others, backlog, self.window) if plan.lead and others is not None else None
        self.backlog = self.led or backlog
        self.chains: dict[int, _Chain] = {}  # of the replies whose next turn is being built
        self.slots = Slots(plan.slots, self.origin, plan.lead.stagger_s if plan.lead else ()) if plan.slots else None
        observer.began(self.window)
        for task in plan.side:
            self.defer(task, self.origin + (task.due_s or 0.0), _Chain(), on_side=True)

    @property
    def last_due(self) -> float:
        return self.origin + self.plan.duration_s

    def cpu_s(self) -> list[float]:
        return [time.process_time(), *hooks_of(self.backend).clients_cpu_s()]

    def run(self, beat: Callable[[int], None]) -> Window:
        window, now = self.window, self.now
        began, next_beat = window.start, window.start + _BEAT_S
        hooks_of(self.backend).hand_over_to(self.take)
        while True:
            due = min(self.send_what_is_due(), self.cancel_overdue())
            is_skipped = self.backend.virtual and not self.in_flight and due < math.inf  # a lull
            self.until = due if is_skipped else min(due, next_beat)
            if self.stalls:
                self.until = min(self.until, now() + LOOK_S)
            if self.is_over:
                break
            for reply in self.backend.poll(self.until):
                self.finish(reply)
            if now() >= next_beat:
                if self.follow_pause():
                    next_beat = now() + _PAUSED_BEAT_S
                    continue
                if self.showed_life or not self.in_flight:
                    beat(window.finished)
                window.unfinished = self.unfinished()
                self.observer.tick()
                if self.plan.keeps_done:  # otherwise the heap does not grow, and frozen garbage would make it
                    self.collector.during_window()
                next_beat = now() + _BEAT_S
                self.showed_life = False
        window.end = window.end or now()
        if not self.has_real_time:
            return window
        cpu_s = max(after - before for before, after in zip(self.cpu_before_s, self.cpu_s(), strict=True))
        share = window.length_s / (window.end - began) if self.led and window.end > began else 1.0
        window.client_cpu_s = cpu_s * share
        window.client_wait_s = (waited_for_core_s() - self.waited_before_s) * share or None
        return window

    @property
    def is_over(self) -> bool:
        return not (self.in_flight or self.has_more or self.deferred or self.follow_ups)

    def take(self, reply: Reply) -> bool:
        """Called from inside the backend's `poll`. Returns whether that must return sooner than it was told to."""
        self.finish(reply)
        next_due = self.send_what_is_due()
        return min(next_due, self.now() + self.timeout_s) < self.until or self.is_over

    def follow_pause(self) -> bool:
        """Say whether the command is suspended. Afterwards the schedule goes on from where it stopped."""
        is_wanted = self.observer.wants_pause()
        if is_wanted and not self.pauses.is_on and self.plan.is_loop:
            self.pauses.begin(self.now())
        elif not is_wanted and self.pauses.is_on:
            self.put_off(self.pauses.end(self.now(), bool(self.in_flight)))
            if self.slots:
                self.slots.hold_until(self.pauses.resumed_at)
        return is_wanted

    def follow_stall(self) -> None:
        """Sending all that fell due meanwhile would be a burst of the client's own making."""
        if self.stalls and (stall := self.stalls.look(self.now())):
            self.window.stalls.append(stall)
            if self.plan.is_loop and not self.pauses.is_on:
                self.put_off(stall.ended - stall.began)

    def put_off(self, seconds: float) -> None:
        self.origin += seconds
        self.deferred = [each._replace(due=each.due + seconds) for each in self.deferred]

    def unfinished(self) -> Unfinished:
        dues = [sent.due for sent in self.in_flight.values()]
        if self.next_task and self.next_task.due_s is not None:  # it may be waiting for a slot
            dues.append(self.origin + self.next_task.due_s)
        return Unfinished(len(self.in_flight), min([self.now(), *dues]))

    def send_what_is_due(self) -> float:
        """Returns when something more will be."""
        self.follow_stall()
        if self.pauses.is_on:
            return math.inf
        if self.led and self.led.is_over:
            self.send_no_more()
        next_due = min(self.take_follow_ups(), self.send_deferred(), self.send_backlog())
        return min(next_due, self.deferred[0].due) if self.deferred else next_due  # what runs beside a task just sent

    def defer(self, task: Task, due: float, chain: _Chain, on_side: bool = False) -> None:
        heapq.heappush(self.deferred, _Deferred(due, next(self.order), task, on_side, chain))

    def defer_turn(self, task: Task, due: float, chain: _Chain) -> bool:
        """False if the plan has no room for it."""
        if self.requests_left <= 0 or due > self.last_due:
            return False
        self.requests_left -= 1
        self.defer(task, due, chain)
        return True

    def take_follow_ups(self) -> float:
        """Schedule the turns that have been built, and return when to look for more."""
        if not self.follow_ups:
            return math.inf
        for reply, task, built in self.follow_ups.take():
            ready, chain = max(built, self.pauses.resumed_at), self.chains.pop(reply.id)
            if not (task and self.defer_turn(task, max(reply.done + (task.due_s or 0.0), ready), chain)):
                self.end_branch(chain, ready)
        return self.now() + CHECK_S if self.follow_ups else math.inf

    def send_deferred(self) -> float:
        """Send the side tasks and follow-ups that are due, and return when the next one will be."""
        while self.deferred:
            if self.deferred[0].due > self.now():
                return self.deferred[0].due
            deferred = heapq.heappop(self.deferred)
            self.send(_InFlight(deferred.task, deferred.on_side, deferred.due, held_s=0.0, chain=deferred.chain))
        return math.inf

    def send_backlog(self) -> float:
        """Send the plan's tasks that are due and have a slot, and return when the next one will be due."""
        while self.has_more:
            freed = self.slots.first_free if self.slots else self.origin
            if self.next_task is None:
                if self.backlog.is_behind and self.has_real_time and self.requests_left > 0:
                    self.awaits_prompt = True
                    return self.now() + CHECK_S
                if self.awaits_prompt:
                    self.awaits_prompt, self.prompt_came_at = False, self.now()
                self.next_task = self.backlog.pop() if self.requests_left > 0 else None
            if (task := self.next_task) is None:
                self.has_more = False
                break
            if freed is None:
                break
            planned = freed if task.due_s is None else self.origin + task.due_s
            due = max(planned, self.prompt_came_at)  # a request is not due before it exists
            is_wanted = (planned if task.due_s is not None else due) <= self.last_due and self.requests_left > 0
            if is_wanted and max(due, freed) > self.now():
                return max(due, freed)
            if not is_wanted or (self.led and not self.led.admits(due)):
                self.has_more = False
                break
            if self.slots:
                self.slots.take()
            self.requests_left -= 1
            self.next_task = None
            self.window.late_prompts += self.prompt_came_at - max(planned, freed) > _LATE_S
            was_held_by_cap = self.slots and freed > self.pauses.resumed_at
            held_s = max(0.0, freed - due) if was_held_by_cap else 0.0
            part = self.led.part if self.led else Part.LEAD if task.is_lead else Part.MEASURED
            self.send(_InFlight(task, False, due, held_s, _Chain(part)))
        return math.inf

    def send(self, sent: _InFlight) -> None:
        id = next(self.ids)
        self.in_flight[id] = sent
        if not isinstance(sent.task.job, Command):
            self.deadlines.append(_Deadline(self.now() + self.timeout_s, id))
        self.backend.submit(id, sent.task.job)
        for task in sent.task.beside:
            sent.chain.branches += self.defer_turn(task, sent.due + sent.held_s + (task.due_s or 0.0), sent.chain)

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
        done = Done.of(sent.task.job, reply, sent.due, sent.held_s, sent.task.is_canary)
        self.follow_stall()
        done.is_lead = sent.chain.part != Part.MEASURED
        if self.stalls and not reply.stall:
            reply.stall = self.stalls.touching(reply, sent.due)
        if self.led:
            self.led.finished(sent.chain.part, done)
        if self.timed_out(done):
            reply.status = "timeout"
            reply.error = f"not finished within scenario.timeout_s={self.timeout_s:g}"
        self.expired.discard(reply.id)
        self.showed_life |= reply.status != "timeout"
        self.record(done)
        if self.window.stopped:
            return
        if self.plan.give_up and self.plan.give_up(done):
            self.stop()
        else:
            self.follow_up(sent, done)

    def record(self, done: Done) -> None:
        window = self.window
        window.end = max(window.end, done.reply.done)
        if not done.is_lead:
            window.last_due = max(window.last_due, done.due)
            window.finished += 1
            if self.plan.keeps_done:
                window.done.append(done)
        window.stalled_requests += done.stalled and not done.is_lead
        if self.plan.watch:
            self.plan.watch(done)
        self.observer.finished(done)

    def timed_out(self, done: Done) -> bool:
        reply = done.reply
        if reply.status == "cancelled":
            return reply.id in self.expired
        # A backend that computes inside `poll` cannot be interrupted, so lateness is also judged afterwards.
        return reply.status == "ok" and not done.command and reply.done - (reply.sent or done.due) > self.timeout_s

    def follow_up(self, sent: _InFlight, done: Done) -> None:
        """Schedule what follows a finished task, or free its slot."""
        reply = done.reply
        then = sent.task.then if reply.status == "ok" else None
        if sent.on_side:
            if then and (following := then(reply)):
                self.defer(following, reply.done + (following.due_s or 0.0), sent.chain, on_side=True)
            return
        free_at = self.outage.slot_free_at(done)
        if then and not (self.led and self.led.is_over):
            self.chains[reply.id] = sent.chain
            self.follow_ups.add(then, reply)
        else:
            self.end_branch(sent.chain, free_at)

    def end_branch(self, chain: _Chain, since: float) -> None:
        """If it was the last, the chain's slot is free `since` then."""
        chain.branches -= 1
        if chain.branches:
            return
        if self.led:
            self.led.ended(chain.part)
        if not self.slots:
            return
        if not self.plan.lockstep:
            self.slots.free(since)
        elif not self.in_flight:
            self.slots.free_all(since)

    def send_no_more(self) -> None:
        self.has_more = False
        self.deferred.clear()
        self.follow_ups.close()

    def stop(self) -> None:
        self.window.stopped = True
        self.send_no_more()
        for id in list(self.in_flight):
            self.backend.cancel(id)
