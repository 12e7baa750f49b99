"""Makes a row of each line below a table's header."""

from __future__ import annotations

import itertools
import re

from llm_bench.records.words import counted
from llm_bench.workloads.formats.builder import Lengths, RowsBuilder
from llm_bench.workloads.formats.catalog import Role
from llm_bench.workloads.formats.cells import is_number
from llm_bench.workloads.formats.layout import candidates, find_layout, message_layout
from llm_bench.workloads.formats.records import RecordReader
from llm_bench.workloads.formats.rows import FileError
from llm_bench.workloads.formats.source import Source
from llm_bench.workloads.formats.table_header import Header, cell_reader

# An extra last line. The csv module takes an unclosed quote to run to the end, and then this is inside a cell.
_END_MARK = "\uffff"
_LONGEST_NUMBER = 20
_TOTALS = {spell(label) for label in ("total", "totals", "sum", "grand total") for spell in (str, str.title, str.upper)}


def read_table(source: Source, header: Header, rows: RowsBuilder) -> None:
    rows.column_map.refuse_missing(header.names, header.line)
    rows.separator = header.separator
    rows.names = dict.fromkeys(header.names)
    table = _Table(header, rows)
    below_header = itertools.islice(source.lines(), header.line, None)
    reader = cell_reader(itertools.chain(below_header, [_END_MARK]), header.separator)
    last_line = header.line
    for cells in reader:
        line = last_line + 1
        last_line = header.line + reader.line_num  # A quoted cell can span lines.
        if cells and cells[-1].endswith(_END_MARK):
            if cells != [_END_MARK]:
                raise FileError("a quote is opened here and never closed", line)
            return table.records.finish()
        if cells and cells[0] in _TOTALS and table.are_totals(cells):
            rows.skip(line, "a spreadsheet's totals")
            continue
        if header.separator == "|" and "---" in (rule := "".join(cells)) and not rule.strip("-: "):
            continue  # below a header in Markdown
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


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


class _Table:
    def __init__(self, header: Header, rows: RowsBuilder) -> None:
        self._header, self._rows, self._names = header, rows, header.names
        names, column_map = header.names, rows.column_map
        layout = find_layout(names, column_map, header.line, in_table=True)
        self.records = RecordReader(rows, table=layout)
        if of_messages := message_layout(names, column_map):  # whether they are shows only in the speakers
            layout, used = of_messages, set(names)
        else:
            rows.note_layout(names, layout, header.line)
            found = candidates(names, column_map)
            spare = [*found[Role.IDS], *found.get(Role.MASK, ())] if Role.IDS in found else []  # for an empty prompt
            used = {*layout.used, *(spare if layout.kind == Role.PROMPT else ())}
        self._places = {name: names.index(name) for name in names if name in used}
        self._cells_needed = max(map(names.index, layout.used)) + 1
        self._has_lengths = layout.kind == Role.INPUT
        self._lengths = Lengths.of(layout.columns, names) if layout.is_only_lengths else None
        self._sums = [0] * len(names)  # of the whole numbers in a table of texts

    def repeats_header(self, cells: list[str]) -> bool:
        return tuple([cell.strip() for cell in cells]) == self._names

    def are_totals(self, cells: list[str]) -> bool:
        """A prompt or a label may be the word "sum" too."""
        numbers = {place: cell.strip() for place, cell in enumerate(cells) if place and cell.strip()}
        adds_up = self._has_lengths or not numbers.items().isdisjoint(enumerate(map(str, self._sums)))
        return bool(numbers) and adds_up and all(map(is_number, numbers.values()))

    def add_row(self, cells: list[str], line: int, *, spans_lines: bool) -> None:
        width = len(self._names)
        if len(cells) < self._cells_needed or (len(cells) > width and not _are_blank(cells[width:])):
            raise FileError(f"the row has {counted(len(cells), 'cell')}, but the header has {width}", line)
        if spans_lines and self._has_lengths:
            self._refuse_swallowed_rows(cells, line)
        if self._lengths:
            return self._rows.add_lengths(line, cells, self._lengths)
        if not any(cells) or self.repeats_header(cells):  # Any text passes for a prompt, so these would not fail.
            raise FileError("not a row", line)
        for place, cell in enumerate(cells[:width]):
            self._sums[place] += int(cell) if cell.isdecimal() and len(cell) < _LONGEST_NUMBER else 0
        self.records.add(line, {name: cells[place] for name, place in self._places.items() if place < len(cells)})

    def _refuse_swallowed_rows(self, cells: list[str], line: int) -> None:
        """Two stray quotes make one cell of all the rows between them."""
        row_inside_cell = re.compile(rf"\n.*\d{re.escape(self._header.separator)}\d")
        if any(row_inside_cell.search(cell) for cell in cells):
            raise FileError("a quote is opened here and takes in the rows below it", line)
