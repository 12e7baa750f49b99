"""Writes a launch's raw tables as it goes, so that a crash loses only what has not been handed over yet."""

from __future__ import annotations

import gzip
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llm_bench.records import Done, Fact, Point, Reading, TrialKind, Window
from llm_bench.records.steps import StepBatch
from llm_bench.store import layout
from llm_bench.store.rows import RowFormatter, as_lines
from llm_bench.store.text_files import write_atomically

_REQUESTS_PER_WRITE = 4096
_WRITTEN_EARLY = (layout.REQUESTS, layout.CHUNKS, layout.COMMANDS)


def _header(name: str) -> bytes:
    return (",".join(layout.COLUMNS[name]) + "\n").encode()


def _create(path: Path) -> None:
    header = _header(path.name)
    path.write_bytes(gzip.compress(header, mtime=0) if path.suffix == ".gz" else header)


def _append(path: Path, data: bytes) -> None:
    """In one write, since the parent and the child both add to samples.csv."""
    if data:
        with path.open("ab") as file:
            file.write(data)


def _size(path: Path) -> int:
    """It makes the file if there is none."""
    with path.open("ab") as file:
        return file.tell()


class RunFiles:
    """Appends to the raw tables of one launch. Times are stored in seconds since `origin`.

    A trial's row is written last, and counts its rows in the other files. Readers ignore rows beyond those counts.
    `scrub` takes the secrets out of a text.
    """

    def __init__(self, folder: Path, origin: float, scrub: Callable[[str], str] = str) -> None:
        self.folder = folder
        self.rows = RowFormatter(origin, scrub)
        self.trials = 0
        self.saves_outputs = self.has_steps = False
        self._open: OpenTrial | None = None

    @property
    def origin(self) -> float:
        return self.rows.origin

    @origin.setter
    def origin(self, time: float) -> None:
        self.rows.origin = time

    def create(self) -> None:
        for name in layout.COLUMNS:
            if name not in layout.OF_STEPS:
                _create(self.folder / name)

    def keep_steps(self) -> None:
        """Call it before a trial that has steps is opened."""
        for name in () if self.has_steps else layout.OF_STEPS:
            _create(self.folder / name)
        self.has_steps = True

    def sizes(self) -> dict[str, int]:
        return {name: (self.folder / name).stat().st_size for name in layout.COLUMNS if name not in layout.OF_STEPS}

    def add_samples(self, readings: Iterable[Reading]) -> None:
        _append(self.folder / layout.SAMPLES, as_lines((self.rows.time(time), *rest) for time, *rest in readings))

    def add_finding(self, trial: int | None, check: str, severity: str, detail: str) -> None:
        _append(self.folder / layout.FINDINGS, as_lines([(trial, check, severity, self.rows.scrub(detail))]))

    def add_trial(
        self, kind: TrialKind | str, point: Mapping[str, Any], window: Window, facts: Iterable[Fact] = ()
    ) -> int:
        """A whole trial at once."""
        trial = self.open_trial(point, kind)
        trial.add(window.done)
        trial.close(kind, window, facts)
        return trial.number

    def open_trial(self, point: Mapping[str, Any], kind: TrialKind | str = TrialKind.MEASURE) -> OpenTrial:
        """A trial's rows are neighbours, so only one can be open. An earlier one that still is gets dropped."""
        if self._open and self._open.is_open:
            self._open.drop()
        self._open = OpenTrial(self, Point(point), self.saves_outputs and kind == TrialKind.MEASURE)
        return self._open


