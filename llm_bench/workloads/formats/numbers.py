"""Numbers as people and spreadsheets write them. What could mean two things is refused."""

from __future__ import annotations

import json
import math
import re
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_bench.workloads.formats.errors import FileError, excerpt

_MAX_LENGTH = 1 << 30
_SAFE_DIGITS = 9  # Any number with this many digits is below _MAX_LENGTH.
_GROUPING_SPACES = re.compile("[ '\u00a0\u202f\u2019]")  # as in 1 200 and 1'200
_MARK = re.compile("[.,]")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")  # 1,200 or 1.200.000
_UNITS_OR_THOUSANDS = re.compile(r"(?P<digits>[1-9]\d{0,2})[.,]000")  # 8.000 is a whole number either way.
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")


def parse_length(cell: Any, column: str, line: int) -> int:
    """A count of tokens."""
    # Nearly every cell takes one of these two fast paths. They test `type`, since a bool is an instance of int.
    if type(cell) is str and cell.isascii() and cell.isdigit() and len(cell) <= _SAFE_DIGITS:
        return int(cell)
    if type(cell) is int and 0 <= cell < _MAX_LENGTH:
        return cell

    text = _without_spaces(cell)
    if isinstance(cell, str):  # The point of a JSON number never groups digits.
        if ambiguous := _UNITS_OR_THOUSANDS.fullmatch(text):
            digits = ambiguous["digits"]
            raise FileError(f"{column} is {cell!r}, which could be {digits} or {digits}000. Write digits only.", line)
        if _GROUPED.fullmatch(text):
            text = _MARK.sub("", text)
    value = _float_or_nan(text.replace(",", "."))
    if not (0 <= value < _MAX_LENGTH and value.is_integer()):
        raise FileError(f"{column} is {excerpt(cell)}, but must be a whole number of tokens", line)
    return int(value)


def parse_block_ids(cell: Any, line: int) -> array[int]:
    """A list of whole numbers, or in a table the JSON text of one."""
    try:
        ids = json.loads(cell) if isinstance(cell, str) else cell
        try:
            return array("q", ids)
        except TypeError:  # Some are written as 7.0 or "7".
            return array("q", [int(str(id).removesuffix(".0")) for id in ids])
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise FileError(f"hash_ids is {excerpt(cell)}, but must be a list of whole numbers", line) from None


def is_number(cell: Any) -> bool:
    """Whether a cell is for `parse_numbers` to judge. Any JSON value other than a string is."""
    if not isinstance(cell, str):
        return True
    return _NUMBER.fullmatch(_without_spaces(cell)) is not None


def parse_numbers(
    cells: Sequence[Any], lines: Sequence[int], column: str, *, comma_is_decimal: bool
) -> NDArray[np.float64]:
    """A column of numbers. Its cells together say which the decimal mark is, and `comma_is_decimal` if they do not."""
    try:
        values = np.fromiter(map(float, cells), dtype=float, count=len(cells))
    except (ValueError, TypeError, OverflowError):
        texts = [_without_spaces(cell) for cell in cells]
        decimal_mark = _decimal_mark(texts, lines, column, comma_is_decimal=comma_is_decimal)
        values = np.array([_parse_number(text, decimal_mark) for text in texts])
    invalid = np.flatnonzero(~np.isfinite(values))
    if invalid.size:
        first = invalid[0]
        raise FileError(f"{column} is {excerpt(cells[first])}, but must be a number", lines[first])
    return values


def _decimal_mark(texts: list[str], lines: Sequence[int], column: str, *, comma_is_decimal: bool) -> str:
    first_ambiguous = None
    for index, text in enumerate(texts):
        marks = _MARK.findall(text)
        if marks and not _GROUPED.fullmatch(text):  # 0,5 or 1.000,5
            return str(marks[-1])
        if len(marks) > 1:  # 1.000.000 groups with one mark, which leaves the other for decimals.
            return "," if marks[0] == "." else "."
        if marks == [","] and first_ambiguous is None:  # 1,250
            first_ambiguous = index
    if first_ambiguous is None:
        return "."
    if comma_is_decimal:
        return ","
    raise FileError(
        f"{column} is {texts[first_ambiguous]!r}: the comma could mark decimals or thousands", lines[first_ambiguous]
    )


def _parse_number(text: str, decimal_mark: str) -> float:
    whole, _, fraction = text.partition(decimal_mark)
    if _GROUPED.fullmatch(whole):
        whole = _MARK.sub("", whole)
    elif not fraction and not _GROUPED.fullmatch(text):
        whole = whole.replace(",", ".")  # A lone mark of the other kind cannot be grouping here.
    return _float_or_nan(f"{whole}.{fraction}" if fraction else whole)


def _without_spaces(cell: Any) -> str:
    return _GROUPING_SPACES.sub("", str(cell).strip())


def _float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
