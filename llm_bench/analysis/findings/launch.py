"""The findings about one launch, from its raw files. docs/metrics.md says what each means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from llm_bench.analysis.findings.machine import cold_disk, energy_findings, meter_findings
from llm_bench.analysis.findings.requests import request_findings
from llm_bench.analysis.findings.sending import sending_findings
from llm_bench.analysis.findings.steadiness import drift_findings, round_findings
from llm_bench.analysis.metrics.launch import LaunchFigures
from llm_bench.analysis.setup import ONLY_FORGETS, only_forgets_adapters, replays_one_draw
from llm_bench.records import Finding, Point, Severity, Sized, TrialKind, UnloadAdapter
from llm_bench.records.findings import (
    FEW_REQUESTS,
    OUTSIDE_CALIBRATION,
    RUN_UNSUPPORTED,
    SAME_DRAWS,
    UNLOAD_ONLY_FORGETS,
)
from llm_bench.store.stored import Run, Trial


class CheckRow(NamedTuple):
    """A row of checks.csv, which leaves out the last two fields."""

    run_id: str
    trial: int | None
    check: str
    severity: Severity
    detail: str
    point: Point | None = None
    extent: float | None = None  # see `Sized`

    @property
    def is_failure(self) -> bool:
        """Whether its launch's figures are invalid or missing."""
        return self.severity == "error" or self.check == RUN_UNSUPPORTED.name

    @classmethod
    def of(cls, run_id: str, finding: Finding | Sized, trial: Trial | None = None) -> CheckRow:
        number, point = (trial.number, trial.point) if trial else (None, None)
        if isinstance(finding, Sized):
            return cls(run_id, number, *finding.finding, point, finding.extent)
        return cls(run_id, number, *finding, point)


def launch_findings(run: Run, figures: LaunchFigures) -> Iterator[CheckRow]:
    of_launch: list[Finding | Sized] = [
        *run.findings,
        *round_findings(run),
        *cold_disk(run.record),
        *_of_its_setup(run),
        *energy_findings(run),
    ]
    yield from (CheckRow.of(run.id, each) for each in of_launch)
    for point, lack in figures.uncovered.items():
        if not point.is_probe:
            yield CheckRow(run.id, None, *OUTSIDE_CALIBRATION(f"at {point.name}, {lack}" if point else lack), point)
    measured = [each for each in run.trials if each.kind == TrialKind.MEASURE and each.point not in figures.uncovered]
    for trial in measured:
        if len((load := trial.measured).requests):
            of_trial: list[Finding | Sized] = [
                *sending_findings(load, run.record),
                *request_findings(load, figures.streamed[trial.number], run.record),
            ]
            if why := figures.doubtful_p99.get(trial.number):
                of_trial.append(FEW_REQUESTS(why))
            if not run.record.is_job:  # it is not meant to be steady
                of_trial += drift_findings(trial, figures.over_time.get(trial.number, ()))
            yield from (CheckRow.of(run.id, each, trial) for each in of_trial)
    if measured:
        for (meter, device), series in run.series.items():
            if run.uses(meter, device):
                of_meter = meter_findings(meter, device, series, measured[0].start, measured[-1].end, run.record)
                yield from (CheckRow.of(run.id, each) for each in of_meter)


def _of_its_setup(run: Run) -> Iterator[Finding]:
    if replays_one_draw(run.record) and run.record.keys.repeat:
        detail = "the release that measured this replayed one draw of the traffic, so the intervals are too narrow"
        yield SAME_DRAWS(detail)
    unloads = any(command.kind == UnloadAdapter.kind for trial in run.trials for command in trial.commands)
    if unloads and only_forgets_adapters(run.record):
        detail = f"{ONLY_FORGETS}, so unload_adapter_latency is not compared with the other modes'"
        yield UNLOAD_ONLY_FORGETS(detail)
