"""Makes a row of each line below a table's header."""

from __future__ import annotations

import itertools
import re

from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.cells import looks_like_list
from llm_bench.workloads.formats.columns import Role, names_a_limit
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.formats.layout import Layout, candidates, find_layout
from llm_bench.workloads.formats.numbers import is_number, parse_block_ids, parse_length
from llm_bench.workloads.formats.records import RecordReader
from llm_bench.workloads.formats.rows import UNKNOWN
from llm_bench.workloads.formats.source import Source
from llm_bench.workloads.formats.table_header import Header, cell_reader

# An extra last line. The csv module takes an unclosed quote to run to the end, and then this is inside a cell.
_END_MARK = "\uffff"
_TOTALS = {spell(label) for label in ("total", "totals", "sum", "grand total") for spell in (str, str.title, str.upper)}


def read_table(source: Source, header: Header, rows: RowsBuilder) -> None:
    rows.column_map.refuse_missing(header.names, header.line)
    layout = find_layout(header.names, rows.column_map, header.line, in_table=True)
    rows.separator = header.separator
    rows.names = dict.fromkeys(header.names)
    rows.note_layout(header.names, layout, header.line)

    table = _Table(header, layout, rows)
    below_header = itertools.islice(source.lines(), header.line, None)
    reader = cell_reader(itertools.chain(below_header, [_END_MARK]), header.separator)
    last_line = header.line
    for cells in reader:
        line = last_line + 1
        last_line = header.line + reader.line_num  # A quoted cell can span lines.
        if cells and cells[-1].endswith(_END_MARK):
            if cells != [_END_MARK]:
                raise FileError("a quote is opened here and never closed", line)
            return
        if cells and cells[0] in _TOTALS and _are_sums(cells[1:]):
            rows.skip(line, "a spreadsheet's totals")
            continue
        try:
            table.add_row(cells, line, spans_lines=last_line > line)
        except FileError:
            # Lines that are not rows are rare, so only a line that fails is tested for being one of them.
            if table.repeats_header(cells):
                rows.skip(line, "the header repeated")
            elif cells and cells[0].startswith("#"):
                rows.skip(line, "a comment")
            elif not _are_blank(cells):
                raise


def _are_sums(cells: list[str]) -> bool:
    return not _are_blank(cells) and all(is_number(cell) for cell in cells if cell.strip())


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


class _Table:
    """Takes a row's cells by the places of their columns."""

    def __init__(self, header: Header, layout: Layout, rows: RowsBuilder) -> None:
        self._header = header
        self._rows = rows
        self._names = header.names
        places = {role: header.names.index(name) for role, name in layout.columns.items()}
        self._used_places = {name: header.names.index(name) for name in header.names if name in layout.used}
        self._cells_needed = max(self._used_places.values()) + 1
        self._is_plain = layout.is_plain
        self._records = RecordReader(rows, table=layout)
        found = candidates(header.names, rows.column_map)
        spare = [*found[Role.IDS], *found.get(Role.MASK, ())] if Role.IDS in found else []
        self._id_places = {name: header.names.index(name) for name in spare}  # for a row whose prompt is empty
        self._marks = rows.grouping_marks
        self._time_at = places.get(Role.TIME)
        self._input_at = places.get(Role.INPUT)
        self._output_at = places.get(Role.OUTPUT)
        self._is_limit = names_a_limit(layout.columns.get(Role.OUTPUT, ""))
        self._prompt_at = places.get(Role.PROMPT)
        self._blocks_at = places.get(Role.BLOCKS)

    def repeats_header(self, cells: list[str]) -> bool:
        return tuple([cell.strip() for cell in cells]) == self._names

    def add_row(self, cells: list[str], line: int, *, spans_lines: bool) -> None:
        width = len(self._names)
        has_extra_cells = len(cells) > width and not _are_blank(cells[width:])
        if len(cells) < self._cells_needed or has_extra_cells:
            raise FileError(f"the row has {len(cells)} cell(s), but the header has {width}", line)
        places = self._used_places
        is_plain = self._is_plain
        if self._prompt_at is not None:
            prompt = cells[self._prompt_at]
            if self._id_places and not prompt.strip():
                places = places | {name: place for name, place in self._id_places.items() if place < len(cells)}
                is_plain = False
            elif looks_like_list(prompt):
                is_plain = False
        if not is_plain:
            self._refuse_non_row(cells, line)
            if spans_lines and self._input_at is not None:
                self._refuse_swallowed_rows(cells, line)
            self._records.add(line, {name: cells[place] for name, place in places.items()})
            return
        time = None if self._time_at is None else cells[self._time_at].strip()
        if self._prompt_at is not None:
            self._add_prompt(cells, line, time, cells[self._prompt_at])
            return
        if spans_lines:
            self._refuse_swallowed_rows(cells, line)
        assert self._input_at is not None and self._output_at is not None  # A header without a prompt has both.
        input_len = parse_length(cells[self._input_at], self._names[self._input_at], line, self._marks)
        output_len = parse_length(cells[self._output_at], self._names[self._output_at], line, self._marks)
        blocks = None if self._blocks_at is None else parse_block_ids(cells[self._blocks_at], line)
        self._rows.add(
            line, time=time, input_len=input_len, output_len=output_len, is_limit=self._is_limit, content=blocks
        )

    def _refuse_non_row(self, cells: list[str], line: int) -> None:
        """Any text passes for a prompt, so these two would not fail as they do in a trace."""
        if not any(cells) or self.repeats_header(cells):
            raise FileError("not a row", line)

    def _add_prompt(self, cells: list[str], line: int, time: str | None, prompt: str) -> None:
        self._refuse_non_row(cells, line)
        output_len = UNKNOWN
        if self._output_at is not None:
            output_cell = cells[self._output_at].strip()
            if output_cell:
                output_len = parse_length(output_cell, self._names[self._output_at], line, self._marks)
        self._rows.add_prompt(line, prompt, time=time, output_len=output_len, is_limit=self._is_limit)

    def _refuse_swallowed_rows(self, cells: list[str], line: int) -> None:
        """Two stray quotes make one cell of all the rows between them."""
        row_inside_cell = re.compile(rf"\n.*\d{re.escape(self._header.separator)}\d")
        if any(row_inside_cell.search(cell) for cell in cells):
            raise FileError("a quote is opened here and takes in the rows below it", line)
