"""Collects what a reader finds, one row at a time, and makes `Rows` of it."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from llm_bench.records.words import counted
from llm_bench.workloads.formats.blocks import BlockCounts
from llm_bench.workloads.formats.catalog import (
    FORMATS,
    TICKS_PER_S,
    USUAL_BLOCK_SIZE,
    Columns,
    Format,
    Role,
    TimeUnit,
    is_named,
    names_a_limit,
    normalised,
)
from llm_bench.workloads.formats.cells import Marks, parse_block_ids, parse_length, parse_numbers
from llm_bench.workloads.formats.column_map import ColumnMap
from llm_bench.workloads.formats.layout import Layout
from llm_bench.workloads.formats.rows import UNKNOWN, FileError, ReadOptions, Rows, Turn, excerpt, lengths_turn, listed
from llm_bench.workloads.formats.times import TimeColumn
from llm_bench.workloads.images import MOST_IMAGES

NO_PROMPT, NO_RESPONSE = "an empty prompt", "no response, as for a failed request"
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_UNUSED_SHOWN = 200
# Whether these are used depends on their values, so a reader reports each use.
_USED_BY_VALUE = (Role.SYSTEM, Role.TOOLS, Role.IMAGES, Role.SESSION, Role.DELAY)


class EnoughRows(Exception):
    """`ReadOptions.most_rows` have been read."""


class Lengths(NamedTuple):
    """Where a record that is only lengths has each: under a key, or at a place among a table's cells."""

    time: Any
    input: Any
    output: Any
    blocks: Any
    images: Any
    input_name: str
    output_name: str
    is_limit: bool

    @classmethod
    def of(cls, columns: Columns, header: Sequence[str] = ()) -> Lengths:
        names = map(columns.get, (Role.TIME, Role.INPUT, Role.OUTPUT, Role.BLOCKS, Role.IMAGE_COUNT))
        time, input, output, blocks, images = (header.index(name) if name and header else name for name in names)
        output_name = columns[Role.OUTPUT]
        return cls(time, input, output, blocks, images, columns[Role.INPUT], output_name, names_a_limit(output_name))


class Delay(NamedTuple):
    """The wait of a session's later turn. It is read last, since only a whole column shows its decimal mark."""

    cell: Any
    line: int
    turns: list[Turn]
    place: int


