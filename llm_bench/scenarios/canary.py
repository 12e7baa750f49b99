"""What the scenarios that change a live engine share: greedy probes, chains of commands, and background load."""

from __future__ import annotations

import dataclasses
from typing import Any

from llm_bench.bench import Bench
from llm_bench.errors import RunError
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Command, Request, Window
from llm_bench.scenarios.base import batch_of

_PROMPTS, _TOKENS = 3, 8


def canary(bench: Bench, adapter: str | None = None, index: int = 0, output_len: int = 1) -> Request:
    """A short greedy request that is the same every time."""
    prompter = bench.prompter
    prompt = prompter.from_units(prompter.draw(0, [index], _TOKENS))
    return Request(
        prompt, output_len, _TOKENS if prompter.exact else None, planned_cached=None, adapter=adapter, keep_output=True
    )


def greedy_output(bench: Bench, adapter: str | None = None) -> list[Any]:
    """What the engine says to fixed prompts, asked one at a time so that batching cannot sway it."""
    tasks = [Task(canary(bench, adapter, index, _TOKENS)) for index in range(_PROMPTS)]
    replies = [done.reply for done in bench.run(Plan(tasks, slots=1)).done]
    for reply in replies:
        if reply.status != "ok":
            raise RunError(f"the probe failed: {reply.error}")
    return [reply.token_ids or reply.text for reply in replies]


def chain(*jobs: Request | Command, due_s: float = 0.0) -> Task:
    """Jobs that run one after another. The requests among them are probes."""
    following = chain(*jobs[1:]) if jobs[1:] else None
    return Task(jobs[0], due_s, lambda reply: following, probe=isinstance(jobs[0], Request))


def require_canary(window: Window) -> None:
    for done in window.requests:
        if done.probe and done.reply.status != "ok":
            raise RunError(f"the first request after the command failed: {done.reply.error}")


class Background:
    """A batch that is in mid-decode when a command is sent, so that the command's stall shows in it."""

    def __init__(self, bench: Bench, size: int) -> None:
        self.bench, self.size, self.shape = bench, size, bench.workload.points()[0]
        if len(bench.workload.points()) > 1:
            bench.finding("first_lengths_only", "warning", f"this scenario uses only the first lengths, {self.shape}")
        for index in range(2):  # the first pass is cold
            window = bench.trial(batch_of(bench, self.shape, size, index, warm=True), self.shape, "warmup", total=size)
        prefilled = max(done.first or done.end for done in window.done)
        self._delay_s = prefilled - window.start + (window.end - prefilled) / 3

    def around(self, jobs: list[Request | Command], *key: object) -> Plan:
        plan = batch_of(self.bench, self.shape, self.size, *key, warm=True)
        return dataclasses.replace(plan, load="background", side=[chain(*jobs, due_s=self._delay_s)])
