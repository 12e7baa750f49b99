"""Finds out whether a server shares its prefix cache with that of another case, which gets the same prompts.

Nothing in a config shows that two addresses lead to one server, or that two commands keep one cache on disk.
"""

from __future__ import annotations

import itertools
import secrets
from dataclasses import replace

from llm_bench.bench import Bench
from llm_bench.load.backlog import Task
from llm_bench.load.plan import Plan
from llm_bench.records import Done, Load, Request, TrialKind
from llm_bench.workloads.base import Shape

_PAIRS, _PAIRS_TO_TELL = 8, 6
_LEAST_GAIN, _LEAST_GAIN_S = 0.1, 0.0005
_LEAST_CACHED = 8  # tokens


def avoid_shared_cache(bench: Bench) -> None:
    """Of each pair of prompts, every case sends the first, and only this launch the second."""
    if not bench.supply.may_share_a_cache:
        return
    shape = max(bench.workload.points(), key=lambda shape: shape.get("input_len") or 0)
    sides = "every case", secrets.token_hex()
    tasks = [_task(bench, shape, place, side) for place in range(_PAIRS) for side in sides]
    window = bench.trial(Plan(tasks, Load.CLOSED, slots=1), shape, TrialKind.WARMUP, total=len(tasks))
    done = sorted(window.done, key=lambda each: each.due)
    is_shared = sum(map(_was_cached, done[::2], done[1::2])) >= _PAIRS_TO_TELL
    bench.supply.note_cache(is_shared)
    if is_shared:
        bench.say("The server has cached another case's prompts, so this case gets its own.")


def _task(bench: Bench, shape: Shape, place: int, side: str) -> Task:
    *_, task = itertools.islice(bench.tasks(shape, side, place, again=True), place + 1)
    assert isinstance(task.job, Request)
    return Task(replace(task.job, output_len=min(1, task.job.output_len)))


def _was_cached(common: Done, own: Done) -> bool:
    if (common.reply.cached_tokens or 0) >= (own.reply.cached_tokens or 0) + _LEAST_CACHED:
        return True
    common_s, own_s = common.end - common.due, own.end - own.due
    return common.reply.status == "ok" and own_s - common_s > max(_LEAST_GAIN * own_s, _LEAST_GAIN_S)
