"""Parses the raw CSV files, whose last line a crash may have cut off. A ValueError means that a file is damaged."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.records.steps import Event
from llm_bench.store import layout
from llm_bench.store.layout import ADDED_COLUMNS, COLUMNS, TRIALS, UNFINISHED
from llm_bench.store.run_record import Damaged
from llm_bench.store.stored import Chunks, Requests
from llm_bench.store.table import Array, Part, RawTable, packed

_TEXT_COLUMNS = {
    "status",
    "error",
    "counted_by",
    "finish_reason",
    "adapter",
    "meter",
    "method",
    "device",
    "note",
    "clash",
    "output_form",
}
_SMALL_BYTES = 1 << 16
_LONGEST_LINE = 1 << 20
ROWS_IN_A_PART = 1 << 17
RESAVED = "saved again with fewer decimals"
HELD_WHOLE = 2_000_000  # rows. A longer file is read anew, a block at a time, whenever its chunks are needed.
_CHUNK_TYPES = {"request": np.int32, "choice": np.int16, "time_us": np.float64, "tokens": np.float32}
_ROWS_AT_ONCE = 1 << 16
_TIME_TOLERANCE_S = 2e-5


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (OSError, ValueError, OverflowError, csv.Error, zlib.error) as error:
        raise Damaged(f"{path.name}: {getattr(error, 'strerror', None) or error}") from None


def require_columns(path: Path, found: list[str]) -> None:
    if missing := set(COLUMNS[TRIALS if path.name == UNFINISHED else path.name]) - ADDED_COLUMNS - set(found):
        raise ValueError(f"the column {min(missing)} is missing")


def require_rows(found: int, count: int) -> None:
    if found < count:
        raise ValueError(f"it has {found} rows, but the finished trials have {count}")


def _whole_lines(path: Path, most_bytes: int = -1) -> bytes:
    with path.open("rb") as file:
        data = file.read(most_bytes)
    data = data[: data.rfind(b"\n") + 1]
    require_columns(path, data[: data.find(b"\n")].decode().strip().split(","))
    return data


def read_rows(path: Path) -> list[dict[str, str]]:
    """A short file, as text."""
    rows = list(csv.DictReader(io.StringIO(_whole_lines(path).decode(errors="replace")), strict=True))
    if any(None in row.values() for row in rows):
        raise ValueError("a row is incomplete")
    return rows


def read_table(path: Path, count: int | None = None, names: Sequence[str] = ()) -> RawTable:
    """The first `count` rows of a file that may be long, or all of them. By default it has every column."""
    names = names or COLUMNS[path.name]
    # pandas takes milliseconds for any file, and a sweep has thousands of small ones.
    if path.stat().st_size < _SMALL_BYTES or count == 0:
        table = RawTable([_parse_small(_whole_lines(path, _SMALL_BYTES), names, count)])
    else:
        table = RawTable(list(_parse_large(path, names, count)))
    if count is not None:
        require_rows(len(table), count)
    return table


def _parse_small(data: bytes, names: Sequence[str], count: int | None) -> dict[str, Array]:
    reader = csv.reader(io.StringIO(data.decode()))
    header = next(reader)
    rows = list(itertools.islice(reader, count))
    if any(len(row) != len(header) for row in rows):
        raise ValueError("a row is incomplete")
    cells = dict(zip(header, zip(*rows, strict=True), strict=True)) if rows else dict.fromkeys(header, ())
    columns = {}
    for name in names:
        texts = cells.get(name, [""] * len(rows))  # an added column may be missing
        if name in _TEXT_COLUMNS:
            columns[name] = np.array(texts, object)
        else:
            columns[name] = np.array([float(cell or "nan") for cell in texts])
    return columns


class _WholeLines(io.RawIOBase):
    """A file up to the end of its last line."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        tail_start = file.seek(max(0, file.seek(0, io.SEEK_END) - _LONGEST_LINE))
        self._left = tail_start + file.read().rfind(b"\n") + 1
        file.seek(0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= size
        return size


def _parse_large(path: Path, names: Sequence[str], count: int | None) -> Iterator[Part]:
    _whole_lines(path, _SMALL_BYTES)  # checks the header
    texts = [name for name in names if name in _TEXT_COLUMNS]
    with path.open("rb") as file:
        frames = pd.read_csv(
            io.BufferedReader(_WholeLines(file), 1 << 18),
            nrows=count,
            usecols=lambda name: name in names,
            dtype={name: object if name in texts else float for name in names},
            keep_default_na=False,  # an empty text stays a text
            na_values={name: [""] for name in names if name not in texts},
            chunksize=ROWS_IN_A_PART,
        )
        for place, frame in enumerate(frames):
            for name in set(names) - set(frame):
                frame[name] = "" if name in texts else np.nan
            columns = {name: frame[name].to_numpy(object if name in texts else float) for name in names}
            is_all = place == 0 and len(frame) < ROWS_IN_A_PART
            yield columns if is_all else {name: packed(column) for name, column in columns.items()}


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


def read_recorded(path: Path, count: int) -> RawTable:
    """The first `count` rows of steps.csv.gz or of events.csv.gz. All their columns become numbers."""
    parts = []
    with gzip.GzipFile(path) as file:
        source = io.BufferedReader(_UpToTheCut(file), 1 << 18)
        types = {name: "category" if name == "event" else float for name in COLUMNS[path.name]}
        for frame in pd.read_csv(source, nrows=count, dtype=types, chunksize=ROWS_IN_A_PART):
            require_columns(path, list(frame.columns))
            if "event" in frame:
                frame["event"] = frame["event"].map({event.name.lower(): float(event) for event in Event})
            columns = {name: frame[name].to_numpy(float) for name in types}
            if not all(np.isfinite(column).all() for name, column in columns.items() if name != "gap_s"):
                raise ValueError("a row is incomplete")
            if any((column < 0).any() for name, column in columns.items() if not name.endswith("_us")):
                raise ValueError("a row has an impossible count")
            is_all = count <= ROWS_IN_A_PART
            parts.append(columns if is_all else {name: packed(column) for name, column in columns.items()})
    table = RawTable(parts)
    require_rows(len(table), count)
    return table


class ChunkFile:
    """chunks.csv.gz, which may be far larger than the memory. It raises Damaged if it does not match `requests`."""

    def __init__(self, path: Path, requests: Requests) -> None:
        self._path, self._count = path, int(requests.chunks.sum())
        self._parts: Iterator[pd.DataFrame] | None = None
        self._rest = np.empty((0, len(_CHUNK_TYPES)))  # of the last part that was parsed
        self._position = 0  # of its first row
        self._whole: Chunks | None = None
        with reading(path):
            if self._count > path.stat().st_size * 1032:  # more rows than deflate can pack bytes into such a file
                raise ValueError(f"it is too short for the {self._count} rows that the finished trials have")
        if self._count <= HELD_WHOLE:
            self._whole = self.read(slice(0, self._count), requests)

    def read(self, rows: slice, requests: Requests) -> Chunks:
        """These rows, which are those of `requests`. It is quickest to ask for them in order."""
        if self._whole is not None:
            return self._whole[rows]
        with reading(self._path):
            columns = self._columns(rows)
            columns["time_us"] /= 1e6
            chunks = Chunks(columns["choice"], columns["time_us"], columns["tokens"])
            _check_chunks(chunks, columns["request"], requests)
        return chunks

    def _parse(self) -> Iterator[pd.DataFrame]:
        with gzip.GzipFile(self._path) as file:
            source = io.BufferedReader(_UpToTheCut(file), 1 << 18)
            for part in pd.read_csv(source, nrows=self._count, dtype=float, chunksize=_ROWS_AT_ONCE):
                require_columns(self._path, list(part.columns))
                yield part if list(part.columns) == list(_CHUNK_TYPES) else part[list(_CHUNK_TYPES)]

    def _columns(self, rows: slice) -> dict[str, Any]:
        if self._parts is None or rows.start < self._position:
            self._parts, self._rest, self._position = self._parse(), self._rest[:0], 0
        columns = {name: np.empty(rows.stop - rows.start, kind) for name, kind in _CHUNK_TYPES.items()}
        while rows.start < rows.stop and self._position < rows.stop:
            if not len(self._rest):
                part = next(self._parts, None)
                if part is None:
                    require_rows(self._position, self._count)
                self._rest = part.to_numpy()  # type: ignore[union-attr]
            is_wanted = self._position >= rows.start
            taken, self._rest = np.split(self._rest, [(rows.stop if is_wanted else rows.start) - self._position])
            if is_wanted:
                for column, values in zip(columns.values(), taken.T, strict=True):
                    column[self._position - rows.start :][: len(taken)] = values
            self._position += len(taken)
        if self._position == self._count:
            self._parts = None
        return columns


def _check_chunks(chunks: Chunks, request_of_each: Any, requests: Requests) -> None:
    counts, time = requests.chunks, chunks.time
    has_chunks = counts > 0
    last_of_each = np.cumsum(counts)[has_chunks] - 1
    if (request_of_each[last_of_each] != requests.request[has_chunks]).any() or not np.isfinite(time).all():
        raise ValueError(f"its rows do not match {layout.REQUESTS}")
    ok = requests.status[has_chunks] == "ok"
    first_of_each = last_of_each - counts[has_chunks] + 1
    gaps_s = [time[first_of_each] - requests.first_s[has_chunks], (time[last_of_each] - requests.end_s[has_chunks])[ok]]
    if not all((np.abs(gap_s) < _TIME_TOLERANCE_S).all() for gap_s in gaps_s):
        raise ValueError(f"its times do not match {layout.REQUESTS}, as if one of the two had been {RESAVED}")
