"""The hashes of a launch's requests and outputs. They are read only when another launch is compared with it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llm_bench.records import Point, TrialKind
from llm_bench.store import layout
from llm_bench.store.parsing import read_table, reading
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Run
from llm_bench.store.table import Array

_COLUMNS = ("request", "source_line", "request_hash", "output_hash", "output_form", "status")
_OF_OTHER_WORK = ("probe", "lead", "adapter", "weight_version")


class Hashes(NamedTuple):
    """One entry for each request, in the order in which they were sent."""

    request: Array
    source_line: Array
    request_hash: Array
    output_hash: Array  # NaN unless it was served, and its backend gave the output
    output_form: Array
    status: Array
    trial: Array

    def only(self, rows: Array) -> Hashes:
        return Hashes._make(column[rows] for column in self)

    @classmethod
    def joined(cls, parts: list[Hashes]) -> Hashes:
        return parts[0] if len(parts) == 1 else cls._make(map(np.concatenate, zip(*parts, strict=True)))


class _Span(NamedTuple):
    trial: int
    point: Point
    rows: slice


@dataclass(eq=False)
class LaunchOutputs:
    run_id: str
    record: RunRecord
    path: Path
    spans: list[_Span]

    @classmethod
    def of(cls, run: Run, experiment: Path) -> LaunchOutputs:
        """The probes of a capacity search count under its result, since each launch probes other rates."""
        spans, end = [], 0
        for trial in run.trials:
            start, end = end, end + len(trial.requests)
            if trial.kind == TrialKind.MEASURE and start < end and not trial.commands:
                spans.append(_Span(trial.number, trial.point.of_result, slice(start, end)))
        return cls(run.id, run.record, layout.run_folder(experiment.absolute(), run.id) / layout.REQUESTS, spans)

    def read(self) -> dict[Point, Hashes]:
        """Only the measured requests, and without requests to an adapter or to new weights. Raises Damaged."""
        if not self.spans:
            return {}
        with reading(self.path) as path:
            table = read_table(path, self.spans[-1].rows.stop, (*_COLUMNS, *_OF_OTHER_WORK))
        by_point: dict[Point, list[Hashes]] = {}
        for trial, point, rows in self.spans:
            hashes = Hashes._make(
                [*(table.column(name, rows) for name in _COLUMNS), np.full(rows.stop - rows.start, trial)]
            )
            canary, lead, adapter, version = (table.column(name, rows) for name in _OF_OTHER_WORK)
            counts = (canary == 0) & (lead != 1) & (adapter == "") & (version == 0) & ~np.isnan(hashes.request_hash)
            in_order = np.argsort(hashes.request, kind="stable")
            if counts.any():
                by_point.setdefault(point, []).append(hashes.only(in_order[counts[in_order]]))
        return {point: Hashes.joined(parts) for point, parts in by_point.items()}
