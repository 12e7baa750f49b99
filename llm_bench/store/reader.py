"""Reads a launch's raw files as far as its trials count them, and checks that they agree with each other.

All damage is found here and in parsing.py. The analysis trusts what it is given, so any exception of its own is a
bug, and is not caught.
"""

from __future__ import annotations

import math
from collections import defaultdict
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import msgspec
import numpy as np

from llm_bench.records import Fact, Finding, Load, Point, Severity, Stall, TrialKind
from llm_bench.store import layout, older_formats
from llm_bench.store.parsing import RESAVED, ROWS_IN_A_PART, ChunkFile, read_recorded, read_rows, read_table, reading
from llm_bench.store.run_record import RunRecord, RunStatus
from llm_bench.store.stored import Array, ChunkRows, Recorded, Requests, Run, Series, StoredCommand, Trial

E = TypeVar("E", bound=StrEnum)

_ROUND_S = 1e-4  # a clock gives a multiple of this once in a thousand readings
_NEVER_EMPTY = ("request", "due_s", "end_s", "output_tokens", "chunks", "samples", "probe")


class _Head(NamedTuple):
    """A row of trials.csv, and where its rows are in the other files."""

    cells: dict[str, str]
    requests: slice
    chunks: slice
    commands: slice


def _optional(cell: str) -> float | None:
    return float(cell) if cell else None


def _finite(cell: str) -> float:
    if not math.isfinite(value := float(cell)):
        raise ValueError(f"{cell} is not a time")
    return value


def _member(kind: type[E], cell: str) -> E | None:
    """A user's scenario may use words of its own, which mean nothing to the analysis."""
    try:
        return kind(cell)
    except ValueError:
        return None


def _following(rows: slice, count: str) -> slice:
    if int(count) < 0:
        raise ValueError(f"a trial cannot have {count} rows")
    return slice(rows.stop, rows.stop + int(count))


def _heads(path: Path, record: RunRecord) -> list[_Head]:
    rows = read_rows(path)
    if record.status == RunStatus.OK and len(rows) != record.trials:
        raise ValueError(f"it has {len(rows)} trials, but {layout.RECORD} says {record.trials}")
    if record.status != RunStatus.OK:
        rows += _unfinished(path.parent, len(rows))
    heads = []
    requests = chunks = commands = slice(0, 0)
    for row in rows:
        requests = _following(requests, row["requests"])
        chunks = _following(chunks, row["chunks"])
        commands = _following(commands, row["commands"])
        heads.append(_Head(row, requests, chunks, commands))
    return heads


def _unfinished(folder: Path, finished: int) -> list[dict[str, str]]:
    """The row of the trial that was in progress, if it had stored any requests."""
    with reading(folder / layout.UNFINISHED) as path:
        try:
            return [row for row in read_rows(path) if int(row["trial"]) == finished]
        except FileNotFoundError:
            return []


def _requests(path: Path, count: int) -> Requests:
    table = read_table(path, count, Requests.COLUMNS)
    if not all(np.isfinite(table.column(name)).all() for name in _NEVER_EMPTY):
        raise ValueError("a row is incomplete")
    column = table.column
    if np.isinf(column("replica")).any() or (column("chunks") < 0).any() or (column("samples") < 1).any():
        raise ValueError("a row has an impossible count")
    return Requests.of_table(table)


def _are_round(times: Array) -> bool:
    steps = times / _ROUND_S
    return bool((np.abs(steps - steps.round()) < 1e-4).all())


def _refuse_rounded(path: Path, record: RunRecord, times: list[float], requests: Requests) -> None:
    """A spreadsheet saves what it shows. The requests tell whether the launch's own clock gave such round times."""
    has_changed = path.stat().st_size != record.sizes.get(path.name)
    if times and has_changed and _are_round(np.array(times)) and not _are_round(requests[:100].end_s):
        raise ValueError(f"it has been {RESAVED}")


def _commands(path: Path, count: int) -> list[StoredCommand]:
    rows = read_rows(path)[:count]
    if len(rows) < count:
        raise ValueError("rows are missing")
    return [
        StoredCommand(
            kind=row["command"],
            sent_s=_finite(row["sent_s"] or row["due_s"]),  # a user's backend need not say when it sent
            end_s=_finite(row["end_s"]),
            phase=row["phase"],
            size_bytes=_optional(row["bytes"]),
        )
        for row in rows
    ]


def _facts_by_trial(path: Path) -> dict[int, list[Fact]]:
    facts = defaultdict(list)
    for row in read_rows(path):
        fact = Fact(row["metric"], row["unit"], _optional(row["value"]), row["phase"], row["note"])
        facts[int(row["trial"])].append(fact)
    return facts


def _findings(path: Path) -> list[Finding]:
    return [Finding(row["check"], cast(Severity, row["severity"]), row["detail"]) for row in read_rows(path)]


