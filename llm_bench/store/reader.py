"""Reads one run's raw files, up to its last finished trial."""

from __future__ import annotations

import csv
import dataclasses
import gzip
import io
import itertools
import json
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.errors import describe
from llm_bench.store.writer import COLUMNS, SCHEMA_VERSION

Columns = dict[str, Any]
_TEXT = ("status", "error", "counted_by", "finish_reason", "adapter", "meter", "method", "device", "note")
_SMALL_BYTES = 1 << 16
_CHUNK_TYPES = {"request": np.int32, "choice": np.int16, "time_us": np.float64, "tokens": np.float32}


class Damaged(Exception):
    """A run's files cannot be trusted."""


@dataclass
class Series:
    """One meter on one device. A NaN value is a fault, and its note says why."""

    time: Any
    value: Any
    note: Any
    method: str


@dataclass
class Trial:
    number: int
    kind: str
    point: dict[str, Any]
    load: str
    slots: int | None
    start: float
    end: float
    stopped: bool
    client_cpu_s: float | None
    requests: Columns  # one array for each column of requests.csv
    chunks: Columns  # choice, time and tokens, in the order of the requests
    commands: list[dict[str, str]] = field(default_factory=list)
    facts: list[dict[str, str]] = field(default_factory=list)

    def spread(self, values: Any) -> Any:
        """A value for each request, repeated for each of its chunks."""
        return np.repeat(values, self.requests["chunks"].astype(int))

    @cached_property
    def counting(self) -> str:
        """The method of a figure that rests on its token counts."""
        return "chunks" if (self.requests["counted_by"] == "chunks").any() else ""

    def only(self, mask: Any) -> Trial:
        if mask.all():
            return self
        rows = self.spread(mask)
        requests = {name: column[mask] for name, column in self.requests.items()}
        chunks = {name: column[rows] for name, column in self.chunks.items()}
        return dataclasses.replace(self, requests=requests, chunks=chunks)

    @cached_property
    def load_only(self) -> Trial:
        """Without the probes."""
        return self.only(self.requests["probe"] == 0)

    @cached_property
    def ok(self) -> Any:
        return self.requests["status"] == "ok"

    @cached_property
    def served(self) -> Trial:
        return self.only(self.ok)

    @cached_property
    def gaps(self) -> tuple[Any, Any]:
        """The chunk times in order of stream, and which neighbours belong to the same stream."""
        time, choice = self.chunks["time"], self.chunks["choice"]
        stream = self.spread(np.arange(len(self.ok), dtype=np.int32))
        if choice.any():
            order = np.lexsort((choice, stream))
            time, stream = time[order], (stream.astype(np.int64) << 16 | choice)[order]
        return time, stream[1:] == stream[:-1]


@dataclass
class Run:
    id: str
    info: dict[str, Any]
    trials: list[Trial]
    series: dict[tuple[str, str], Series]
    findings: list[dict[str, str]]


def read_info(folder: Path) -> dict[str, Any]:
    try:
        info = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        version = info["schema_version"]
        if version > SCHEMA_VERSION:
            raise Damaged(f"it has schema version {version}, and this llm-bench reads up to {SCHEMA_VERSION}. Upgrade.")
        needed = ("case_id", "variant_id", "status", "config", "case", "swept", "versions", "hardware")
        if missing := [key for key in needed if key not in info]:
            raise KeyError(missing[0])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"run.json: {describe(error)}") from None
    return dict(info)


def _whole_lines(path: Path) -> bytes:
    """A last line with no end was cut off as it was written."""
    data = path.read_bytes()
    data = data[: data.rfind(b"\n") + 1]
    missing = set(COLUMNS[path.name].split()) - set(data[: data.find(b"\n")].decode().strip().split(","))
    if missing:
        raise ValueError(f"the column {min(missing)} is missing")
    return data


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(_whole_lines(path).decode(errors="replace")), strict=True))


def _small_table(data: bytes, names: list[str], count: int | None) -> Columns:
    """pandas takes milliseconds for any file, and a sweep has thousands of small ones."""
    header, *rows = itertools.islice(csv.reader(io.StringIO(data.decode())), None if count is None else count + 1)
    cells = dict(zip(header, zip(*rows, strict=True) if rows else [()] * len(header), strict=True))
    return {
        name: np.array(cells[name], object) if name in _TEXT else np.array([float(c or "nan") for c in cells[name]])
        for name in names
    }


