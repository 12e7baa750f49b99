"""A run's raw files: their columns, and writing them so that a crash loses only the trial in progress."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llm_bench.records import Done, Fact, Reading, SyncWeights, Window

SCHEMA_VERSION = 1
LOG = "engine.log"
COMPLETE = ("ok", "unsupported")  # the statuses of a run that is no failure, and is not run again
COLUMNS = {
    "trials.csv": "trial kind point load slots start_s end_s stopped client_cpu_s requests chunks commands",
    "requests.csv": (
        "trial request due_s sent_s first_s end_s status error prompt_tokens output_tokens cached_tokens tpot_s held_s "
        "chunks counted_by finish_reason planned_prompt_tokens planned_output_tokens planned_cached_tokens samples "
        "probe replica adapter conversation weight_version"
    ),
    "chunks.csv.gz": "request choice time_us tokens",
    "commands.csv": "trial command due_s sent_s end_s status error adapter phase bytes",
    "facts.csv": "trial metric unit value phase note",
    "findings.csv": "trial check severity detail",
    "samples.csv": "time_s meter value method device note",
}


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines([text] if isinstance(text, str) else text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1, default=str) + "\n")


def _cell(value: Any) -> Any:
    return as_text(value) if type(value) is str and value else value


class RunFiles:
    """Appends to the raw files of one run. Times are stored in seconds since `origin`.

    A trial's row in trials.csv is written last, and counts its rows in the other files. Rows beyond those counts
    belong to a trial that never finished, and readers ignore them.
    """

    def __init__(self, folder: Path, origin: float, scrub: Any = str) -> None:
        self.folder, self.origin, self._scrub = folder, origin, scrub
        self.trials = 0
        self._versions = [(0.0, 0)]  # from when each weight version is live

    def create(self) -> None:
        for name, columns in COLUMNS.items():
            header = f"{columns.replace(' ', ',')}\n".encode()
            (self.folder / name).write_bytes(gzip.compress(header, mtime=0) if name.endswith(".gz") else header)

    def _append(self, name: str, rows: Iterable[Sequence[Any]]) -> None:
        source = iter(rows)
        while some := list(itertools.islice(source, 4096)):
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in row] for row in some)
            # Whole lines in one write, since the parent and the child both add to samples.csv.
            with (self.folder / name).open("ab") as file:
                file.write(text.getvalue().encode(errors="replace"))

    def _time(self, time: float | None) -> float | None:
        return None if time is None else round(time - self.origin, 7)

    def add_samples(self, readings: Iterable[Reading]) -> None:
        self._append("samples.csv", ((self._time(reading.time), *reading[1:]) for reading in readings))

    def add_finding(self, trial: int | None, check: str, severity: str, detail: str) -> None:
        self._append("findings.csv", [(trial, check, severity, self._scrub(detail))])

    def add_trial(self, kind: str, point: Mapping[str, Any], window: Window, facts: Iterable[Fact] = ()) -> int:
        trial = self.trials
        requests, commands = sorted(window.requests, key=lambda done: done.reply.id), window.commands
        for done in commands:
            if isinstance(done.command, SyncWeights) and done.reply.status == "ok":
                self._versions.append((done.reply.done, done.command.version))
        self._append("requests.csv", (self._request_row(trial, done) for done in requests))
        self._append("commands.csv", (self._command_row(trial, done) for done in commands))
        self._append("facts.csv", ((trial, *fact) for fact in facts))
        chunks = self._add_chunks(requests)
        span = self._time(window.start), self._time(window.end), int(window.stopped), window.client_cpu_s
        labels = trial, kind, json.dumps(point), window.load, window.slots
        self._append("trials.csv", [(*labels, *span, len(requests), chunks, len(commands))])
        self.trials += 1
        return trial

    def _request_row(self, trial: int, done: Done) -> Sequence[Any]:
        reply = done.reply
        times = map(self._time, (done.due, reply.sent, done.first, done.end))
        counts = reply.prompt_tokens, reply.output_tokens, reply.cached_tokens
        how = done.tpot, round(done.held_s, 7), len(reply.times), reply.counted_by, reply.finish_reason
        planned = done.input_len, done.output_len, done.planned_cached, done.samples, int(done.probe)
        version = next(version for since, version in reversed(self._versions) if since <= (reply.sent or done.due))
        tags = reply.replica, done.adapter, done.conversation, version
        return (
            trial,
            reply.id,
            *times,
            reply.status,
            reply.error and self._scrub(reply.error),
            *counts,
            *how,
            *planned,
            *tags,
        )

    def _command_row(self, trial: int, done: Done) -> Sequence[Any]:
        assert done.command
        reply, fields = done.reply, vars(done.command)
        times = map(self._time, (done.due, reply.sent, reply.done))
        about = fields.get("adapter"), fields.get("part"), fields.get("size_bytes")
        return trial, done.command.kind, *times, reply.status, self._scrub(reply.error), *about

    def _add_chunks(self, requests: list[Done]) -> int:
        """The largest file by far: whole microseconds, formatted a request at a time."""
        total, origin = 0, self.origin
        if not requests:
            return 0
        with gzip.GzipFile(self.folder / "chunks.csv.gz", "ab", compresslevel=1, mtime=0) as file:
            for reply in (done.reply for done in requests):
                size = len(reply.times)
                times = [int((time - origin) * 1e6 + 0.5) for time in reply.times]
                # A server that gives only a total leaves the size of each chunk unknown, unless all must be 1.
                known = reply.output_tokens == sum(reply.counts)
                cells = zip(reply.choices or [0] * size, times, reply.counts, strict=True)
                line = b"%d,%%d,%%d,%b\n" % (reply.id, b"%d" if known else b"%.0r")
                file.write(line * size % tuple(itertools.chain.from_iterable(cells)))
                total += size
        return total
