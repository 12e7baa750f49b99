"""An engine on a clock of its own, which only waiting advances. Every time is exact, and no test has to wait."""

from dataclasses import dataclass

from llm_bench import Backend, Reply, Request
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
