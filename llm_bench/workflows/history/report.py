"""`llm-bench history`: its tables, its page, and what it prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llm_bench.config.masking import printable
from llm_bench.errors import UsageError
from llm_bench.reporting import html_file, plain_text, setup
from llm_bench.reporting.numbers import show, show_ratio, show_time
from llm_bench.reporting.plain_text import wrapped
from llm_bench.store.csv_file import write_csv
from llm_bench.store.layout import is_experiment
from llm_bench.store.text_files import write_atomically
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
        write_atomically(folder / "history.html", _page(found))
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


def _page(found: History) -> str:
    drawn = charts(found)
    switches = [
        _Change(night_name(switch.after), f"the {switch.kind} of {track.label}", detail=switch.detail)
        for track in found.tracks
        for switch in reversed(track.switches)
    ]
    nights = [
        (place, night, show_time(night.started_at), setup.machine_of(night.cases[0].record))
        for place, night in enumerate(found.nights, 1)
    ]
    return html_file.render(
        "history.html.jinja",
        drawn,
        name="history",
        failures=failures(found),
        answer=answer(found),
        lead=drawn[0] if drawn else None,
        other_charts=drawn[1:],
        changes=[*_steps(found), *switches],
        nights=nights[::-1],
        notes=found.notes,
        metrics={line.metric.name: line.metric for line in found.lines},
        most_rows=_PAGE_ROWS,
    )


def as_console_text(found: History) -> str:
    notes = found.notes[:_CONSOLE_NOTES]
    if len(found.notes) > len(notes):
        notes.append(f"{len(found.notes) - len(notes)} more are left out.")
    blocks = [
        wrapped(failures(found)[:_CONSOLE_NOTES], "  "),
        wrapped(answer(found)),
        _table(_steps(found)),
        [*wrapped(notes, "  "), printable(f"Results: {found.output_dir} (history.csv, changes.csv, history.html)")],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _table(steps: Sequence[_Change]) -> list[str]:
    if not steps:
        return []
    shown = steps[:_CONSOLE_ROWS]
    rows = [(step.what, step.before, step.after, f"{step.ratio} {step.direction}") for step in shown]
    heading, *texts = plain_text.table(("figure", "before", "after", "ratio"), rows)
    lines, since = [f"  {heading}"], None
    for step, text in zip(shown, texts, strict=True):
        if step.since != since:
            lines += wrapped([f"from {(since := step.since)}"])
        lines.append(f"  {text}")
    return [*lines, f"{len(steps) - len(shown)} more step(s) are in changes.csv."] if len(steps) > len(shown) else lines
