"""Makes an experiment's baseline from its launches' figures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from llm_bench import __version__
from llm_bench.analysis.findings.experiment import consistency_findings, set_unlike_launches_apart
from llm_bench.analysis.findings.launch import CheckRow, launch_findings
from llm_bench.analysis.metrics.figure import WHOLE, Figure
from llm_bench.analysis.metrics.launch import figures_of
from llm_bench.analysis.results.tables import method_of
from llm_bench.errors import UsageError
from llm_bench.records import Point, Pooling, Severity
from llm_bench.store import layout
from llm_bench.store.baseline import (
    Baseline,
    LostLaunch,
    StoredCheck,
    StoredFigure,
    packed_records,
    raw_digest,
    read_baseline,
)
from llm_bench.store.experiment import StoredExperiment
from llm_bench.store.run_record import RunRecord, RunStatus
from llm_bench.store.stored import Run


class BaselineMaker:
    def __init__(self, experiment: StoredExperiment) -> None:
        self._experiment = experiment
        self._raw = raw_digest(experiment.folder)  # before they are read, since a launch may still be writing them
        self._places = {run_id: place for place, run_id in enumerate(experiment.records)}
        self._figures: dict[tuple[str, ...], StoredFigure] = {}

    def add(self, run: Run, by_point: Mapping[Point, list[Figure]]) -> None:
        """Of a capacity probe only the counts are kept, since no other launch has the same probes."""
        record, place = run.record, self._places[run.id]
        for point, figures in by_point.items():
            for figure in figures:
                metric = figure.metric
                if figure.part != WHOLE or (point.is_probe and metric.pooling != Pooling.SUM):
                    continue
                how = metric.unit, method_of(figure, record.simulated), figure.remark
                for stat, value in figure.stats().items():
                    key = record.variant_id, point.json, metric.name, stat, *how
                    if key not in self._figures:
                        self._figures[key] = StoredFigure(point.json, metric.name, stat, *how, values={})
                    self._figures[key].values[place] = None if value is None else float(f"{value:.10g}")

    def baseline(self, checks: Iterable[CheckRow]) -> Baseline:
        experiment = self._experiment
        firsts: dict[tuple[str, str, str], CheckRow] = {}
        for row in checks:
            firsts.setdefault((row.run_id, row.check, row.severity), row)
        return Baseline(
            name=experiment.folder.resolve().name,
            analysed_by=__version__,
            raw=self._raw,
            records=packed_records(experiment.records),
            lost=[LostLaunch(run_id, *outcome) for run_id, outcome in experiment.lost.items()],
            checks=[StoredCheck(row.run_id, row.check, row.severity, row.detail) for row in firsts.values()],
            figures=list(self._figures.values()),
        )


def checks_of_experiment(experiment: StoredExperiment) -> Iterator[CheckRow]:
    for run_id in experiment.run_ids:
        status, error = experiment.outcome(run_id)
        if status != RunStatus.OK:
            severity: Severity = "warning" if status.is_complete else "error"
            detail = f"{run_id} is left out: {error}" if status == RunStatus.DAMAGED else error or ""
            if status == RunStatus.INTERRUPTED:
                detail += ", so its results are partial"
            yield CheckRow(run_id, None, f"run_{status}", severity, detail)
    intact = {run_id: record for run_id, record in experiment.records.items() if record.status != RunStatus.DAMAGED}
    yield from consistency_findings(intact)


def baseline_of(folder: Path) -> tuple[Baseline, dict[str, RunRecord]]:
    """The folder's own file, unless the raw files or the analysis have changed since it was written."""
    try:
        stored, records = read_baseline(folder / layout.BASELINE)
        has_raw_files = bool(layout.stored_run_ids(folder))
        if not has_raw_files or (stored.analysed_by == __version__ and stored.raw == raw_digest(folder)):
            return stored, records
    except UsageError:
        pass
    experiment = StoredExperiment(folder)
    checks = set_unlike_launches_apart(experiment.records)
    maker = BaselineMaker(experiment)

    def add(run: Run) -> None:
        figures = figures_of(run)
        maker.add(run, figures.by_point)
        checks.extend(launch_findings(run, figures))

    experiment.for_each_run(add)
    return maker.baseline([*checks, *checks_of_experiment(experiment)]), experiment.records
