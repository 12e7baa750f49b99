"""Finds the experiments of a history, and puts them in order."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.results import read_overall
from llm_bench.analysis.results.together import short_names
from llm_bench.errors import UsageError
from llm_bench.store import layout
from llm_bench.store.baseline import is_baseline


@dataclass(eq=False)
class Experiment:
    name: str
    started_at: float
    tags: list[tuple[str, str]]  # a swept tag has several values
    cases: list[Case]
    raw: str  # a digest of its raw files
    lost: str  # what became of the launches that have no record, or nothing
    place: int = 0  # among those of its history


def read_experiments(paths: Sequence[Path]) -> tuple[list[Experiment], list[str]]:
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
            experiment = _read(name.removesuffix(".json"), path)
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


def _read(name: str, path: Path) -> Experiment:
    results = read_overall(path)
    records = results.records.values()
    if not records:
        raise UsageError(f"none of the launches in {path} can be read")
    tags = list(dict.fromkeys(tag for record in records for tag in record.keys.tags.items()))
    firsts = (
        f"{len(results.lost)} launch(es) have no results ({id}: {error})" for id, (_, error) in results.lost.items()
    )
    return Experiment(
        name, min(record.started_at for record in records), tags, results.cases, results.raw, next(firsts, "")
    )
