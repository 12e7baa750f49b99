"""Canaries: short greedy requests that show whether a command to a live engine took effect, and when."""

from __future__ import annotations

from llm_bench.bench import Bench
from llm_bench.errors import RunError
from llm_bench.load.backlog import Task
from llm_bench.load.plan import Plan
from llm_bench.records import Command, Request, Window

Output = list[list[int] | str | None]  # for each canary: its token ids, or else its text

_PROMPTS = 3
_TOKENS = 8


def canary(bench: Bench, adapter: str | None = None, index: int = 0, output_len: int = 1) -> Request:
    """A short greedy request that is the same every time."""
    prompter = bench.prompter
    return Request(
        prompt=prompter.from_units(prompter.draw(0, [index], _TOKENS)),
        output_len=output_len,
        input_len=_TOKENS if prompter.exact else None,
        planned_cached=None,
        adapter=adapter,
        keep_output=True,
    )


def greedy_output(bench: Bench, adapter: str | None = None) -> Output:
    """What the engine says to fixed prompts, asked one at a time so that batching cannot sway it."""
    tasks = [Task(canary(bench, adapter, index, _TOKENS)) for index in range(_PROMPTS)]
    replies = [done.reply for done in bench.run(Plan(tasks, slots=1)).done]
    for reply in replies:
        if reply.status != "ok":
            raise RunError(f"a canary request failed: {reply.error}")
    return [reply.token_ids or reply.text for reply in replies]


def chain(*jobs: Request | Command, due_s: float = 0.0) -> Task:
    """Jobs that run one after another. The requests among them are canaries."""
    first, *rest = jobs
    following = chain(*rest) if rest else None
    return Task(first, due_s, lambda reply: following, is_canary=isinstance(first, Request))


def in_sequence(*jobs: Request | Command) -> Plan:
    """A plan of nothing but a chain."""
    return Plan([], side=[chain(*jobs)])


def require_canary(window: Window) -> None:
    for done in window.requests:
        if done.is_canary and done.reply.status != "ok":
            raise RunError(f"the first request after the command failed: {done.reply.error}")
