"""A file's times, as numbers in some unit or as dates. What could mean two things is refused."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_bench.workloads.formats.catalog import TICKS_PER_S, UNIT_OF_NAME, Format, TimeUnit, normalised
from llm_bench.workloads.formats.cells import Marks, is_number, parse_numbers
from llm_bench.workloads.formats.rows import FileError, excerpt

Seconds = NDArray[np.float64]

_SAMPLE_CELLS = 9
_BLANKS = (None, "", " ")
_DAY_S = 86_400
_SINCE_1970_S = (1e9, 1e10)  # from the year 2001 to 2286
UNIT_WORDS: dict[TimeUnit, str] = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIT_OF_WORD: dict[str, TimeUnit] = {
    **{word: unit for unit, long in UNIT_WORDS.items() for word in (unit, long, f"{unit}ec", f"{unit}ecs")},
    "millis": "ms",
    "micros": "us",
    "\N{GREEK SMALL LETTER MU}s": "us",
    "nanos": "ns",
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]+")
_YEAR_LAST = re.compile(r"(?:[A-Za-z]{2,9}[.,]* )?(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)")  # after any weekday
# A spreadsheet's 17:03.9 is minutes and seconds, and must not pass for a time of day.
_CLOCK = re.compile(
    r"T?(?<![\d:])(?P<time>\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?![\d.,:])\s*(?:[AP]\.?M\b\.?)?)\s*"
    r"(?P<utc>Z|UTC|GMT)?(?P<offset>[+-]\d\d:?\d*)?",
    re.IGNORECASE,
)


def unit_in_name(name: str) -> TimeUnit | None:
    """As in start_ms, "Time (s)" or startMs. The last letter of `ts` or `items` is no unit."""
    if unit := UNIT_OF_NAME.get(normalised(name)):
        return unit
    if joined := re.fullmatch("(?:start|timestamp|arrival|time)([mun]?s)", normalised(name)):
        return _UNIT_OF_WORD[joined[1]]
    words = _WORD.findall(name)
    return _UNIT_OF_WORD.get(words[-1].casefold()) if words else None


@dataclass(frozen=True)
class TimeColumn:
    name: str
    unit: TimeUnit | None  # the user's choice, which overrides what the file implies
    format: Format | None  # whose unit applies where the name states none
    marks: Marks

    def seconds(self, cells: Sequence[Any], lines: Sequence[int], notes: list[str]) -> Seconds | None:
        """From the earliest. None if no row has a time."""
        missing = [index for index, cell in enumerate(cells) if cell in _BLANKS]
        if len(missing) == len(cells):
            return None
        if missing:
            raise FileError(f"{self.name} is missing here, but other rows have it", lines[missing[0]])
        sample = cells[:_SAMPLE_CELLS]
        if sum(map(is_number, sample)) < len(sample) / 2:
            return np.round(_parse_dates(cells, lines, self.name), 6)
        likely = self.unit or unit_in_name(self.name) or (self.format and self.format.time_unit)
        times = parse_numbers(cells, lines, self.name, self.marks, usually_whole=likely not in (None, "s"))
        return np.round((times - times.min()) / TICKS_PER_S[self.unit_of(times, lines[0], notes)], 6)

    def unit_of(self, times: NDArray[np.float64], line: int, notes: list[str]) -> TimeUnit:
        """The unit that is stated, or else the format's, unless the times speak against it."""
        low, high = _SINCE_1970_S
        dated = next((unit for unit, ticks in TICKS_PER_S.items() if low < times.min() / ticks < high), None)
        stated, usual = self.unit or unit_in_name(self.name), self.format
        if stated:  # A count of microseconds is as large as the seconds since 1970 after half an hour.
            is_doubtful = (stated, dated) == ("ms", "s") and not self.unit
            if not dated or (TICKS_PER_S[dated] <= TICKS_PER_S[stated] and not is_doubtful):
                return stated
            cause = f"{self.name} should be in {UNIT_WORDS[stated]}, but looks like {UNIT_WORDS[dated]} since 1970"
            raise FileError(f"{cause}. Set workload.time_unit={dated}.", line)
        unit, why, doubt = None, "", ""
        if dated and (dated in ("us", "ns") or not (usual and usual.time_unit) or usual.time_unit == dated):
            unit, why = dated, " since 1970"
        elif dated and usual and usual.time_unit:
            doubt = f": in {usual.name} it is in {UNIT_WORDS[usual.time_unit]}"
            doubt += f", but these look like {UNIT_WORDS[dated]} since 1970"
        elif usual and (usual.is_unit_sure or not (times % 1).any()):
            unit, why = usual.time_unit, f", as in the format {usual.name!r}"
        if unit is None:
            raise FileError(
                f"{self.name} could be in seconds or milliseconds{doubt}. Name the column start_s or start_ms, "
                "or set workload.time_unit (--time-unit) to s, ms, us or ns.",
                line,
            )
        if (note := f"{self.name} is taken for {UNIT_WORDS[unit]}{why}. If not, set workload.time_unit.") not in notes:
            notes.append(note)
        return unit


