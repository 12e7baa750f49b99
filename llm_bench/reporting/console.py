"""An experiment's results as the command prints them: the failures, the answer and one table, on about one screen."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from llm_bench.analysis.results.results import Results
from llm_bench.config.masking import printable
from llm_bench.reporting import notices, phrases, plain_text
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.answers.experiment import answer
from llm_bench.reporting.brief_table import BriefTable, Line, about_base, about_ratios, brief_table
from llm_bench.reporting.contrasts import Contrasts
from llm_bench.reporting.notices import Notice
from llm_bench.reporting.numbers import show
from llm_bench.reporting.overview import Column, Overview
from llm_bench.reporting.plain_text import wrapped

_MOST_ROWS = 24
_FAILURE_LINES = 12
_REMARK_LINES = 8
_LONGEST_NAME = 36
_LONGEST_REMARK = 44
_MOST_PROBED_CASES = 4
_SIGNS = "*†‡§¶#"


def as_console_text(results: Results) -> str:
    overview = Overview(results)
    contrasts = Contrasts(overview)
    blocks = [
        notice_lines(notices.failures(overview), _FAILURE_LINES, "failure(s)"),
        wrapped([*answer(contrasts), about_base(overview)]),
        _table(contrasts),
        _probes(overview),
        [
            *notice_lines(notices.remarks(overview), _REMARK_LINES, "finding(s)"),
            printable(f"Results: {results.output_dir} (summary.csv, report.html)"),
        ],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def notice_lines(found: Sequence[Notice], most_lines: int, kind: str) -> list[str]:
    lines: list[str] = []
    for place, notice in enumerate(found):
        own = wrapped([str(notice)], indent="  ")
        if lines and len(lines) + len(own) > most_lines:
            names = ", ".join(dict.fromkeys(each.check for each in found[place:]))
            return lines + wrapped([f"report.html has {len(found) - place} more {kind}: {names}."], indent="  ")
        lines += own
    return lines


def _table(contrasts: Contrasts) -> list[str]:
    table = brief_table(contrasts, _MOST_ROWS)
    if not table.lines or not (table.columns or table.names_cases):
        return []
    legend, notes = [], []
    names = {line.case: line.case for line in table.lines}
    is_crowded = not plain_text.fits(_laid_out(table, names, table.columns, narrow=True, signs={}))
    if table.names_cases and is_crowded and max(map(len, names)) > _LONGEST_NAME:
        names = {name: f"case {number}" for number, name in enumerate(names, 1)}
        legend += [f"{short}: {name}" for name, short in names.items()]
    lines, signs, dropped = _fitted(table, names)
    if signs:
        legend.append("; ".join(f"{sign} {mark}" for mark, sign in signs.items()))
    if table.compared:
        notes.append(about_ratios(contrasts))
    elif any("±" in line for line in lines):
        notes.append("± gives the 95% interval from separate launches.")
    if any(line.counts_several_launches for line in table.lines):
        notes.append("Requests are counted over all launches.")
    left_out = [column.name for column in dropped]
    left_out += [f"{table.lines_left_out} more row(s)"] if table.lines_left_out else []
    if left_out:
        notes.append(f"report.html also has {phrases.listed(left_out)}.")
    return [*wrapped([table.shared]), *lines, *wrapped([*legend, " ".join(notes)], indent="  ")]


def _fitted(table: BriefTable, names: dict[str, str]) -> tuple[list[str], dict[str, str], list[Column]]:
    """To fit, it first breaks its headings, then puts signs for its marks, and then drops its last columns."""
    for narrow in (False, True):
        if plain_text.fits(lines := _laid_out(table, names, table.columns, narrow, signs={})):
            return lines, {}, []
    for count in range(len(table.columns), -1, -1):
        columns = table.columns[:count]
        cells = [line.row.cells.get(column) for line in table.lines if line.row for column in columns]
        marks = dict.fromkeys(mark for cell in cells if cell for mark in cell.marks)
        signs = dict(zip(marks, _SIGNS, strict=False))
        if plain_text.fits(lines := _laid_out(table, names, columns, narrow=True, signs=signs)) or count <= 1:
            break
    lines = [line if len(line) <= plain_text.WIDTH else line[: plain_text.WIDTH - 1] + "…" for line in lines]
    return lines, signs, table.columns[count:]


def _laid_out(
    table: BriefTable, names: dict[str, str], columns: Sequence[Column], narrow: bool, signs: dict[str, str]
) -> list[str]:
    has_room = not (narrow or table.compared)

    def figure(line: Line, column: Column) -> str:
        cell = line.row.cells.get(column) if line.row else None
        if cell is None:
            return ""
        text = cell.text
        if all(mark in signs for mark in cell.marks):
            text = cell.number + "".join(signs[mark] for mark in cell.marks)
        return f"{text} {cell.spread}" if has_room or (column == columns[0] and not table.compared) else text

    ratio = f"ratio of {table.compared}" if table.compared else ""
    headings = ["case", *table.label_names, "served", *(column.name for column in columns), ratio, table.remark_name]
    rows = []
    for line in table.lines:
        figures = [figure(line, column) for column in columns]
        remark = textwrap.shorten(line.remark, _LONGEST_REMARK, placeholder="…")
        if line.row is None and figures:  # it needs no column of its own
            figures[0], remark = remark, ""
        case = names[line.case] if table.names_cases else ""
        rows.append([case, *line.labels, line.served, *figures, line.contrast.text if line.contrast else "", remark])
    return plain_text.table(headings, rows, narrow)


def _probes(overview: Overview) -> list[str]:
    """Only where each case has one search, and they are few. The page has them all."""
    searches = {(probe.run_id, probe.search) for probe in overview.results.probes}
    if not 0 < len(searches) <= min(_MOST_PROBED_CASES, len(overview.series)):
        return []
    paragraphs = []
    for series in overview.series:
        by_outcome: dict[str, list[str]] = {}
        for tried in capacity.rates_tried(capacity.probes_of(overview, series)):
            if tried.met:
                by_outcome.setdefault("met", []).append(show(tried.rate, "count"))
            if tried.missed:
                by_outcome.setdefault(tried.reason, []).append(show(tried.rate, "count"))
        if by_outcome:
            outcomes = "; ".join(f"{outcome} at {', '.join(rates)}" for outcome, rates in by_outcome.items())
            paragraphs.append(f"Probes{' of ' + series.name if len(overview.series) > 1 else ''}: {outcomes}.")
    return wrapped(paragraphs, indent="  ")
