"""A backend of your own, in one file: an engine that gives every running request one token a step.

Run it with: llm-bench --config-dir examples --config-name own_backend
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from llm_bench import Backend, Command, Reply, Request
from llm_bench.records import now


class SteadyBackend(Backend):
    blocking = True  # a step runs inside `poll`

    def __init__(self, step_ms: float = 5.0, model: str | None = None) -> None:
        self.step_s = step_ms / 1000
        self.model = model  # if set, prompts are drawn from its tokenizer
        self.running: dict[int, tuple[Request, Reply]] = {}
        self.finished: list[Reply] = []

    def start(self) -> Mapping[str, object]:
        return {"step_ms": self.step_s * 1000}

    def submit(self, id: int, job: Request | Command) -> None:
        reply = Reply(id, sent=now())
        if isinstance(job, Request):
            reply.prompt_tokens = len(job.prompt)
            reply.token_ids = []  # so that its outputs can be compared with another case's
            self.running[id] = job, reply
        else:
            self.finished.append(reply.finish("error", self.why_not(type(job))))

    def next_token(self, request: Request, position: int) -> int:
        return 3 + (request.prompt[-1] + position) % 100

    def poll(self, until: float) -> list[Reply]:
        if not self.finished:
            time.sleep(self.step_s if self.running else max(0.0, until - now()))
            stamp = now()
            for id, (request, reply) in list(self.running.items()):
                if reply.token_ids is not None:
                    reply.token_ids.append(self.next_token(request, len(reply.times)))
                reply.times.append(stamp)
                reply.counts.append(1)
                if len(reply.times) == request.output_len:
                    self.finished.append(self.running.pop(id)[1].finish())
        replies, self.finished = self.finished, []
        return replies

    def cancel(self, id: int) -> None:
        if id in self.running:
            self.finished.append(self.running.pop(id)[1].finish("cancelled"))

    def stop(self) -> None:
        self.running.clear()
