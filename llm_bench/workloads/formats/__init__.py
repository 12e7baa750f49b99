"""Reads workload files as they are published or saved, and detects their format.

A new format goes in one of three places:

- New names for columns or JSON keys go in `columns.NAMES`. Tables and JSON both take their names from it.
- A new kind of JSON record gets a branch in `json_records._add_record`, and a function there that adds its row.
  If it needs a key with a new meaning, that is a member of `columns.Role` and a field of `json_records._Keys`.
- A new container, beside JSON, tables and plain text, gets a module with a function that reads a `Source` into a
  `RowsBuilder`, and a branch in `containers.read_container`. `plain_text` is the smallest example.
"""

from __future__ import annotations

import csv
import gc
import zlib
from pathlib import Path

from llm_bench.errors import UsageError
from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.containers import read_container
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.formats.rows import Rows
from llm_bench.workloads.formats.source import Source
from llm_bench.workloads.formats.times import TimeUnit

__all__ = ["Rows", "TimeUnit", "read_workload"]


def read_workload(path: str | Path, time_unit: TimeUnit | None = None) -> Rows:
    try:
        source = Source(Path(path).expanduser())
        gc.disable()  # The collector would walk a million new rows again and again, and find nothing.
        try:
            return _read(source, time_unit)
        except UnicodeError:
            source.fall_back_to_windows_text()
            return _read(source, time_unit)
        finally:
            gc.enable()
    except FileError as error:
        place = f"{path}, line {error.line}" if error.line else path
        raise UsageError(f"{place}: {error}") from None
    except (OSError, EOFError, zlib.error, csv.Error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{path}: cannot be read: {cause}") from None


def _read(source: Source, time_unit: TimeUnit | None) -> Rows:
    rows = RowsBuilder()
    rows.notes.extend(source.notes)
    read_container(source, rows)
    return rows.build(time_unit)
