"""A document as the console shows it, in 120 columns."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from llm_bench.config.secrets import printable
from llm_bench.records.words import counted
from llm_bench.reporting import document
from llm_bench.reporting.document import Block, ColumnRole, Document, Entry, Heading, Notice, Table
from llm_bench.reporting.phrases import listed

_WIDTH = 120
_FAILURE_LINES, _FINDING_LINES = 12, 8
_LONGEST_NAME = 36
_SIGNS = "*†‡§¶#"
_Columns = Sequence[tuple[Heading, list[Entry]]]


def as_text(content: Document) -> str:
    lines: list[str] = []
    before: Block | None = None
    for block in content.blocks:
        if own := _lines(block):
            ends_a_list = isinstance(block, document.Footer) and isinstance(
                before, document.Findings | document.Remarks | document.Footer
            )
            follows_closely = ends_a_list or isinstance(block, document.Remarks) or before is None
            lines += own if follows_closely else ["", *own]
            before = block
    return "\n".join(lines)


def _lines(block: Block) -> list[str]:
    match block:
        case document.Answer(sentences):
            return wrapped(sentences)
        case document.Paragraph(text) | document.Remarks(text):
            return wrapped([text] if isinstance(text, str) else text, "  ")
        case document.Footer(text):
            return [printable(text)]
        case document.Code(text, introduction):
            return [*wrapped([introduction]), f"  {printable(text)}"]
        case document.Failures(items):
            return _at_most(items, _FAILURE_LINES, "more failure")
        case document.Findings(items):
            return _at_most(items, _FINDING_LINES, "more finding")
        case Table():
            return _table(block)
    raise TypeError(f"the console cannot show {type(block).__name__}")


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def wrapped(paragraphs: Iterable[str], indent: str = "") -> list[str]:
    """A path or a URL is never broken, so that it can be copied."""
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(_one_line(paragraph))]


def _at_most(items: Sequence[Notice | str], most_lines: int, kind: str) -> list[str]:
    lines: list[str] = []
    for place, item in enumerate(items):
        own = wrapped([str(item)], "  ")
        if lines and len(lines) + len(own) > most_lines:
            names = ", ".join(dict.fromkeys(each.check for each in items[place:] if isinstance(each, Notice)))
            return lines + wrapped([f"The page has {counted(len(items) - place, kind)}{names and ': '}{names}."], "  ")
        lines += own
    return lines


def _table(table: Table) -> list[str]:
    columns, legend = [], []
    for heading, entries in table.columns:
        texts = list(dict.fromkeys(entry.text for entry in entries if entry.text))
        short = {}
        if heading.role == ColumnRole.NOTE:
            short = {text: f"({number})" for number, text in enumerate(texts, 1)}
            legend += [f"{sign} {text}" for text, sign in short.items()]
        elif heading.role == ColumnRole.NAME and max(map(len, texts)) > _LONGEST_NAME and _is_crowded(table):
            short = {text: f"{heading.text} {number}" for number, text in enumerate(texts, 1)}
            legend += [f"{name}: {text}" for text, name in short.items()]
        if heading.role != ColumnRole.GROUP:
            columns.append((heading, [Entry(short.get(each.text, "")) for each in entries] if short else entries))
    if not columns:
        return []
    lines, signs, dropped = _fitted(columns)
    legend.append("; ".join(f"{sign} {mark}" for mark, sign in signs.items()))
    left_out = dropped + ([counted(table.rows_left_out, "more row")] if table.rows_left_out else [])
    notes = [*table.notes, f"{table.rest_in} also has {listed(left_out)}." if left_out else ""]
    return [*wrapped([table.title]), *_in_groups(table, lines), *wrapped([*legend, " ".join(notes)], "  ")]


def _is_crowded(table: Table) -> bool:
    return not _fits(_laid_out(table.columns, narrow=True, signs={}))


def _in_groups(table: Table, lines: list[str]) -> list[str]:
    groups = [entries for heading, entries in table.columns if heading.role == ColumnRole.GROUP]
    if not groups:
        return lines
    by_title: dict[str, list[str]] = {}
    for line, *entries in zip(lines[-len(table.rows) :], *groups, strict=True):
        by_title.setdefault(", at ".join(entry.text for entry in entries if entry.text), []).append(f"  {line}")
    head = [f"  {line}" for line in lines[: -len(table.rows)]]
    return head + [line for title, own in by_title.items() for line in (*wrapped([title]), *own)]


def _fitted(columns: _Columns) -> tuple[list[str], dict[str, str], list[str]]:
    """To fit, it first breaks its headings, then puts signs for its marks, and then drops its last figures."""
    for narrow in (False, True):
        if _fits(lines := _laid_out(columns, narrow, signs={})):
            return lines, {}, []
    figures = [heading for heading, _ in columns if heading.role == ColumnRole.FIGURE]
    for count in range(len(figures), -1, -1):
        kept = [column for column in columns if column[0] not in figures[count:]]
        marks = dict.fromkeys(mark for _, entries in kept for entry in entries for mark in entry.marks)
        signs = dict(zip(marks, _SIGNS, strict=False))
        if _fits(lines := _laid_out(kept, narrow=True, signs=signs)) or count <= 1:
            break
    if figures:
        lines = [line if len(line) <= _WIDTH else line[: _WIDTH - 1] + "…" for line in lines]
    return lines, signs, [heading.text for heading in figures[count:]]


def _laid_out(columns: _Columns, narrow: bool, signs: Mapping[str, str]) -> list[str]:
    """If `narrow`, a heading may take several lines, and only the first figure has a spread."""
    first_figure = next((heading for heading, _ in columns if heading.role == ColumnRole.FIGURE), None)
    texts = []
    for heading, entries in columns:
        cells = [_cell(entry, signs, with_spread=not narrow or heading == first_figure) for entry in entries]
        words = _one_line(heading.text).replace("_", " ")
        width = max(map(len, [*cells, *words.split()]))
        texts.append((textwrap.wrap(words, width) if narrow else [_one_line(heading.text)], cells))
    height = max(len(head) for head, _ in texts)
    whole = [[""] * (height - len(head)) + head + cells for head, cells in texts]
    widths = [max(map(len, column)) for column in whole]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*whole, strict=True)]


def _cell(entry: Entry, signs: Mapping[str, str], with_spread: bool) -> str:
    has_signs = all(mark in signs for mark in entry.marks)
    text = entry.text + "".join(signs[mark] for mark in entry.marks) if has_signs else str(entry)
    return _one_line(f"{text} {entry.spread}" if with_spread else text)


def _fits(lines: Sequence[str]) -> bool:
    return all(len(line) <= _WIDTH for line in lines)
