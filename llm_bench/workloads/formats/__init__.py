"""Reads workload files as they are published or saved, and detects their format."""

from __future__ import annotations

import csv
import gc
import re
import zlib
from pathlib import Path

from llm_bench.errors import UsageError
from llm_bench.workloads.formats.objects import read_objects
from llm_bench.workloads.formats.rows import Rows, TimeUnit
from llm_bench.workloads.formats.tables import find_header, read_table, refuse_table
from llm_bench.workloads.formats.text import FileError, Source

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*(\{|\[|"|\]\s*$))')
_NUMBERS = re.compile(r"[\d\s.,;:|+\-\"T/]*[,;|\t][\d\s.,;:|+\-\"T/]*")


def read_workload(path: str | Path, time_unit: TimeUnit | None = None) -> Rows:
    try:
        source = Source(Path(path).expanduser())
        gc.disable()  # it would walk a million new rows again and again, and find nothing
        try:
            return _read(source, time_unit)
        except UnicodeError:
            return _read(source.as_windows_text(), time_unit)
        finally:
            gc.enable()
    except FileError as error:
        raise UsageError(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from None
    except (OSError, EOFError, zlib.error, csv.Error, UnicodeError) as error:
        raise UsageError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _read(source: Source, time_unit: TimeUnit | None) -> Rows:
    rows, head = Rows(), source.head()
    rows.notes += source.notes
    table_name = source.suffix in (".csv", ".tsv")
    if _JSON_START.match(head):
        read_objects(source, rows)
    elif header := find_header(head, table_name):
        read_table(source, header, rows)
    elif source.suffix in (".json", ".jsonl", ".ndjson"):
        read_objects(source, rows)
    elif head.strip() and (table_name or _looks_like_numbers(head)):
        refuse_table(head)
    else:
        rows.format = "plain text"
        for number, line in enumerate(source.lines(), 1):
            if line.strip():
                rows.add(number, content=line.rstrip("\r\n"))
    return rows.finished(time_unit)


def _looks_like_numbers(head: str) -> bool:
    """A table whose header is unknown must not pass for prompts."""
    lines = [line for line in head.splitlines() if line.strip()][:20]
    return 2 * sum(bool(_NUMBERS.fullmatch(line)) for line in lines) >= len(lines)
