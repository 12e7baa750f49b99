"""Collects what a reader finds, one row at a time, and makes `Rows` of it."""

from __future__ import annotations

from array import array
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_bench.workloads.formats.columns import Columns
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.formats.rows import UNKNOWN, Content, Rows
from llm_bench.workloads.formats.times import TimeUnit, start_times_s


class RowsBuilder:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.columns: Columns = {}  # A reader of times must set these, since the names say what the unit is.
        self.comma_is_decimal = False  # whether a time such as 1,250 is known to mean 1.25
        self._format = ""
        self._lines = array("q")
        self._times: list[Any] = []
        self._input_lens = array("q")
        self._output_lens = array("q")
        self._contents: list[Content] = []
        self._skipped: Counter[str] = Counter()
        self._first_skipped_line: dict[str, int] = {}

    def name_format(self, name: str) -> None:
        """A file that mixes kinds of record is named after its first."""
        if not self._format:
            self._format = name

    def add(
        self,
        line: int,
        *,
        time: Any = None,
        input_len: int = UNKNOWN,
        output_len: int = UNKNOWN,
        content: Content = None,
    ) -> None:
        """`time` is the cell as the file has it, since only the whole column shows how to read it."""
        if input_len == 0:
            self.skip(line, "an empty prompt")
        elif output_len == 0:
            self.skip(line, "no response, as for a failed request")
        else:
            self._lines.append(line)
            self._times.append(time)
            self._input_lens.append(input_len)
            self._output_lens.append(output_len)
            self._contents.append(content)

    def add_prompt(self, line: int, text: str, *, time: Any, output_len: int) -> None:
        if text.strip():
            self.add(line, time=time, output_len=output_len, content=text)
        else:
            self.skip(line, "an empty prompt")

    def skip(self, line: int, why: str) -> None:
        """`why` completes the note "skipped 3 row(s) with ..."."""
        self._skipped[why] += 1
        self._first_skipped_line.setdefault(why, line)

    def build(self, time_unit: TimeUnit | None) -> Rows:
        skipped = []
        for why, count in self._skipped.items():
            skipped.append(f"skipped {count} row(s) with {why} (the first on line {self._first_skipped_line[why]})")
        if not self._lines:
            raise FileError("; ".join(["holds no requests", *self.notes, *skipped]))
        rows = Rows(
            format=self._format,
            notes=self.notes,
            skipped=skipped,
            line=np.asarray(self._lines),
            start_s=self._take_start_s(time_unit),
            input_len=np.asarray(self._input_lens),
            output_len=np.asarray(self._output_lens),
            content=self._contents,
        )
        rows.sort_by_time()
        return rows

    def _take_start_s(self, time_unit: TimeUnit | None) -> NDArray[np.float64] | None:
        start_s = start_times_s(
            self._times, self._lines, self.columns, unit=time_unit, comma_is_decimal=self.comma_is_decimal
        )
        self._times.clear()  # The cells take much memory, and sorting needs some of its own.
        return start_s
