"""A comparison as CSV, as Markdown for a pull request, as JUnit XML, and for the console."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from llm_bench.analysis.comparison import Comparison
from llm_bench.reporting.overview import show
from llm_bench.store.csv_file import write_csv
from llm_bench.store.writer import write_atomically

_HEADS = ("Verdict", "Case", "Point", "Figure", "Base", "Candidate", "Ratio [95%]", "Tolerance", "Note")
_ORDER = ("regression", "inconclusive", "pass")


def _lines(comparison: Comparison) -> list[tuple[str, ...]]:
    def cells(row: Any) -> tuple[str, ...]:
        ratio = f"{row.ratio:.3f}" if row.ratio != "" else ""
        ratio += f" [{row.ci_low:.3f}, {row.ci_high:.4g}]" if row.ci_low != "" else ""
        values = (show(value, row.unit) if value != "" else "" for value in (row.base, row.candidate))
        figure = f"{row.metric} {row.stat}".removesuffix(" value").strip()
        figure += f" ({row.method})" if row.method in ("estimated", "simulated", "chunks") else ""
        return row.verdict, row.case, row.point, figure, *values, ratio, f"{row.tolerance * 100:g}%", row.reason

    table = comparison.table.astype(object).where(comparison.table.notna(), "")
    return sorted(map(cells, table.itertuples()), key=lambda line: _ORDER.index(line[0]))


def _differences(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(text for text in comparison.table["differences"].dropna() if text))


def as_console_text(comparison: Comparison) -> str:
    rows = [_HEADS, *_lines(comparison)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADS))]
    out = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(
        [*out, *(f"Differs: {text}" for text in _differences(comparison)), f"Verdict: {comparison.verdict}"]
    )


def _plain(text: str) -> str:
    """Entities for whatever Markdown could take as markup, a mention or a link."""
    return re.sub(
        r"[\\`*\[\]<>|&!#@~$]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])",
        lambda m: f"&#{ord(m[0])};",
        " ".join(text.split()),
    )


def as_markdown(comparison: Comparison) -> str:
    out = [f"### llm-bench: {comparison.verdict}", "", f"| {' | '.join(_HEADS)} |", "|---" * len(_HEADS) + "|"]
    for verdict, case, point, figure, *numbers, note in _lines(comparison):
        cells = (
            f"**{verdict}**" if verdict != "pass" else verdict,
            *map(_plain, (case, point, figure)),
            *numbers,
            _plain(note),
        )
        out.append(f"| {' | '.join(cells)} |")
    return "\n".join([*out, "", *(f"- Differs: {_plain(text)}" for text in _differences(comparison)), ""])


def as_junit(comparison: Comparison) -> str:
    """An inconclusive figure is an error, since CI systems show a skipped test as green."""
    lines = [tuple(re.sub(r"[\x00-\x1f]", " ", cell) for cell in line) for line in _lines(comparison)]
    failures, errors = (str(sum(line[0] == verdict for line in lines)) for verdict in _ORDER[:2])
    suite = ElementTree.Element("testsuite", name="llm-bench", tests=str(len(lines)), failures=failures, errors=errors)
    for verdict, case, point, figure, base, candidate, ratio, tolerance, note in lines:
        test = ElementTree.SubElement(suite, "testcase", classname=case, name=f"{figure} {point}".strip() or "runs")
        if verdict != "pass":
            message = (
                f"{verdict}: {base} to {candidate}, ratio {ratio}, tolerance {tolerance}. {note}" if ratio else note
            )
            ElementTree.SubElement(test, "failure" if verdict == "regression" else "error", message=message)
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True) + "\n"


def write(comparison: Comparison, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(comparison.table, folder / "comparison.csv")
    write_atomically(folder / "comparison.md", as_markdown(comparison))
    write_atomically(folder / "comparison.xml", as_junit(comparison))
