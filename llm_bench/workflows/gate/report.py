"""A comparison as the console, comparison.md and comparison.xml show it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple
from xml.etree import ElementTree

from llm_bench.analysis.comparison.ratio import Verdict
from llm_bench.analysis.metrics import catalog
from llm_bench.reporting import phrases, plain_text
from llm_bench.reporting.notices import notices
from llm_bench.reporting.numbers import show, show_ratio, show_time
from llm_bench.reporting.plain_text import wrapped
from llm_bench.workflows.gate.answer import gate_answer
from llm_bench.workflows.gate.comparison import Comparison

HEADINGS = ("Verdict", "Case", "Point", "Figure", "Base", "Candidate", "Ratio [95%]", "Tolerance", "Note")
_MOST_WARNINGS = 8
_MARKED_METHODS = ("estimated", "simulated", "chunks")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f]")  # XML cannot hold them


class VerdictLine(NamedTuple):
    verdict: str
    case: str
    point: str
    figure: str
    base: str
    candidate: str
    ratio: str
    tolerance: str
    note: str


def verdict_lines(comparison: Comparison) -> list[VerdictLine]:
    """The worst first."""
    table = comparison.table.astype(object).where(comparison.table.notna(), None)
    names = map(phrases.case_names, comparison.judgements)
    lines = [_line(row, sides) for row, sides in zip_longest(table.itertuples(), names)]
    return sorted(lines, key=lambda line: list(Verdict).index(Verdict(line.verdict)))


def _line(row: Any, sides: tuple[str, str] | None) -> VerdictLine:
    figure = row.metric or ""
    if row.stat not in (None, "value"):
        figure += f" {row.stat}"
    if row.method in _MARKED_METHODS:
        figure += f" ({row.method})"
    # One launch gives no interval, and a ratio without one is no result.
    ratio = "" if row.ci_low is None else show_ratio(row.ratio, row.ci_low, row.ci_high)
    return VerdictLine(
        verdict=row.verdict,
        case=" against ".join(sides) if sides else row.case,
        point=row.point or "",
        figure=figure,
        base=show(row.base, row.unit),
        candidate=show(row.candidate, row.unit),
        ratio=ratio,
        tolerance=f"{row.tolerance * 100:g}%",
        note=row.reason or "",
    )


def differences(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(text for text in comparison.table["differences"].dropna() if text))


def when_measured(comparison: Comparison) -> list[str]:
    """For two experiments, of which one may be older than the user thinks."""
    if len(comparison.experiments) != 2 or not all(results.records for results in comparison.experiments):
        return []
    base, candidate = (
        [show_time(pick(record.started_at for record in results.records.values())) for pick in (min, max)]
        for results in comparison.experiments
    )
    spans = [" to ".join(dict.fromkeys(times)) for times in (base, candidate)]
    return [f"the base {spans[0]}, and the candidate {spans[1]}"]


def warnings(comparison: Comparison) -> list[str]:
    """The findings that bear on the verdict. Errors are already in the notes of the rows."""
    gates_energy = comparison.table["metric"].isin(catalog.ENERGY.names).any()
    lines = [
        f"{notice.check} ({notice.where}): {notice.detail}"
        for results in comparison.experiments
        for notice in notices(results)
        if notice.severity == "warning" or (gates_energy and notice.check == "idle_neighbours")
    ]
    launches = [{record.started_at for record in results.records.values()} for results in comparison.experiments]
    if len(launches) == 2 and launches[0] & launches[1]:
        lines.insert(0, "the two sides share a launch, as if one were a copy of the other")
    lines = list(dict.fromkeys(lines))
    if len(lines) > _MOST_WARNINGS:
        lines[_MOST_WARNINGS:] = [f"{len(lines) - _MOST_WARNINGS} more are in checks.csv"]
    return lines


def as_console_text(comparison: Comparison) -> str:
    notes = [f"Measured: {text}" for text in when_measured(comparison)]
    notes += [f"Differs: {text}" for text in differences(comparison)]
    notes += [f"Warning: {text}" for text in warnings(comparison)]
    answer, rows = gate_answer(comparison), verdict_lines(comparison)
    for failure in {text for each in comparison.judgements for text in each.obstacles if "run_failed: " in text}:
        if failure.rstrip(".") in answer[0]:
            rows = [row._replace(note=row.note.replace(failure, "the failure above")) for row in rows]
    table = _table(rows)
    lines = [*wrapped(answer), "", *table, *wrapped(notes, "  "), f"Verdict: {comparison.verdict}"]
    return "\n".join(lines)


def _table(lines: Sequence[VerdictLine]) -> list[str]:
    """To fit the screen, each case and point is a heading, and each note a footnote."""
    notes = {note: number for number, note in enumerate(dict.fromkeys(line.note for line in lines if line.note), 1)}
    groups = list(dict.fromkeys((line.case, line.point) for line in lines))
    lines = sorted(lines, key=lambda line: groups.index((line.case, line.point)))
    rows = [(line.verdict, *line[3:-1], f"({notes[line.note]})" if line.note else "") for line in lines]
    out, *texts = plain_text.table((HEADINGS[0], *HEADINGS[3:]), rows) or [""]
    table, group = [f"  {out}"], None
    for line, text in zip(lines, texts, strict=True):
        if (line.case, line.point) != group:
            group = line.case, line.point
            table += wrapped([", at ".join(filter(None, group))])
        table.append(f"  {text}")
    return table + wrapped((f"({number}) {note}" for note, number in notes.items()), "  ")


def as_junit(comparison: Comparison) -> str:
    """An inconclusive figure is an error, since CI systems show a skipped test as green."""
    lines = [VerdictLine(*(_CONTROL_CHARACTERS.sub(" ", cell) for cell in line)) for line in verdict_lines(comparison)]
    verdicts = [line.verdict for line in lines]
    suite = ElementTree.Element(
        "testsuite",
        name="llm-bench",
        tests=str(len(lines)),
        failures=str(verdicts.count(Verdict.REGRESSION)),
        errors=str(verdicts.count(Verdict.INCONCLUSIVE)),
    )
    for line in lines:
        name = f"{line.figure} {line.point}".strip() or "runs"
        test = ElementTree.SubElement(suite, "testcase", classname=line.case, name=name)
        if line.verdict != Verdict.PASS:
            tag = "failure" if line.verdict == Verdict.REGRESSION else "error"
            ElementTree.SubElement(test, tag, message=_message(line))
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True) + "\n"


def _message(line: VerdictLine) -> str:
    if not line.ratio:
        return line.note
    change = f"{line.base} to {line.candidate}, ratio {line.ratio}, tolerance {line.tolerance}"
    return f"{line.verdict}: {change}. {line.note}"