def _columns(path: Path, count: int | None = None) -> Columns:
    names, data = COLUMNS[path.name].split(), _whole_lines(path)
    if len(data) < _SMALL_BYTES:
        columns = _small_table(data, names, count)
    else:
        texts = {name: object for name in names if name in _TEXT}
        empty = {name: [""] for name in names if name not in _TEXT}
        options = {"keep_default_na": False, "na_values": empty, "low_memory": len(data) > 16 << 20}
        table = pd.read_csv(io.BytesIO(data), nrows=count, dtype=texts, **options)
        columns = {name: table[name].to_numpy(texts.get(name, float)) for name in names}
    if count is not None and (found := len(columns[names[0]])) < count:
        raise ValueError(f"it has {found} rows, but the finished trials have {count}")
    return columns


class _UpToTheCut(io.RawIOBase):
    """A gzip file whose last member may have been cut off by a crash."""

    def __init__(self, file: gzip.GzipFile) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._file.read1(len(buffer))
        except EOFError:
            return 0
        buffer[: len(data)] = data
        return len(data)


def _chunks(path: Path, requests: Columns) -> Columns:
    sizes = requests["chunks"].astype(int)
    count, filled = int(sizes.sum()), 0
    columns = {name: np.empty(count, kind) for name, kind in _CHUNK_TYPES.items()}
    if count:
        with gzip.GzipFile(path) as file:
            source = io.BufferedReader(_UpToTheCut(file), 1 << 18)
            for part in pd.read_csv(source, nrows=count, dtype=float, chunksize=1 << 19):
                for name, values in zip(part.columns, part.to_numpy().T, strict=True):
                    columns[name][filled : filled + len(part)] = values
                filled += len(part)
    if filled < count:
        raise ValueError(f"it has {filled} rows, but the finished trials have {count}")
    last = np.cumsum(sizes)[sizes > 0] - 1
    columns["time"] = columns.pop("time_us")
    columns["time"] /= 1e6
    if (columns.pop("request")[last] != requests["request"][sizes > 0]).any() or np.isnan(columns["time"]).any():
        raise ValueError("its rows do not match requests.csv")
    return columns


def _series(path: Path) -> dict[tuple[str, str], Series]:
    table = _columns(path)
    groups: dict[tuple[str, str], list[int]] = {}
    for row, key in enumerate(zip(table["meter"].tolist(), table["device"].tolist(), strict=True)):
        groups.setdefault(key, []).append(row)
    series = {}
    for key, rows in groups.items():
        order = np.array(rows)[np.argsort(table["time_s"][rows], kind="stable")]
        time, value, note = (table[name][order] for name in ("time_s", "value", "note"))
        series[key] = Series(time, value, note, table["method"][rows[0]])
    return series


def read_run(folder: Path, info: dict[str, Any]) -> Run:
    name = "trials.csv"
    try:
        heads = _rows(folder / name)
        if info["status"] == "ok" and len(heads) != info["trials"]:
            raise ValueError(f"it has {len(heads)} trials, but the run had {info['trials']}")
        sizes = [(int(head["requests"]), int(head["chunks"]), int(head["commands"])) for head in heads]
        requests = _columns(folder / (name := "requests.csv"), sum(size[0] for size in sizes))
        if np.isnan(requests["due_s"] + requests["end_s"] + requests["chunks"] + requests["output_tokens"]).any():
            raise ValueError("a row is incomplete")
        chunks = _chunks(folder / (name := "chunks.csv.gz"), requests)
        commands = _rows(folder / (name := "commands.csv"))
        if len(commands) < sum(size[2] for size in sizes):
            raise ValueError("rows are missing")
        facts: dict[int, list[dict[str, str]]] = {}
        for fact in _rows(folder / (name := "facts.csv")):
            facts.setdefault(int(fact["trial"]), []).append(fact)
        findings = _rows(folder / (name := "findings.csv"))
        series = _series(folder / (name := "samples.csv"))
        name, trials, at = "trials.csv", [], [0, 0, 0]
        for head, size in zip(heads, sizes, strict=True):
            parts = [slice(start, start + count) for start, count in zip(at, size, strict=True)]
            at = [part.stop for part in parts]
            trials.append(
                Trial(
                    int(head["trial"]),
                    head["kind"],
                    {label: value for label, value in json.loads(head["point"]).items() if value is not None},
                    head["load"],
                    int(head["slots"]) if head["slots"] else None,
                    float(head["start_s"]),
                    float(head["end_s"]),
                    head["stopped"] == "1",
                    float(head["client_cpu_s"]) if head["client_cpu_s"] else None,
                    {column: values[parts[0]] for column, values in requests.items()},
                    {column: values[parts[1]] for column, values in chunks.items()},
                    commands[parts[2]],
                    facts.get(int(head["trial"]), []),
                )
            )
    except (OSError, ValueError, KeyError, TypeError, csv.Error, zlib.error) as error:
        raise Damaged(f"{name}: {getattr(error, 'strerror', None) or error}") from None
    return Run(folder.name, info, trials, series, findings)
