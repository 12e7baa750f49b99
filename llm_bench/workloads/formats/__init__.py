"""Reads workload files as they are published or saved, and detects their format.

A new format goes in one of three places:

- New names for columns or JSON keys go in `columns.FALLBACK_NAMES`. Tables, JSON and Parquet take their names from it.
- A new kind of record gets a member of `columns.Role`, a place in `layout._KINDS`, and a branch in `turns.turns_of`.
- A new container, beside JSON, tables and plain text, gets a module with a function that reads a `Source` into a
  `RowsBuilder`, and a branch in `containers.read_container`. `plain_text` is the smallest example.
"""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import gc
import zlib
from collections.abc import Callable
from pathlib import Path

from llm_bench.errors import UsageError
from llm_bench.workloads.formats.builder import EnoughRows, RowsBuilder
from llm_bench.workloads.formats.column_map import ColumnMap, ColumnsOption, TimeUnit
from llm_bench.workloads.formats.containers import read_container
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.formats.parquet import is_parquet, read_parquet
from llm_bench.workloads.formats.rows import ReadOptions, Rows
from llm_bench.workloads.formats.source import Source

__all__ = ["ColumnMap", "ColumnsOption", "ReadOptions", "Rows", "TimeUnit", "read_workload"]


def read_workload(
    path: str | Path,
    time_unit: TimeUnit | None = None,
    columns: ColumnsOption | None = None,
    block_size: int | None = None,
    options: ReadOptions | None = None,
) -> Rows:
    column_map = ColumnMap.of(columns or {})
    column_map.refuse_other_unit(time_unit)
    file = Path(path).expanduser()
    options = dataclasses.replace(options or ReadOptions(), folder=file.parent)
    unit_of_place = "line"
    gc.disable()  # The collector would walk a million new rows again and again, and find nothing.
    try:
        if not is_parquet(file):
            return _read_text(Source(file), lambda: RowsBuilder(column_map, time_unit, block_size, options))
        unit_of_place = "row"
        rows = RowsBuilder(column_map, time_unit, block_size, options)
        with contextlib.suppress(EnoughRows):
            read_parquet(file, rows)
        return rows.build()
    except FileError as error:
        place = f"{path}, {unit_of_place} {error.line}" if error.line else path
        raise UsageError(f"{place}: {error}") from None
    except (OSError, EOFError, zlib.error, csv.Error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{path}: cannot be read: {cause}") from None
    finally:
        gc.enable()


def _read_text(source: Source, new_builder: Callable[[], RowsBuilder]) -> Rows:
    try:
        return _read(source, new_builder())
    except UnicodeError:
        source.fall_back_to_windows_text()
        return _read(source, new_builder())


def _read(source: Source, rows: RowsBuilder) -> Rows:
    rows.notes.extend(source.notes)
    with contextlib.suppress(EnoughRows):
        read_container(source, rows)
    return rows.build()
