"""The results of an experiment, built from its raw files one launch at a time, or of several experiments as one."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import pandas as pd

from llm_bench.analysis.findings.experiment import experiment_findings, set_unlike_launches_apart
from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.metrics.launch import LaunchFigures, figures_of
from llm_bench.analysis.names import CaseName, names_of
from llm_bench.analysis.results import baseline, tables
from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.launch import LaunchResult
from llm_bench.analysis.results.outputs import Agreement, agreement_findings, agreements_with_first
from llm_bench.analysis.results.probes import ProbeResult, probes_of
from llm_bench.analysis.results.sketch import MOST_SKETCHES, Sketch, sketch
from llm_bench.analysis.results.tables import request_table
from llm_bench.analysis.results.wide import wide_table
from llm_bench.config.schema import checked_percentiles
from llm_bench.config.secrets import printable
from llm_bench.errors import UsageError
from llm_bench.records.findings import BUSY_HOST
from llm_bench.store import layout
from llm_bench.store.baseline import Baseline, raw_digest, read_baseline
from llm_bench.store.csv_file import write_csv
from llm_bench.store.experiment import LaunchOutcome, StoredExperiment
from llm_bench.store.manifest import GateRecord
from llm_bench.store.reader import read_run
from llm_bench.store.run_record import Damaged, RunRecord, read_record
from llm_bench.store.stored import Run

_TABLES = ("wide", "summary", "metrics", "runs", "checks", "over_time")


@dataclass(eq=False, repr=False)
class Results:
    """`wide`, `summary`, `metrics`, `runs`, `checks` and `over_time` are its CSV files."""

    output_dir: Path
    run_ids: list[str]  # as they were planned
    launches: dict[str, LaunchResult]
    lost: dict[str, LaunchOutcome]  # the launches with no record that can be read
    check_rows: list[CheckRow]  # `checks`, with each finding's point
    raw: str = ""  # a digest of the raw files
    # The rest needs the raw files.
    gate: GateRecord | None = None  # if `gate` ran the experiment
    trials: tables.TrialTables | None = None
    sketches: list[Sketch] = field(default_factory=list)
    probes: list[ProbeResult] = field(default_factory=list)
    agreements: list[Agreement] = field(default_factory=list)
    load_requests: Callable[[], pd.DataFrame] = pd.DataFrame
    parts: dict[str, Results] = field(default_factory=dict)  # by name, if it is several experiments
    across: frozenset[str] = frozenset()  # what the user means its cases to differ in

    def __repr__(self) -> str:
        return f"Results({str(self.output_dir)!r}, {len(self.run_ids)} launches)"

    @cached_property
    def records(self) -> dict[str, RunRecord]:
        return {run_id: launch.record for run_id, launch in self.launches.items()}

    @cached_property
    def names(self) -> dict[str, CaseName]:
        """By `variant_id`."""
        return names_of(self.records.values())

    @cached_property
    def cases(self) -> list[Case]:
        cases = {variant: Case(name.label, []) for variant, name in self.names.items()}
        for launch in self.launches.values():
            cases[launch.record.variant_id].launches.append(launch)
        return list(cases.values())

    @cached_property
    def wide(self) -> pd.DataFrame:
        """A row for each case and point, with a column for each overall figure."""
        return wide_table(self.cases, self.lost, tables.swept_columns(self.records.values()))

    @cached_property
    def summary(self) -> pd.DataFrame:
        return tables.summary_table(self.cases, tables.swept_columns(self.records.values()))

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return self.trials.metrics() if self.trials else pd.DataFrame()

    @cached_property
    def over_time(self) -> pd.DataFrame:
        """Empty unless a point was a long loop."""
        return self.trials.over_time() if self.trials else pd.DataFrame()

    @cached_property
    def runs(self) -> pd.DataFrame:
        return tables.runs_table(self.run_ids, self.records, self.lost, self.names)

    @cached_property
    def checks(self) -> pd.DataFrame:
        return tables.checks_table(self.check_rows)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """Every measured request, with its labels and latencies. It is read from the raw files on first use."""
        return self.load_requests()

    @property
    def ok(self) -> bool:
        return not self.lost and all(record.status.is_complete for record in self.records.values())

    @property
    def host_was_busy(self) -> bool:
        return any(row.check == BUSY_HOST.name for row in self.check_rows)

    def write(self) -> None:
        for name in ("wide", "summary", "metrics", "runs", "checks"):
            write_csv(getattr(self, name), self.output_dir / f"{name}.csv")
        if len(self.over_time):
            write_csv(self.over_time, self.output_dir / "over_time.csv")
        else:
            (self.output_dir / "over_time.csv").unlink(missing_ok=True)
        if not self.parts:
            name = self.output_dir.resolve().name
            baseline.packed(name, self.raw, self.launches, self.lost).write(self.output_dir / layout.BASELINE)


def read(output_dir: str | Path, *, percentiles: Sequence[float] | None = None) -> Results:
    """The tables of a stored experiment, by default with the `percentiles` of its config. Nothing is written."""
    experiment = StoredExperiment(Path(output_dir), None if percentiles is None else checked_percentiles(percentiles))
    results = _unread(experiment)
    trials = results.trials = tables.TrialTables(tables.swept_columns(experiment.records.values()))
    sketches: dict[str, Sketch] = {}  # of the first launch of each case

    def add_details(run: Run, figures: LaunchFigures) -> None:
        trials.add_launch(run, figures)
        results.probes.extend(probes_of(run, figures))
        wanted = run.record.variant_id not in sketches and len(sketches) < MOST_SKETCHES
        if wanted and (drawn := sketch(run, figures.by_point)):
            sketches[run.record.variant_id] = drawn

    _read_launches(experiment, results, add_details)
    results.sketches = list(sketches.values())
    results.agreements = agreements_with_first(each.outputs for each in results.launches.values() if each.outputs)
    for found in results.agreements:
        for trial in found.by_trial:
            trials.add_figure(found.run_id, results.records[found.run_id], trial, found.figure(trial))
        results.launches[found.run_id].add(found.point, [found.figure()])
        base = results.names[results.records[found.base_id].variant_id]
        results.check_rows.extend(agreement_findings(found, results.records, base.label))
    labels = {
        run_id: trials.labels[run_id]
        | {"variant_id": record.variant_id, "label": results.names[record.variant_id].label}
        for run_id, record in results.records.items()
        if run_id in trials.labels
    }
    results.load_requests = partial(request_table, experiment.folder.absolute(), results.records, labels)
    return results


def read_launch(folder: Path, run_id: str) -> LaunchResult | None:
    """One launch of an experiment that is still running. None if it cannot be read."""
    own = layout.run_folder(folder, run_id)
    try:
        run = read_run(own, read_record(own))
        return LaunchResult.of(run, figures_of(run), folder)
    except Damaged:
        return None


def _unread(experiment: StoredExperiment) -> Results:
    raw = raw_digest(experiment.folder)  # before they are read, since a launch may still be writing them
    checks = set_unlike_launches_apart(experiment.records)
    launches = {run_id: LaunchResult(run_id, record) for run_id, record in experiment.records.items()}
    return Results(experiment.folder, experiment.run_ids, launches, experiment.lost, checks, raw, experiment.gate)


def _read_launches(
    experiment: StoredExperiment, results: Results, add_details: Callable[[Run, LaunchFigures], None] | None = None
) -> None:
    def add(run: Run) -> None:
        figures = figures_of(run)  # only this can find damage, so nothing has been added by then
        launch = results.launches[run.id] = LaunchResult.of(run, figures, experiment.folder)
        results.check_rows += launch.checks
        launch.checks = []
        if add_details:
            add_details(run, figures)

    experiment.for_each_run(add)
    results.check_rows += experiment_findings(experiment)
    for row in results.check_rows:
        if row.run_id in results.launches:
            results.launches[row.run_id].checks.append(row)


def read_folder_or_baseline(path: Path, percentiles: Sequence[float] | None = None) -> Results:
    return _baseline_results(path, read_baseline(path)) if path.is_file() else read(path, percentiles=percentiles)


def _baseline_results(path: Path, stored: Baseline) -> Results:
    """It has the overall figures of each launch, and none of its trials."""
    launches = baseline.unpacked(stored, path if path.is_dir() else None)
    lost = {each.run_id: LaunchOutcome(each.status, each.error) for each in stored.lost}
    checks = [row for launch in launches.values() for row in launch.checks]
    return Results(path, [*launches, *lost], launches, lost, checks, stored.raw)


def read_overall(path: Path, further: Sequence[float] = ()) -> Results:
    """What a baseline holds. A folder's own is used, unless the raw files or the analysis have changed since.

    `further` percentiles come from the raw files, where there are any.
    """
    if path.is_file():
        return read_folder_or_baseline(path)
    with contextlib.suppress(UsageError):
        stored = read_baseline(path / layout.BASELINE)
        if not layout.stored_run_ids(path) or (not further and baseline.is_current(stored, path)):
            return _baseline_results(path, stored)
    experiment = StoredExperiment(path, further)
    _read_launches(experiment, results := _unread(experiment))
    return results


def short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them all apart."""
    parts = [Path(printable(os.path.abspath(path))).parts for path in paths]
    for count in range(1, max(map(len, parts))):
        names = ["/".join(each[-count:]) for each in parts]
        if len(set(names)) == len(set(parts)):
            return names
    return [str(Path(*each)) for each in parts]


