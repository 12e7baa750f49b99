"""Finds the experiments of a history, and takes from each the figures to follow. A night is one such experiment."""

from __future__ import annotations

import contextlib
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from llm_bench.analysis.comparison import failures
from llm_bench.analysis.comparison.pairing import FigureKey
from llm_bench.analysis.comparison.ratio import half_width
from llm_bench.analysis.metrics import catalog, selection
from llm_bench.analysis.metrics.figure import PARTIAL
from llm_bench.analysis.results.baseline import baseline_of
from llm_bench.analysis.results.names import names_of
from llm_bench.analysis.results.together import short_names
from llm_bench.errors import UsageError
from llm_bench.records import Metric, Point, Selector
from llm_bench.store import layout
from llm_bench.store.baseline import Baseline, StoredFigure, is_baseline, read_baseline
from llm_bench.store.run_record import RunRecord, RunStatus


class Reading(NamedTuple):
    """One figure of one case in one night."""

    metric: Metric
    value: float | None
    half_width: float | None
    launches: int
    method: str
    doubt: str  # why it cannot stand beside the other nights' values, or nothing


@dataclass(eq=False)
class NightCase:
    record: RunRecord
    label: str
    fault: str  # why none of its figures can be trusted, or nothing
    readings: dict[FigureKey, Reading] = field(default_factory=dict)

    @property
    def commit(self) -> str | None:
        """The tag of that name, or else the commit of a vLLM that ran from a checkout."""
        return self.record.keys.tags.get("commit") or self.record.versions.get("vllm_commit")


@dataclass(eq=False)
class Night:
    name: str
    path: Path
    started_at: float
    tags: list[tuple[str, str]]  # a swept tag has several values
    cases: list[NightCase]
    raw: str  # a digest of its raw files
    lost: str  # what became of the launches that have no record, or nothing


def read_nights(paths: Sequence[Path], asked: Sequence[Selector]) -> tuple[list[Night], list[str]]:
    """In the order in which they were measured, and with a note on each that is left out."""
    found = list(dict.fromkeys(each for path in paths for each in _experiments_in(path)))
    strangers = [path for path in found if path not in paths and path.is_file() and not is_baseline(path)]
    notes = [f"{path} is left out, since it is not a baseline." for path in strangers]
    found = [path for path in found if path not in strangers]
    if not found:
        raise UsageError(f"found no llm-bench experiment and no baseline in {', '.join(map(str, paths))}")
    names = short_names([path.parent if path.name == layout.BASELINE else path for path in found])
    nights: dict[str, Night] = {}
    for name, path in zip(names, found, strict=True):
        try:
            baseline, records = read_baseline(path) if path.is_file() else baseline_of(path)
            night = _night(name.removesuffix(".json"), path, baseline, records, asked)
        except UsageError as error:
            if path in paths:
                raise
            notes.append(f"{name} is left out: {error}")
            continue
        if nights.setdefault(night.raw, night) is not night:
            notes.append(f"{name} is left out, since it is a copy of {nights[night.raw].name}.")
        elif night.lost:
            notes.append(f"In {night.name}, {night.lost}.")
    if not nights:
        raise UsageError(f"no experiment could be read. {notes[len(strangers)]}")
    return sorted(nights.values(), key=lambda night: (night.started_at, _with_numbers(night.name))), notes


def _with_numbers(name: str) -> list[Any]:
    """So that night-9 comes before night-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _experiments_in(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if path.is_file() or layout.is_experiment(path):
        yield path
        return
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            inner = Path(entry.path)
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False) or (entry.is_dir() and layout.is_experiment(inner)):
                yield from _experiments_in(inner)
            elif entry.name.endswith(".json"):
                yield inner


def _night(
    name: str, path: Path, baseline: Baseline, records: dict[str, RunRecord], asked: Sequence[Selector]
) -> Night:
    if not records:
        raise UsageError(f"none of the launches in {path} can be read")
    launches, names = list(records.values()), names_of(records.values())
    figures: dict[str, list[StoredFigure]] = defaultdict(list)
    for figure in baseline.figures:
        if figure.values:
            figures[launches[next(iter(figure.values))].variant_id].append(figure)
    cases = []
    for variant, case_name in names.items():
        own = {run_id: record for run_id, record in records.items() if record.variant_id == variant}
        record = next((record for record in own.values() if record.settings), next(iter(own.values())))
        faults = (
            row
            for row in baseline.checks
            if row.run_id in own and (row.severity == "error" or row.check == f"run_{RunStatus.UNSUPPORTED}")
        )
        case = NightCase(record, case_name.label, next((f"{row.check}: {row.detail}" for row in faults), ""))
        case.readings = _readings(case, figures[variant], asked or selection.gated(record))
        cases.append(case)
    tags = list(dict.fromkeys(tag for record in launches for tag in record.keys.tags.items()))
    lost = ""
    if baseline.lost:
        first = baseline.lost[0]
        lost = f"{len(baseline.lost)} launch(es) have no results ({first.run_id}: {first.error})"
    return Night(name, path, min(record.started_at for record in launches), tags, cases, baseline.raw, lost)


def _readings(
    case: NightCase, figures: Sequence[StoredFigure], selectors: Sequence[Selector]
) -> dict[FigureKey, Reading]:
    wanted = set(selection.with_stats(case.record, selectors))
    alike: dict[FigureKey, list[StoredFigure]] = defaultdict(list)
    counts: dict[tuple[Point, str], float] = defaultdict(float)
    for figure in figures:
        if figure.metric in (catalog.REQUESTS_OK.name, catalog.REQUESTS_FAILED.name):
            counts[Point.from_json(figure.point), figure.metric] += sum(filter(None, figure.values.values()))
        if (figure.metric, figure.stat) in wanted and not (point := Point.from_json(figure.point)).is_probe:
            alike[FigureKey(point, figure.metric, figure.stat)].append(figure)
    readings = {}
    for key, own in alike.items():
        served, failed = counts[key.point, catalog.REQUESTS_OK.name], counts[key.point, catalog.REQUESTS_FAILED.name]
        many_failed = failed > failures.margin_of(key.stat) * (served + failed)
        doubt = case.fault or (f"{failed:,.0f} of {served + failed:,.0f} requests failed" if many_failed else "")
        readings[key] = _reading(selection.metric_named(case.record, key.metric, own[0].unit), own, doubt)
    return readings


def _reading(metric: Metric, figures: Sequence[StoredFigure], doubt: str) -> Reading:
    """As in summary.csv, a partial value counts only where there is no other."""
    figures = [figure for figure in figures if not figure.note.startswith(PARTIAL)] or figures
    values = [value for figure in figures for value in figure.values.values() if value is not None]
    method = ", ".join(sorted({figure.method for figure in figures}))
    if unknown := next((figure for figure in figures if None in figure.values.values()), None):
        return Reading(metric, None, None, 0, method, doubt or unknown.note or "it is unknown")
    mean, count = statistics.fmean(values), len(values)
    reach = None
    if count > 1:
        variance = sum((value - mean) * (value - mean) for value in values) / (count - 1)
        reach = float(half_width(math.sqrt(variance / count), count - 1))
    return Reading(metric, mean, reach, count, method, doubt or ("" if mean > 0 else "a value of 0 has no ratio"))
