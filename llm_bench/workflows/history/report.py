"""`llm-bench history`: its tables, its page, and what it prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llm_bench.errors import UsageError
from llm_bench.reporting import setup
from llm_bench.reporting.document import (
    Answer,
    Block,
    Definitions,
    Document,
    Entry,
    Failures,
    Footer,
    Heading,
    Links,
    Paragraph,
    Remarks,
    Role,
    Section,
    Table,
)
from llm_bench.reporting.files import write_page
from llm_bench.reporting.numbers import show, show_ratio, show_time
from llm_bench.store.csv_file import write_csv
from llm_bench.store.layout import is_experiment
from llm_bench.workflows.history.answer import answer, failures, line_names, night_name
from llm_bench.workflows.history.charts import charts
from llm_bench.workflows.history.series import History, read_history
from llm_bench.workflows.history.tracks import what_else_changed

_CONSOLE_ROWS = 20
_CONSOLE_NOTES = 5
_PAGE_ROWS = 1000


class _Change(NamedTuple):
    since: str
    what: str
    before: str = ""
    after: str = ""
    ratio: str = ""
    direction: str = ""
    detail: str = ""


def history(*paths: str | Path, output: str | Path | None = None, metrics: Sequence[str] = ()) -> History:
    """Follow each gated figure, or each of `metrics`, over experiments, baselines, or folders of them.

    history.csv, changes.csv and history.html go by default into the only folder given, or else into the working one.
    """
    sources = [Path(path) for path in paths]
    if not sources:
        raise UsageError("history needs an experiment, a baseline file, or a folder of them")
    is_one_folder = len(sources) == 1 and sources[0].is_dir() and not is_experiment(sources[0])
    folder = Path(output) if output is not None else sources[0] if is_one_folder else Path()
    found = read_history(sources, metrics, folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(found.table, folder / "history.csv")
        write_csv(found.changes, folder / "changes.csv")
        write_page(_page(found), folder / "history.html")
    except OSError as error:
        raise UsageError(f"cannot write the history to {folder}: {error.strerror}. Set --output.") from None
    return found


def _steps(found: History) -> list[_Change]:
    """The latest first."""
    names = line_names(found)
    return [
        _Change(
            since=night_name(shift.after),
            what=names[shift.line],
            before=show(shift.step.before, shift.line.metric.unit),
            after=show(shift.step.after, shift.line.metric.unit),
            ratio=f"x{show_ratio(shift.ratio, shift.step.low, shift.step.high)}",
            direction="worse" if shift.is_worse else "better",
            detail=what_else_changed(shift.before, shift.after),
        )
        for shift in reversed(found.shifts)
    ]


def summary(found: History) -> Document:
    notes = found.notes[:_CONSOLE_NOTES]
    if len(found.notes) > len(notes):
        notes.append(f"{len(found.notes) - len(notes)} more are left out.")
    headings = [Heading("since", Role.GROUP), *map(Heading, ("figure", "before", "after", "ratio"))]
    rows = [[f"from {step.since}", *step[1:4], f"{step.ratio} {step.direction}"] for step in _steps(found)]
    blocks: list[Block] = [
        Failures(failures(found)),
        Answer(answer(found)),
        Table(headings, rows[:_CONSOLE_ROWS], rows_left_out=len(rows[_CONSOLE_ROWS:]), rest_in="changes.csv"),
        Remarks(notes),
        Footer(f"Results: {found.output_dir} (history.csv, changes.csv, history.html)"),
    ]
    return Document("history", blocks)


def _page(found: History) -> Document:
    drawn = charts(found)
    first, last = (show_time(night.started_at) for night in (found.nights[0], found.nights[-1]))
    blocks: list[Block] = [
        Paragraph(f"{len(found.nights)} experiment(s), from {first} to {last}", "quiet"),
        Failures(failures(found)),
        Answer(answer(found)),
        *drawn[:1],
    ]
    metrics = list({line.metric.name: line.metric for line in found.lines}.values())
    sections = [
        Section("changes", "Changes", [_table_of_changes(found)], is_open=True),
        *map(Section.of_chart, drawn[1:]),
        Section("experiments", "Experiments", [Remarks(found.notes), _table_of_experiments(found)]),
        Section("definitions", "Definitions", [Definitions(metrics)]),
        Section("files", "Files", [Links({name: name for name in ("history.csv", "changes.csv")})]),
    ]
    return Document("history", blocks, sections)


def _table_of_changes(found: History) -> Block:
    switches = [
        _Change(night_name(switch.after), f"the {switch.kind} of {track.label}", detail=switch.detail)
        for track in found.tracks
        for switch in reversed(track.switches)
    ]
    rows: list[list[Entry | str]] = [
        [*each[:4], Entry(f"{each.ratio} {each.direction}".strip(), f"ratio {each.direction}"), each.detail]
        for each in (*_steps(found), *switches)
    ]
    if not rows:
        return Paragraph("There are none.")
    names = "first experiment", "what changed", "before", "after", "ratio"
    notes = [
        "Brackets hold 95% intervals.",
        "A step that is small beside the noise may have begun an experiment or two earlier or later.",
    ]
    headings = [*map(Heading, names), Heading("detail", Role.NOTE)]
    return Table(headings, rows[:_PAGE_ROWS], notes=notes, rows_left_out=len(rows[_PAGE_ROWS:]), rest_in="changes.csv")


def _table_of_experiments(found: History) -> Table:
    rows = [
        [
            f"{place}. {night.name}",
            show_time(night.started_at),
            " ".join(f"{key}={value}" for key, value in night.tags),
            setup.machine_of(night.cases[0].record),
        ]
        for place, night in enumerate(found.nights, 1)
    ][::-1]
    headings = [Heading("experiment"), Heading("started"), Heading("tags", Role.NOTE), Heading("hardware")]
    return Table(headings, rows[:_PAGE_ROWS], rows_left_out=len(rows[_PAGE_ROWS:]), rest_in="history.csv")
