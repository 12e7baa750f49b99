"""Writes a table as CSV in which no text can act as a formula."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.store.text_files import as_text, write_atomically

_ROWS = 50_000


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    if not isinstance(value, str):
        return str(value)
    text = as_text(value)
    if re.search(r'[",\r\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def _lines(table: pd.DataFrame) -> Iterator[str]:
    """Each distinct value is formatted once. Tidy tables repeat a lot, so this is 3 times as fast as `to_csv`."""
    yield ",".join(map(_cell, table.columns)) + "\n"
    for start in range(0, len(table), _ROWS):
        columns = []
        for _, column in table.iloc[start : start + _ROWS].items():
            codes, values = pd.factorize(column)
            cells = [*map(_cell, values.tolist()), ""]  # a missing value has the code -1, and so gets the last
            columns.append(np.array(cells, object)[codes].tolist())
        yield "\n".join(map(",".join, zip(*columns, strict=True))) + "\n"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_atomically(path, _lines(table))
