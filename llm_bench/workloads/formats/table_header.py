"""Finds a delimited table's header, which may be below a title, and with it the separator.

A label such as "text" can make a row of data look like a header. A line is data if a line above it could be the
header of its table, or if it is in any doubt and the column that would give the prompts holds only labels.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn

from llm_bench.workloads.formats.catalog import ACCEPTED, Role
from llm_bench.workloads.formats.cells import is_number
from llm_bench.workloads.formats.column_map import ColumnMap
from llm_bench.workloads.formats.layout import candidates, find_kind, message_layout
from llm_bench.workloads.formats.rows import FileError, listed
from llm_bench.workloads.formats.source import MAX_LINE_CHARS

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = (",", ";", "\t", "|", " ")
_LINES_SEARCHED = 50
_TITLE_LINES = 4  # above a header that is not known
_ENOUGH = 0.8  # the share of a table's rows that have a cell for each column
_NAME = re.compile(r"([A-Za-z][\w.-]*( [\w.-]+){0,2})?", re.ASCII)
# Digits and the punctuation of numbers and dates, with at least one separator among them.
_ROW_OF_NUMBERS = re.compile(r"[\d\s.,;:|+\-\"T/]*[,;|\t][\d\s.,;:|+\-\"T/]*")


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]
    text: str

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_like_data(self) -> bool:
        return any(is_number(name) or len(name.split()) > 2 or name.endswith(("?", "!", ".")) for name in self.names)

    def could_head(self, later: Header) -> bool:
        """Otherwise it is a title: narrower, a comment, prose, or a label with its value."""
        is_prose = (", " in self.text and ", " not in later.text) or (later.filled == 1 and " " in self.text.strip())
        has_value = any(name[:1].isdigit() or name.endswith(":") for name in self.names)
        has_index = self.filled > 0 and not self.names[0]  # a data frame gives it no name
        is_title = not self.filled or self.text.startswith("#") or is_prose or has_value
        return not is_title and self.filled + has_index >= later.filled


def cell_reader(lines: Iterable[str], separator: str) -> Reader:
    """Splits the header and the rows below it alike."""
    csv.field_size_limit(MAX_LINE_CHARS)
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def find_header(head: str, column_map: ColumnMap, *, named_as_table: bool) -> Header | None:
    """The first of the lines with the most known names, if those are enough to make requests of."""
    usable = [line for line in _headers(head, column_map) if _is_usable(line, head, column_map, named_as_table)]
    return max(usable, key=lambda header: (_count_roles(header, column_map), header.filled), default=None)


def is_a_table(head: str) -> bool:
    """Whether a file with no known header must not pass for plain text, a prompt on each line."""
    sample = [line for line in head.splitlines() if line.strip()][:_LINES_SEARCHED]
    if sum(bool(_ROW_OF_NUMBERS.fullmatch(line)) for line in sample) >= len(sample) / 2:
        return True
    near_top = (line for line in _splits(head) if line.line <= _TITLE_LINES + 1 and line.filled > 1)
    # Prose has commas too, but no tabs.
    likely = (line for line in near_top if line.separator == "\t" or all(map(_NAME.fullmatch, line.names)))
    return any(f"{line.separator} " not in line.text and _has_steady_rows(line, head) for line in likely)


def refuse_unknown_header(head: str, column_map: ColumnMap) -> NoReturn:
    """Names the line that is most like a header."""
    lines = [line for line in _splits(head) if line.separator != " "]  # Any title would win, with its many words.
    widths = Counter((line.separator, len(line.names)) for line in lines if line.filled > 1)
    (separator, _), _ = widths.most_common(1)[0] if widths else ((",", 1), 0)
    headers = [line for line in _headers(head, column_map) if line.separator == separator and line.filled]
    headers = [line for line in headers if not any(map(is_number, line.names))]
    first_row = next((line for line in lines if line.separator == separator and line.filled > 1), lines[0])
    header = max(headers, key=lambda line: (line.filled, _count_roles(line, column_map)), default=first_row)
    column_map.refuse_missing(header.names, header.line)
    cause = f"unknown or missing columns. Found: {listed(header.names)}. {ACCEPTED}"
    if known := next((line for line in lines if line.line > header.line and _gives_requests(line, column_map)), None):
        cause += f" That also settles it if line {known.line} is the header, and not data."
    raise FileError(cause, header.line)


def _splits(head: str) -> Iterator[Header]:
    for line, text in enumerate(head.split("\n")[:_LINES_SEARCHED], start=1):
        for separator in _SEPARATORS:
            cells: list[str] = next(cell_reader([text], separator), [])
            yield Header(line, separator, tuple(cell.strip() for cell in cells), text)


def _headers(head: str, column_map: ColumnMap) -> Iterator[Header]:
    """The lines that are not data."""
    of_separator: dict[str, list[Header]] = {separator: [] for separator in _SEPARATORS}
    for line in _splits(head):
        above, roles = of_separator[line.separator], candidates(line.names, column_map)
        is_set_apart = bool(above) and not above[-1].filled and (line.filled == 1 or Role.OUTPUT in roles)
        rivals = [each for each in above if each.could_head(line) and not is_set_apart]
        is_in_doubt = line.is_like_data or any(each.filled > 1 and not each.names[-1][:1].isdigit() for each in above)
        if {Role.INPUT, Role.OUTPUT} <= roles.keys() or any(column_map.names.get(role) for role in roles):
            # No row of data has these names, so only a known header above it counts.
            if not any(each.filled > 1 and _gives_requests(each, column_map) for each in rivals):
                yield line
        elif not (rivals or (is_in_doubt and Role.OUTPUT not in roles and _heads_only_labels(line, head, column_map))):
            yield line
        above.append(line)


def _gives_requests(line: Header, column_map: ColumnMap) -> bool:
    return bool(find_kind(line.names, column_map, in_table=True) or message_layout(line.names, column_map))


def _rows_below(header: Header, head: str) -> list[list[str]]:
    """The head may end inside its last row."""
    lines = head.splitlines(keepends=True)[header.line :]
    rows = [cells for cells in itertools.islice(cell_reader(lines, header.separator), _LINES_SEARCHED) if any(cells)]
    return rows if head.endswith("\n") or len(rows) < 2 else rows[:-1]


def _heads_only_labels(line: Header, head: str, column_map: ColumnMap) -> bool:
    """Whether its known names have only single words below them."""
    if line.separator == " ":
        return False
    known = [at for at, name in enumerate(line.names) if _gives_requests(replace(line, names=(name,)), column_map)]
    rows = _rows_below(line, head) if known else []
    cells = [cell for row in rows for at in known for cell in row[at : at + 1]]
    return bool(cells) and all(len(cell.split()) < 2 and cell.isascii() for cell in cells)


def _has_steady_rows(header: Header, head: str) -> bool:
    widths = [len(cells) for cells in _rows_below(header, head)]
    return header.separator != " " and bool(widths) and widths.count(len(header.names)) >= _ENOUGH * len(widths)


def _count_roles(header: Header, column_map: ColumnMap) -> int:
    of_messages = message_layout(header.names, column_map)
    return len(candidates(header.names, column_map).keys() | (of_messages.columns.keys() if of_messages else set()))


def _is_usable(header: Header, head: str, column_map: ColumnMap, named_as_table: bool) -> bool:
    roles = candidates(header.names, column_map)
    if header.separator == " " and len(roles) < len(header.names):
        return False  # It is a sentence that happens to hold such words.
    if message_layout(header.names, column_map):
        return named_as_table or _has_steady_rows(header, head)
    kind = find_kind(header.names, column_map, in_table=True)
    if kind is None:
        return False
    if column_map.names.get(kind):
        return True
    if kind == Role.INPUT:
        return Role.OUTPUT in roles
    if kind not in roles and header.line > 1 and not (named_as_table and Role.OUTPUT in roles):
        return False  # Below a header that is unknown, or in plain text, a line may happen to say "input".
    if named_as_table or Role.INPUT in roles or Role.OUTPUT in roles:
        return True
    if header.filled == 1:  # In one column of a text file, commas belong to the prompts.
        return header.line == 1 and header.separator == "\t" and kind in roles
    return _has_steady_rows(header, head)
