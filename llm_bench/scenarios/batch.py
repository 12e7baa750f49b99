"""Batches that are all due at once: prefill and decode, from the same pass."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import AtOnceEach, DurationOrZero, Total, Warmups
from llm_bench.config.options import each
from llm_bench.errors import UsageError
from llm_bench.load.backlog import Task
from llm_bench.load.plan import Plan
from llm_bench.records import Load, Point, TrialKind, Window
from llm_bench.records.findings import FIRST_TURNS_ONLY, ROWS_UNUSED
from llm_bench.records.words import counted
from llm_bench.scenarios.base import (
    BATCH_HEADLINE,
    ENGINE_HEADLINE,
    REQUEST_HEADLINE,
    Scenario,
    batch_of,
    single_turns,
)
from llm_bench.scenarios.cache_room import Demand, demands
from llm_bench.scenarios.shared_cache import avoid_shared_cache
from llm_bench.workloads.base import Shape

_MOST_ENERGY_ROUNDS = 2000
_MOST_KEPT = 100  # of a point's batches, to plan its energy rounds from


@dataclass
class Batch(Scenario):
    headline_metrics = (*ENGINE_HEADLINE, "cold_latency", *BATCH_HEADLINE, *REQUEST_HEADLINE)
    brief_metrics = (
        "output_throughput", "prefill_latency", "decode_latency", "acceptance_rate", "valid_output_rate", "step_time",
        "tpot", "cost_per_million_tokens", "energy_per_token", "gpu_memory",
    )  # fmt: skip
    gated_metrics = ("prefill_latency", "decode_latency", "output_throughput")
    main_metric = "output_throughput"
    point_keys = ("batch_size",)
    measures_in_rounds = True

    batch_size: AtOnceEach = 1
    iterations: Total = 5
    duration_s: DurationOrZero = 0.0
    warmup: Warmups = 2

    @property
    def profile_size(self) -> int:
        return max(each(self.batch_size))

    def cache_demands(self, bench: Bench) -> Iterator[Demand]:
        return demands(bench, "batch_size", each(self.batch_size))

    def prepare(self, bench: Bench) -> Needs:
        if bench.workload.outline.turns_each > 1:
            bench.finding(*FIRST_TURNS_ONLY("a batch takes only the first turn of each conversation"))
        return Needs()

    def measure(self, bench: Bench) -> None:
        is_file = bool(bench.workload.outline.size)
        points = list(itertools.product(bench.workload.points(), each(self.batch_size)))
        for place, (shape, size) in enumerate(points):
            point = Point({"batch_size": size, **shape})
            for index in range(self.warmup):
                kind = TrialKind.COLD if place == index == 0 else TrialKind.WARMUP
                bench.trial(batch_of(bench, shape, size, index, warm=True), point, kind, total=size)
            if self.warmup:
                avoid_shared_cache(bench)
            windows = self._measure_point(bench, shape, point, len(points))
            if self.warmup and bench.context.energy_window_s and not is_file:
                _repeat_for_energy(bench, shape, point, windows, bench.context.energy_window_s)

    def _measure_point(self, bench: Bench, shape: Shape, point: Point, points: int) -> list[Window]:
        size = point["batch_size"]
        batches = _batches(bench, shape, size)
        windows: list[Window] = []
        trials, measured_s, wanted = 0, 0.0, True
        while bench.turns.another_round(point, points, wanted):
            left_s = self.duration_s - measured_s
            by_time = math.ceil(left_s * trials / measured_s) if measured_s else 0
            total = size * max(1, self.iterations - trials, by_time)
            window = bench.undisturbed_trial(lambda attempt: Plan(next(batches)), point, total)
            trials += 1
            if len(windows) < _MOST_KEPT:
                windows.append(window)
            measured_s += window.length_s
            # Batches that fail take no time, and would never fill `duration_s`.
            any_served = any(done.reply.status == "ok" for done in window.done)
            wanted = trials < self.iterations or (measured_s < self.duration_s and any_served)
        return windows


def _batches(bench: Bench, shape: Shape, size: int) -> Iterator[list[Task]]:
    """Without end. Made-up prompts are drawn afresh for each batch, and so is each pass through a file."""
    for index in itertools.count():
        tasks = bench.tasks(shape, size, index, draw=index)
        batch = single_turns(tasks, size)
        if len(batch) < size:
            raise UsageError(
                f"the workload file has {counted(len(batch), 'usable row')}, too few for a batch of {size}"
            )
        yield batch
        if bench.workload.outline.size:
            while len(batch := single_turns(tasks, size)) == size:
                yield batch
            if batch:
                detail = f"the file ends with {counted(len(batch), 'row')}, too few to be sent as a batch of {size}"
                bench.finding(*ROWS_UNUSED(detail))


def _repeat_for_energy(bench: Bench, shape: Shape, point: Point, windows: list[Window], needed_s: float) -> None:
    """Sensors step about every 100 ms, so a phase that is too short to read is run back to back."""
    if any(done.first is None for window in windows for done in window.done):
        return
    size = point["batch_size"]
    prefill_s = min(max(done.first or 0 for done in window.done) - window.start for window in windows)
    pass_s = min(window.length_s for window in windows)
    lengths_vary = len({(done.input_len, done.output_len) for window in windows for done in window.done}) > 1
    for kind, length_s in ((TrialKind.ENERGY_PREFILL, prefill_s), (TrialKind.ENERGY_PASS, pass_s)):
        if kind == TrialKind.ENERGY_PREFILL and bench.workload.extras.embeds:  # its pass is only a prefill
            continue
        rounds = math.ceil(1.5 * needed_s / length_s)
        if length_s >= needed_s or rounds > _MOST_ENERGY_ROUNDS:
            continue
        if lengths_vary:
            rounds += -rounds % len(windows)
        tasks = []
        for round in range(rounds):  # each has the lengths of a measured batch, and shares no prefix with another
            tasks += single_turns(bench.tasks(shape, size, kind.value, round, draw=round % len(windows)), size)
        if kind == TrialKind.ENERGY_PREFILL:
            tasks = [Task(dataclasses.replace(task.job, output_len=1)) for task in tasks]
        bench.trial(Plan(tasks, Load.ROUNDS, slots=size, lockstep=True), point, kind, total=len(tasks))
