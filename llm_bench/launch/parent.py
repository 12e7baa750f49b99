"""The parent's side of a launch: it answers the child, keeps its log, samples the meters and holds the deadlines."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import select
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from llm_bench.errors import RunError, UsageError
from llm_bench.launch import diagnosis, messages
from llm_bench.launch.diagnosis import temporary_folder_advice
from llm_bench.launch.messages import Answer, Ended, Freshness, FromChild, FromParent, Question
from llm_bench.launch.recorder import Recorder
from llm_bench.launch.spawn import Child, Spawner, spawn_child
from llm_bench.launch.spec import LaunchSpec
from llm_bench.launch.turns import Waiting
from llm_bench.meters.sampler import Sampler
from llm_bench.records import Finding, TrialKind, now
from llm_bench.records.phases import latest_phase
from llm_bench.store.layout import LOG
from llm_bench.store.run_record import Interleaving, RunRecord, RunStatus

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")  # and the movements of progress bars
_STOP_S = 8.0  # for the child to stop its engine
_LAST_WORDS_S = 1.0  # a worker that outlives the child may never stop writing to the log
_UNMETERED_TICK_S = 0.5
_SUSPENDED_S = 1.0  # a tick that is this late was not merely kept waiting


class Listener:
    """Whoever shows a launch's progress."""

    def on_message(self, message: FromChild) -> None: ...

    def on_phase(self, phase: str) -> None:
        """The engine's start has reached this phase."""

    def on_tick(self) -> None:
        """At least once a second."""

    def on_resume(self, suspended_s: float) -> None: ...


class _Limit(NamedTuple):
    """How long the child may stay silent, and what it has failed to do if it is silent for longer."""

    key: str
    seconds: float
    task: str


class _Pipe:
    """Hands on whole lines only, so that no message or secret is cut in two."""

    def __init__(self, file: IO[bytes], on_lines: Callable[[bytes], None]) -> None:
        self.fd, self._on_lines = file.fileno(), on_lines
        self.is_open = True
        self._partial = b""

    def read(self) -> None:
        data = os.read(self.fd, 1 << 16)
        if not data:
            self.is_open = False
            data = b"\n"  # ends a last line that has no end
        lines, _, self._partial = (self._partial + data).rpartition(b"\n")
        if lines:
            self._on_lines(lines)


def _read_ready(pipes: Sequence[_Pipe], timeout_s: float) -> bool:
    """Wait for any of the pipes, read from those that are ready, and say whether there were any."""
    by_fd = {pipe.fd: pipe for pipe in pipes if pipe.is_open}
    poller = select.poll()
    for fd in by_fd:
        poller.register(fd, select.POLLIN)
    ready = poller.poll(max(0.0, timeout_s) * 1000)
    for fd, _ in ready:
        by_fd[fd].read()
    return bool(ready)


