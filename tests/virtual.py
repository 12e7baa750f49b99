"""An engine on a clock of its own, which only waiting advances. Every time is exact, and no test has to wait."""

import contextlib
import heapq
import itertools
from dataclasses import dataclass
from unittest import mock

from llm_bench import Backend, Reply, Request
from llm_bench.launch.turns import Turns
from llm_bench.records import Clock, now


@dataclass
class Running:
    request: Request
    reply: Reply
    next_token_at: float


class VirtualEngine(Backend):
    """It runs `slots` requests at once, and queues the others. A running request's pace depends on nothing else."""

    def __init__(self, ttft_s=0.04, tpot_s=0.01, slots=1000, model=None, start=None):
        self.ttft_s, self.tpot_s, self.slots, self.model = ttft_s, tpot_s, slots, model
        self.time = now() if start is None else start
        self.clock = Clock(lambda: self.time, self.block)
        self.queue, self.running, self.finished = {}, {}, []
        self.seen, self.most_at_once = [], 0

    def start(self):
        return {}

    def stop(self):
        pass

    def block(self, seconds):
        """Let time pass in which nothing is generated."""
        self.time += seconds
        for running in self.running.values():
            running.next_token_at += seconds

    def next_token(self, request, position):
        return 3 + (request.prompt[-1] + position) % 100

    def submit(self, id, job):
        self.seen.append(job)
        reply = Reply(id, sent=self.time)
        if isinstance(job, Request):
            reply.prompt_tokens, reply.token_ids = len(job.prompt), []
            self.queue[id] = job, reply
            self.most_at_once = max(self.most_at_once, len(self.queue) + len(self.running))
            self.admit()
        else:
            reply.result = self.obey(job)
            self.end(reply)

    def obey(self, command):
        pass

    def admit(self):
        while self.queue and len(self.running) < self.slots:
            id = next(iter(self.queue))
            self.running[id] = Running(*self.queue.pop(id), next_token_at=self.time + self.ttft_s)

    def end(self, reply, status="ok"):
        reply.status, reply.done = status, self.time
        self.finished.append(reply)
        self.admit()

    def poll(self, until):
        while not self.finished:
            first = min(self.running.values(), key=lambda running: running.next_token_at, default=None)
            if first is None or first.next_token_at > until:
                self.time = max(self.time, until)
                break
            self.generate(first)
        replies, self.finished = self.finished, []
        return replies

    def generate(self, running):
        self.time, reply = running.next_token_at, running.reply
        reply.token_ids.append(self.next_token(running.request, len(reply.times)))
        reply.times.append(self.time)
        reply.counts.append(1)
        running.next_token_at += self.tpot_s
        if len(reply.times) == running.request.output_len:
            del self.running[reply.id]
            self.end(reply)

    def cancel(self, id):
        if id in self.queue:
            self.end(self.queue.pop(id)[1], "cancelled")
        elif id in self.running:
            self.end(self.running.pop(id).reply, "cancelled")


class Queue(VirtualEngine):
    """The same engine, but quick enough for long loops. Every `tail_every`-th request starts `tail_s` later."""

    def __init__(self, ttft_s=0.04, tpot_s=0.01, slots=1000, tail_s=0.0, tail_every=12):
        super().__init__(ttft_s, tpot_s, slots)
        self.tail_s, self.tail_every, self.ends, self.started = tail_s, tail_every, [], 0

    def submit(self, id, job):
        self.queue[id] = job, Reply(id, sent=self.time, prompt_tokens=len(job.prompt))
        self.admit()

    def admit(self):
        while self.queue and len(self.running) < self.slots:
            job, reply = self.queue.pop(next(iter(self.queue)))
            self.running[reply.id], self.started = reply, self.started + 1
            first = self.time + self.ttft_s + self.tail_s * (self.started % self.tail_every == 0)
            reply.times.extend(first + place * self.tpot_s for place in range(job.output_len))
            reply.counts.extend([1] * job.output_len)
            reply.token_ids = [5] * job.output_len if job.keep_output else None
            heapq.heappush(self.ends, (reply.times[-1], reply.id))

    def poll(self, until):
        while not self.finished and self.ends and self.ends[0][0] <= until:
            self.time, id = heapq.heappop(self.ends)
            if id in self.running:
                self.end(self.running.pop(id))
        self.time = self.time if self.finished else max(self.time, until)
        replies, self.finished = self.finished, []
        return replies

    def cancel(self, id):
        if id in self.queue or id in self.running:
            self.end(self.queue.pop(id)[1] if id in self.queue else self.running.pop(id), "cancelled")


class Batching(VirtualEngine):
    """It has no queue. Each step gives every request a token, and takes longer the more there are."""

    def __init__(self, step_s=0.01, each_s=0.002):
        super().__init__()
        self.step_s, self.each_s, self.step_ends = step_s, each_s, None

    def admit(self):
        if self.step_ends is None and (self.queue or self.running):
            self.running |= self.queue
            self.queue, self.step_ends = {}, self.time + self.step_s + self.each_s * len(self.running)

    def poll(self, until):
        while not self.finished and self.step_ends is not None and self.step_ends <= until:
            self.time = self.step_ends
            for id, (job, reply) in list(self.running.items()):
                reply.times.append(self.time)
                reply.counts.append(1)
                reply.token_ids.append(5)
                if len(reply.times) == job.output_len:
                    self.end(self.running.pop(id)[1])
            self.step_ends = None
            self.admit()
        self.time = self.time if self.finished else max(self.time, until)
        replies, self.finished = self.finished, []
        return replies

    def cancel(self, id):
        if id in self.queue or id in self.running:
            self.end((self.queue if id in self.queue else self.running).pop(id)[1], "cancelled")


@contextlib.contextmanager
def taking_turns():
    """A launch in this process then measures as it does among others."""
    numbers = itertools.count()
    with (
        mock.patch.object(Turns, "interleaved", property(lambda self: True, lambda self, value: None), create=True),
        mock.patch.object(Turns, "wait_to_load", lambda self, backend: None),
        mock.patch.object(Turns, "wait_for_trial", lambda self: next(numbers)),
        mock.patch.object(Turns, "placed", lambda self: contextlib.nullcontext()),
        mock.patch.object(Turns, "another_round", lambda self, point, points, wanted: wanted),
        mock.patch.object(Turns, "longest", lambda self, seconds: seconds),
    ):
        yield
