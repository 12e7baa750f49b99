"""Reads workload files as they are published or saved. `catalog` has the table of formats."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import gc
import re
import zlib
from pathlib import Path

from llm_bench.errors import UsageError
from llm_bench.workloads.formats.builder import EnoughRows, RowsBuilder
from llm_bench.workloads.formats.catalog import Role, TimeUnit
from llm_bench.workloads.formats.column_map import ColumnMap, ColumnsOption
from llm_bench.workloads.formats.json_files import read_json
from llm_bench.workloads.formats.parquet import is_parquet, read_parquet
from llm_bench.workloads.formats.rows import FileError, ReadOptions, Rows, Turn
from llm_bench.workloads.formats.source import Source
from llm_bench.workloads.formats.table_header import find_header, is_a_table, refuse_unknown_header
from llm_bench.workloads.formats.table_rows import read_table

__all__ = ["ColumnMap", "ColumnsOption", "ReadOptions", "Rows", "TimeUnit", "read_workload"]

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(
    r"""
    \s* (
        \{ \s* "                          # an object and its first key
      | \[ \s* ( \{ | \[ | " | \]\s*$ )   # an array of objects, arrays or strings, or an empty one
    )
    """,
    re.VERBOSE,
)


def read_workload(
    path: str | Path,
    time_unit: TimeUnit | None = None,
    columns: ColumnsOption | None = None,
    block_size: int | None = None,
    options: ReadOptions | None = None,
) -> Rows:
    options = options or ReadOptions()
    column_map = ColumnMap.of(columns or {})
    if not options.saves_outputs:  # only they have a use for it
        column_map.names[Role.CUSTOM_ID] = ()
    column_map.refuse_other_unit(time_unit)
    file = Path(path).expanduser()
    options = dataclasses.replace(options, folder=file.parent)
    rows = RowsBuilder(column_map, time_unit, block_size, options)
    unit_of_place = "line"
    gc.disable()  # The collector would walk a million new rows again and again, and find nothing.
    try:
        with contextlib.suppress(EnoughRows):
            if is_parquet(file):
                unit_of_place = "row"
                read_parquet(file, rows)
            else:
                _read_text(Source(file, options.encoding), rows)
        return rows.build()
    except FileError as error:
        place = f"{path}, {unit_of_place} {error.line}" if error.line else path
        raise UsageError(f"{place}: {error}") from None
    except (OSError, EOFError, zlib.error, csv.Error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{path}: cannot be read: {cause}") from None
    finally:
        gc.enable()


def _read_text(source: Source, rows: RowsBuilder) -> None:
    """The content counts before the suffix, since files are often misnamed."""
    if not (source.is_utf_8 or rows.options.encoding):
        tell = rows.note if source.encoding.upper().startswith("UTF") else rows.doubt  # the others are a guess
        tell(f"the file is not UTF-8, and was read as {source.encoding}. If that is wrong, set workload.encoding.")
    head, column_map, named_as_table = source.head(), rows.column_map, source.suffix in _TABLE_SUFFIXES
    try:
        if _JSON_START.match(head) or column_map.records:
            read_json(source, rows)
        elif header := find_header(head, column_map, named_as_table=named_as_table):
            read_table(source, header, rows)
        elif source.suffix in _JSON_SUFFIXES:
            read_json(source, rows)
        elif head.strip() and (named_as_table or column_map.names_any or is_a_table(head)):
            refuse_unknown_header(head, column_map)
        else:
            _read_plain_text(source, rows)
    except UnicodeDecodeError:
        raise source.undecodable() from None


def _read_plain_text(source: Source, rows: RowsBuilder) -> None:
    for line, text in enumerate(source.lines(), start=1):
        if text.strip():
            rows.add(line, [Turn([{"role": "user", "content": text.rstrip("\r\n")}], raw=True)])