def _parse_dates(cells: Sequence[Any], lines: Sequence[int], column: str) -> Seconds:
    """Dates such as 01/02/2024 are read both ways. They pass if one way is valid, or if both give the same seconds."""
    with contextlib.suppress(ValueError, TypeError):  # Published traces are in ISO 8601, and are spared pandas.
        first = datetime.fromisoformat(cells[0])
        seconds = np.array([(datetime.fromisoformat(cell) - first).total_seconds() for cell in cells])
        return seconds - seconds.min()
    dates, clocks, has_zone = zip(*map(_date_and_clock, cells), strict=True)
    if len(set(has_zone)) > 1:
        line = lines[has_zone.index(not has_zone[0])]
        raise FileError(f"{column} has a time zone in some rows and none in others", line)
    of_day_s = _since_1970_s(clocks, lambda clock: f"1970-01-01 {clock}")
    ways = [of_day_s + _since_1970_s(dates, partial(_year_first, day_first=each)) for each in (False, True)]
    valid = [seconds - seconds.min() for seconds in ways if not np.isnan(seconds).any()]
    if not valid:  # The way that gets further is more likely the one that the file means.
        index = max(int(np.isnan(seconds).argmax()) for seconds in ways)
        raise FileError(f"{column} is {excerpt(cells[index])}, which is not a date and time", lines[index])
    if not np.allclose(valid[0], valid[-1], rtol=0, atol=1e-5):
        line = lines[next(index for index, date in enumerate(dates) if _YEAR_LAST.fullmatch(date))]
        raise FileError(f"{column} could have the day or the month first. Write dates as YYYY-MM-DD.", line)
    if not any(dates) and (jumps_back := np.flatnonzero(np.diff(valid[0]) < -_DAY_S / 2)).size:
        raise FileError(f"{column} has no date, and may cross midnight here. Add the dates.", lines[jumps_back[0] + 1])
    return valid[0]


def _date_and_clock(cell: Any) -> tuple[str, str, bool]:
    """pandas is slow on what is not ISO 8601, and a column has few different dates or times of day."""
    text = str(cell).strip()
    if not (clock := _CLOCK.search(text)):
        return text, "", False
    date = f"{text[: clock.start()]} {text[clock.end() :]}".strip(" ,")
    time_of_day = f"{clock['time'].replace(',', '.')} {clock['offset'] or ''}".strip()
    return date, time_of_day, bool(clock["utc"] or clock["offset"])


def _year_first(date: str, day_first: bool) -> str:
    """pandas would swap a day and a month that do not fit, cell by cell, and make a date of a bare number."""
    if not (parts := _YEAR_LAST.fullmatch(date)):
        is_sure = re.search(r"\d{4}|[A-Za-z]{3}", date) and not _YEAR_LAST.match(date)
        return date if is_sure else "NaT" if date else "1970-01-01"
    day, month = (parts[1], parts[3]) if day_first or parts[2] == "." else (parts[3], parts[1])
    iso = f"{int(parts[4]) + 2000 * (len(parts[4]) == 2)}-{month:0>2}-{day:0>2}"
    return iso if int(month) <= 12 else "NaT"


def _since_1970_s(texts: Sequence[str], completed: Callable[[str], str]) -> Seconds:
    """NaN for what is no date."""
    import pandas as pd

    places, distinct = pd.factorize(np.array(texts, dtype=object))
    times = pd.to_datetime([completed(text) for text in distinct], format="mixed", utc=True, errors="coerce")
    seconds: Seconds = (times - pd.Timestamp(0, tz="UTC").as_unit("s")).total_seconds().to_numpy()[places]
    return seconds
