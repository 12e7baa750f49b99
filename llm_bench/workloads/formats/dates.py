"""Dates and times of day as people and spreadsheets write them. What could mean two things is refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_bench.workloads.formats.errors import FileError, excerpt

_DAY_S = 86_400
_EPOCH = datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=UTC)
_CLOCK = re.compile(
    r"""
    T? (?<!\d) (?P<hour>\d{1,2}) : (?P<minute>\d\d) (?: : (?P<second>\d\d(?:[.,]\d+)?) )?
    (?![\d.,:])  # A spreadsheet's 17:03.9 is minutes and seconds, and must not pass for a time of day.
    \s* (?P<am_pm>[ap]m)?
    \s* (?P<utc>Z|UTC|GMT)?
    (?: (?P<zone_sign>[+-]) (?P<zone_hours>\d\d) :? (?P<zone_minutes>\d\d)? )?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_YEAR_LAST = re.compile(r"(?P<first>\d{1,2})(?P<mark>[./-])(?P<second>\d{1,2})(?P=mark)(?P<year>\d{4}|\d\d)")
_YEAR_OR_MONTH_NAME = re.compile(r"\d{4}|[A-Za-z]{3}")


@dataclass(slots=True)
class _Moment:
    epoch_s: float
    has_zone: bool = False
    ambiguous: bool = False  # Its day and month could be the other way round.


@dataclass(frozen=True)
class _ParsedColumn:
    epoch_s: NDArray[np.float64]
    first_ambiguous_line: int | None


def parse_dates(cells: Sequence[Any], lines: Sequence[int], column: str) -> NDArray[np.float64]:
    """A column of dates, as seconds from the earliest.

    Dates such as 01/02/2024 are read both ways. They pass if only one way is valid, or if both give the same seconds.
    """
    candidates = []
    errors = []
    for day_first in (False, True):
        try:
            parsed = _parse_column(cells, lines, column, day_first=day_first)
        except FileError as error:
            errors.append(error)
            continue
        _refuse_midnight_without_dates(parsed.epoch_s, lines, column)
        seconds = parsed.epoch_s - parsed.epoch_s.min()
        if parsed.first_ambiguous_line is None:
            return seconds
        candidates.append(seconds)
    if not candidates:
        # The way that gets further is more likely the one that the file means.
        raise max(errors, key=lambda error: error.line or 0)
    if len(candidates) == 2:
        month_first_s, day_first_s = candidates
        if not np.allclose(month_first_s, day_first_s, rtol=0, atol=1e-5):
            raise FileError(
                f"{column} could have the day or the month first. Write dates as YYYY-MM-DD.",
                parsed.first_ambiguous_line,
            )
    return candidates[0]


def _refuse_midnight_without_dates(epoch_s: NDArray[np.float64], lines: Sequence[int], column: str) -> None:
    has_dates = epoch_s.max() >= _DAY_S
    if has_dates:
        return
    jumps_back = np.flatnonzero(np.diff(epoch_s) < -_DAY_S / 2)
    if jumps_back.size:
        raise FileError(f"{column} has no date, and may cross midnight here. Add the dates.", lines[jumps_back[0] + 1])


def _parse_column(cells: Sequence[Any], lines: Sequence[int], column: str, *, day_first: bool) -> _ParsedColumn:
    epoch_s = np.empty(len(cells))
    first_ambiguous_line = None
    column_has_zone = None
    for index, cell in enumerate(cells):
        try:
            # Published traces are in ISO 8601, so this path makes no further call or object per row.
            iso = datetime.fromisoformat(cell)
            has_zone = iso.tzinfo is not None
            epoch = _EPOCH_UTC if has_zone else _EPOCH
            epoch_s[index] = (iso - epoch).total_seconds()
        except (ValueError, TypeError):
            try:
                moment = _parse_other_spelling(str(cell), day_first)
            except (ValueError, OverflowError):
                raise FileError(f"{column} is {excerpt(cell)}, which is not a date and time", lines[index]) from None
            epoch_s[index] = moment.epoch_s
            has_zone = moment.has_zone
            if moment.ambiguous and first_ambiguous_line is None:
                first_ambiguous_line = lines[index]
        if column_has_zone is None:
            column_has_zone = has_zone
        elif has_zone != column_has_zone:
            raise FileError(f"{column} has a time zone in some rows and none in others", lines[index])
    return _ParsedColumn(epoch_s, first_ambiguous_line)


def _parse_other_spelling(text: str, day_first: bool) -> _Moment:
    """A date, a time of day or both.

    Giving dateutil each whole cell takes about seven times as long. With the time of day taken out here, it sees
    each date only once.
    """
    clock = _CLOCK.search(text)
    if clock is None:
        if not text.strip():
            raise ValueError(text)
        return _parse_date(text.strip(), day_first)
    time_of_day_s = _time_of_day_s(clock)
    around_clock = f"{text[: clock.start()]} {text[clock.end() :]}"
    date = _parse_date(around_clock.strip(" ,"), day_first)
    return _Moment(
        epoch_s=date.epoch_s + time_of_day_s - _zone_offset_s(clock),
        has_zone=bool(clock["utc"] or clock["zone_sign"]),
        ambiguous=date.ambiguous,
    )


def _time_of_day_s(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    minute = int(clock["minute"])
    am_pm = clock["am_pm"]
    last_hour = 12 if am_pm else 23
    if hour > last_hour or minute > 59:
        raise ValueError(clock.string)
    if am_pm:
        hour %= 12
        if am_pm.lower() == "pm":
            hour += 12
    second = clock["second"] or "0"
    return hour * 3600 + minute * 60 + float(second.replace(",", "."))


def _zone_offset_s(clock: re.Match[str]) -> int:
    sign = clock["zone_sign"]
    if not sign:
        return 0
    offset_s = int(clock["zone_hours"]) * 3600 + int(clock["zone_minutes"] or 0) * 60
    return -offset_s if sign == "-" else offset_s


@functools.lru_cache(maxsize=4096)
def _parse_date(text: str, day_first: bool) -> _Moment:
    """The midnight that begins a date. An empty text gives the epoch's."""
    from dateutil import parser

    if not text:
        return _Moment(epoch_s=0.0)
    # dateutil swaps a day and a month that do not fit, cell by cell, but a column must have one order.
    if parts := _YEAR_LAST.fullmatch(text):
        dotted = parts["mark"] == "."  # 10.05.2024 always has the day first.
        if day_first or dotted:
            day, month = parts["first"], parts["second"]
        else:
            month, day = parts["first"], parts["second"]
        year = int(parts["year"])
        if len(parts["year"]) == 2:
            year += 2000
        date = datetime(year, int(month), int(day))
        return _Moment(epoch_s=(date - _EPOCH).total_seconds(), ambiguous=not dotted)
    if not _YEAR_OR_MONTH_NAME.search(text):  # dateutil would make a date of a bare number.
        raise ValueError(text)
    date = parser.parse(text, default=datetime(2000, 1, 1), ignoretz=True)
    return _Moment(epoch_s=(date - _EPOCH).total_seconds())