def read_together(
    folders: Sequence[str | Path], output_dir: Path, percentiles: Sequence[float] | None = None
) -> Results:
    """Nothing is pooled: each `run_id`, `variant_id` and label starts with the name of its experiment."""
    paths = [Path(folder) for folder in folders]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("a folder is given twice")
    parts = {name: read(path, percentiles=percentiles) for name, path in zip(short_names(paths), paths, strict=True)}
    same_series = len({name.series for part in parts.values() for name in part.names.values()}) == 1
    own = [_as_part(name, part, same_series) for name, part in parts.items()]

    whole = Results(
        output_dir,
        run_ids=[run_id for part in own for run_id in part.run_ids],
        launches={run_id: launch for part in own for run_id, launch in part.launches.items()},
        lost={run_id: outcome for part in own for run_id, outcome in part.lost.items()},
        check_rows=[row for part in own for row in part.check_rows],
        sketches=[sketch for part in own for sketch in part.sketches],
        probes=[probe for part in own for probe in part.probes],
        agreements=[each for part in own for each in part.agreements],
        load_requests=lambda: pd.concat([part.requests for part in own], ignore_index=True),
        parts=dict(zip(parts, own, strict=True)),
    )
    whole.names = {variant: name for part in own for variant, name in part.names.items()}
    for table in _TABLES:
        setattr(whole, table, pd.concat([getattr(part, table) for part in own], ignore_index=True))
    return whole


