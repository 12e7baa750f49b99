"""Lays out paragraphs and tables for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from llm_bench.config.masking import printable

WIDTH = 120


def one_line(text: str) -> str:
    """The first release stored a server's bytes as they came."""
    return " ".join(printable(text).split())


def wrapped(paragraphs: Iterable[str], indent: str = "") -> list[str]:
    """A path or a URL is never broken, so that it can be copied."""
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(one_line(paragraph))]


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], narrow: bool = False) -> list[str]:
    """An empty column is left out. With `narrow`, a heading takes several lines if its cells are shorter."""
    columns = []
    for heading, *cells in zip(headings, *rows, strict=True):
        if any(cells := [one_line(cell) for cell in cells]):
            words = one_line(heading).replace("_", " ")
            width = max(map(len, [*cells, *words.split()]))
            columns.append((textwrap.wrap(words, width) if narrow else [one_line(heading)], cells))
    height = max((len(heading) for heading, _ in columns), default=0)
    whole = [[""] * (height - len(heading)) + heading + cells for heading, cells in columns]
    widths = [max(map(len, column)) for column in whole]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*whole, strict=True)]


def fits(lines: Sequence[str]) -> bool:
    return all(len(line) <= WIDTH for line in lines)
