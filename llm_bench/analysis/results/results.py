"""The tables of an experiment, built from its raw files one launch at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from llm_bench.analysis.comparison.pairing import FigureKey, LaunchValue, Rounds, rounds_of
from llm_bench.analysis.comparison.ratio import ONE_LOOK, Level
from llm_bench.analysis.findings.experiment import set_unlike_launches_apart
from llm_bench.analysis.findings.launch import CheckRow, launch_findings
from llm_bench.analysis.metrics.figure import Figure
from llm_bench.analysis.metrics.launch import figures_of
from llm_bench.analysis.results.baseline import BaselineMaker, checks_of_experiment
from llm_bench.analysis.results.cell import summarise, without_needless_partial_rows
from llm_bench.analysis.results.names import CaseName, names_of
from llm_bench.analysis.results.outputs import Agreement, agreement_findings, agreements_with_first
from llm_bench.analysis.results.probes import Probe, probes_of
from llm_bench.analysis.results.requests import request_table
from llm_bench.analysis.results.sketch import MOST_SKETCHES, Sketch, sketch
from llm_bench.analysis.results.tables import (
    BREAKDOWNS,
    CASE_COLUMNS,
    TidyTable,
    blank_as_missing,
    case_cells,
    runs_table,
    swept_columns,
)
from llm_bench.records import Point
from llm_bench.store.baseline import Baseline
from llm_bench.store.csv_file import write_csv
from llm_bench.store.experiment import StoredExperiment
from llm_bench.store.layout import BASELINE
from llm_bench.store.manifest import GateRecord
from llm_bench.store.output_hashes import LaunchOutputs
from llm_bench.store.run_record import RunRecord, RunStatus
from llm_bench.store.stored import Run, Trial

_CHECK_COLUMNS = ["run_id", "trial", "check", "severity", "detail"]


@dataclass
class Results:
    """An experiment's tables, as in its CSV files. `launches` has each launch's figures, before they are averaged.

    `infos` and `records` both hold each launch's run.json by its `run_id`: as a dict, and with types.
    """

    output_dir: Path
    summary: pd.DataFrame
    metrics: pd.DataFrame
    runs: pd.DataFrame
    checks: pd.DataFrame
    launches: pd.DataFrame
    infos: dict[str, dict[str, Any]] = field(repr=False)
    sketches: list[Sketch] = field(repr=False)
    records: dict[str, RunRecord] = field(default_factory=dict, repr=False)
    rounds: dict[str, Rounds] = field(default_factory=dict, repr=False)  # of each launch that took turns
    gate: GateRecord | None = field(default=None, repr=False)  # if `gate` ran the experiment
    over_time: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)  # empty unless a point was a long loop
    check_rows: list[CheckRow] = field(default_factory=list, repr=False)  # `checks`, with each finding's point
    names: dict[str, CaseName] = field(default_factory=dict, repr=False)  # by `variant_id`
    probes: list[Probe] = field(default_factory=list, repr=False)
    baseline: Baseline | None = field(default=None, repr=False)
    parts: dict[str, Results] = field(default_factory=dict, repr=False)  # by name, if it is several experiments
    load_requests: Callable[[], pd.DataFrame] = field(default=pd.DataFrame, repr=False)
    outputs: dict[str, LaunchOutputs] = field(default_factory=dict, repr=False)  # by `run_id`
    agreements: list[Agreement] = field(default_factory=list, repr=False)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """Every measured request, with its labels and latencies. It is read from the raw files on first use."""
        return self.load_requests()

    @property
    def ok(self) -> bool:
        return all(RunStatus(status).is_complete for status in self.runs["status"])

    @property
    def host_was_busy(self) -> bool:
        return bool((self.checks["check"] == "busy_host").any())

    @property
    def level(self) -> Level:
        """How strict a comparison between its cases must be."""
        return Level(self.gate.tail, self.gate.false_alarms) if self.gate else ONE_LOOK

    def launch_values(self, rows: Iterable[Any]) -> list[LaunchValue]:
        """For rows of `launches` that hold one figure of one case, in the order of their repeats."""
        values = []
        for row in rows:
            key = FigureKey(Point.from_json(row.point), row.metric, row.stat)
            rounds = {} if row.phase else self.rounds.get(row.run_id, {}).get(key, {})
            values.append(LaunchValue(row.repeat, row.value, self.records[row.run_id].interleaving, rounds))
        return sorted(values, key=lambda launch: launch.repeat)

    def write(self) -> None:
        for name in ("summary", "metrics", "runs", "checks"):
            write_csv(getattr(self, name), self.output_dir / f"{name}.csv")
        if len(self.over_time):
            write_csv(self.over_time, self.output_dir / "over_time.csv")
        else:
            (self.output_dir / "over_time.csv").unlink(missing_ok=True)
        if self.baseline:
            self.baseline.write(self.output_dir / BASELINE)


def read(output_dir: str | Path) -> Results:
    """The tables of a stored experiment. Nothing is written."""
    experiment = StoredExperiment(Path(output_dir))
    swept = swept_columns(experiment.records.values())
    per_trial = TidyTable(["run_id", "case_id", "repeat", "trial", "kind", *CASE_COLUMNS, *swept])
    per_launch = TidyTable(["run_id", "repeat", "variant_id", "point", *CASE_COLUMNS, *swept])
    checks = set_unlike_launches_apart(experiment.records)
    sketches: dict[str, Sketch] = {}  # of the first launch of each case
    rounds: dict[str, Rounds] = {}
    probes: list[Probe] = []
    maker = BaselineMaker(experiment)
    names = names_of(experiment.records.values())
    launch_labels: dict[str, dict[str, Any]] = {}
    per_stretch = TidyTable(["run_id", "case_id", "repeat", "trial", "start_s", "end_s", *CASE_COLUMNS, *swept])

    outputs: dict[str, LaunchOutputs] = {}
    trial_labels: dict[tuple[str, int], dict[str, Any]] = {}
    case_labels: dict[str, dict[str, Any]] = {}

    def add(run: Run) -> None:
        record, figures = run.record, figures_of(run)  # only this can find damage, so no row has been added by then
        labels = {"run_id": run.id, "repeat": record.keys.repeat, **case_cells(record, swept)}
        launch_labels[run.id] = labels | {"variant_id": record.variant_id, "label": names[record.variant_id].label}
        case_labels[run.id], outputs[run.id] = labels, LaunchOutputs.of(run, experiment.folder)
        for trial, of_trial in figures.by_trial:
            trial_labels[run.id, trial.number] = labels | _trial_labels(trial)
            per_trial.add(trial_labels[run.id, trial.number], of_trial, record.simulated)
            for stretch in figures.over_time.get(trial.number, ()):
                when = {"trial": trial.number, "start_s": round(stretch.start_s, 3), "end_s": round(stretch.end_s, 3)}
                per_stretch.add(labels | when | dict(trial.point), stretch.figures, record.simulated)
        for point_labels, of_point in _labelled(figures.by_point, record):
            per_launch.add(labels | point_labels, of_point, record.simulated)
        if record.interleaving:
            rounds[run.id] = rounds_of(figures.by_trial)
        checks.extend(launch_findings(run, figures))
        probes.extend(probes_of(run, figures))
        maker.add(run, figures.by_point)
        wanted = record.variant_id not in sketches and len(sketches) < MOST_SKETCHES
        if wanted and (drawn := sketch(run, figures.by_point)):
            sketches[record.variant_id] = drawn

    experiment.for_each_run(add)
    checks += checks_of_experiment(experiment)
    baseline = maker.baseline(checks)
    agreements = agreements_with_first(outputs.values())
    for found in agreements:
        record, base = experiment.records[found.run_id], experiment.records[found.base_id]
        for trial in found.by_trial:
            per_trial.add(trial_labels[found.run_id, trial], [found.figure(trial)], record.simulated)
        for point_labels, of_point in _labelled({found.point: [found.figure()]}, record):
            per_launch.add(case_labels[found.run_id] | point_labels, of_point, record.simulated)
        checks.extend(agreement_findings(found, experiment.records, names[base.variant_id].label))
    launches = without_needless_partial_rows(per_launch.frame())
    return Results(
        output_dir=experiment.folder,
        summary=_with_labels(blank_as_missing(summarise(launches, experiment.records)), names),
        metrics=blank_as_missing(per_trial.frame()),
        runs=_with_labels(runs_table(experiment, swept), names),
        checks=checks_table(checks),
        launches=launches,
        infos={run_id: record.as_dict() for run_id, record in experiment.records.items()},
        sketches=list(sketches.values()),
        records=experiment.records,
        rounds=rounds,
        gate=experiment.gate,
        over_time=blank_as_missing(per_stretch.frame()).drop(columns=BREAKDOWNS),
        check_rows=checks,
        names=names,
        probes=probes,
        baseline=baseline,
        load_requests=partial(request_table, experiment.folder.absolute(), experiment.records, launch_labels),
        outputs=outputs,
        agreements=agreements,
    )


def _trial_labels(trial: Trial) -> dict[str, Any]:
    labels: dict[str, Any] = {"trial": trial.number, "kind": str(trial.kind)}
    if trial.round is not None:
        labels["round"] = trial.round
    return labels | dict(trial.point)


def _labelled(
    by_point: Mapping[Point, list[Figure]], record: RunRecord
) -> Iterator[tuple[dict[str, Any], list[Figure]]]:
    """Each point's figures, with its labels. The figures of one adapter are also labelled with its rank."""
    for point, figures in by_point.items():
        labels = {"variant_id": record.variant_id, "point": point.json, **point}
        by_rank = defaultdict(list)
        for figure in figures:
            by_rank[record.adapters.get(figure.part.adapter)].append(figure)
        for rank, of_rank in by_rank.items():
            yield (labels | {"rank": rank} if rank else labels), of_rank


def checks_table(rows: Iterable[CheckRow]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(CheckRow._fields))[_CHECK_COLUMNS].astype({"trial": "Int64"})


def _with_labels(table: pd.DataFrame, names: Mapping[str, CaseName]) -> pd.DataFrame:
    if "variant_id" in table and "label" not in table:  # a user's scenario may have a point of that name
        table["label"] = table["variant_id"].map({variant: name.label for variant, name in names.items()})
    return table
