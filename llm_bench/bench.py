"""The bench that a scenario works at: one engine, one workload, and timed windows that end as stored trials."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_bench.backends.base import Backend, JobError
from llm_bench.backends.client_hooks import ClientHooks, StartOver, hooks_of
from llm_bench.errors import BenchError, RunError
from llm_bench.host import machine
from llm_bench.host.model import Model
from llm_bench.launch.link import Link
from llm_bench.launch.messages import Described, Measured, Progress, Stage, StatsUpdate, Warn
from llm_bench.launch.supply import Supply
from llm_bench.launch.turns import Turns
from llm_bench.load.arrivals import arrival_seed
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Observer, drive
from llm_bench.load.plan import Attempt, Plan
from llm_bench.load.tally import Counts, LiveStats, Tally
from llm_bench.load.trial_writer import TrialWriter
from llm_bench.records import (
    SYSTEM_CLOCK,
    Cause,
    Clock,
    Command,
    Fact,
    Point,
    ResetCache,
    Severity,
    TrialKind,
    Window,
)
from llm_bench.records.findings import CLIENT_LIMITED
from llm_bench.store.writer import RunFiles
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.prompts import Prompter

_PAUSED_CHECK_S = 0.1
_RESET_PATIENCE_S = 30.0
_SENSOR_LAG_S = 0.2
_TICKS_BETWEEN_UPDATES = 4
_FULL_CORE = 0.9
_MOST_CLIENTS = 8


@dataclass(frozen=True)
class Context:
    """What a scenario needs to know of the launch around it."""

    repeat: int = 0
    no_weights: bool = False
    energy_window_s: float | None = None  # the shortest window that gets an energy figure; None with no such meter
    idle_s: float = 0.0


@dataclass
class Outcome:
    """A trial that has run and is not stored yet. The scenario may add its own figures to `facts`."""

    window: Window
    facts: list[Fact] = field(default_factory=list)
    remark: str = ""  # for the line that is printed when its point has finished
    is_void: bool = False  # something outside the engine disturbed it, so it gives no figure


class Bench:
    """All that a scenario sees of its launch. launch/session.py sets it up."""

    model: Model
    supply: Supply
    scratch: Path  # a temporary folder

    def __init__(
        self,
        backend: Backend,
        workload: Workload,
        files: RunFiles,
        link: Link,
        context: Context,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.backend, self.workload, self.files = backend, workload, files
        self.context, self.clock = context, clock
        self.link = link
        self.turns = Turns(self.link)
        self.cleanup = contextlib.ExitStack()  # it closes when the launch ends
        self.timeout_s = 300.0
        self.settings: dict[str, Any] = {}
        self.measured = 0  # requests in the measured trials
        self.failed = 0  # those of them that failed
        self.first_error = ""
        self._ids = itertools.count()
        self._round: int | None = None
        self._findings: set[tuple[str, str]] = set()
        self._tally, self._tallied = Tally(), ("", Point())  # the kind and the point that it is of

    @property
    def prompter(self) -> Prompter:
        return self.supply.prompter

    @property
    def is_virtual(self) -> bool:
        return self.clock is not SYSTEM_CLOCK

    @property
    def has_real_start(self) -> bool:
        """Whether the time that its engine takes to start says anything."""
        return self.backend.local and not (self.backend.forecast or self.backend.virtual)

    # Work that is not stored

    def tasks(
        self, shape: Shape, *key: object, warm: bool = False, draw: int = 0, again: bool = False
    ) -> Iterator[Task]:
        """The workload's tasks. Those of each `key` are new to the engine, and their lengths differ with `draw`.

        With `again`, they are new even if no reset of the cache comes between them and those of another key.
        """
        return self.supply.tasks(shape, key, warm, draw, again)

    def sample(self, shape: Shape, *key: object, count: int, draw: int = 0, again: bool = False) -> Iterator[Task]:
        """Like `tasks`, but without end. The first `count` stand for the whole workload."""
        return self.supply.sample(shape, key, count, draw, again)

    def replay(self, places: Sequence[int], speed: float, *key: object) -> Iterator[Task]:
        """The tasks of these rows of a trace, as they are due at `speed`."""
        return self.supply.replay(places, speed, key)

    def arrival_seed(self, *draw: int) -> int:
        return arrival_seed(self.workload.seed or 0, self.context.repeat, *draw)

    def run(self, plan: Plan, before: Callable[[], None] = lambda: None, observer: Observer | None = None) -> Window:
        """Drive a plan without storing it."""

        def beat(done: int) -> None:
            self.link.send(Progress(done))

        window = drive(self.backend, plan, self._ids, self.timeout_s, beat, before, self.clock, observer)
        hooks_of(self.backend).confirm_accepted()
        return window

    def command(self, command: Command) -> Any:
        """Run a command outside any trial, and return its result."""
        (done,) = self.run(Plan([], side=[Task(command)])).done
        if done.reply.status != "ok":
            raise JobError(f"the {command.kind} command failed: {done.reply.error}", done.reply.cause or Cause.OTHER)
        return done.reply.result

    def reset_cache(self) -> None:
        if ResetCache not in self.backend.commands:
            return
        # The engine refuses while blocks are in use, and it frees those of a cancelled request a step later.
        deadline = self.clock.now() + _RESET_PATIENCE_S
        while True:
            try:
                self.command(ResetCache())
                return
            except JobError as error:
                if error.cause is not Cause.BUSY or self.clock.now() > deadline:
                    raise
            self.clock.sleep(0.05)

    # Trials

    @contextlib.contextmanager
    def checked_trial(
        self,
        plan: Plan,
        point: Mapping[str, Any],
        kind: TrialKind | str = TrialKind.MEASURE,
        total: int | None = None,
        again: bool = False,
    ) -> Iterator[Outcome]:
        """Run one timed window, from an empty prefix cache. Its requests are stored as they finish.

        The `with` block proves that an operation took effect. If it raises, the trial is stored as invalid and gives no
        figure. `total` counts the requests that are still to come at this point, for the progress display.
        A trial that runs `again`, in place of a void one, keeps that one's turn.
        """
        round = self._round = self._round if again else self.turns.wait_for_trial()
        while not self.is_virtual and self.link.parent_is_suspended():
            self.clock.sleep(_PAUSED_CHECK_S)
        tally = self._begin_stage(plan, Point(point), kind, total)
        with self.turns.placed():
            if not plan.keeps_cache:
                self.reset_cache()
        before = tally.copy()
        # A trial with commands proves nothing until it has ended.
        writer = _Writer(self, TrialKind.INVALID if plan.side else kind, Point(point), tally, round)
        outcome = Outcome(self._run_stored(plan, writer))
        try:
            _require_commands(outcome.window)
            yield outcome
        except BenchError:
            writer.close(TrialKind.INVALID)
            raise
        if outcome.is_void:
            writer.close(TrialKind.INVALID)
            self._tally = before
            return
        writer.close(kind, outcome.facts)
        self._count(kind, tally, before.counts, outcome)

    def _begin_stage(self, plan: Plan, point: Point, kind: TrialKind | str, total: int | None) -> Tally:
        if self._tallied != (kind, point):
            self._tally, self._tallied = Tally(), (kind, point)
        done = self._tally.counts.requests
        duration_s = plan.expected_s or (plan.duration_s if plan.duration_s < math.inf else None)
        duration_s = None if self.is_virtual else duration_s
        total = done + int(total) if total else None
        self.link.send(Stage(kind, point.name, total, done, duration_s, is_timed=plan.expected_s is not None))
        return self._tally

    def _run_stored(self, plan: Plan, writer: TrialWriter) -> Window:
        try:
            window = self.run(plan, self._store_gauges, writer)
            writer.finish()
            self._store_gauges()
        except StartOver:
            writer.drop()
            raise
        except Exception:
            with contextlib.suppress(OSError):  # a full disk must not hide the first cause
                writer.salvage()
            raise
        return window

    def trial(
        self, plan: Plan, point: Mapping[str, Any], kind: TrialKind | str = TrialKind.MEASURE, total: int | None = None
    ) -> Window:
        """A `checked_trial` with nothing to check or add."""
        with self.checked_trial(plan, point, kind, total) as outcome:
            return outcome.window

    def undisturbed_trial(
        self, plan_for: Callable[[Attempt], Plan], point: Mapping[str, Any], total: int | None = None
    ) -> Window:
        """A measured `trial` that runs again, with a new plan, if the client has held it up."""
        attempt = Attempt()
        while True:
            with self.checked_trial(plan_for(attempt), point, total=total, again=attempt.number > 0) as outcome:
                following = self.attempt_after(attempt, outcome.window)
                outcome.is_void = following is not None
            if following is None:
                self._report_late_prompts(outcome.window, Point(point))
                return outcome.window
            attempt = following

    def attempt_after(self, attempt: Attempt, window: Window) -> Attempt | None:
        """The next, if the client has held this one up. One process that was too slow then gets help."""
        backend, clients = self.backend, min(_MOST_CLIENTS, len(machine.cores()) // 2)
        is_full = window.length_s > 1 and (window.client_cpu_s or 0) > _FULL_CORE * window.length_s
        # A server on this machine needs the cores itself.
        if is_full and isinstance(backend, ClientHooks) and not backend.local and backend.needs.clients == 1 < clients:
            backend.needs = replace(backend.needs, clients=clients)
            self.say(f"One process cannot keep up, so {clients} now send the load, as with scenario.clients={clients}.")
            return attempt._replace(number=attempt.number + 1)
        return attempt.after(window)

    def _report_late_prompts(self, window: Window, point: Point) -> None:
        if window.was_starved:
            detail = (
                f"at {point.name or 'this load'}, {window.late_prompts:,} of {window.finished:,} requests were put off "
                "because their prompts were not built in time, so the load was lighter than asked for"
            )
            self.finding(*CLIENT_LIMITED(detail))

    def span(self, kind: TrialKind | str, point: Mapping[str, Any], work: Callable[[], Any]) -> Window:
        """Store a trial with no jobs in it, so that the meters cover `work`."""
        return self._store_span(kind, point, work, self.turns.wait_for_trial())

    def idle(self) -> None:
        """Leave the loaded engine alone for long enough to read its idle power."""
        if self.context.energy_window_s is not None and self.context.idle_s:
            round = self.turns.wait_for_trial()
            self.clock.sleep(_SENSOR_LAG_S)
            self._store_span(TrialKind.IDLE, Point(), lambda: self.clock.sleep(self.context.idle_s), round)

    def result(self, point: Mapping[str, Any], facts: Iterable[Fact]) -> None:
        """Store figures that follow from several trials, such as the answer of a search."""
        time = self.clock.now()
        self.files.add_trial(TrialKind.RESULT, point, Window(time, time), facts)

    def _store_span(
        self, kind: TrialKind | str, point: Mapping[str, Any], work: Callable[[], Any], round: int | None
    ) -> Window:
        window = Window(self.clock.now(), round=round)
        work()
        window.end = self.clock.now()
        self.files.add_trial(kind, point, window)
        self.link.send(Progress())
        return window

    def _store_gauges(self) -> None:
        self.files.add_samples(self.backend.readings())

    def _count(self, kind: TrialKind | str, tally: Tally, before: Counts, outcome: Outcome) -> None:
        requests, failed, hopeless = (now - then for now, then in zip(tally.counts, before, strict=True))
        if kind == TrialKind.MEASURE:
            self.measured += requests
            self.failed += failed
            self.first_error = self.first_error or tally.first_error
            stats = tally.overall()
            if outcome.window.stopped or self.backend.forecast:  # some are absent, or may yet be withheld
                stats = LiveStats(stats.requests, stats.failed)
            self.link.send(Measured(stats, "" if self.backend.forecast else outcome.remark))
        elif requests and hopeless == requests:
            raise RunError(f"every warm-up request failed: {tally.first_error}")

    # Telling the user and the parent

    def finding(self, check: str, severity: Severity, detail: str, was_shown: bool = False) -> None:
        """Add a row to checks.csv, once however often it is found. A warning before any measurement is also shown."""
        if (check, detail) not in self._findings:
            self._findings.add((check, detail))
            self.files.add_finding(None, check, severity, detail)
            if severity == "warning" and not (self.measured or was_shown):
                self.warn(detail)

    def forget_progress(self) -> None:
        self._tally = Tally()

    def say(self, text: str) -> None:
        self.link.send(Warn(text, is_warning=False))

    def say_how_long(self, text: str) -> None:
        if not self.is_virtual:
            self.say(text)

    def warn(self, text: str) -> None:
        """Tell the user at once. Nothing is stored."""
        self.link.send(Warn(text))

    def loading(self, what: str = "") -> None:
        """Say that something slow starts to load. Until the next trial, `limits.start_s` is the deadline."""
        self.link.send(Stage(TrialKind.LOAD, what))

    def note_adapters(self, ranks: Mapping[str, int]) -> None:
        """Record each adapter's rank, which labels its rows in the tables."""
        self.link.send(Described(adapters=dict(ranks)))


class _Writer(TrialWriter):
    """It also tells the parent how the point stands."""

    def __init__(self, bench: Bench, kind: TrialKind | str, point: Point, tally: Tally, round: int | None) -> None:
        super().__init__(bench.files, kind, point, tally, round, bench.backend.steps)
        self._bench, self._ticks = bench, itertools.count(1)

    def tick(self) -> None:
        self.raise_if_failed()
        if next(self._ticks) % _TICKS_BETWEEN_UPDATES == 0:
            self.readings.extend(self._bench.backend.gathered_readings())
            if self.stats and not (self._bench.is_virtual or self._bench.backend.forecast):
                self._bench.link.send(StatsUpdate(self.stats))

    def wants_pause(self) -> bool:
        return not self._bench.is_virtual and self._bench.link.parent_is_suspended()


def _require_commands(window: Window) -> None:
    for done in window.commands:
        if done.command and done.reply.status != "ok":
            subjects = [getattr(done.command, name, None) for name in ("adapter", "path")]
            subject = " ".join(str(name) for name in subjects if name)
            what = f"the {done.command.kind} command failed" + (f" for {subject}" if subject else "")
            raise RunError(f"{what}: {done.reply.error}")