def _series(path: Path) -> dict[tuple[str, str], Series]:
    table = read_table(path)
    pieces: dict[tuple[str, str], list[tuple[Array, Array, Array]]] = defaultdict(list)
    methods: dict[tuple[str, str], str] = {}
    for start in range(0, len(table), ROWS_IN_A_PART):
        part = slice(start, min(start + ROWS_IN_A_PART, len(table)))
        time, meter, value, method, device, note = (table.column(name, part) for name in layout.COLUMNS[path.name])
        if not np.isfinite(time).all():
            raise ValueError("a row is incomplete")
        groups = defaultdict(list)
        for row, key in enumerate(zip(meter.tolist(), device.tolist(), strict=True)):
            groups[key].append(row)
        for key, rows in groups.items():
            pieces[key].append((time[rows], value[rows], note[rows]))
            methods.setdefault(key, method[rows[0]])
    series = {}
    for key in methods:
        time, value, note = map(np.concatenate, zip(*pieces.pop(key), strict=True))
        order = np.argsort(time, kind="stable")
        series[key] = Series(time[order], value[order], note[order], methods[key])
    return series


def _trial(
    head: _Head, requests: Requests, chunks: ChunkFile, commands: list[StoredCommand], facts: dict[int, list[Fact]]
) -> Trial:
    cells, own_requests = head.cells, requests[head.requests]
    number = int(cells["trial"])
    if own_requests.chunks.sum() != int(cells["chunks"]):
        raise ValueError(f"trial {number} has another number of chunks than its requests have")
    return Trial(
        number=number,
        kind=_member(TrialKind, cells["kind"]),
        point=Point.from_json(cells["point"]),
        load=_member(Load, cells["load"]),
        slots=int(cells["slots"]) if cells["slots"] else None,
        start=_finite(cells["start_s"]),
        end=_finite(cells["end_s"]),
        stopped=cells["stopped"] == "1",
        client_cpu_s=_optional(cells["client_cpu_s"]),
        requests=own_requests,
        chunks=ChunkRows(chunks.read, head.chunks.start),
        commands=commands[head.commands],
        facts=facts.get(number, []),
        round=int(cells["round"]) if cells.get("round") else None,
        client_wait_s=_optional(cells.get("client_wait_s", "")),
        is_steady=cells.get("steady") == "1",
        has_room=cells.get("has_room") == "1",
        is_partial=cells.get("partial") == "1",
        unfinished=int(cells["unfinished"]) if cells.get("unfinished") else 0,
        complete_until=_finite(cells["complete_until_s"]) if cells.get("complete_until_s") else math.inf,
        paused_s=_finite(cells["paused_s"]) if cells.get("paused_s") else None,
        paused_span=(_finite(cells["paused_from_s"]), _finite(cells.get("paused_until_s", "")))
        if cells.get("paused_from_s")
        else None,
    )


def _recorded(folder: Path, name: str, heads: list[_Head]) -> list[Recorded | None]:
    """Each trial's rows of steps.csv.gz or of events.csv.gz."""
    with reading(folder / layout.TRIALS):
        rows = [slice(0, 0)]
        for head in heads:
            rows.append(_following(rows[-1], head.cells.get(name.partition(".")[0]) or "0"))
    if not rows[-1].stop:
        return [None] * len(heads)
    with reading(folder / name) as path:
        table = read_recorded(path, rows[-1].stop)
    return [Recorded(table, own) for own in rows[1:]]


def read_run(folder: Path, record: RunRecord) -> Run:
    """Raises Damaged, with the name of the file and what is wrong with it."""
    with reading(folder / layout.TRIALS) as path:
        heads = _heads(path, record)
    with reading(folder / layout.REQUESTS) as path:
        requests = _requests(path, heads[-1].requests.stop if heads else 0)
    chunks = ChunkFile(folder / layout.CHUNKS, requests)
    with reading(folder / layout.COMMANDS) as path:
        commands = _commands(path, heads[-1].commands.stop if heads else 0)
        _refuse_rounded(path, record, [time for each in commands for time in (each.sent_s, each.end_s)], requests)
    with reading(folder / layout.FACTS) as path:
        facts = _facts_by_trial(path)
    with reading(folder / layout.FINDINGS) as path:
        findings = _findings(path)
    older_formats.complete(record, findings)
    with reading(folder / layout.SAMPLES) as path:
        series = _series(path)
        stalls = series.pop((layout.STALLS, ""), None)
    steps, events = (_recorded(folder, name, heads) for name in layout.OF_STEPS)
    with reading(folder / layout.TRIALS) as path:
        trials = [_trial(head, requests, chunks, commands, facts) for head in heads]
        for trial, own_steps, own_events in zip(trials, steps, events, strict=True):
            if own_steps and own_events:
                trial.steps, trial.events = own_steps, own_events
            trial.may_be_proxied = record.client_apart and not record.local
            if stalls and len(trial.requests):
                own = stalls.between(trial.start, max(trial.end, trial.requests.end_s.max()))
                trial.stalls = [
                    Stall(end - length, end) for end, length in zip(stalls.time[own], stalls.value[own], strict=True)
                ]
        _refuse_rounded(path, record, [time for trial in trials for time in (trial.start, trial.end)], requests)
    passes = [folder / name for name in layout.ERROR_PASSES if record.forecast and (folder / name).is_dir()]
    unchecked = msgspec.structs.replace(record, status=RunStatus.INTERRUPTED, sizes={})  # run.json counts no pass
    return Run(folder.name, record, trials, series, findings, [read_run(each, unchecked) for each in passes])
