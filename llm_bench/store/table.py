"""A raw file's columns in memory. A long file is held in packed parts, so that ten million rows fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[Any]

_TRIED_FIRST = 1024  # rows, which show cheaply that a column of times has too many values to code


class Coded(NamedTuple):
    """A column with few distinct values."""

    codes: Array
    values: Array


Part = Mapping[str, Array | Coded]


def packed(column: Array) -> Array | Coded:
    """Without any loss."""
    if column.dtype != object and len(pd.unique(column[:_TRIED_FIRST])) > 0.9 * _TRIED_FIRST:
        narrow = column.astype(np.float32)
        return narrow if np.array_equal(narrow, column, equal_nan=True) else column.copy()
    codes, values = pd.factorize(column, use_na_sentinel=False)
    if len(values) == 1:
        return Coded(np.broadcast_to(np.uint8(0), len(column)), values)
    if len(values) > np.iinfo(np.uint16).max and column.dtype != object:
        return column.copy()
    return Coded(codes.astype(np.min_scalar_type(len(values))), values)


def _size(part: Part) -> int:
    column = next(iter(part.values()))
    return len(column.codes if isinstance(column, Coded) else column)


class RawTable:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._sizes = [_size(part) for part in parts]

    def __len__(self) -> int:
        return sum(self._sizes)

    @property
    def is_packed(self) -> bool:
        return len(self._parts) > 1

    def column(self, name: str, rows: slice | None = None) -> Array:
        """Floats or texts. `rows` has a start and a stop."""
        rows = rows or slice(0, len(self))
        first = self._parts[0][name]
        if not self.is_packed and not isinstance(first, Coded):
            return first[rows]
        is_text = isinstance(first, Coded) and first.values.dtype == object
        found = np.empty(rows.stop - rows.start, object if is_text else float)
        offset = 0  # of the part, in the table
        for part, size in zip(self._parts, self._sizes, strict=True):
            start, stop = max(rows.start, offset), min(rows.stop, offset + size)
            if start < stop:
                column, inside = part[name], slice(start - offset, stop - offset)
                values = column.values[column.codes[inside]] if isinstance(column, Coded) else column[inside]
                found[start - rows.start : stop - rows.start] = values
            offset += size
        return found
