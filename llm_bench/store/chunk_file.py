"""Reads chunks.csv.gz, which has a row for each token and may be far larger than the memory."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.store import layout
from llm_bench.store.parsing import RESAVED, reading, require_columns, require_rows
from llm_bench.store.stored import Chunks, Requests

HELD_WHOLE = 2_000_000  # rows. A longer file is read anew, a block at a time, whenever its chunks are needed.
_TYPES = {"request": np.int32, "choice": np.int16, "time_us": np.float64, "tokens": np.float32}
_ROWS_AT_ONCE = 1 << 16
_TIME_TOLERANCE_S = 2e-5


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


class ChunkFile:
    """`count` is how many rows the trials have. Reading raises Damaged if the rows do not match their requests."""

    def __init__(self, path: Path, requests: Requests) -> None:
        self._path, self._count = path, int(requests.chunks.sum())
        self._parts: Iterator[pd.DataFrame] | None = None
        self._rest = np.empty((0, len(_TYPES)))  # of the last part that was parsed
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
            _check(chunks, columns["request"], requests)
        return chunks

    def _parse(self) -> Iterator[pd.DataFrame]:
        with gzip.GzipFile(self._path) as file:
            source = io.BufferedReader(_UpToTheCut(file), 1 << 18)
            for part in pd.read_csv(source, nrows=self._count, dtype=float, chunksize=_ROWS_AT_ONCE):
                require_columns(self._path, list(part.columns))
                yield part if list(part.columns) == list(_TYPES) else part[list(_TYPES)]

    def _columns(self, rows: slice) -> dict[str, Any]:
        if self._parts is None or rows.start < self._position:
            self._parts, self._rest, self._position = self._parse(), self._rest[:0], 0
        columns = {name: np.empty(rows.stop - rows.start, kind) for name, kind in _TYPES.items()}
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


def _check(chunks: Chunks, request_of_each: Any, requests: Requests) -> None:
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
