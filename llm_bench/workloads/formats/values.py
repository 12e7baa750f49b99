"""Numbers and times as people and spreadsheets write them. What could mean two things is refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from llm_bench.workloads.formats.text import FileError

_MAX_LENGTH = 1 << 30
_DAY_S = 86_400
_SPACES = re.compile("[ '\u00a0\u202f\u2019]")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_CLOCK = re.compile(
    r"T?(?<!\d)(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?![\d.,:])\s*([ap]m)?\s*(Z|UTC|GMT)?(?:([+-])(\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
_EPOCH = datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=UTC)


def length(cell: Any, column: str, line: int) -> int:
    """A count of tokens."""
    if type(cell) is str and cell.isascii() and cell.isdigit() and len(cell) < 10:
        return int(cell)
    if type(cell) is int and 0 <= cell < _MAX_LENGTH:
        return cell
    text = _SPACES.sub("", str(cell).strip())
    if type(cell) is str and re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise FileError(f"{column} is {cell!r}, which could be {text[:-4]} or {text[:-4]}000. Write digits only.", line)
    if type(cell) is str and _GROUPED.fullmatch(text):
        text = re.sub("[.,]", "", text)
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = -1.0
    if not (0 <= value < _MAX_LENGTH and value.is_integer()):
        raise FileError(f"{column} is {str(cell)[:60]!r}, but must be a whole number of tokens", line)
    return int(value)


def is_number(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(_NUMBER.fullmatch(_SPACES.sub("", cell.strip())))


def numbers(cells: Sequence[Any], lines: Sequence[int], column: str, decimal_hint: bool) -> Any:
    """A column of numbers. Its values together say whether a comma is the decimal mark."""
    try:
        values = np.fromiter(map(float, cells), float, len(cells))
    except (ValueError, TypeError, OverflowError):
        texts = [_SPACES.sub("", str(cell).strip()) for cell in cells]
        decimal = _decimal_mark(texts, lines, column, decimal_hint)
        values = np.array([_number(text, decimal) for text in texts])
    for index in np.flatnonzero(~np.isfinite(values))[:1]:
        raise FileError(f"{column} is {str(cells[index])[:60]!r}, but must be a number", lines[index])
    return values


def _decimal_mark(texts: list[str], lines: Sequence[int], column: str, decimal_hint: bool) -> str:
    doubtful = None
    for text, line in zip(texts, lines, strict=True):
        marks = re.findall("[.,]", text)
        if marks and not _GROUPED.fullmatch(text):
            return str(marks[-1])
        if len(marks) > 1:
            return "," if marks[0] == "." else "."
        doubtful = doubtful or ((text, line) if marks == [","] else None)
    if doubtful and not decimal_hint:
        raise FileError(f"{column} is {doubtful[0]!r}: the comma could mark decimals or thousands", doubtful[1])
    return "," if doubtful else "."


def _number(text: str, decimal: str) -> float:
    whole, _, fraction = text.partition(decimal)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[.,]", "", whole)
    elif not fraction and not _GROUPED.fullmatch(text):
        whole = whole.replace(",", ".")  # a lone mark of the other kind, which cannot be grouping
    try:
        return float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        return float("nan")


def dates(cells: Sequence[Any], lines: Sequence[int], column: str) -> Any:
    """A column of dates, as seconds."""
    readings, errors = [], []
    for day_first in (False, True):
        try:
            seconds, doubtful = _dates(cells, lines, column, day_first)
        except FileError as error:
            errors.append(error)
            continue
        if seconds.max() < _DAY_S and (back := np.flatnonzero(np.diff(seconds) < -_DAY_S / 2)).size:
            raise FileError(f"{column} has no date, and may cross midnight here. Add the dates.", lines[back[0] + 1])
        readings.append(seconds - seconds.min())
        if doubtful is None:
            return readings[-1]
    if not readings:
        raise max(errors, key=lambda error: error.line or 0)
    if len(readings) == 2 and not np.allclose(readings[0], readings[1], rtol=0, atol=1e-5):
        raise FileError(f"{column} could have the day or the month first. Write dates as YYYY-MM-DD.", doubtful)
    return readings[0]


def _dates(cells: Sequence[Any], lines: Sequence[int], column: str, day_first: bool) -> tuple[Any, int | None]:
    seconds, doubtful, zoned = np.empty(len(cells)), None, None
    for index, cell in enumerate(cells):
        try:
            moment = datetime.fromisoformat(cell)
            has_zone = moment.tzinfo is not None
            seconds[index] = (moment - (_EPOCH_UTC if has_zone else _EPOCH)).total_seconds()
        except (ValueError, TypeError):
            try:
                seconds[index], has_zone, either = _spelled(str(cell), day_first)
            except (ValueError, OverflowError):
                raise FileError(f"{column} is {str(cell)[:60]!r}, which is not a date and time", lines[index]) from None
            doubtful = doubtful or (lines[index] if either else None)
        if zoned is None:
            zoned = has_zone
        elif zoned != has_zone:
            raise FileError(f"{column} has a time zone in some rows and none in others", lines[index])
    return seconds, doubtful


def _spelled(text: str, day_first: bool) -> tuple[float, bool, bool]:
    """Seconds, whether a zone was given, and whether day and month could be the other way round."""
    clock = _CLOCK.search(text)
    if clock is None:
        day_s, either = _day(text.strip(), day_first) if text.strip() else (int(text), False)
        return day_s, False, either
    hour, minute, second, half, utc, sign, zone_hour, zone_minute = clock.groups()
    if int(hour) > (12 if half else 23) or int(minute) > 59:
        raise ValueError(text)
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    offset_s = (int(zone_hour) * 3600 + int(zone_minute or 0) * 60) * (-1 if sign == "-" else 1) if sign else 0
    day_s, either = _day(f"{text[: clock.start()]} {text[clock.end() :]}".strip(" ,"), day_first)
    clock_s = hours * 3600 + int(minute) * 60 + float((second or "0").replace(",", "."))
    return day_s + clock_s - offset_s, bool(utc or sign), either


@functools.lru_cache(maxsize=4096)
def _day(text: str, day_first: bool) -> tuple[float, bool]:
    from dateutil import parser

    if not text:
        return 0.0, False
    if parts := re.fullmatch(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)", text):
        first, mark, second, year = parts.groups()
        day, month = (first, second) if day_first or mark == "." else (second, first)
        date = datetime(int(year) + 2000 * (len(year) == 2), int(month), int(day))
        return (date - _EPOCH).total_seconds(), mark != "."
    if not re.search(r"\d{4}|[A-Za-z]{3}", text):
        raise ValueError(text)
    return (parser.parse(text, default=datetime(2000, 1, 1), ignoretz=True) - _EPOCH).total_seconds(), False
