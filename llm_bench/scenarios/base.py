"""What every scenario has: its common keys, and the order of a run."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.options import Positive, Share
from llm_bench.errors import RunError, Unsupported
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Command, Profile, ResetCache
from llm_bench.workloads.base import Shape


@dataclass
class Scenario(ABC):
    point_keys: ClassVar[tuple[str, ...]] = ()

    timeout_s: Positive = 300.0
    max_failure_rate: Share = 0.0
    profile: bool = False

    def commands(self) -> Iterable[type[Command]]:
        """The commands that it cannot do without."""
        return ()

    def prepare(self, bench: Bench) -> Needs:
        """Check inputs before the engine loads, and say what the engine must have switched on."""
        return Needs()

    def start(self, bench: Bench) -> None:
        bench.start()
        bench.idle()

    @abstractmethod
    def measure(self, bench: Bench) -> None:
        """Run trials on the started engine."""

    @property
    def profile_size(self) -> int:
        """Requests in the profiled batch."""
        return 4

    def run(self, bench: Bench) -> None:
        backend = bench.backend
        bench.timeout_s = self.timeout_s
        for command in [*self.commands(), *[Profile] * self.profile]:
            if command not in backend.commands:
                raise Unsupported(backend.why_not(command))
        bench.open()
        with contextlib.ExitStack() as self.cleanup:
            self.scratch = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.cleanup.callback(self._report_workload, bench)
            trace = bench.files.folder / "profile"
            backend.needs = dataclasses.replace(self.prepare(bench), profile_dir=str(trace) if self.profile else None)
            self.start(bench)
            self.measure(bench)
            if self.profile:
                self._profile(bench, trace)
        self.judge(bench)

    def judge(self, bench: Bench) -> None:
        if bench.failed > self.max_failure_rate * bench.measured:
            raise RunError(
                f"{bench.failed} of {bench.measured} requests failed, more than scenario.max_failure_rate="
                f"{self.max_failure_rate:g} allows. The first: {bench.first_error}"
            )

    def _report_workload(self, bench: Bench) -> None:
        for note in bench.workload.notes():
            bench.finding(*note)

    def _profile(self, bench: Bench, trace: Path) -> None:
        shape = bench.workload.points()[0]
        bench.command(Profile(start=True))
        bench.trial(batch_of(bench, shape, self.profile_size, "profile", warm=True), shape, "profile")
        bench.command(Profile(start=False))
        if not any(trace.rglob("*.json*")):
            raise RunError(f"the profiler ran, but wrote no trace to {trace}")


def single_turns(tasks: Iterable[Task], count: int) -> list[Task]:
    return [Task(dataclasses.replace(task.job, keep_output=False)) for task in itertools.islice(tasks, count)]


def batch_of(bench: Bench, shape: Shape, size: int, *key: object, warm: bool = False) -> Plan:
    """`size` requests, all due at once."""
    return Plan(single_turns(bench.tasks(shape, size, *key, warm=warm), size))


def note_reuse(bench: Bench) -> None:
    """Say that a file's rows are sent more than once."""
    cleared = ResetCache in bench.backend.commands
    detail = "the cache is reset between trials" if cleared else "an engine with a prefix cache may remember them"
    bench.finding(
        "rows_reused", "info" if cleared else "warning", f"the file's rows are sent in several trials; {detail}"
    )
