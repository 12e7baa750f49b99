"""A history: each gated figure over many experiments, and the changes in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from llm_bench.analysis.comparison.pairing import FigureKey
from llm_bench.errors import UsageError
from llm_bench.records import Better, Metric, Selector
from llm_bench.workflows.history.changes import Step, course_of
from llm_bench.workflows.history.experiments import Night, Reading, read_nights
from llm_bench.workflows.history.tracks import Entry, Kind, Switch, Track, tracks_of, what_else_changed

_FIGURE_COLUMNS = ("label", "case_id", "point", "metric", "stat", "unit")
_VALUE_COLUMNS = ("value", "ci_low", "ci_high", "runs", "method", "setup", "level", "note")
_CHANGE_COLUMNS = ("before", "after", "ratio", "ci_low", "ci_high", "direction", "detail")
ODD = "it stands out from the experiments around it"


@dataclass(eq=False)
class Sample:
    entry: Entry
    reading: Reading
    level: float | None = None  # the usual value of its stretch. None if it took no part in the search.
    is_odd: bool = False


@dataclass(eq=False)
class Line:
    """One figure of one case, over time."""

    track: Track
    key: FigureKey
    samples: list[Sample] = field(default_factory=list)

    @property
    def metric(self) -> Metric:
        return self.samples[-1].reading.metric


class Shift(NamedTuple):
    """A lasting step of one line. `before` is the last entry at the old level."""

    line: Line
    step: Step
    before: Entry
    after: Entry

    @property
    def ratio(self) -> float:
        return self.step.after / self.step.before

    @property
    def is_worse(self) -> bool:
        return (self.ratio < 1) == (self.line.metric.better == Better.HIGHER)


@dataclass
class History:
    """`table` is history.csv, and `changes` is changes.csv."""

    table: pd.DataFrame
    changes: pd.DataFrame
    output_dir: Path
    nights: list[Night] = field(repr=False)
    tracks: list[Track] = field(repr=False)
    lines: list[Line] = field(repr=False)
    shifts: list[Shift] = field(repr=False)
    notes: list[str] = field(repr=False)  # on what was left out


def read_history(paths: Sequence[Path], metrics: Sequence[str], output_dir: Path) -> History:
    asked = [Selector.parse(text) for text in metrics]
    nights, notes = read_nights(paths, asked)
    tracks = tracks_of(nights)
    lines = [line for track in tracks for line in _lines_of(track)]
    for name, stat in asked:
        if not any(line.key.metric == name and stat in ("", line.key.stat) for line in lines):
            raise UsageError(
                f"{name}{':' + stat if stat else ''} is not a figure of these experiments. summary.csv lists them."
            )
    searches = [(line, samples) for line in lines for samples in comparable(line)]
    shifts = [shift for line, samples in searches for shift in _search(line, samples, len(searches))]
    tags = [f"tags.{name}" for name in dict.fromkeys(name for night in nights for name, _ in night.tags)]
    places = {night: place for place, night in enumerate(nights)}
    values = [(sample.entry, _value_row(line, sample)) for line in lines for sample in line.samples]
    values += [
        (entry, _empty_row(track, entry)) for track in tracks for entry in track.entries if not entry.case.readings
    ]
    changes = [(shift.after, _step_row(shift)) for shift in shifts]
    changes += [(switch.after, _switch_row(track, switch)) for track in tracks for switch in track.switches]

    def table(rows: list[tuple[Entry, dict[str, Any]]], columns: list[str]) -> pd.DataFrame:
        cells = {night: _night_cells(night) for night in nights}
        rows.sort(key=lambda row: places[row[0].night])
        return pd.DataFrame([cells[entry.night] | _tag_cells(entry) | row for entry, row in rows], columns=columns)

    which = ["experiment", "started", "commit", *tags]
    return History(
        table=table(values, [*which, *_FIGURE_COLUMNS, *_VALUE_COLUMNS]).astype({"runs": "Int64"}),
        changes=table(
            changes, ["kind", *which, "previous_experiment", "previous_commit", *_FIGURE_COLUMNS, *_CHANGE_COLUMNS]
        ),
        output_dir=output_dir,
        nights=nights,
        tracks=tracks,
        lines=lines,
        shifts=sorted(shifts, key=lambda shift: places[shift.after.night]),
        notes=notes,
    )


def _lines_of(track: Track) -> list[Line]:
    lines: dict[FigureKey, Line] = {}
    for entry in track.entries:
        for key, reading in entry.case.readings.items():
            lines.setdefault(key, Line(track, key)).samples.append(Sample(entry, reading))
    return [line for line in lines.values() if any(sample.reading.value is not None for sample in line.samples)]


def comparable(line: Line) -> list[list[Sample]]:
    """A step is looked for only among the values of one setup and one method, even if others came between them."""
    groups = defaultdict(list)
    for sample in line.samples:
        if not sample.reading.doubt:
            groups[sample.entry.setup, sample.reading.method].append(sample)
    return list(groups.values())


def _search(line: Line, samples: Sequence[Sample], figures: int) -> list[Shift]:
    course = course_of([sample.reading.value or 0.0 for sample in samples], figures)
    for sample, level in zip(samples, course.levels, strict=True):
        sample.level = level
    for place in course.odd:
        samples[place].is_odd = True
    return [Shift(line, step, samples[step.place - 1].entry, samples[step.place].entry) for step in course.steps]


def _night_cells(night: Night) -> dict[str, Any]:
    started = datetime.fromtimestamp(night.started_at, UTC).isoformat(timespec="seconds")
    return {"experiment": night.name, "started": started}


def _tag_cells(entry: Entry) -> dict[str, Any]:
    tags = {f"tags.{name}": value for name, value in entry.case.record.keys.tags.items()}
    return {"commit": entry.case.commit, **tags}


def _case_cells(track: Track, entry: Entry) -> dict[str, Any]:
    return {"label": track.label, "case_id": entry.case.record.case_id}


def _figure_cells(line: Line, entry: Entry) -> dict[str, Any]:
    point, metric, stat = line.key
    return _case_cells(line.track, entry) | {
        "point": point.name,
        "metric": metric,
        "stat": stat,
        "unit": line.metric.unit,
    }


def _value_row(line: Line, sample: Sample) -> dict[str, Any]:
    reading = sample.reading
    row = _figure_cells(line, sample.entry) | {
        "value": reading.value,
        "runs": reading.launches,
        "method": reading.method or None,
        "setup": sample.entry.setup,
        "level": sample.level,
        "note": reading.doubt or (ODD if sample.is_odd else None),
    }
    if reading.value is not None and reading.half_width is not None:
        row |= {"ci_low": max(0.0, reading.value - reading.half_width), "ci_high": reading.value + reading.half_width}
    return row


def _empty_row(track: Track, entry: Entry) -> dict[str, Any]:
    return _case_cells(track, entry) | {"setup": entry.setup, "note": entry.case.fault or "it has none of the figures"}


def _previous_cells(entry: Entry) -> dict[str, Any]:
    return {"previous_experiment": entry.night.name, "previous_commit": entry.case.commit}


def _step_row(shift: Shift) -> dict[str, Any]:
    return {
        "kind": Kind.STEP.value,
        **_previous_cells(shift.before),
        **_figure_cells(shift.line, shift.after),
        "before": shift.step.before,
        "after": shift.step.after,
        "ratio": shift.ratio,
        "ci_low": shift.step.low,
        "ci_high": shift.step.high,
        "direction": "worse" if shift.is_worse else "better",
        "detail": what_else_changed(shift.before, shift.after) or None,
    }


def _switch_row(track: Track, switch: Switch) -> dict[str, Any]:
    cells = _previous_cells(switch.before) | _case_cells(track, switch.after)
    return {"kind": switch.kind.value, **cells, "detail": switch.detail}