class Launch:
    """`run` does everything for a launch that runs alone.

    With `interleaving`, the child stops to ask before it loads and before each trial. The caller then enters `running`,
    and calls `watch` and `answer` in turn until the launch `is_over`. It can hold several launches in this way.
    `findings` are stored with the launch.
    """

    def __init__(
        self,
        spec: LaunchSpec,
        folder: Path,
        listener: Listener | None = None,
        *,
        interleaving: Interleaving | None = None,
        freshness: Freshness | None = None,
        findings: Sequence[Finding] = (),
        final_folder: Path | None = None,
        spawn: Spawner = spawn_child,
    ) -> None:
        self.spec = spec
        self.question: Question | None = None  # the child waits for its answer
        self.neighbour_pids: Sequence[int] = ()  # the children that it takes turns with
        self.is_over = False  # its processes are gone, and its record is final
        self._listener, self._findings, self._spawn = listener or Listener(), findings, spawn
        self._recorder = Recorder(spec, folder, final_folder)
        self.record.interleaving = interleaving
        self._freshness = freshness or Freshness(secrets.randbits(32))
        self._meters = spec.meters
        self._resources = contextlib.ExitStack()
        self._sampler: Sampler | None = None
        self._ending: Ended | None = None
        self._waiting = Waiting()
        self._has_had_a_turn = False
        self._start_limit = _Limit("start_s", spec.start_limit_s, "start")
        self._stall_limit = _Limit("stall_s", spec.stall_limit_s, "finish any request or command")

    @property
    def record(self) -> RunRecord:
        return self._recorder.record

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def has_ended_itself(self) -> bool:
        return self._ending is not None

    def resident_bytes(self) -> int:
        """The memory of its processes at this moment."""
        return self._sampler.resident_bytes() if self._sampler and not self.is_over else 0

    def run(self) -> RunRecord:
        """A failed launch is a result. Only a folder that cannot be written raises."""
        with self.running():
            watch([self])
        return self.record

    @contextlib.contextmanager
    def running(self) -> Iterator[Launch]:
        """Start the child. However this context is left, nothing of the launch goes on running."""
        try:
            self._recorder.create(self._findings)
            try:
                self._start_child()
                yield self
            finally:
                if not self.is_over:
                    self._close(Ended(RunStatus.INTERRUPTED, "the command was interrupted"))
        except OSError as error:
            with contextlib.suppress(OSError):
                self.record.ended_at = time.time()
                self._recorder.failed_outside(f"cannot write the results: {error.strerror}")
            raise RunError(
                f"cannot write to {error.filename or self._recorder.folder}: {error.strerror}. "
                "What has been measured is kept. Make room, and run the same command to resume."
            ) from None

    def answer(self, answer: Answer) -> None:
        assert self.question, "the child has asked nothing"
        self.question = None
        self._waiting.end(self._cpu_s())
        self._has_had_a_turn |= isinstance(answer, messages.MayRun)
        self._allow(self._start_limit if isinstance(answer, messages.MayLoad) else self._stall_limit)
        self._tell(answer)

    @property
    def _interval_s(self) -> float:
        has_nothing_to_sample = self._sampler and self._sampler.is_empty and self._ending is None
        return _UNMETERED_TICK_S if has_nothing_to_sample else self._meters.interval_s

    def _cpu_s(self) -> float:
        return self._sampler.cpu_s() if self._sampler else 0.0

    def _start_child(self) -> None:
        folder, spec = self._recorder.folder, self.spec
        self._log = self._resources.enter_context((folder / LOG).open("wb", buffering=0))
        self._child: Child = self._resources.enter_context(self._spawn(spec.python))
        self._pipes = _Pipe(self._child.messages, self._on_message_lines), _Pipe(self._child.output, self._on_output)
        self._next_sample = self._ticked = now()
        self._allow(self._start_limit)
        origin = self._recorder.files.origin
        take_turns = self.record.interleaving is not None
        where = str(folder), origin, spec.import_paths
        self._tell(messages.Order(spec.config, *where, take_turns, os.getpid(), self._freshness, self._child.lingers))

    def _tell(self, message: FromParent) -> None:
        with contextlib.suppress(BrokenPipeError):  # `_tick` notices that the child is gone
            self._child.orders.write(messages.encode(message))

    def _allow(self, limit: _Limit) -> None:
        self._limit = limit
        self._skip_suspension()
        self._deadline = now() + limit.seconds

    def _on_output(self, lines: bytes) -> None:
        text = _COLOUR.sub("", lines.decode(errors="replace")).replace("\r\n", "\n").replace("\r", "\n")
        self._log.write(self._recorder.redactor.text(text).encode() + b"\n")
        if phase := latest_phase(text):
            self._listener.on_phase(phase)

    def _on_message_lines(self, lines: bytes) -> None:
        for line in lines.split(b"\n"):
            try:
                message = messages.decode_from_child(line)
            except json.JSONDecodeError:  # the child died in mid-line
                continue
            except msgspec.ValidationError as error:  # a user's own class gave it a value of the wrong type
                message = Ended(RunStatus.FAILED, f"the launch's process sent a bad message: {error}")
            if isinstance(message, messages.Warn):
                message.text = self._recorder.redactor.text(message.text)
            if self._ending is None:
                self._on_message(message)
                self._listener.on_message(message)

    def _on_message(self, message: FromChild) -> None:
        match message:
            case messages.BackendMade():
                self._recorder.backend_made(message)
                self._open_meters(message)
            case messages.Described():
                if message.fresh_by:
                    self.record.extra["fresh_by"] = message.fresh_by
                self._recorder.described(message)
            case messages.Stage(stage):
                self._allow(self._start_limit if stage == TrialKind.LOAD else self._stall_limit)
            case messages.Started():
                assert self._sampler
                self._sampler.adopt(message.worker_pids)
                self._sampler.narrow(message.gpus)
                self._recorder.started(message, self._sampler)
                self._allow(self._stall_limit)
            case messages.Progress() | messages.Warn():
                self._allow(self._limit)
            case messages.ReadyToLoad() | messages.ReadyForTrial() | messages.RoundOffer() | messages.Proposal():
                self.question = message
                self._deadline = math.inf  # a child that waits is not hung
                if self._has_had_a_turn:
                    self._waiting.begin(self._cpu_s())
            case messages.Ended():
                self._sample(last=True)
                self._ending = message
                self._deadline, self._next_sample = now() + (0 if self._child.lingers else _STOP_S), now()

    def _open_meters(self, made: messages.BackendMade) -> None:
        meters, is_local = self._meters, made.local
        if self.record.is_virtual or made.forecast:  # this machine is not the one that the figures are about
            meters, is_local = replace(meters, memory=False, gpus=None), not self.record.is_virtual
        try:
            self._sampler = Sampler(
                meters, self._child.pid, is_local, made.simulated, self.neighbour_pids, made.client_apart
            )
        except UsageError as error:
            self._ending = Ended(RunStatus.FAILED, str(error), bad_input=True)
            self._deadline = now()
            return
        self._sample()
        energy_window_s = meters.min_window_s if self._sampler.reads_energy else None
        self._tell(messages.MetersOpen(energy_window_s, meters.idle_s))

    def _sample(self, last: bool = False) -> None:
        if self._sampler and self._ending is None:
            self._recorder.add_readings(self._sampler.sample(last))

    def _tick(self) -> None:
        """Do what the time calls for: sample the meters, and close the launch if its child is gone or hangs."""
        self._skip_suspension()
        self._listener.on_tick()
        if (status := self._child.exit_status()) is not None:
            self._read_last_words()
            self._close(self._ending or Ended(RunStatus.FAILED, diagnosis.sudden_exit(status), engine_failed=True))
        elif now() >= self._deadline:
            limit = self._limit
            hangs = f"the engine hangs: it did not {limit.task} within limits.{limit.key}={limit.seconds:g} s"
            self._close(self._ending or Ended(RunStatus.FAILED, hangs))
        elif now() >= self._next_sample:
            self._next_sample = max(self._next_sample + self._interval_s, now())
            self._sample()

    def _skip_suspension(self) -> None:
        """The child holds still while this process is suspended, as by Ctrl-Z, so that time is no sign of a hang."""
        late_s = now() - self._ticked - self._interval_s
        self._ticked = now()
        if late_s > _SUSPENDED_S:
            self._deadline += late_s
            self._listener.on_resume(late_s)

    def _read_last_words(self) -> None:
        message_pipe, output_pipe = self._pipes
        while _read_ready([message_pipe], timeout_s=0):
            pass
        until = now() + _LAST_WORDS_S
        while now() < until and _read_ready([output_pipe], timeout_s=0):
            pass

    def _close(self, ending: Ended) -> None:
        has_failed = ending.status == RunStatus.FAILED and not ending.bad_input
        advice = temporary_folder_advice(ending.error or "", self._recorder.folder) if has_failed else ""
        self._resources.close()
        self.question = None
        if finding := self._waiting.finding(self.record.hardware.cpu_count):
            self._recorder.files.add_finding(None, *finding)
        self._recorder.ended(ending, advice)
        self.is_over = True


def watch(launches: Sequence[Launch]) -> None:
    """Serve these launches until each is over, or waits for an answer.

    Meters are sampled and logs are read only inside this call, so pass every launch that is running.
    """
    while any(not launch.is_over and not launch.question for launch in launches):
        running = [launch for launch in launches if not launch.is_over]
        pipes = [pipe for launch in running for pipe in launch._pipes]
        _read_ready(pipes, timeout_s=min(launch._next_sample for launch in running) - now())
        for launch in running:
            launch._tick()
