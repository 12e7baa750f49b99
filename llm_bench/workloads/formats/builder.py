"""Collects what a reader finds, one row at a time, and makes `Rows` of it."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from llm_bench.workloads.formats.blocks import BAILIAN_BLOCK_SIZE, sample_counts, settle_block_size
from llm_bench.workloads.formats.column_map import ColumnMap, TimeUnit
from llm_bench.workloads.formats.columns import Columns, Role, is_burstgpt, is_named, normalised
from llm_bench.workloads.formats.delays import Delays
from llm_bench.workloads.formats.errors import FileError, listed
from llm_bench.workloads.formats.layout import Layout, has_aiperf_prompt
from llm_bench.workloads.formats.numbers import Marks
from llm_bench.workloads.formats.origin import BAILIAN, BLOCK_TRACE, MOONCAKE, block_trace_format, format_name
from llm_bench.workloads.formats.rows import UNKNOWN, Content, ReadOptions, Rows, Turn
from llm_bench.workloads.formats.times import AIPERF_UNIT, TimeColumn, UsualUnit, start_times_s

_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_UNUSED_SHOWN = 200
# Whether these are used depends on their values, so a reader reports each use.
_USED_BY_VALUE = (Role.SYSTEM, Role.TOOLS, Role.IMAGES, Role.SESSION, Role.DELAY)


class EnoughRows(Exception):
    """`ReadOptions.most_rows` have been read."""


class RowsBuilder:
    def __init__(
        self, column_map: ColumnMap, time_unit: TimeUnit | None, block_size: int | None, options: ReadOptions
    ) -> None:
        self.options = options
        self.fields: dict[str, int] = {}
        self.column_map = column_map
        self.time_unit = time_unit
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.names: dict[str, None] = {}  # all of the file's columns or keys, in order
        self.unused: dict[str, None] = {}
        self.used: set[str] = set()
        self.columns: Columns = {}
        self.units: dict[str, TimeUnit] = {}  # of the columns whose type states one
        self.separator: str | None = None  # of a table's cells
        self.grouping_marks: set[str] = set()  # those seen in lengths such as 1.400
        self.delays = Delays()
        self.is_aiperf = False  # whether a record has had a shape that only aiperf uses
        self._is_like_aiperf = False
        self._block_size = block_size
        self._maybe_unused: dict[str, None] = {}  # unless some row uses them
        self._format = ""
        self._lines = array("q")
        self._times: list[Any] = []
        self._input_lens = array("q")
        self._output_lens = array("q")
        self._are_limits = array("b")
        self._contents: list[Content] = []
        self._skipped: Counter[str] = Counter()
        self._first_skipped_line: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def doubt(self, doubt: str) -> None:
        if doubt not in self.doubts:
            self.doubts.append(doubt)

    def note_layout(self, names: Sequence[str], layout: Layout, line: int, empty: Sequence[str] = ()) -> None:
        """Called once for each set of names. `empty` are further names, which hold nothing here."""
        # All times are read in one unit, which their key implies, so that key must not change.
        here, above = layout.columns.get(Role.TIME), self.columns.get(Role.TIME)
        if here and above and here.lower() != above.lower():
            raise FileError(f"the time is in {here} here, but in {above} above", line)
        self.columns.update(layout.columns)
        self.name_format(format_name(layout))
        self.is_aiperf |= has_aiperf_prompt(layout.columns) and self.separator is None
        self._is_like_aiperf |= layout.is_aiperf and self.separator is None
        by_value = [layout.columns[role] for role in _USED_BY_VALUE if role in layout.columns]
        self.unused |= dict.fromkeys(name for name in names if name not in layout.used)
        self._maybe_unused |= dict.fromkeys((*by_value, *empty))
        self.used |= layout.used.difference(by_value)
        if layout.leading:
            self.note(f"{listed(layout.leading)} is sent before each {layout.columns[Role.PROMPT]}, as one prompt")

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
        is_limit: bool = False,
        content: Content = None,
    ) -> None:
        """`time` is the cell as the file has it, since only the whole column shows how to read it."""
        if len(self._lines) == self.options.most_rows:
            raise EnoughRows
        if input_len == 0:
            self.skip(line, "an empty prompt")
        elif output_len == 0:
            self.skip(line, "no response, as for a failed request")
        else:
            self._lines.append(line)
            self._times.append(time)
            self._input_lens.append(input_len)
            self._output_lens.append(output_len)
            self._are_limits.append(is_limit)
            self._contents.append(content)

    def add_prompt(self, line: int, text: str, *, time: Any, output_len: int, is_limit: bool) -> None:
        if text.strip():
            self.add(line, time=time, output_len=output_len, is_limit=is_limit, content=text)
        else:
            self.skip(line, "an empty prompt")

    def turns_at(self, index: int) -> list[Turn]:
        """An earlier row as a list that later turns can be added to."""
        content = self._contents[index]
        if not isinstance(content, list):
            if isinstance(content, str):
                turn = Turn([{"role": "user", "content": content}], raw=True)
            else:
                turn = Turn([], input_len=self._input_lens[index], blocks=content)
            output_len, is_limit = self._output_lens[index], bool(self._are_limits[index])
            content = [turn if output_len == UNKNOWN else replace(turn, output_len=output_len, is_limit=is_limit)]
        self._contents[index] = content
        self._input_lens[index] = self._output_lens[index] = UNKNOWN
        return content

    def skip(self, line: int, why: str) -> None:
        """`why` completes the note "skipped 3 row(s) with ..."."""
        self._skipped[why] += 1
        self._first_skipped_line.setdefault(why, line)

    def build(self) -> Rows:
        self.column_map.refuse_missing(self.names)
        skipped = []
        for why, count in self._skipped.items():
            skipped.append(f"skipped {count} row(s) with {why} (the first on line {self._first_skipped_line[why]})")
        self.unused |= {name: None for name in self._maybe_unused if name not in self.used}
        unused = [name for name in self.unused if name]
        if unused:
            names = [f"{name} (in some rows)" if name in self.used else name for name in unused]
            self.notes.append(f"{'columns' if self.separator else 'keys'} not used: {listed(names, _UNUSED_SHOWN)}")
        if not self._lines:
            raise FileError("; ".join(["holds no requests", *self.notes, *skipped]))
        rows = Rows(
            format=self._format,
            notes=self.notes,
            skipped=skipped,
            line=np.asarray(self._lines),
            start_s=None,
            input_len=np.asarray(self._input_lens),
            output_len=np.asarray(self._output_lens),
            is_limit=np.asarray(self._are_limits, dtype=bool),
            content=self._contents,
            has_blocks=Role.BLOCKS in self.columns,
            doubts=self.doubts,
            fields=self.fields,
        )
        if media := [name for name in unused if normalised(name) in _MEDIA]:
            rows.doubts.append(f"the requests are sent without their {listed(media)}")
        block_trace = None
        if rows.has_blocks:
            counts = sample_counts(rows)
            block_trace = block_trace_format(self.names, counts)
            settle_block_size(rows, counts, self._block_size, is_bailian=block_trace == BAILIAN)
            if rows.format == BLOCK_TRACE:
                rows.format = block_trace
        marks = Marks(
            grouping=frozenset(self.grouping_marks),
            comma_is_decimal=self.separator == ";",
            point_is_decimal=self.separator in (",", None),
        )
        self.delays.give_to_turns(marks)
        if Role.TIME in self.columns:
            name = self.columns[Role.TIME]
            unit = self.units.get(name) or self.time_unit or self.column_map.unit(Role.TIME)
            if block_trace == BLOCK_TRACE and all(time == self._times[0] for time in self._times):
                unit = "s"  # Every row starts at 0, in any unit.
            column = TimeColumn(name, unit, self._usual_unit(block_trace, rows.block_size), marks)
            rows.start_s = start_times_s(self._times, self._lines, column, self.notes)
        self._times.clear()  # The cells take much memory, and sorting needs some of its own.
        rows.sort_by_time()
        return rows

    def _usual_unit(self, block_trace: str | None, block_size: int) -> UsualUnit | None:
        if not is_named(self.columns, Role.TIME, "timestamp", "time"):
            return None
        if block_trace == BAILIAN:
            return UsualUnit("s", "Bailian's traces")
        if block_trace == MOONCAKE:
            return UsualUnit("ms", "Mooncake's traces")
        if is_burstgpt(self.columns):
            return UsualUnit("s", "BurstGPT's traces")
        if block_trace and block_size == BAILIAN_BLOCK_SIZE:
            return None
        if block_trace and self._block_size:  # Whoever sets another size takes the file for one in Mooncake's format.
            return UsualUnit("ms", "Mooncake's traces", only_if_whole=True)
        if not is_named(self.columns, Role.TIME, "timestamp"):
            return None
        if self.is_aiperf:
            return AIPERF_UNIT
        is_single_turn = is_named(self.columns, Role.PROMPT, "text") and self.separator is None
        return replace(AIPERF_UNIT, only_if_whole=True) if self._is_like_aiperf or is_single_turn else None
