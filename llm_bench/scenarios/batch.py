"""Batches that are all due at once: prefill and decode, from the same pass."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench, Point
from llm_bench.config.options import Count, Counts, NonNegative, Whole, each
from llm_bench.errors import UsageError
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Window
from llm_bench.scenarios.base import Scenario, batch_of, note_reuse, single_turns
from llm_bench.workloads.base import Shape

_MAX_ROUNDS = 2000


@dataclass
class Batch(Scenario):
    point_keys = ("batch_size",)

    batch_size: Counts = 1
    iterations: Count = 5
    duration_s: NonNegative = 0.0
    warmup: Whole = 2

    @property
    def profile_size(self) -> int:
        return max(each(self.batch_size))

    def prepare(self, bench: Bench) -> Needs:
        if bench.workload.turns_each > 1:
            bench.finding("first_turns_only", "warning", "a batch takes only the first turn of each conversation")
        return Needs()

    def measure(self, bench: Bench) -> None:
        points = itertools.product(bench.workload.points(), each(self.batch_size))
        for place, (shape, size) in enumerate(points):
            point = {"batch_size": size, **shape}
            for index in range(self.warmup):
                kind = "warmup" if place or index else "cold"
                bench.trial(batch_of(bench, shape, size, index, warm=True), point, kind, total=size)
            if place and bench.workload.size:
                note_reuse(bench)
            windows: list[Window] = []
            batches, measured_s = self._batches(bench, shape, size), 0.0
            while len(windows) < self.iterations or measured_s < self.duration_s:
                windows.append(bench.trial(Plan(next(batches)), point, total=size))
                measured_s += windows[-1].end - windows[-1].start
                if len(windows) >= self.iterations and all(done.reply.status != "ok" for done in windows[-1].done):
                    break
            if self.warmup and bench.context.energy_window_s and not bench.workload.size:
                self._repeat_for_energy(bench, shape, point, windows, bench.context.energy_window_s)

    def _batches(self, bench: Bench, shape: Shape, size: int) -> Iterator[list[Task]]:
        for index in itertools.count():
            tasks = bench.tasks(shape, size, index, draw=index)
            batch = single_turns(tasks, size)
            if len(batch) < size:
                raise UsageError(f"the workload file has {len(batch)} usable row(s), too few for a batch of {size}")
            yield batch
            if bench.workload.size:
                while len(batch := single_turns(tasks, size)) == size:
                    yield batch
                note_reuse(bench)

    def _repeat_for_energy(
        self, bench: Bench, shape: Shape, point: Point, windows: list[Window], need_s: float
    ) -> None:
        """Sensors step about every 100 ms, so a phase that is too short to read is run back to back."""
        if any(done.first is None for window in windows for done in window.done):
            return
        size = point["batch_size"]
        prefill_s = min(max(done.first or 0 for done in window.done) - window.start for window in windows)
        pass_s = min(window.end - window.start for window in windows)
        for kind, span_s in (("energy_prefill", prefill_s), ("energy_pass", pass_s)):
            rounds = math.ceil(1.5 * need_s / span_s)
            if span_s < need_s and rounds <= _MAX_ROUNDS:
                tasks = single_turns(bench.tasks(shape, size, kind), rounds * size)
                if kind == "energy_prefill":
                    tasks = [Task(dataclasses.replace(task.job, output_len=1)) for task in tasks]
                bench.trial(Plan(tasks, "rounds", slots=size, lockstep=True), point, kind, total=len(tasks))
