"""A file's time column, of numbers or of dates, as seconds from its earliest row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from llm_bench.workloads.formats.columns import Columns, Role, is_burstgpt, is_mooncake, normalised
from llm_bench.workloads.formats.dates import parse_dates
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.formats.numbers import is_number, parse_numbers

TimeUnit = Literal["s", "ms"]
_SAMPLE_CELLS = 9


def start_times_s(
    cells: Sequence[Any], lines: Sequence[int], columns: Columns, *, unit: TimeUnit | None, comma_is_decimal: bool
) -> NDArray[np.float64] | None:
    """None if no row has a time. `unit` is the user's choice, and overrides what the columns imply."""
    missing = [index for index, cell in enumerate(cells) if cell is None or cell == ""]
    if len(missing) == len(cells):
        return None
    column = columns[Role.TIME]
    if missing:
        raise FileError(f"{column} is missing here, but other rows have it", lines[missing[0]])
    if _is_mostly_numbers(cells):
        times = parse_numbers(cells, lines, column, comma_is_decimal=comma_is_decimal)
        unit = unit or _implied_unit(columns, lines[0])
        seconds = times / 1000 if unit == "ms" else times
    else:
        seconds = parse_dates(cells, lines, column)
    return np.round(seconds - seconds.min(), 6)


def _is_mostly_numbers(cells: Sequence[Any]) -> bool:
    sample = cells[:_SAMPLE_CELLS]
    numeric = [cell for cell in sample if is_number(cell)]
    return len(numeric) >= len(sample) / 2


def _implied_unit(columns: Columns, line: int) -> TimeUnit:
    column = columns[Role.TIME]
    if normalised(column).endswith("ms"):
        return "ms"
    if normalised(column).endswith("s"):
        return "s"
    if is_mooncake(columns):
        return "ms"
    if is_burstgpt(columns):
        return "s"
    raise FileError(
        f"{column} could be in seconds or milliseconds. Name the column start_s or start_ms, "
        "or set workload.time_unit (--time-unit).",
        line,
    )
