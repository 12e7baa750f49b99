"""One launch's figures, findings and work, as computed once from its raw files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from llm_bench.analysis.findings.launch import CheckRow, launch_findings
from llm_bench.analysis.metrics.figure import WHOLE, Breakdown, Figure
from llm_bench.analysis.metrics.launch import LaunchFigures
from llm_bench.analysis.results.work import Work, work_of
from llm_bench.records import Flag, Metric, Point, Pooling, TrialKind
from llm_bench.store.output_hashes import LaunchOutputs
from llm_bench.store.run_record import Interleaving, RunRecord
from llm_bench.store.stored import Run

# A round is too short to have a tail, a peak or a share of its own, so those are compared over whole launches.
_STATS_OF_A_ROUND = ("value", "mean", "p50")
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


@dataclass(eq=False)
class LaunchResult:
    run_id: str
    record: RunRecord
    work: dict[Point, Work] = field(default_factory=dict)
    figures: dict[FigureKey, LaunchValue] = field(default_factory=dict)
    checks: list[CheckRow] = field(default_factory=list)
    outputs: LaunchOutputs | None = None  # a baseline has none

    @classmethod
    def of(cls, run: Run, figures: LaunchFigures, experiment: Path) -> LaunchResult:
        launch, rounds = cls(run.id, run.record, work_of(run)), _rounds_of(figures)
        for point, of_point in figures.by_point.items():
            launch.add(point, of_point, rounds)
        launch.join_bounds()
        launch.outputs = LaunchOutputs.of(run, experiment)
        launch.checks += launch_findings(run, figures)
        return launch

    def add(
        self, point: Point, figures: Iterable[Figure], rounds: Mapping[FigureKey, dict[int, float | None]] | None = None
    ) -> None:
        for figure in figures:
            for stat, value in figure.stats().items():
                how = figure.method_on(self.record.simulated), figure.remark(stat), figure.flags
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
        if record.interleaving and metric.of_machine:
            flags |= Flag.IDLE_NEIGHBOURS
        self.figures[key] = LaunchValue(
            metric, value, method, note, flags, record.keys.repeat, work, record.interleaving, rounds
        )

    def join_bounds(self) -> None:
        for key, own in self.figures.items():
            if own.metric.bounded_by and (bound := self.figures.get(key._replace(metric=own.metric.bounded_by))):
                self.figures[key] = own._replace(bound=bound.value)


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
