"""What one launch of a search measured: the figure that is sought, those that have limits, and why it has none."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from llm_bench.analysis.comparison import failures
from llm_bench.analysis.findings.launch import launch_findings
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import WHOLE, Figure
from llm_bench.analysis.metrics.launch import figures_of
from llm_bench.analysis.results.outputs import Total, agreements_between
from llm_bench.analysis.results.tables import method_of
from llm_bench.records import Metric, Point, Pooling, Selector
from llm_bench.store.layout import run_folder
from llm_bench.store.output_hashes import LaunchOutputs
from llm_bench.store.reader import read_run
from llm_bench.store.run_record import Damaged, RunRecord, RunStatus, read_record
from llm_bench.workflows.tune.state import Goal, Limit

_SKIPPED = re.compile(r"skipped (\d+) request\(s\) (.*) \(the first")
_LEAST = 1e-12  # stands for 0, which has no logarithm


class Status(StrEnum):
    OK = "ok"
    OVER_LIMIT = "over_limit"
    FAILED = "failed"  # its launch did, or it did less work than the starting settings
    REFUSED = "refused"  # its config is invalid
    UNKNOWN = "unknown"  # it ran, and lacks a figure that the search needs
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Values:
    """One figure of one launch, at each of its points."""

    metric: Metric
    stat: str
    at_points: list[float]
    method: str

    @property
    def name(self) -> str:
        return self.metric.name if self.stat == "value" else f"{self.metric.name} {self.stat}"

    @property
    def pooled_as(self) -> str:
        """In a geometric mean, a gain of 10% counts the same at every point. A count or a share may well be 0."""
        if self.metric.pooling == Pooling.PEAK:
            return "highest"
        return "mean" if self.metric.unit in ("count", "share") else "geometric mean"

    @property
    def overall(self) -> float:
        if self.pooled_as == "geometric mean":
            return geometric_mean(self.at_points)
        return max(self.at_points) if self.pooled_as == "highest" else statistics.fmean(self.at_points)

    def worst(self, limit: Limit) -> float:
        return max(self.at_points, key=limit.excess)


def geometric_mean(values: Sequence[float]) -> float:
    if len(set(values)) == 1:
        return values[0]
    return statistics.geometric_mean(values) if min(values) > 0 else 0.0


@dataclass
class Score:
    run_id: str
    goal: Goal
    status: Status
    why: str = ""  # of any status but OK
    record: RunRecord | None = None
    by_point: dict[Point, list[Figure]] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)  # how many requests of the file, for each reason
    passed_rate: float = 0.0  # the highest of its capacity probes
    outputs: LaunchOutputs | None = None

    @property
    def is_measured(self) -> bool:
        return self.status in (Status.OK, Status.OVER_LIMIT)

    def _figures(self, name: str) -> list[Figure]:
        """A figure of the engine's start counts only if no load has it."""
        found = {
            point: figure
            for point, figures in self.by_point.items()
            for figure in figures
            if figure.metric.name == name
        }
        return [figure for point, figure in found.items() if point] or list(found.values())

    def values(self, selector: Selector) -> Values | None:
        """None unless it is known at every point."""
        figures = self._figures(selector.metric)
        if not figures:
            return None
        stat = selector.stat or figures[0].metric.main_stat
        known = [
            value for figure in figures if (value := figure.stats().get(stat)) is not None and math.isfinite(value)
        ]
        method = method_of(figures[0], bool(self.record and self.record.simulated))
        return Values(figures[0].metric, stat, known, method) if len(known) == len(figures) else None

    def known(self, selector: Selector) -> Values:
        """For a selector of the goal, if it `is_measured`."""
        values = self.values(selector)
        assert values
        return values

    def why_unknown(self, selector: Selector) -> str:
        notes = [figure.remark for figure in self._figures(selector.metric) if figure.remark]
        return f"{selector.metric} is unknown: {notes[0] if notes else 'this config does not measure it'}"

    @property
    def value(self) -> float:
        return self.known(self.goal.selector).overall

    @property
    def merit(self) -> float:
        """The logarithm of its value, so signed that higher is better."""
        return math.log(max(self.value, _LEAST)) * (1 if self.goal.maximize else -1)

    @property
    def excess(self) -> tuple[float, ...]:
        return tuple(limit.excess(self.known(limit.selector).worst(limit)) for limit in self.goal.limits)