class RowsBuilder:
    def __init__(
        self, column_map: ColumnMap, time_unit: TimeUnit | None, block_size: int | None, options: ReadOptions
    ) -> None:
        self.options, self.column_map, self._time_unit, self._block_size = options, column_map, time_unit, block_size
        self.fields: dict[str, int] = {}
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.names: dict[str, None] = {}  # all of the file's columns or keys, in order
        self.unused: dict[str, None] = {}
        self.used: set[str] = set()
        self.columns: Columns = {}
        self.formats: dict[Format, None] = {}  # all that some record fits. The file is named after the first.
        self.units: dict[str, TimeUnit] = {}  # of the columns whose type states one
        self.stated_block_size: int | None = None
        self.separator: str | None = None  # of a table's cells
        self.grouping_marks: set[str] = set()  # those seen in lengths such as 1.400
        self.delays: dict[tuple[str, TimeUnit], list[Delay]] = {}  # for each column and its unit
        self._maybe_unused: dict[str, None] = {}  # unless some row uses them
        self._lines, self._input_lens, self._output_lens = array("q"), array("q"), array("q")
        self._are_limits = array("b")
        self._times: list[Any] = []
        self._blocks: list[array[int] | None] = []
        self._turns: list[list[Turn] | None] = []
        self._skipped: dict[str, list[int]] = {}  # for each cause, the first line and the count

    def __len__(self) -> int:
        return len(self._lines)

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def doubt(self, doubt: str) -> None:
        if doubt not in self.doubts:
            self.doubts.append(doubt)

    def note_layout(self, names: Iterable[str], layout: Layout, line: int, empty: Sequence[str] = ()) -> None:
        """Called once for each set of names. `empty` are further names, which hold nothing here."""
        # All times are read in one unit, which their key implies, so that key must not change.
        here, above = layout.columns.get(Role.TIME), self.columns.get(Role.TIME)
        if here and above and here.lower() != above.lower():
            raise FileError(f"the time is in {here} here, but in {above} above", line)
        self.columns.update(layout.columns)
        self.formats |= dict.fromkeys(layout.formats)
        by_value = [layout.columns[role] for role in _USED_BY_VALUE if role in layout.columns]
        self.unused |= dict.fromkeys(name for name in names if name not in layout.used)
        self._maybe_unused |= dict.fromkeys((*by_value, *empty))
        self.used |= layout.used.difference(by_value)
        if layout.leading:
            self.note(f"{listed(layout.leading)} is sent before each {layout.columns[Role.PROMPT]}, as one prompt")

    def add_lengths(self, line: int, record: Any, keys: Lengths) -> None:
        """The fast path, for the rows of a trace."""
        time, input, output, blocks, images, input_name, output_name, is_limit = keys
        input_len = parse_length(record[input], input_name, line, self.grouping_marks)
        output_len = parse_length(record[output], output_name, line, self.grouping_marks)
        ids = None if blocks is None else parse_block_ids(record[blocks], line)
        cell = None if time is None else record[time]
        if not (input_len and output_len):
            self.skip(line, NO_RESPONSE if input_len else NO_PROMPT)
        elif images is not None and (count := self.image_count(record[images], line)):
            turn = Turn(input_len=input_len, blocks=ids, image_count=count, output_len=output_len, is_limit=is_limit)
            self._append(line, cell, UNKNOWN, UNKNOWN, False, None, [turn])
        else:
            self._append(line, cell, input_len, output_len, is_limit, ids, None)

    def image_count(self, cell: Any, line: int) -> int:
        name = self.columns[Role.IMAGE_COUNT]
        count = 0 if cell == "" else parse_length(cell, name, line, of="images")
        if count > MOST_IMAGES:
            raise FileError(f"{name} is {count}, which is beyond the limit of {MOST_IMAGES}", line)
        return count

    def add(self, line: int, turns: list[Turn], time: Any = None) -> None:
        """`time` is the cell as the file has it, since only the whole column shows how to read it."""
        turn = turns[0]
        lengths = turn.input_len or UNKNOWN, turn.output_len or UNKNOWN, turn.is_limit, turn.blocks
        if turn.input_len and turns == [lengths_turn(*lengths)]:
            self._append(line, time, *lengths, None)
        else:
            self._append(line, time, UNKNOWN, UNKNOWN, False, None, turns)

    def _append(
        self, line: int, time: Any, input_len: int, output_len: int, is_limit: bool, blocks: Any, turns: Any
    ) -> None:
        if len(self._lines) == self.options.most_rows:
            raise EnoughRows
        self._lines.append(line)
        self._times.append(time)
        self._input_lens.append(input_len)
        self._output_lens.append(output_len)
        self._are_limits.append(is_limit)
        self._blocks.append(blocks)
        self._turns.append(turns)

    def turns_at(self, index: int) -> list[Turn]:
        """An earlier row as a list that later turns can be added to."""
        lengths = self._input_lens[index], self._output_lens[index], self._are_limits[index], self._blocks[index]
        turns = self._turns[index] = self._turns[index] or [lengths_turn(*lengths)]
        return turns

    def skip(self, line: int, why: str) -> None:
        """`why` completes the note "skipped 3 rows with ..."."""
        self._skipped.setdefault(why, [line, 0])[1] += 1

    def time_column(self, name: str, format: Format | None = None) -> TimeColumn:
        unit = self.units.get(name) or self._time_unit or self.column_map.unit(Role.TIME)
        return TimeColumn(name, unit, format, self._marks)

    @property
    def _marks(self) -> Marks:
        return Marks(frozenset(self.grouping_marks), self.separator == ";", self.separator in (",", None))

    def build(self) -> Rows:
        self.column_map.refuse_missing(self.names)
        skipped = [
            f"skipped {counted(count, 'row')} with {why} (the first on line {line})"
            for why, (line, count) in self._skipped.items()
        ]
        self._note_names()
        if not self._lines:
            raise FileError("; ".join(["holds no requests", *self.notes, *skipped]))
        self._give_delays()
        lines, input_lens, output_lens = map(np.asarray, (self._lines, self._input_lens, self._output_lens))
        are_limits, doubts = np.asarray(self._are_limits, dtype=bool), [*skipped, *self.doubts]
        columns = lines, input_lens, output_lens, are_limits, self._blocks, self._turns
        rows = Rows(*columns, self.notes, doubts, self.fields)
        formats = self._settle_blocks(rows)
        rows.format = formats[0].name if formats else "plain text"
        if name := self.columns.get(Role.TIME):
            column = self.time_column(name, next(filter(self._has_unit, formats), None))
            if rows.block_size and not formats[0].block_size and all(time == self._times[0] for time in self._times):
                column = replace(column, unit="ns")  # Every row starts at 0, in any unit.
            rows.start_s = column.seconds(self._times, self._lines, self.notes)
        self._times.clear()  # The cells take much memory, and sorting needs some of its own.
        rows.sort_by_time()
        return rows

    def _note_names(self) -> None:
        self.unused |= {name: None for name in self._maybe_unused if name not in self.used}
        if unused := [name for name in self.unused if name]:
            names = [f"{name} (in some rows)" if name in self.used else name for name in unused]
            self.notes.append(f"{'columns' if self.separator else 'keys'} not used: {listed(names, _UNUSED_SHOWN)}")
        if (name := self.columns.get(Role.IMAGE_COUNT)) and any(turns[0].image_count for turns in self._turns if turns):
            self.note(
                f"as many images as {name} says are made up, and their tokens come on top of the prompt's length. "
                "To send none, set \"workload.columns.image_count=''\"."
            )
        if media := [name for name in unused if normalised(name) in _MEDIA]:
            self.doubt(f"the requests are sent without their {listed(media)}")

    def _give_delays(self) -> None:
        for (name, unit), delays in self.delays.items():
            cells, lines = [delay.cell for delay in delays], [delay.line for delay in delays]
            values = parse_numbers(cells, lines, name, self._marks, usually_whole=unit != "s")
            for (cell, line, turns, place), value in zip(delays, values.tolist(), strict=True):
                if value < 0:
                    raise FileError(f"{name} is {excerpt(cell)}, but must not be negative", line)
                turns[place] = turns[place]._replace(delay_s=value / TICKS_PER_S[unit])

    def _settle_blocks(self, rows: Rows) -> list[Format]:
        """Returns the formats that the file's blocks leave possible."""
        others = [each for each in self.formats if not each.block_size]
        if Role.BLOCKS not in self.columns and not self.stated_block_size:
            return others
        counts = BlockCounts(rows)
        own = counts.format_among(list(self.formats))
        counts.settle_size(rows, self._block_size, self.stated_block_size, (own and own.block_size) or USUAL_BLOCK_SIZE)
        if own:
            return [own, *others]
        # Blocks of another format's size leave the unit open. Whoever sets any other size has a file like Mooncake's.
        if any(each.block_size == rows.block_size != USUAL_BLOCK_SIZE for each in FORMATS):
            return [replace(each, time_unit=None) for each in others]
        like = [each for each in self.formats if self._block_size and each.block_size == USUAL_BLOCK_SIZE]
        return [*others, *(replace(each, is_unit_sure=False) for each in like)]

    def _has_unit(self, format: Format) -> bool:
        is_its_time = is_named(self.columns, Role.TIME, *format.names.get(Role.TIME, ()))
        return bool(format.time_unit) and is_its_time and not (format.is_json and self.separator)
