"""Cuts a long plan into short rounds, so that several engines can take turns at it.

The cuts depend only on the plan, so every engine gets the same requests in each round.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator

from llm_bench.load.backlog import Task

# A round starts on an idle engine and drains at its end, so it must be several times as long as a task.
_WAVES = 3  # of a closed loop: how many tasks each slot takes at least
_LEAST_BUSY = 0.9  # the share of a closed loop's round for which its slots are in use
_SHORTEST_IN_TASKS = 2
_LONGEST_IN_TASKS = 8
_LONGEST_AT_LEAST_S = 1.0
_ROUNDS_WANTED = 4


def by_count(tasks: Iterable[Task], slots: int, total: int | None) -> Iterator[list[Task]]:
    """The rounds of a closed loop. `total` counts the tasks. What is left over at the end joins the last round."""
    waves = _WAVES if total is None else max(1, min(_WAVES, total // slots // 2))
    full: list[Task] = []
    growing: list[Task] = []
    busy_until = [0] * slots  # for each slot, in output tokens
    for task in tasks:
        growing.append(task)
        heapq.heapreplace(busy_until, busy_until[0] + task.job.output_len)
        # Uneven lengths drain slowly, and a case that is slow only under full load would look better for it.
        if len(growing) >= waves * slots and sum(busy_until) >= _LEAST_BUSY * slots * max(busy_until):
            if full:
                yield full
            full, growing, busy_until = growing, [], [0] * slots
    if full or growing:
        yield full + growing


def round_length_s(task_s: float, total_s: float | None) -> float:
    """For an open loop whose tasks take about `task_s`, and whose arrivals take `total_s`."""
    longest_s = max(_LONGEST_IN_TASKS * task_s, _LONGEST_AT_LEAST_S)
    if total_s is None:
        return longest_s
    length_s = min(max(total_s / _ROUNDS_WANTED, _SHORTEST_IN_TASKS * task_s), longest_s)
    return total_s / max(1, math.floor(total_s / length_s + 1e-9))


def by_time(tasks: Iterable[Task], length_s: float) -> Iterator[list[Task]]:
    """The rounds of an open loop. Each starts at the last arrival of the one before, so no gap is lost."""
    start_s = 0.0
    for _, stretch in itertools.groupby(tasks, key=lambda task: int((task.due_s or 0) / length_s + 1e-9)):
        round_tasks = list(stretch)
        yield [dataclasses.replace(task, due_s=(task.due_s or 0) - start_s) for task in round_tasks]
        start_s = round_tasks[-1].due_s or 0
