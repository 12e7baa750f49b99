"""`llm-bench history`: history.csv and changes.csv, its page, and what it prints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from llm_bench.analysis.names import short_commits
from llm_bench.errors import UsageError
from llm_bench.records.words import counted
from llm_bench.reporting import setup
from llm_bench.reporting.document import (
    Answer,
    Block,
    ColumnRole,
    Definitions,
    Document,
    Entry,
    Failures,
    Footer,
    Heading,
    Links,
    PageSection,
    Paragraph,
    Remarks,
    Table,
    link_to,
)
from llm_bench.reporting.files import write_page
from llm_bench.reporting.numbers import show, show_ratio, show_time
from llm_bench.store.csv_file import write_csv
from llm_bench.store.layout import is_experiment
from llm_bench.workflows.history.answer import answer, failures, figure_names, with_commit
from llm_bench.workflows.history.bisect_lines import bisect_lines
from llm_bench.workflows.history.change_points import ChangeKind
from llm_bench.workflows.history.charts import charts
from llm_bench.workflows.history.experiments import CaseHistory, Observation
from llm_bench.workflows.history.series import Change, FigureHistory, FigureSample, Trends, follow

_CONSOLE_ROWS = 20
_CONSOLE_NOTES = 5
_PAGE_ROWS = 1000
_FIGURE_COLUMNS = ("label", "case_id", "point", "metric", "stat", "unit")
_VALUE_COLUMNS = ("value", "ci_low", "ci_high", "runs", "method", "setup", "level", "note")
_CHANGE_COLUMNS = ("before", "after", "ratio", "ci_low", "ci_high", "direction", "detail", "last_experiment")
_ODD = "it stands out from the experiments around it"


@dataclass
class History:
    """`table` is history.csv, and `changes` is changes.csv."""

    table: pd.DataFrame
    changes: pd.DataFrame
    output_dir: Path
    trends: Trends = field(repr=False)


class _Words(NamedTuple):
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
    trends = follow(sources, metrics)
    found = History(values_table(trends), changes_table(trends), folder, trends)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(found.table, folder / "history.csv")
        write_csv(found.changes, folder / "changes.csv")
        write_page(_page(trends, folder), folder / "history.html")
    except OSError as error:
        raise UsageError(f"cannot write the history to {folder}: {error.strerror}. Set --output.") from None
    return found


def _in_words(found: Trends) -> list[_Words]:
    """The latest first."""
    names, texts = figure_names(found), []
    for change in reversed(found.changes):
        since, last = with_commit(change.first), change.observations[-1].experiment.name
        detail = short_commits(change.detail)
        if change.kind == ChangeKind.DRIFT:
            since = f"{change.first.experiment.name} to {last}, as a drift"
        elif change.kind in (ChangeKind.UNCONFIRMED, ChangeKind.INTERMITTENT):
            since += f", {change.kind}"
        if change.figure and (step := change.step):
            before, after = (show(value, change.figure.metric.unit) for value in (step.before, step.after))
            ratio = f"{step.ratio:.2f}" if math.isnan(step.low) else show_ratio(step.ratio, step.low, step.high)
            direction = "worse" if change.is_worse else "better"
            texts.append(_Words(since, names[change.figure], before, after, f"x{ratio}", direction, detail))
        else:
            texts.append(_Words(since, f"the {change.kind} of {change.case.label}", detail=detail))
    return texts


def summary(history: History) -> Document:
    found = history.trends
    notes = found.notes[:_CONSOLE_NOTES]
    if len(found.notes) > len(notes):
        notes.append(f"{len(found.notes) - len(notes)} more are left out.")
    headings = [Heading("since", ColumnRole.GROUP), *map(Heading, ("figure", "before", "after", "ratio"))]
    rows = [
        [f"from {step.since}", *step[1:4], f"{step.ratio} {step.direction}"] for step in _in_words(found) if step.ratio
    ]
    blocks: list[Block] = [
        Failures(failures(found)),
        Answer(answer(found)),
        Table(headings, rows[:_CONSOLE_ROWS], rows_left_out=len(rows[_CONSOLE_ROWS:]), rest_in="changes.csv"),
        Remarks(notes),
        *bisect_lines(found),
        Footer(f"Results: {history.output_dir} (history.csv, changes.csv, history.html)"),
    ]
    return Document("history", blocks)


def _page(found: Trends, folder: Path) -> Document:
    drawn = charts(found)
    first, last = (show_time(each.started_at) for each in (found.experiments[0], found.experiments[-1]))
    blocks: list[Block] = [
        Paragraph(f"{counted(len(found.experiments), 'experiment')}, from {first} to {last}", "quiet"),
        Failures(failures(found)),
        Answer(answer(found)),
        *drawn[:1],
        *bisect_lines(found),
    ]
    metrics = list({each.metric.name: each.metric for each in found.figures}.values())
    sections = [
        PageSection("changes", "Changes", [_table_of_changes(found)], is_open=True),
        *map(PageSection.of_chart, drawn[1:]),
        PageSection("experiments", "Experiments", [Remarks(found.notes), _table_of_experiments(found, folder)]),
        PageSection("definitions", "Definitions", [Definitions(metrics)]),
        PageSection("files", "Files", [Links({name: name for name in ("history.csv", "changes.csv")})]),
    ]
    return Document("history", blocks, sections)


def _table_of_changes(found: Trends) -> Block:
    rows: list[list[Entry | str]] = [
        [*each[:4], Entry(f"{each.ratio} {each.direction}".strip(), f"ratio {each.direction}"), each.detail]
        for each in _in_words(found)
    ]
    if not rows:
        return Paragraph("There are none.")
    names = "first experiment", "what changed", "before", "after", "ratio"
    notes = [
        "Brackets hold 95% intervals.",
        "A step that is small beside the noise may have begun an experiment or two earlier or later.",
    ]
    headings = [*map(Heading, names), Heading("detail", ColumnRole.NOTE)]
    return Table(headings, rows[:_PAGE_ROWS], notes=notes, rows_left_out=len(rows[_PAGE_ROWS:]), rest_in="changes.csv")


def _table_of_experiments(found: Trends, folder: Path) -> Table:
    rows: list[list[Entry | str]] = [
        [
            Entry(f"{place}. {short_commits(each.name)}", link=link_to(each.path / "report.html", folder)),
            show_time(each.started_at),
            " ".join(short_commits(f"{key}={value}") for key, value in each.tags),
            setup.machine_of(each.cases[0].record),
        ]
        for place, each in enumerate(found.experiments, 1)
    ]
    rows.reverse()
    headings = [Heading("experiment"), Heading("started"), Heading("tags", ColumnRole.NOTE), Heading("hardware")]
    return Table(headings, rows[:_PAGE_ROWS], rows_left_out=len(rows[_PAGE_ROWS:]), rest_in="history.csv")


def values_table(trends: Trends) -> pd.DataFrame:
    rows = [
        (sample.observation, _value_cells(figure, sample)) for figure in trends.figures for sample in figure.samples
    ]
    having = {observation for observation, _ in rows}
    for case in trends.cases:
        for each in (each for each in case.observations if each not in having):
            rows.append((each, _case_cells(case, each) | {"note": each.fault or "it has none of the figures"}))
    rows.sort(key=lambda row: row[0].experiment.place)
    columns = [*_which(trends), *_FIGURE_COLUMNS, *_VALUE_COLUMNS]
    return pd.DataFrame([row for _, row in rows], columns=columns).astype({"runs": "Int64", "setup": "Int64"})


def changes_table(trends: Trends) -> pd.DataFrame:
    columns = ["kind", *_which(trends), "previous_experiment", "previous_commit", *_FIGURE_COLUMNS, *_CHANGE_COLUMNS]
    return pd.DataFrame(map(_change_cells, trends.changes), columns=columns)


def _which(trends: Trends) -> list[str]:
    tags = dict.fromkeys(f"tags.{name}" for experiment in trends.experiments for name, _ in experiment.tags)
    return ["experiment", "started", "commit", *tags]


def _case_cells(case: CaseHistory, observation: Observation, with_commit: bool = True) -> dict[str, Any]:
    experiment, record = observation.experiment, observation.case.record
    started = datetime.fromtimestamp(experiment.started_at, UTC).isoformat(timespec="seconds")
    cells = {"experiment": experiment.name, "started": started, "label": case.label, "case_id": record.case_id}
    tags = {f"tags.{name}": value for name, value in record.keys.tags.items()}
    return cells | {"commit": observation.commit, **tags} if with_commit else cells


def _figure_cells(figure: FigureHistory) -> dict[str, Any]:
    key = figure.key
    return {"point": key.point.name, "metric": key.metric, "stat": key.stat, "unit": figure.metric.unit}


def _value_cells(figure: FigureHistory, sample: FigureSample) -> dict[str, Any]:
    cell = sample.cell
    return {
        **_case_cells(figure.case, sample.observation),
        **_figure_cells(figure),
        "value": cell.value,
        **dict(zip(("ci_low", "ci_high"), cell.interval or (), strict=False)),
        "runs": len(cell.values),
        "method": cell.method or None,
        "setup": sample.setup,
        "level": sample.level,
        "note": sample.doubt or (_ODD if sample.is_odd else None),
    }


def _change_cells(change: Change) -> dict[str, Any]:
    row = _case_cells(change.case, change.first, with_commit=change.kind != ChangeKind.DRIFT)
    row |= {"kind": change.kind.value, "detail": change.detail or None}
    if change.before:
        row |= {"previous_experiment": change.before.experiment.name, "previous_commit": change.before.commit}
    if change.observations[1:]:
        row["last_experiment"] = change.observations[-1].experiment.name
    if change.figure and (step := change.step):
        row |= _figure_cells(change.figure) | {"before": step.before, "after": step.after, "ratio": step.ratio}
        row |= {"ci_low": step.low, "ci_high": step.high, "direction": "worse" if change.is_worse else "better"}
    return row
