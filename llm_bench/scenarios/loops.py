"""What `serve` and `capacity` share: the warm-up, a pilot of the engine's speed, and watching a loop as it runs."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from llm_bench.bench import Bench
from llm_bench.errors import RunError
from llm_bench.load.backlog import Task
from llm_bench.load.lead import Lead
from llm_bench.load.plan import Plan
from llm_bench.records import Done, Load, TrialKind, Window
from llm_bench.scenarios.base import first_turns
from llm_bench.scenarios.shared_cache import avoid_shared_cache
from llm_bench.workloads.base import Shape

LATENCIES_TO_LAST = 20  # in that time, an overload of 5% doubles a request's latency
TIME_LIMIT_S = 120.0  # for a point or a probe that sizes itself
PILOT_LATENCIES = 15  # about how long a pilot takes
_ROWS_SAMPLED = 50
_PILOT_REQUESTS = 16
_LEAST_GAIN = 0.1  # of what further slots would add to an engine with room for them


def at_times(tasks: Iterable[Task], times: Iterable[float | None]) -> Iterator[Task]:
    return (dataclasses.replace(task, due_s=time) for time, task in zip(times, tasks, strict=False))


def warm_up(bench: Bench, shape: Shape, count: int, slots: int, *key: object) -> Window | None:
    if not count:
        return None
    tasks = first_turns(bench.tasks(shape, count, *key, warm=True), count)
    window = bench.trial(Plan(tasks, Load.CLOSED, slots=min(slots, count)), shape, TrialKind.WARMUP, total=count)
    avoid_shared_cache(bench)
    return window


def request_length_s(bench: Bench, shape: Shape, warm: Window | None) -> float:
    """About how long a request takes, or 0 if there was no warm-up."""
    workload = bench.workload
    request_s = statistics.median(done.end - done.due for done in warm.done) if warm else 0.0
    if warm and workload.outline.size and not workload.extras.embeds:  # a file's warm-up requests are cut short
        rows = itertools.islice(workload.tasks(bench.prompter, shape, 0), _ROWS_SAMPLED)
        warm_len = next(bench.tasks(shape, warm=True)).job.output_len
        request_s *= max(1.0, statistics.fmean(task.job.output_len for task in rows) / warm_len)
    return request_s


def pilot(bench: Bench, shape: Shape, slots: int, most_slots: int, enough: float = math.inf) -> float:
    """The requests/s that the engine can serve, from short closed loops that grow until they gain no more.

    It ends sooner if it reaches `enough` or `most_slots`, and the engine may then be faster than it says.
    """
    rate = gain_needed = 0.0
    while True:
        slots, key = min(slots, most_slots), ("pilot", shape, slots, enough)
        count = slots * max(2, math.ceil(_PILOT_REQUESTS / slots))
        tasks, others = (bench.sample(shape, *key, side, count=count, again=True) for side in ("measured", "lead"))
        lead = Lead((Task(task.job) for task in others), slots)
        window = bench.trial(Plan(first_turns(tasks, count), Load.CLOSED, slots, lead=lead), shape, TrialKind.WARMUP)
        served = [done.end - done.due for done in window.done if done.reply.status == "ok"]
        if not (served or rate):
            raise RunError(f"every request failed: {window.done[0].reply.error}")
        # Little's law, which holds even where the requests end in waves.
        before, rate = rate, slots * len(served) / count / max(statistics.fmean(served or [1.0]), 1e-6)
        if rate >= enough or slots == most_slots or rate < before * (1 + gain_needed):
            return max(before, rate)
        factor = math.ceil(min(4, max(2, enough / rate)))
        slots, gain_needed = slots * factor, _LEAST_GAIN * (factor - 1)


class Timings:
    """Of the measured requests that have been served so far, for a scenario that must decide while they run."""

    def __init__(self) -> None:
        self._times = array("d")

    def __len__(self) -> int:
        return len(self._times) // 5

    def add(self, done: Done) -> None:
        if done.first is not None and done.reply.status == "ok" and not (done.is_lead or done.stalled):
            sizes = done.input_len or done.reply.prompt_tokens or 0, done.reply.output_tokens
            self._times.extend((done.due, done.first - done.due, done.end - done.due, *sizes))

    def keep(self, count: int) -> None:
        """Forget all but the first."""
        del self._times[5 * count :]

    def columns(self) -> np.ndarray:
        """The due times, the TTFTs, the whole latencies, and the input and output tokens, in the order of arrival."""
        rows = np.array(self._times).reshape(-1, 5)
        return rows[np.argsort(rows[:, 0], kind="stable")].T
