"""Reads a table of steps: a CSV file with the five counts and `model_s`."""

from __future__ import annotations

import csv
import gzip
import io
from pathlib import Path

import chardet
import numpy as np

from llm_bench.errors import UsageError, describe
from llm_bench.forecast.fitting import Steps, in_stretches
from llm_bench.forecast.step_model import StepShape
from llm_bench.store.stored import Array

_COLUMNS = (*StepShape._fields, "model_s")
_MOST_BYTES = 256 << 20


def read_steps(path: Path) -> Steps:
    try:
        numbers = _numbers(path)
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise UsageError(f"backend.step_model={path} is not a table of steps: {describe(error)}") from None
    return in_stretches(numbers[:, :-1], numbers[:, -1], np.zeros(len(numbers), int))


def _numbers(path: Path) -> Array:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UsageError(f"backend.step_model={path} is larger than the limit of {_MOST_BYTES >> 20} MiB")
    lines = list(io.StringIO(data.decode(chardet.detect(data)["encoding"] or "utf-8"), newline=None))
    head = next((place for place, line in enumerate(lines) if "model_s" in line.lower()), 0)
    delimiter = max(",;\t", key="".join(lines[head : head + 1]).count)
    rows = csv.reader(lines[head:], delimiter=delimiter, skipinitialspace=True)
    names = [name.strip("\ufeff \t").lower() for name in next(rows, [])]
    if wrong := [name for name in _COLUMNS if names.count(name) != 1]:
        raise UsageError(f"backend.step_model={path} needs one column each for {', '.join(wrong)}")
    places, steps = [names.index(name) for name in _COLUMNS], []
    for row in rows:
        if any(cell.strip() for cell in row):
            cells = [row[place].strip() if len(row) == len(names) else "" for place in places]
            if not (step := _step(cells)):
                raise UsageError(
                    f"line {head + rows.line_num} of {path} is not a step: it needs five counts that fit together, "
                    f"with no thousands separators, and a model_s above 0. It has: {delimiter.join(row)[:200]}"
                )
            steps.append(step)
    return np.array(steps).reshape(-1, len(_COLUMNS))


def _step(cells: list[str]) -> list[float] | None:
    try:
        *counts, seconds = numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return None
    prompts, tokens, pairs, decoding, context = counts
    are_whole = all(count.is_integer() for count in (prompts, tokens, 2 * pairs, decoding, context))
    has_thousands = any(cell[-4:-3] in (",", ".") for cell in cells[:-1])  # 2.000 could be either
    fits = prompts <= tokens and (prompts > 0) == (tokens > 0) == (pairs > 0) and (decoding or not context)
    is_step = are_whole and not has_thousands and fits and min(counts) >= 0 and prompts + decoding
    return numbers if is_step and 0 < seconds < np.inf else None
