"""An experiment's folder as it is read back: its launches in order, and those that cannot be read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from llm_bench.errors import UsageError
from llm_bench.store.layout import BISECTION, run_folder, stored_run_ids
from llm_bench.store.manifest import read_manifest
from llm_bench.store.reader import read_run
from llm_bench.store.run_record import Damaged, RunRecord, RunStatus, read_record
from llm_bench.store.stored import Run


class LaunchOutcome(NamedTuple):
    status: RunStatus
    error: str | None


class StoredExperiment:
    """All its launches get the same `percentiles`, by default those of the latest."""

    def __init__(self, folder: Path, percentiles: Sequence[float] | None = None) -> None:
        present = stored_run_ids(folder)
        if folder.is_file():
            raise UsageError(f"{folder} is a file, and this needs an experiment's folder")
        if (folder / BISECTION).is_file():
            raise UsageError(f"{folder} holds a bisection, and each of its gates is an experiment under gates/")
        if not present:
            raise UsageError(f"{folder} holds no llm-bench experiment: it has no runs/ folder with a run in it")
        manifest = read_manifest(folder)
        self.folder = folder
        self.gate = manifest.gate if manifest else None
        self.run_ids = list(dict.fromkeys([*manifest.runs, *present])) if manifest else present
        self.records: dict[str, RunRecord] = {}
        self.lost: dict[str, LaunchOutcome] = {}  # the launches with no record that can be read
        for run_id in self.run_ids:
            self._read_record(run_id)
        latest_first = sorted(self.records.values(), key=lambda record: -record.started_at)
        for record in latest_first:
            if list(record.percentiles) != (wanted := list(percentiles or latest_first[0].percentiles)):
                record.config["percentiles"] = wanted

    def _read_record(self, run_id: str) -> None:
        folder = run_folder(self.folder, run_id)
        if not folder.is_dir():
            self.lost[run_id] = LaunchOutcome(RunStatus.MISSING, "it was planned, but has not run")
            return
        try:
            record = self.records[run_id] = read_record(folder)
        except Damaged as damage:
            self.lost[run_id] = LaunchOutcome(RunStatus.DAMAGED, str(damage))
            return
        if record.status == RunStatus.RUNNING:
            record.status = RunStatus.INTERRUPTED
            record.error = "the run did not finish: it was killed, or is still going"

    def for_each_run(self, analyse: Callable[[Run], None]) -> None:
        """One at a time, to bound the memory. A launch with damaged tables is skipped, and its record then says so.

        A long file of chunks is read only during the analysis, so damage may come to light there.
        """
        for run_id, record in self.records.items():
            try:
                analyse(read_run(run_folder(self.folder, run_id), record))
            except Damaged as damage:
                record.status, record.error = RunStatus.DAMAGED, str(damage)

    def outcome(self, run_id: str) -> LaunchOutcome:
        record = self.records.get(run_id)
        return LaunchOutcome(record.status, record.error) if record else self.lost[run_id]
