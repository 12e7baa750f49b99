"""One launch's figures, findings and work, as computed once from its raw files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from llm_bench.analysis.findings.launch import CheckRow, launch_findings
from llm_bench.analysis.metrics.figure import WHOLE, Breakdown, Figure
from llm_bench.analysis.metrics.launch import LaunchFigures, figures_of
from llm_bench.analysis.results.work import Work, work_of
from llm_bench.records import Better, Flag, Follows, Metric, Point, Pooling, TrialKind
from llm_bench.store.output_hashes import LaunchOutputs
from llm_bench.store.run_record import Interleaving, RunRecord, RunStatus
from llm_bench.store.step_summary import StepSummary
from llm_bench.store.stored import Run

# A round is too short to have a tail, a peak or a share of its own, so those are compared over whole launches.
_STATS_OF_A_ROUND = ("value", "mean", "p50")
_PACED = ("s", "times", "tokens/s", "requests/s")
_NO_ROUNDS: Mapping[int, float | None] = MappingProxyType({})


class FigureKey(NamedTuple):
    point: Point
    metric: str
    stat: str
    part: Breakdown = WHOLE

    @property
    def name(self) -> str:
        """Without its point."""
        return f"{self.metric} {self.stat}".removesuffix(" value")


class LaunchValue(NamedTuple):
    """One launch's value of one figure. If it is None, `note` says why."""

    metric: Metric
    value: float | None
    method: str = ""
    note: str = ""
    flags: Flag = Flag.NONE
    repeat: int = 0
    work: Work = Work()
    interleaving: Interleaving | None = None
    rounds: Mapping[int, float | None] = _NO_ROUNDS  # its value in each, if its launch took turns
    bound: float | None = None  # for the result of a search: up to where the true value may lie
    band: tuple[float, float] | None = None  # for a forecast: its 95% interval


@dataclass(eq=False)
class LaunchResult:
    run_id: str
    record: RunRecord
    work: dict[Point, Work] = field(default_factory=dict)
    figures: dict[FigureKey, LaunchValue] = field(default_factory=dict)
    checks: list[CheckRow] = field(default_factory=list)
    outputs: LaunchOutputs | None = None  # a baseline has none
    steps: dict[Point, StepSummary] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, figures: LaunchFigures, experiment: Path) -> LaunchResult:
        launch, rounds = cls(run.id, run.record, work_of(run), steps=figures.steps), _rounds_of(figures)
        for point, of_point in figures.by_point.items():
            launch.add(point, of_point, rounds)
        launch.join_bounds()
        if run.record.forecast and run.record.status == RunStatus.OK:  # otherwise its passes may be cut short
            launch._add_bands(max(run.record.forecast.errors), [_of_error_pass(each) for each in run.error_passes])
        launch.outputs = LaunchOutputs.of(run, experiment)
        launch.checks += launch_findings(run, figures)
        return launch

    def add(
        self, point: Point, figures: Iterable[Figure], rounds: Mapping[FigureKey, dict[int, float | None]] | None = None
    ) -> None:
        for figure in figures:
            for stat, value in figure.stats(self.record.percentiles).items():
                how = figure.method_in(self.record), figure.remark(stat), figure.flags
                key = FigureKey(point, figure.metric.name, stat, figure.part)
                self.set(key, figure.metric, value, *how, rounds.get(key, _NO_ROUNDS) if rounds else _NO_ROUNDS)

    def set(
        self,
        key: FigureKey,
        metric: Metric,
        value: float | None,
        method: str,
        note: str,
        flags: Flag,
        rounds: Mapping[int, float | None] = _NO_ROUNDS,
    ) -> None:
        record, work = self.record, self.work.get(key.point.of_result, Work())
        if record.counts_neighbours(metric):
            flags |= Flag.IDLE_NEIGHBOURS
        self.figures[key] = LaunchValue(
            metric, value, method, note, flags, record.keys.repeat, work, record.interleaving, rounds
        )

    def _add_bands(self, error: float, passes: Sequence[LaunchResult]) -> None:
        """No time or rate is surer than the steps are, even if the passes happen to agree on it."""
        for key, own in self.figures.items():
            if own.value is not None and not key.point.is_probe:
                factor = 1 + error if own.metric.unit in _PACED and own.metric.follows != Follows.NOTHING else 1
                values = [own.value / factor, own.value * factor, *(each._stand_in(key, own) for each in passes)]
                if not any(map(math.isnan, values)):
                    self.figures[key] = own._replace(band=(min(values), max(values)))

    def _stand_in(self, key: FigureKey, central: LaunchValue) -> float:
        """Of an error pass. It may be too overloaded to have a p99, or a rate that meets the SLO."""
        for each in key, key._replace(stat="max"):
            if (own := self.figures.get(each)) and own.value is not None:
                return own.value
        return 0.0 if central.metric.better == Better.HIGHER else math.nan

    def join_bounds(self) -> None:
        for key, own in self.figures.items():
            if own.metric.bounded_by and (bound := self.figures.get(key._replace(metric=own.metric.bounded_by))):
                self.figures[key] = own._replace(bound=bound.value)


def _of_error_pass(run: Run) -> LaunchResult:
    launch = LaunchResult(run.id, msgspec.structs.replace(run.record, forecast=None))  # so that nothing is withheld
    for point, figures in figures_of(replace(run, record=launch.record)).by_point.items():
        launch.add(point, figures)
    return launch


def _rounds_of(figures: LaunchFigures) -> dict[FigureKey, dict[int, float | None]]:
    rounds: dict[FigureKey, dict[int, float | None]] = {}
    for trial, of_trial in figures.by_trial:
        if trial.round is None or trial.kind != TrialKind.MEASURE:
            continue
        for figure in of_trial:
            if figure.part == WHOLE and figure.metric.pooling != Pooling.SUM and figure.metric.unit != "share":
                for stat, value in figure.stats().items():
                    if stat in _STATS_OF_A_ROUND:
                        rounds.setdefault(FigureKey(trial.point, figure.metric.name, stat), {})[trial.round] = value
    return rounds
