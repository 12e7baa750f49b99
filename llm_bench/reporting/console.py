"""An experiment's results, as the command prints them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llm_bench.analysis.tables import Results
from llm_bench.config.masking import printable
from llm_bench.reporting.answer import answer
from llm_bench.reporting.notices import notices
from llm_bench.reporting.side_by_side import Line, side_by_side

_MOST_CASES = 12
_CASES_PER_TABLE = 4
_MOST_NOTICES = 30


def as_console_text(results: Results) -> str:
    labels, lines, cases_left_out = side_by_side(results, _MOST_CASES)
    sentences = answer(results)
    out = [*sentences, ""] if sentences else []
    for start in range(0, len(labels), _CASES_PER_TABLE):
        out += [*_table(labels[start : start + _CASES_PER_TABLE], lines), ""]
    if cases_left_out:
        out.append(f"{cases_left_out} more case(s) are in summary.csv.")
    if any(cell.ratio for line in lines for cell in line.cells.values()):
        out.append(f"Ratios are to {labels[0]}, with 95% intervals from separate launches.")
    found = notices(results)
    out += [f"{severity}: {check} ({where}): {detail}" for severity, check, where, detail in found[:_MOST_NOTICES]]
    if len(found) > _MOST_NOTICES:
        out.append(f"{len(found) - _MOST_NOTICES} more findings are in checks.csv.")
    out.append(f"Results: {results.output_dir} (summary.csv, report.html)")
    return printable("\n".join(out))  # the first release stored a server's bytes as they came


def _table(labels: Sequence[str], lines: Sequence[Line]) -> Iterator[str]:
    """A point's name is a row of one cell, which may be wider than the first column."""
    rows, point = [["", *labels]], None
    for line in lines:
        cells = [line.cells.get(label) for label in labels]
        if not any(cells):
            continue
        if line.point != point:
            point = line.point
            rows.append([point or "the whole run"])
        rows.append([f"  {line.name}", *(f"{cell.text}  {cell.ratio}".strip() if cell else "" for cell in cells)])
    full_rows = [row for row in rows if len(row) > 1]
    widths = [max(map(len, column)) for column in zip(*full_rows, strict=True)]
    for row in rows:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()
