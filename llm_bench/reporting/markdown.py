"""A document as Markdown, to post on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable

from llm_bench.reporting.document import Answer, Block, Document, Entry, Footer, Remarks, Table

_SPECIAL = re.compile(
    r"""
    [\\`*<>|&!#@~$]                # markup, and mentions of people and issues
    | \[(?![\d.]+,\ [\w.]+\]$)     # a link, which the interval that ends a cell is not
    | \](?!$)
    | :(?=//) | (?<=www)\.         # what would turn into a link
    | (?<![^\W_])_ | _(?![^\W_])   # an underscore at the edge of a word
    """,
    re.VERBOSE,
)


def _escaped(text: str) -> str:
    one_line = " ".join(text.split())
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", one_line)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(entry: Entry) -> str:
    return f"**{_escaped(str(entry))}**" if entry.style in ("worse", "warning") else _escaped(str(entry))


def _lines(block: Block) -> list[str]:
    match block:
        case Answer(sentences):
            return [_escaped(" ".join(sentences))]
        case Remarks(items):
            return [f"- {_escaped(item)}" for item in items]
        case Footer():
            return []
        case Table(columns=columns):
            rows = zip(*(map(_cell, entries) for _, entries in columns), strict=True)
            return [_row(heading.text for heading, _ in columns), "|---" * len(columns) + "|", *map(_row, rows)]
    raise TypeError(f"Markdown cannot show {type(block).__name__}")


def as_markdown(content: Document) -> str:
    parts = [[f"### llm-bench: {_escaped(content.title)}"], *map(_lines, content.blocks)]
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"
