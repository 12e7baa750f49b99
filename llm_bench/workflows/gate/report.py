"""A comparison as the console, comparison.md and comparison.xml show it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from llm_bench.analysis.comparison.difference import ConfidenceLevel
from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.analysis.results.cell import MARKED_METHODS
from llm_bench.analysis.results.results import Results
from llm_bench.errors import UsageError
from llm_bench.records.findings import IDLE_NEIGHBOURS, RUN_FAILED
from llm_bench.reporting import experiment
from llm_bench.reporting.answers.causes import lack_of_steps
from llm_bench.reporting.answers.modes import about_modes
from llm_bench.reporting.document import (
    Answer,
    ColumnRole,
    Document,
    Entry,
    Footer,
    Heading,
    Links,
    PageSection,
    Paragraph,
    Remarks,
    Table,
)
from llm_bench.reporting.files import write_page
from llm_bench.reporting.markdown import as_markdown
from llm_bench.reporting.notices import notices
from llm_bench.reporting.numbers import show, show_ratio, show_time
from llm_bench.store.csv_file import write_csv
from llm_bench.store.text_files import write_atomically
from llm_bench.workflows.gate.answer import gate_answer
from llm_bench.workflows.gate.charts import charts
from llm_bench.workflows.gate.comparison import Comparison, Line, compare_within

_HEADINGS = (
    Heading("Verdict"),
    Heading("Case", ColumnRole.GROUP),
    Heading("Point", ColumnRole.GROUP),
    *map(Heading, ("Figure", "Base", "Candidate", "Ratio [95%]", "Tolerance")),
    Heading("Note", ColumnRole.NOTE),
)
_STYLES = {Verdict.PASS: "better", Verdict.INCONCLUSIVE: "warning", Verdict.REGRESSION: "worse"}
_MOST_WARNINGS = 8
_WIDER = (
    "A gate looks at its figures after every launch, and stops when they are clear. Its intervals allow for that, so "
    "they are wider than those of a run with as many launches."
)
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class _Texts(NamedTuple):
    verdict: str
    case: str
    point: str
    figure: str
    base: str
    candidate: str
    ratio: str
    tolerance: str
    note: str


def comparison_of(results: Results) -> Comparison:
    """That of the gate which ran this experiment."""
    assert results.gate
    return compare_within(results, results.gate.key, results.gate.criteria, ConfidenceLevel.after(results.gate))


def write_gate(results: Results) -> None:
    """The comparison is written again with the page, so that the two cannot disagree."""
    comparison = comparison_of(results)
    write_comparison(comparison, results.output_dir)
    answer, table, remarks, _ = document(comparison).blocks
    lead, others = charts(comparison)
    style = _STYLES[Verdict(comparison.verdict)]
    link = Links({"comparison.md has this for a pull request": "comparison.md"})
    sections = [PageSection("verdicts", "Verdicts", [table, Paragraph(_WIDER, "quiet"), remarks, link], is_open=True)]
    opening = [Paragraph(f"Verdict: {comparison.verdict}", f"verdict {style}"), answer, lead or Paragraph("")]
    gate = Document("", opening, sections + ([PageSection.of_chart(others)] if others else []))
    write_page(experiment.page(results, gate), results.output_dir / "report.html")


def summary(comparison: Comparison) -> Document:
    """What a gate prints."""
    footer = Footer(f"Results: {comparison.experiments[0].output_dir} (comparison.md, report.html)")
    return Document(comparison.verdict, [*document(comparison).blocks, footer])


def write_comparison(comparison: Comparison, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(comparison.table, folder / "comparison.csv")
        write_atomically(folder / "comparison.md", as_markdown(document(comparison)))
        write_atomically(folder / "comparison.xml", _as_junit(comparison))
    except OSError as error:
        raise UsageError(f"cannot write the comparison to {folder}: {error.strerror}. Set --output.") from None


def document(comparison: Comparison) -> Document:
    sentences = gate_answer(comparison)
    rows: list[list[Entry | str]] = []
    firsts = [line.judgement.obstacles[0] for line in comparison.lines if line.judgement.obstacles]
    failure = firsts[0].told() if firsts and firsts[0].check == RUN_FAILED.name else ""  # the answer has it in full
    for texts in _in_words(comparison):
        note = texts.note.replace(failure, "the failure above") if failure else texts.note
        rows.append([Entry(texts.verdict, _STYLES[Verdict(texts.verdict)]), *texts[1:-1], note])
    differences = dict.fromkeys(line.differences for line in comparison.lines if line.differences)
    remarks = [
        *(f"Measured: {text}" for text in _when_measured(comparison)),
        *(f"Differs: {text}" for text in differences),
        *about_modes(record for results in comparison.experiments for record in results.records.values()),
        *lack_of_steps(line.diagnosis for line in comparison.lines),
        *(f"Warning: {text}" for text in _warnings(comparison)),
    ]
    answer, footer = Answer(sentences), Footer(f"Verdict: {comparison.verdict}")
    return Document(comparison.verdict, [answer, Table(_HEADINGS, rows), Remarks(remarks), footer])


def _in_words(comparison: Comparison) -> list[_Texts]:
    """The worst first."""
    return [_texts(line) for line in sorted(comparison.lines, key=lambda line: list(Verdict).index(line.verdict))]


def _texts(line: Line) -> _Texts:
    judgement, unit = line.judgement, line.metric.unit if line.metric else ""
    culprit = line.diagnosis.culprit if line.diagnosis else None
    return _Texts(
        verdict=line.verdict,
        case=" against ".join(reversed(line.names)) if line.names else line.case,
        point=line.key.point.name if line.key else "",
        figure=f"{line.figure} ({line.method})" if line.method in MARKED_METHODS else line.figure,
        base=show(line.values[0], unit),
        candidate=show(line.values[1], unit),
        ratio=show_ratio(judgement.ratio.value, *judgement.interval) if judgement.ratio and line.has_interval else "",
        tolerance=f"{line.tolerance * 100:g}%",
        note="; ".join(filter(None, [line.reason, culprit and f"cause: {culprit}"])),
    )


def _when_measured(comparison: Comparison) -> list[str]:
    """For two experiments, of which one may be older than the user thinks."""
    if len(comparison.experiments) != 2 or not all(results.records for results in comparison.experiments):
        return []
    base, candidate = (
        [show_time(pick(record.started_at for record in results.records.values())) for pick in (min, max)]
        for results in comparison.experiments
    )
    spans = [" to ".join(dict.fromkeys(times)) for times in (base, candidate)]
    return [f"the base {spans[0]}, and the candidate {spans[1]}"]


def _warnings(comparison: Comparison) -> list[str]:
    """The findings that bear on the verdict. Errors are already in the notes of the rows."""
    gates_energy = any(line.metric and line.metric.of_machine for line in comparison.lines)
    lines = [
        f"{notice.check} ({notice.where}): {notice.detail}"
        for results in comparison.experiments
        for notice in notices(results)
        if notice.severity == "warning" or (gates_energy and notice.check == IDLE_NEIGHBOURS.name)
    ]
    launches = [{record.started_at for record in results.records.values()} for results in comparison.experiments]
    if len(launches) == 2 and launches[0] & launches[1]:
        lines.insert(0, "the two sides share a launch, as if one were a copy of the other")
    lines = list(dict.fromkeys(lines))
    if len(lines) > _MOST_WARNINGS:
        lines[_MOST_WARNINGS:] = [f"{len(lines) - _MOST_WARNINGS} more are in checks.csv"]
    return lines


def _as_junit(comparison: Comparison) -> str:
    """An inconclusive figure is an error, since CI systems show a skipped test as green."""
    lines = [_Texts(*(_NOT_IN_XML.sub(" ", cell) for cell in line)) for line in _in_words(comparison)]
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


def _message(line: _Texts) -> str:
    if not line.ratio:
        return line.note
    change = f"{line.base} to {line.candidate}, ratio {line.ratio}, tolerance {line.tolerance}"
    return f"{line.verdict}: {change}. {line.note}"