def _as_part(experiment: str, results: Results, same_series: bool) -> Results:
    def own(id: str) -> str:
        return f"{experiment}/{id}"

    def named(name: CaseName) -> CaseName:
        label = experiment if same_series and len(results.names) == 1 else f"{experiment}: {name.label}"
        return CaseName(label, experiment if same_series else f"{experiment}: {name.series}")

    labels = {name.label: named(name).label for name in results.names.values()}
    launches = {}
    for run_id, launch in results.launches.items():
        record = copy.copy(launch.record)
        record.variant_id = own(record.variant_id)
        launches[own(run_id)] = dataclasses.replace(launch, run_id=own(run_id), record=record)
    part = dataclasses.replace(
        results,
        run_ids=list(map(own, results.run_ids)),
        launches=launches,
        lost={own(run_id): outcome for run_id, outcome in results.lost.items()},
        check_rows=[row._replace(run_id=own(row.run_id)) for row in results.check_rows],
        sketches=[dataclasses.replace(sketch, variant_id=own(sketch.variant_id)) for sketch in results.sketches],
        probes=[probe._replace(run_id=own(probe.run_id)) for probe in results.probes],
        agreements=[
            dataclasses.replace(each, run_id=own(each.run_id), base_id=own(each.base_id)) for each in results.agreements
        ],
        load_requests=lambda: _relabelled(results.requests, experiment, labels),
    )
    part.names = {own(variant): named(name) for variant, name in results.names.items()}
    for table in _TABLES:
        setattr(part, table, _relabelled(getattr(results, table), experiment, labels))
    return part


def _relabelled(table: pd.DataFrame, experiment: str, labels: Mapping[str, str]) -> pd.DataFrame:
    table = table.copy()
    for column in {"run_id", "variant_id"} & set(table):
        table[column] = table[column].map(lambda id: f"{experiment}/{id}", na_action="ignore")
    if "label" in table:
        table["label"] = table["label"].map(lambda label: labels.get(label, label))
    table.insert(0, "experiment", experiment)
    return table
