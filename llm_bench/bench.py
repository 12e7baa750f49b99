"""The bench that scenarios work at: one engine, one workload, and timed windows that end as stored rows."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llm_bench.backends.base import Backend, EngineError, JobError
from llm_bench.errors import BenchError, RunError, UsageError, describe
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan, drive
from llm_bench.records import Cause, Command, Fact, ResetCache, Window, now
from llm_bench.store.writer import RunFiles
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.prompts import Prompter, salt

Point = Mapping[str, Any]
_HOPELESS = (Cause.REJECTED, Cause.UNREACHABLE)


@dataclass(frozen=True)
class Context:
    """What a scenario needs to know of the run around it."""

    repeat: int = 0
    no_weights: bool = False
    energy_window_s: float | None = None  # the shortest window that gets an energy figure; None with no such meter
    idle_s: float = 0.0


class Bench:
    """`emit` tells the parent process of progress, and of what belongs in run.json."""

    def __init__(
        self, backend: Backend, workload: Workload, files: RunFiles, emit: Callable[..., None], context: Context
    ) -> None:
        self.backend, self.workload, self.files, self.emit, self.context = backend, workload, files, emit, context
        self.timeout_s = 300.0
        self.settings: dict[str, Any] = {}
        self.measured = self.failed = 0
        self.first_error = ""
        self._ids = itertools.count()
        self._said: set[tuple[str, str]] = set()

    def open(self) -> None:
        """Check everything that can be checked before the engine loads."""
        backend, workload = self.backend, self.workload
        workload.read()
        if missing := workload.shapes_needed - backend.shapes:
            raise UsageError(f"workload.{min(missing)} is unsupported by this backend, device or endpoint")
        self.model = backend.open_model()
        self.prompter = Prompter(self.model, backend.prompt_form)
        if self.model.max_len:
            workload.check(self.model.max_len)
        # A server that outlives the run remembers its prompts, so by default it never gets the same ones twice.
        fresh = workload.seed is None and not backend.local
        self._seed = secrets.randbits(32) if fresh else workload.seed or 0
        self.emit("describe", seed=self._seed)
        if not backend.local and (not fresh or workload.has_text):
            detail = "the server's prefix cache cannot be reset: prompts that an earlier run sent will look too fast"
            self.finding("cache_not_reset", "warning", detail)
        if not self.prompter.exact:
            self.finding(
                "approximate_prompts",
                "warning",
                "no usable tokenizer was found, so made-up prompts count words, not tokens. Set backend.tokenizer.",
            )

    def start(self, store: bool = True) -> Window:
        """Load the engine, and store the time that it took unless the caller does so itself."""
        self.emit("stage", stage="load")
        window = Window(now())
        try:
            self.settings = dict(self.backend.start())
        except BenchError:
            raise
        except Exception as error:
            raise EngineError(f"the engine failed to start: {describe(error)}") from error
        window.end = now()
        self.emit("started", settings=self.settings, gpus=list(self.backend.gpus()))
        if store and self.backend.local:
            self.files.add_trial("load", {}, window, [Fact("load_time", "s", window.end - window.start)])
        if limit := self.settings.get("max_model_len"):
            self.model.max_len = limit
            self.workload.check(limit)
        return window

    def idle(self) -> None:
        """Leave the loaded engine alone for long enough to read its idle power."""
        if self.context.energy_window_s is not None and self.context.idle_s:
            time.sleep(0.2)  # the sensors lag
            self.span("idle", {}, lambda: time.sleep(self.context.idle_s))

    def span(self, kind: str, point: Point, work: Callable[[], Any]) -> Window:
        """Store a window with no jobs in it, for the meters' sake."""
        window = Window(now())
        work()
        window.end = now()
        self.files.add_trial(kind, point, window)
        self.emit("progress")
        return window

    def tasks(self, shape: Shape, *key: object, warm: bool = False, draw: int = 0) -> Iterator[Task]:
        """The workload's tasks. Their tokens depend on `key`, the seed and the repeat, but never on the backend."""
        seed = salt(self._seed, self.context.repeat, shape, warm, key)
        if warm:
            return self.workload.warm_tasks(self.prompter, shape, seed)
        return self.workload.tasks(self.prompter, shape, seed, draw)

    def run(self, plan: Plan, before: Callable[[], None] = lambda: None) -> Window:
        """Drive a plan without storing it."""
        return drive(
            self.backend, plan, self._ids, self.timeout_s, lambda done: self.emit("progress", done=done), before
        )

    def command(self, command: Command) -> Any:
        """Run a command outside any trial, and return its result."""
        reply = self.run(Plan([], side=[Task(command)])).done[0].reply
        if reply.status != "ok":
            raise JobError(f"the {command.kind} command failed: {reply.error}", reply.cause or Cause.OTHER)
        return reply.result

    def reset_cache(self) -> None:
        if ResetCache not in self.backend.commands:
            return
        # The engine refuses while blocks are in use, and it frees those of a cancelled request a step later.
        deadline = now() + 30
        while True:
            try:
                return self.command(ResetCache())
            except JobError as error:
                if error.cause is not Cause.BUSY or now() > deadline:
                    raise
                time.sleep(0.05)

    def trial(
        self,
        plan: Plan,
        point: Point,
        kind: str = "measure",
        conclude: Callable[[Window], Iterable[Fact] | None] = lambda window: None,
        total: int | None = None,
    ) -> Window:
        """One timed window, from cache reset to stored rows. Only the kind `measure` reaches the results.

        `conclude` proves that an operation took effect, and may add figures. If it raises, the trial is stored as
        invalid. `total` sizes the progress bar.
        """
        label = " ".join(f"{name}={value}" for name, value in point.items() if value is not None)
        self.emit("stage", stage=kind, label=label, total=total)
        self.reset_cache()
        window = self.run(plan, before=lambda: self.files.add_samples(self.backend.readings()))
        self.files.add_samples(self.backend.readings())
        try:
            for done in window.commands:
                if done.command and done.reply.status != "ok":
                    about = " ".join(str(vars(done.command).get(key) or "") for key in ("adapter", "path")).strip()
                    raise RunError(
                        f"the {done.command.kind} command failed{about and f' for {about}'}: {done.reply.error}"
                    )
            facts = list(conclude(window) or ())
        except BenchError:
            self.files.add_trial("invalid", point, window)
            raise
        self.files.add_trial(kind, point, window, facts)
        errors = [done.reply.error for done in window.requests if done.reply.status in ("error", "timeout")]
        if kind == "measure":
            self.measured, self.failed = self.measured + len(window.requests), self.failed + len(errors)
            self.first_error = self.first_error or next(iter(errors), "")
        elif errors and all(done.reply.cause in _HOPELESS for done in window.requests):
            raise RunError(f"every warm-up request failed: {errors[0]}")
        return window

    def finding(self, check: str, severity: str, detail: str) -> None:
        if (check, detail) not in self._said:
            self._said.add((check, detail))
            self.files.add_finding(None, check, severity, detail)