class OpenTrial:
    """A trial whose jobs are stored as they finish."""

    def __init__(self, files: RunFiles, point: Point, saves_outputs: bool) -> None:
        self._files, self._rows, self._folder = files, files.rows, files.folder
        self.number, self.point = files.trials, point
        self.is_open = True
        self.requests = self._chunks = self._commands = 0
        self._step_rows = dict.fromkeys(layout.OF_STEPS if files.has_steps else (), 0)
        self._saves_outputs = saves_outputs
        written = (*_WRITTEN_EARLY, layout.OUTPUTS) if saves_outputs else _WRITTEN_EARLY
        self._sizes = {name: _size(self._folder / name) for name in (*written, *self._step_rows)}

    def add(self, jobs: Sequence[Done], after_each: Callable[[Done], None] = lambda done: None) -> None:
        """`after_each` gets each request once its lines are made."""
        commands = [self._rows.of_command(self.number, done) for done in jobs if done.command]
        _append(self._folder / layout.COMMANDS, as_lines(commands))
        self._commands += len(commands)
        requests = sorted((done for done in jobs if not done.command), key=lambda done: done.reply.id)
        for start in range(0, len(requests), _REQUESTS_PER_WRITE):
            self._add_requests(requests[start : start + _REQUESTS_PER_WRITE], after_each)

    def _add_requests(self, requests: Sequence[Done], after_each: Callable[[Done], None]) -> None:
        lines, chunk_lines, output_lines = [], [], []
        for done in requests:
            lines.append(self._rows.request_line(self.number, done))
            chunk_lines.append(self._rows.chunk_lines(done.reply))
            if self._saves_outputs and not done.is_lead:
                output_lines.append(self._rows.output_line(self.number, done))
            done.output = None
            after_each(done)
        _append(self._folder / layout.OUTPUTS, b"".join(output_lines))
        _append(self._folder / layout.CHUNKS, gzip.compress(b"".join(chunk_lines), compresslevel=1, mtime=0))
        _append(self._folder / layout.REQUESTS, b"".join(lines))
        self.requests += len(requests)
        self._chunks += sum(len(done.reply.times) for done in requests)

    def add_steps(self, batch: StepBatch) -> None:
        for name, rows in zip(layout.OF_STEPS, batch, strict=True):
            if len(rows):
                lines = self._rows.step_lines(self.number, layout.COLUMNS[name][1:], rows)
                _append(self._folder / name, gzip.compress(lines, compresslevel=1, mtime=0))
                self._step_rows[name] += len(rows)

    def save(self, kind: TrialKind | str, window: Window) -> None:
        """Make what has been added readable as a partial trial, should this process go no further."""
        text = _header(layout.TRIALS) + self._line(kind, window, is_partial=True)
        write_atomically(self._folder / layout.UNFINISHED, text.decode())

    def close(
        self, kind: TrialKind | str, window: Window, facts: Iterable[Fact] = (), is_partial: bool = False
    ) -> None:
        scrubbed = (fact._replace(note=self._rows.scrub(fact.note or "")) for fact in (Fact(*each) for each in facts))
        _append(self._folder / layout.FACTS, as_lines((self.number, *fact) for fact in scrubbed))
        _append(self._folder / layout.TRIALS, self._line(kind, window, is_partial))
        self._files.trials += 1
        if self._saves_outputs and kind != TrialKind.MEASURE:
            os.truncate(self._folder / layout.OUTPUTS, self._sizes[layout.OUTPUTS])
        self._end()

    def drop(self) -> None:
        self._end()
        for name, size in self._sizes.items():
            os.truncate(self._folder / name, size)

    def _end(self) -> None:
        self.is_open = False
        (self._folder / layout.UNFINISHED).unlink(missing_ok=True)

    def _line(self, kind: TrialKind | str, window: Window, is_partial: bool) -> bytes:
        unfinished = window.unfinished if is_partial else None
        row = (
            self.number,
            kind,
            self.point.json,
            window.load,
            window.slots,
            self._rows.time(window.start),
            self._rows.time(max(window.start, window.span_end or window.end)),
            int(window.stopped),
            window.client_cpu_s,
            self.requests,
            self._chunks,
            self._commands,
            window.round,
            int(is_partial),
            unfinished.requests if unfinished else None,
            self._rows.time(unfinished.oldest_due) if unfinished else None,
            window.paused_s,
            self._rows.time(window.pauses[0].began) if window.pauses else None,
            self._rows.time(window.pauses[-1].ended) if window.pauses else None,
            int(window.is_steady),
            int(window.has_room),
            window.client_wait_s,
            *map(self._step_rows.get, layout.OF_STEPS),
        )
        return as_lines([row])
