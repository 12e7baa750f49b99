"""Parses the raw CSV files, whose last line a crash may have cut off. A ValueError means that a file is damaged."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.store.layout import ADDED_COLUMNS, COLUMNS, TRIALS, UNFINISHED
from llm_bench.store.run_record import Damaged
from llm_bench.store.table import Array, Part, Table, packed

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


def read_table(path: Path, count: int | None = None, names: Sequence[str] = ()) -> Table:
    """The first `count` rows of a file that may be long, or all of them. By default it has every column."""
    names = names or COLUMNS[path.name]
    # pandas takes milliseconds for any file, and a sweep has thousands of small ones.
    if path.stat().st_size < _SMALL_BYTES or count == 0:
        table = Table([_parse_small(_whole_lines(path, _SMALL_BYTES), names, count)])
    else:
        table = Table(list(_parse_large(path, names, count)))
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