def score_of(folder: Path, run_id: str, goal: Goal, start: Score | None) -> Score:
    """`start` is that of the starting settings, unless this is it."""
    try:
        record = read_record(run_folder(folder, run_id))
        if record.status in (RunStatus.FAILED, RunStatus.UNSUPPORTED):
            return Score(
                run_id, goal, Status.REFUSED if record.bad_input else Status.FAILED, record.error or "", record
            )
        if record.status != RunStatus.OK:
            return Score(run_id, goal, Status.UNFINISHED, "the launch did not finish", record)
        run = read_run(run_folder(folder, run_id), record)
        figures = figures_of(run)
        checks = list(launch_findings(run, figures))
        score = Score(run_id, goal, Status.OK, "", record, dict(_results(figures.by_point)))
        skips = (_SKIPPED.match(row.detail) for row in checks if row.check == "rows_skipped")
        score.skipped = {match[2]: int(match[1]) for match in skips if match}
        passed = [point["rate"] for point, own in figures.by_point.items() if point.is_probe and _has_passed(own)]
        score.passed_rate = max(passed, default=0.0)
        score.outputs = LaunchOutputs.of(run, folder)
        if any(selector.metric == catalog.OUTPUT_AGREEMENT.name for selector in goal.selectors):
            score.by_point.setdefault(Point(), []).append(_agreement(score, start or score))
    except Damaged as damage:
        return Score(run_id, goal, Status.UNFINISHED, str(damage))
    errors = [row.detail for row in checks if row.severity == "error"]
    score.status, score.why = _judged(score, errors, start)
    return score


def _results(by_point: dict[Point, list[Figure]]) -> Iterator[tuple[Point, list[Figure]]]:
    """The result of a capacity search also gets the figures of its probe at `max_rate`."""
    for point, figures in by_point.items():
        if point.is_probe:
            continue
        rate = next((figure.amount for figure in figures if figure.metric is catalog.MAX_RATE), None)
        probes = [each for each in by_point if rate and each.is_probe and each.of_result == point]
        at_rate = [
            by_point[each] for each in probes if _has_passed(by_point[each]) and each["rate"] == float(f"{rate:.4g}")
        ]
        yield point, [figure for figure in (*(at_rate[-1] if at_rate else ()), *figures) if figure.part == WHOLE]


def _has_passed(probe: list[Figure]) -> bool:
    return any(figure.metric is catalog.PROBE_PASSED and figure.amount for figure in probe)


def _agreement(score: Score, start: Score) -> Figure:
    parts = list(agreements_between([start.outputs], [score.outputs])) if start.outputs and score.outputs else []
    total = Total.of(parts) if parts else Total("the starting settings gave no outputs")
    if why_unknown := total.why_unknown or total.why_too_few:
        return Figure(catalog.OUTPUT_AGREEMENT, note=why_unknown)
    return Figure(catalog.OUTPUT_AGREEMENT, total.share)


def _failed_share(score: Score | None) -> float:
    counts = [
        score.values(Selector(metric.name)) if score else None
        for metric in (catalog.REQUESTS_OK, catalog.REQUESTS_FAILED)
    ]
    ok, failed = (sum(each.at_points) if each else 0.0 for each in counts)
    return failed / (ok + failed) if failed else 0.0


def _skips_more(score: Score, start: Score) -> bool:
    """For the same reason, such as the same limit, it skips the same rows, and has only got further in the file."""
    has_other_reason = bool(score.skipped.keys() - start.skipped.keys())
    return has_other_reason and sum(score.skipped.values()) > sum(start.skipped.values())


def _judged(score: Score, errors: list[str], start: Score | None) -> tuple[Status, str]:
    """Doing less of the work must not be a way to win."""
    if errors:
        return Status.FAILED, errors[0]
    if start and _failed_share(score) > _failed_share(start) + failures.MARGIN:
        return Status.FAILED, f"{_failed_share(score):.1%} of its requests failed"
    if start and start.outputs and _skips_more(score, start):
        return Status.FAILED, "it skipped rows that the starting settings served"
    for selector in score.goal.selectors:
        if score.values(selector) is None:
            return Status.UNKNOWN, score.why_unknown(selector)
    broken = [str(limit) for limit, excess in zip(score.goal.limits, score.excess, strict=True) if excess > 0]
    return (Status.OVER_LIMIT, f"it breaks {', '.join(broken)}") if broken else (Status.OK, "")


def best_of(scores: Sequence[Score]) -> Score | None:
    """Of equals, the first."""
    return max((score for score in scores if score.status == Status.OK), key=lambda score: score.merit, default=None)
