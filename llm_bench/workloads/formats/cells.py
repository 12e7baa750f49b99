"""A record's values as people, spreadsheets and data frames write them. What could mean two things is refused."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import re
import warnings
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from llm_bench.workloads.formats.rows import FileError, excerpt

_MAX_LENGTH = 1 << 30
_SAFE_DIGITS = 9  # Any number with this many digits is below _MAX_LENGTH.
_GROUPING_SPACES = re.compile("[ '\u00a0\u202f\u2019]")  # as in 1 200 and 1'200
_MARK = re.compile("[.,]")
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")  # 1,200 or 1.200.000
_UNITS_OR_THOUSANDS = re.compile(r"(?P<digits>[1-9]\d{0,2})[.,]000")  # 8.000 is a whole number either way.
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_WHOLE_NUMBERS = re.compile(r"\[?\s*\d+(?:[\s,;|]+\d+)*\s*\]?")  # also as NumPy prints them, with no commas
_LIST_OF_TEXTS_OR_OBJECTS = re.compile(r"""\[\s*(\{\s*)?['"].*['"}]\s*\]""", re.DOTALL)


def looks_like_list(cell: str) -> bool:
    """A text such as "[INST] Hello" or "[1] See above" does not."""
    text = cell.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return False
    return bool(_WHOLE_NUMBERS.fullmatch(text) or _LIST_OF_TEXTS_OR_OBJECTS.fullmatch(text))


def structured(cell: Any) -> Any:
    """The list or object that a text spells in JSON or as Python prints it. Any other cell is returned as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    if re.search(r"""['"]\s+['"]""", cell):  # Python would join the texts of NumPy's ['a' 'b'] into one.
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(cell.strip())))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return cell


def _structured_ids(cell: Any) -> Any:
    if isinstance(cell, str) and _WHOLE_NUMBERS.fullmatch(cell.strip()):
        return [int(digits) for digits in re.findall(r"\d+", cell)]
    return structured(cell)


def is_list_of(value: Any, kind: type | tuple[type, ...]) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def is_absent(value: Any) -> bool:
    """Data frames write null or NaN for a key that a record lacks."""
    return value is None or (isinstance(value, float) and value != value)


def session_key(session: Any) -> str:
    """A data frame writes the id 7 as 7.0 if some rows have none."""
    return "" if is_absent(session) else str(session).strip().removesuffix(".0")


@dataclass(frozen=True)
class Marks:
    """What the rest of a file says of a number such as 1.250 or 1,250."""

    grouping: frozenset[str] = frozenset()  # the marks that group the digits of its lengths
    comma_is_decimal: bool = False  # Spreadsheets separate cells by semicolons where the comma is taken.
    point_is_decimal: bool = False  # as it is in JSON, and wherever commas separate the cells


def parse_length(cell: Any, column: str, line: int, grouping_marks: set[str] | None = None, of: str = "tokens") -> int:
    """A count of tokens. If its digits are grouped, the mark is added to `grouping_marks`."""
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
        if grouped := _GROUPED.fullmatch(text):
            text = _MARK.sub("", text)
            if grouping_marks is not None:
                grouping_marks.add(grouped[1])
    value = _float_or_nan(text.replace(",", "."))
    if not (0 <= value < _MAX_LENGTH and value.is_integer()):
        raise FileError(f"{column} is {excerpt(cell)}, but must be a whole number of {of}", line)
    return int(value)


def parse_block_ids(cell: Any, line: int, column: str = "hash_ids") -> array[int]:
    """A list of whole numbers, or in a table the text of one."""
    try:
        ids = cell if type(cell) is list else _structured_ids(cell)
        if isinstance(ids, list):
            try:
                return array("q", ids)
            except TypeError:  # Some are written as 7.0 or "7".
                return array("q", [int(str(id).removesuffix(".0")) for id in ids])
    except (ValueError, OverflowError):
        pass
    raise FileError(f"{column} is {excerpt(cell)}, but must be a list of whole numbers", line)


