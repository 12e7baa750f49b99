"""Delimited tables: finds the header and the separator, and takes columns by name."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

from llm_bench.workloads.formats.objects import block_ids
from llm_bench.workloads.formats.rows import ACCEPTED, UNKNOWN, Rows, plain, roles, single_roles
from llm_bench.workloads.formats.text import MAX_LINE, FileError, Source
from llm_bench.workloads.formats.values import length

_SEPARATORS = ",;\t| "
_TITLE_LINES = 50
_END = "\uffff"


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    csv.field_size_limit(MAX_LINE)
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _candidates(head: str) -> Iterator[Header]:
    for number, line in enumerate(head.split("\n")[:_TITLE_LINES], 1):
        for separator in _SEPARATORS:
            yield Header(number, separator, [name.strip() for name in next(_cells([line], separator), [])])


def find_header(head: str, named_as_table: bool) -> Header | None:
    """The line and separator that give the most known names. A lone `prompt` could be a line of plain text."""

    def score(header: Header) -> int:
        found = roles(tuple(header.names))
        if header.separator == " " and len(found) < len(header.names):
            return 0  # a sentence that happens to hold such words
        if "prompt" in found and (named_as_table or {"input", "output"} & set(found)):
            return len(found)
        return len(found) if {"input", "output"} <= set(found) else 0

    best = max(_candidates(head), key=score, default=None)
    return best if best and score(best) else None


def refuse_table(head: str) -> NoReturn:
    def likeness(header: Header) -> tuple[int, int]:
        words = sum(bool(re.match(r"[^\W\d]", name)) for name in header.names)
        return (len(roles(tuple(header.names))), words) if header.separator != " " else (0, 0)

    header = max(_candidates(head), key=likeness)
    found = ", ".join(name[:40] for name in header.names[:20] if name)
    raise FileError(f"unknown or missing columns. Found: {found}. {ACCEPTED}", header.line)


def read_table(source: Source, header: Header, rows: Rows) -> None:
    names, width = header.names, len(header.names)
    rows.columns = columns = single_roles(names, header.line)
    rows.comma_is_decimal = header.separator == ";"
    known = {"contexttokens": "Azure trace", "requesttokens": "BurstGPT trace"}
    rows.format = known.get(plain(columns.get("input", "")), "table")
    if unused := [name for name in names if name and name not in columns.values()]:
        rows.notes.append(f"columns not used: {', '.join(unused)}")
    at = {role: names.index(name) for role, name in columns.items()}
    time, prompt, blocks = at.get("time"), at.get("prompt"), at.get("blocks")
    # The reader takes an unclosed quote to run to the end, and then this mark ends up inside a cell.
    reader = _cells(itertools.chain(itertools.islice(source.lines(), header.line, None), [_END]), header.separator)
    needed, end = max(at.values()) + 1, header.line
    for cells in reader:
        line, end = end + 1, header.line + reader.line_num  # type: ignore[attr-defined]
        if cells and cells[-1].endswith(_END):
            if cells != [_END]:
                raise FileError("a quote is opened here and never closed", line)
            return
        try:
            if len(cells) < needed or (len(cells) > width and any(cell.strip() for cell in cells[width:])):
                raise FileError(f"the row has {len(cells)} cell(s), but the header has {width}", line)
            when = None if time is None else cells[time].strip()
            if prompt is None:
                if end > line:
                    _refuse_swallowed_rows(cells, header.separator, line)
                sizes = (
                    length(cells[at["input"]], columns["input"], line),
                    length(cells[at["output"]], columns["output"], line),
                )
                rows.add(line, when, *sizes, None if blocks is None else block_ids(cells[blocks], line))
            elif not any(cells) or [cell.strip() for cell in cells] == names:
                raise FileError("not a row", line)
            else:
                wanted = cells[at["output"]].strip() if "output" in at else ""
                output_len = length(wanted, columns["output"], line) if wanted else UNKNOWN
                rows.add(line, when, UNKNOWN if cells[prompt].strip() else 0, output_len, cells[prompt])
        except FileError:
            if [cell.strip() for cell in cells] == names:
                rows.skip(line, "the header repeated")
            elif cells and cells[0].startswith("#"):
                rows.skip(line, "a comment")
            elif any(cell.strip() for cell in cells):
                raise


def _refuse_swallowed_rows(cells: list[str], separator: str, line: int) -> None:
    if any(re.search(rf"\n.*\d{re.escape(separator)}\d", cell) for cell in cells):
        raise FileError("a quote is opened here and takes in the rows below it", line)
