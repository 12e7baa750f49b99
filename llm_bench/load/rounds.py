"""Cuts a loop into short rounds, so that several engines can take turns at it.

The cuts depend only on the tasks, so every engine gets the same ones in each round. A round also has a lead-in and a
lead-out, so it is several times as long as a task, or they would take most of the time.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator

from llm_bench.load.backlog import Task

_WAVES = 3  # of a closed loop: how many tasks each slot takes at least
_LEAST_BUSY = 0.9  # the share of a closed loop's round for which its own tasks keep the slots in use
_LATENCIES = 8  # of an open loop: how long a round lasts at least
_FEWEST_ARRIVALS = 50


def of_closed_loop(tasks: Iterable[Task], slots: int, total: int | None) -> Iterator[list[Task]]:
    """`total` counts the tasks. What is left over at the end joins the last round."""
    waves = _WAVES if total is None else max(1, min(_WAVES, total // slots // 2))
    full: list[Task] = []
    growing: list[Task] = []
    busy_until = [0] * slots  # for each slot, in output tokens
    for task in tasks:
        growing.append(task)
        heapq.heapreplace(busy_until, busy_until[0] + task.job.output_len)
        # The lead-out lasts as long as the longest task.
        if len(growing) >= waves * slots and sum(busy_until) >= _LEAST_BUSY * slots * max(busy_until):
            if full:
                yield full
            full, growing, busy_until = growing, [], [0] * slots
    if full or growing:
        yield full + growing


def of_open_loop(tasks: Iterable[Task], in_flight: float) -> Iterator[list[Task]]:
    """`in_flight` is about how many tasks run at once. What is left over at the end joins the last round."""
    size, rest = max(_FEWEST_ARRIVALS, math.ceil(_LATENCIES * in_flight)), iter(tasks)
    full = list(itertools.islice(rest, size))
    while len(following := list(itertools.islice(rest, size))) == size:
        yield full
        full = following
    if full:
        yield full + following