def parse_token_ids(cell: Any, column: str, line: int) -> array[int]:
    ids = parse_block_ids(cell, line, column)
    if ids and not 0 <= min(ids) <= max(ids) < _MAX_LENGTH:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise FileError(f"{column} holds {wrong}, which is no token id", line)
    return array("i", ids)


def parse_amount(cell: Any, column: str, line: int) -> float:
    """A number that is not negative, such as a time in a JSON object, where a point is decimal."""
    value = _float_or_nan(str(cell))
    if not 0 <= value < math.inf:
        raise FileError(f"{column} is {excerpt(cell)}, but must be a number that is not negative", line)
    return value


def is_number(cell: Any) -> bool:
    """Whether a cell is for `parse_numbers` to judge. Any JSON value other than a string is."""
    if not isinstance(cell, str):
        return True
    return _NUMBER.fullmatch(_without_spaces(cell)) is not None


def parse_numbers(
    cells: Sequence[Any], lines: Sequence[int], column: str, marks: Marks, *, usually_whole: bool = False
) -> NDArray[np.float64]:
    """A column of numbers. Its cells together say which the decimal mark is, and `marks` if they do not."""
    decimal_mark = _decimal_mark(cells) or _likely_decimal_mark(cells, lines, column, marks, usually_whole)
    values = None
    if decimal_mark == ".":
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            values = np.fromiter(map(float, cells), dtype=float, count=len(cells))
    if values is None:
        values = np.array([_parse_number(_without_spaces(cell), decimal_mark) for cell in cells])
    invalid = np.flatnonzero(~np.isfinite(values))
    if invalid.size:
        first = invalid[0]
        raise FileError(f"{column} is {excerpt(cells[first])}, but must be a number", lines[first])
    return values


def _marked(cells: Sequence[Any]) -> Iterator[tuple[int, str]]:
    """The place and the text of each cell that is written with a point or a comma."""
    for index, cell in enumerate(cells):
        if type(cell) is str and ("." in cell or "," in cell):
            yield index, _without_spaces(cell)


def _decimal_mark(cells: Sequence[Any]) -> str | None:
    """None if no cell shows it."""
    for _, text in _marked(cells):
        marks = _MARK.findall(text)
        if not _GROUPED.fullmatch(text):  # 0,5 or 1.000,5
            return str(marks[-1])
        if len(marks) > 1:  # 1.000.000 groups with one mark, which leaves the other for decimals.
            return _OTHER_MARK[marks[0]]
    return None


def _likely_decimal_mark(
    cells: Sequence[Any], lines: Sequence[int], column: str, marks: Marks, usually_whole: bool
) -> str:
    """For a column in which every mark is followed by three digits, as in 1.250."""
    marked = dict(_marked(cells))
    if not marked:
        return "."
    index, text = next(iter(marked.items()))
    mark = "," if "," in text else "."
    if mark in marks.grouping:
        return _OTHER_MARK[mark]
    unmarked = [_float_or_nan(_without_spaces(cell)) for place, cell in enumerate(cells) if place not in marked]
    if _OTHER_MARK[mark] in marks.grouping or any(value >= 1000 for value in unmarked):
        return mark  # Thousands are grouped by the other mark, or not at all.
    if mark == "." and marks.point_is_decimal:
        return mark
    # Whatever writes sixty as 60.000 does not write five as 5.
    pads_only_some = any(unmarked) and any(text.endswith("000") for text in marked.values())
    if usually_whole or pads_only_some or mark != ("," if marks.comma_is_decimal else "."):
        _refuse_mark(text, column, lines[index])
    return mark


def _refuse_mark(text: str, column: str, line: int) -> NoReturn:
    mark = "comma" if "," in text else "point"
    raise FileError(
        f"{column} is {text!r}: the {mark} could mark decimals or thousands. "
        f"Write {_MARK.sub('', text)} for thousands, or {text}0 for decimals.",
        line,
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
