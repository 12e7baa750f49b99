"""What a command has to show, whatever the medium. `text`, `html` and `markdown` each render it.

Every string is plain text, which the renderer escapes. A `style` is a class of the page's style sheet.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from llm_bench.records import Metric
from llm_bench.reporting.charts.parts import Chart


class Answer(NamedTuple):
    sentences: Sequence[str]


class Paragraph(NamedTuple):
    text: str
    style: str = ""


class Remarks(NamedTuple):
    """A list that follows closely on what stands before it."""

    items: Sequence[str]


class Footer(NamedTuple):
    """A last line on the console, which is never wrapped."""

    text: str


class Code(NamedTuple):
    text: str
    introduction: str = ""
    id: str = ""


class Notice(NamedTuple):
    severity: str
    check: str
    where: str
    detail: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.check} ({self.where}): {self.detail}"


class Failures(NamedTuple):
    """What must be read before any figure."""

    items: Sequence[Notice | str]


class Findings(NamedTuple):
    items: Sequence[Notice]


class Definitions(NamedTuple):
    metrics: Sequence[Metric]


class Links(NamedTuple):
    addresses: Mapping[str, str]  # by their texts


class ColumnRole(StrEnum):
    """What the console may do with a column, to fit the screen."""

    PLAIN = "plain"
    NAME = "name"  # long ones are numbered, and given in full below
    FIGURE = "figure"  # the last ones are dropped
    GROUP = "group"  # it stands as a line above the rows that share it
    NOTE = "note"  # it becomes a footnote


class Heading(NamedTuple):
    text: str
    role: ColumnRole = ColumnRole.PLAIN
    metric: Metric | None = None


@dataclass(frozen=True)
class Entry:
    """What one cell of a table shows."""

    text: str = ""
    style: str = ""
    marks: Sequence[str] = ()  # such as "estimated"
    spread: str = ""
    tip: str = ""
    below: Entry | None = None
    link: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({', '.join(self.marks)})" if self.marks else self.text


@dataclass
class Table:
    headings: Sequence[Heading]
    rows: Sequence[Sequence[Entry | str]]
    id: str = ""
    title: str = ""
    notes: Sequence[str] = ()
    rows_left_out: int = 0
    rest_in: str = "report.html"  # the file that has what it leaves out

    @property
    def columns(self) -> list[tuple[Heading, list[Entry]]]:
        """Those that have anything to show."""
        rows = [[Entry(each) if isinstance(each, str) else each for each in row] for row in self.rows]
        every = zip(self.headings, *rows, strict=True)
        return [(heading, entries) for heading, *entries in every if any(entry.text for entry in entries)]


Block = Answer | Paragraph | Remarks | Footer | Code | Failures | Findings | Definitions | Links | Table | Chart


class PageSection(NamedTuple):
    """A part of a page that can be folded away."""

    id: str
    title: str
    blocks: Sequence[Block]
    is_open: bool = False

    @classmethod
    def of_chart(cls, chart: Chart, is_open: bool = False) -> PageSection:
        return cls(chart.id, chart.title, [chart], is_open)


@dataclass
class Document:
    title: str
    blocks: Sequence[Block]
    sections: Sequence[PageSection] = field(default=())


def link_to(file: Path, page_folder: Path) -> str:
    """Nothing if there is no such file."""
    path = os.path.relpath(file.resolve(), page_folder.resolve())
    return "./" + quote(path, errors="surrogateescape") if file.exists() else ""
