"""Finds the experiments of a history, puts them in order, and follows each case from one to the next."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.results import read_overall, short_names
from llm_bench.analysis.setup import changed_keys
from llm_bench.config.secrets import is_same
from llm_bench.errors import UsageError
from llm_bench.records.words import counted
from llm_bench.store import layout
from llm_bench.store.baseline import is_baseline


@dataclass(eq=False)
class Experiment:
    name: str
    path: Path  # its folder, or its baseline
    started_at: float
    tags: list[tuple[str, str]]  # a swept tag has several values
    cases: list[Case]
    raw: str  # a digest of its raw files
    lost: str  # what became of the launches that have no record, or nothing
    place: int = 0  # among those of its history


def read_experiments(paths: Sequence[Path], percentiles: Sequence[float] = ()) -> tuple[list[Experiment], list[str]]:
    """In the order in which they were measured, and with a note on each that is left out."""
    found = list(dict.fromkeys(each for path in paths for each in _experiments_in(path)))
    strangers = [path for path in found if path not in paths and path.is_file() and not is_baseline(path)]
    notes = [f"{path} is left out, since it is not a baseline." for path in strangers]
    found = [path for path in found if path not in strangers]
    if not found:
        raise UsageError(f"found no llm-bench experiment and no baseline in {', '.join(map(str, paths))}")
    names = short_names([path.parent if path.name == layout.BASELINE else path for path in found])
    by_digest: dict[str, Experiment] = {}
    for name, path in zip(names, found, strict=True):
        try:
            experiment = _read(name.removesuffix(".json"), path, percentiles)
        except UsageError as error:
            if path in paths:
                raise
            notes.append(f"{name} is left out: {error}")
            continue
        if by_digest.setdefault(experiment.raw, experiment) is not experiment:
            notes.append(f"{name} is left out, since it is a copy of {by_digest[experiment.raw].name}.")
        elif experiment.lost:
            notes.append(f"In {experiment.name}, {experiment.lost}.")
    if not by_digest:
        raise UsageError(f"no experiment could be read. {notes[len(strangers)]}")
    in_order = sorted(by_digest.values(), key=lambda each: (each.started_at, _with_numbers(each.name)))
    for place, experiment in enumerate(in_order):
        experiment.place = place
    return in_order, notes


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


def _read(name: str, path: Path, percentiles: Sequence[float]) -> Experiment:
    results = read_overall(path, percentiles)
    records = results.records.values()
    if not records:
        raise UsageError(f"none of the launches in {path} can be read")
    tags = list(dict.fromkeys(tag for record in records for tag in record.keys.tags.items()))
    firsts = (
        f"{counted(len(results.lost), 'launch has', 'launches have')} no results ({id}: {error})"
        for id, (_, error) in results.lost.items()
    )
    return Experiment(
        name, path, min(record.started_at for record in records), tags, results.cases, results.raw, next(firsts, "")
    )


@dataclass(eq=False)
class Observation:
    """One case in one experiment."""

    experiment: Experiment
    case: Case

    @property
    def commit(self) -> str | None:
        """The tag of that name, or else the commit of a vLLM that ran from a checkout."""
        return self.case.record.keys.tags.get("commit") or self.case.record.versions.get("vllm_commit")

    @property
    def fault(self) -> str:
        """Why none of its figures can be trusted, or nothing."""
        return next((f"{row.check}: {row.detail}" for row in self.case.checks.values() if row.is_failure), "")


@dataclass(eq=False)
class CaseHistory:
    observations: list[Observation] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.observations[-1].case.label


def case_histories(experiments: Sequence[Experiment]) -> list[CaseHistory]:
    """A case continues the history that had its `case_id`, or else that of a like case which has not come again."""
    last_experiments = {
        case.record.case_id: place for place, experiment in enumerate(experiments) for case in experiment.cases
    }
    histories: list[CaseHistory] = []
    by_id: dict[str, list[CaseHistory]] = {}
    for place, experiment in enumerate(experiments):
        taken: dict[CaseHistory, Case] = {}
        for case in sorted(experiment.cases, key=lambda case: case.record.case_id not in by_id):
            same_id = [history for history in by_id.get(case.record.case_id, ()) if history not in taken]
            history = _with_same_id(case, experiment, same_id)
            if history is None:
                free = [history for history in histories if history not in taken]
                history = _predecessor(case, free, experiments[place : last_experiments[case.record.case_id] + 1])
            if history is None:
                histories.append(history := CaseHistory())
            taken[history] = case
            if history not in by_id.setdefault(case.record.case_id, []):
                by_id[case.record.case_id].append(history)
        for history, case in taken.items():
            history.observations.append(Observation(experiment, case))
    return histories


def _with_same_id(case: Case, experiment: Experiment, histories: Sequence[CaseHistory]) -> CaseHistory | None:
    """Cases that differ only in where they run share an id, and then their labels tell them apart.

    New labels, as of servers on other ports, are taken in order, but only while the number of such cases stays.
    """
    lasts = {history: history.observations[-1] for history in histories}
    present = _labels_of_id(experiment, case)
    for history, last in lasts.items():
        if is_same(last.case.record.label, case.record.label):
            return history
    for history, last in lasts.items():
        is_gone = not any(is_same(last.case.record.label, label) for label in present)
        if is_gone and len(_labels_of_id(last.experiment, last.case)) == len(present):
            return history
    return None


def _labels_of_id(experiment: Experiment, case: Case) -> list[str]:
    return [other.record.label for other in experiment.cases if other.record.case_id == case.record.case_id]


def _predecessor(
    case: Case, histories: Sequence[CaseHistory], own_experiments: Sequence[Experiment]
) -> CaseHistory | None:
    """The nearest whose case does not run in `own_experiments`, which reach from this case's first to its last.

    So of two jobs that take turns, neither continues the other. Nor does one value of a swept key continue another.
    """
    running = {other.record.case_id for experiment in own_experiments for other in experiment.cases}
    distances = {}
    for history in histories:
        last, new = history.observations[-1].case.record, case.record
        changed = changed_keys(last, new)
        if last.case_id not in running and {*last.swept, *new.swept}.isdisjoint(changed):
            distances[history] = not is_same(last.label, new.label), len(changed)
    return min(distances, key=lambda history: distances[history], default=None)
