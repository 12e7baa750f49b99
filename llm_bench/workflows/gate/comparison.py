"""A comparison: for each gated figure of each pair of cases, a line with a ratio, an interval and a verdict."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from llm_bench.analysis.comparison import difference
from llm_bench.analysis.comparison.causes import Diagnosis, diagnose
from llm_bench.analysis.comparison.difference import ONE_LOOK, ConfidenceLevel, Standing
from llm_bench.analysis.comparison.pairs import checked_across, pairs_across, pairs_within
from llm_bench.analysis.comparison.rules import FAILURE_MARGIN, Kind, Obstacle, Pair
from llm_bench.analysis.comparison.verdict import TAIL_TOLERANCE, FailedWork, Judgement, Verdict, judge, judge_agreement
from llm_bench.analysis.metrics import catalog, selection
from llm_bench.analysis.results.cell import Case, Cell
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.analysis.results.outputs import Total
from llm_bench.analysis.results.results import Results, read_folder_or_baseline
from llm_bench.errors import UsageError
from llm_bench.records import Better, Metric, Selector
from llm_bench.records.metrics import PERCENTILES, further_percentiles
from llm_bench.records.words import counted
from llm_bench.reporting import phrases
from llm_bench.store.manifest import Criteria

COLUMNS = (
    "case_id", "case", "point", "metric", "stat", "unit", "better", "base", "candidate", "ratio", "ci_low", "ci_high",
    "base_runs", "candidate_runs", "paired", "tolerance", "verdict", "more_launches", "reason", "differences", "method",
    "rounds", "base_measured", "candidate_measured", "cause", "cause_share",
)  # fmt: skip
_AGREEMENT = catalog.OUTPUT_AGREEMENT  # it is about both sides at once, so it is no ratio
_FAILED_SHARE = dataclasses.replace(catalog.REQUESTS_FAILED, unit="share")


class LineTopic(Enum):
    """The answer has a sentence for each. Of those with the same verdict, they come in this order."""

    SLO = auto()
    FAILURES = auto()
    SPEED = auto()
    TAILS = auto()
    OUTPUTS = auto()


@dataclass
class Line:
    topic: LineTopic
    pair: Pair
    judgement: Judgement
    tolerance: float
    key: FigureKey | None = None
    metric: Metric | None = None
    values: tuple[float | None, float | None] = (None, None)  # the base's and the candidate's
    runs: tuple[int | None, int | None] = (None, None)
    method: str = ""
    agreement: Total | None = None
    run_id: str = ""  # of a launch that belongs to no known case
    real_difference: difference.Difference | None = None

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict

    @cached_property
    def diagnosis(self) -> Diagnosis | None:
        return diagnose(self.real_difference, *self.pair.cases) if self.real_difference else None

    @property
    def has_interval(self) -> bool:
        """Without one, a ratio is no result."""
        return bool(self.judgement.ratio and self.judgement.ratio.launches > 1)

    @property
    def figure(self) -> str:
        return self.key.name if self.key else ""

    @property
    def names(self) -> tuple[str, str] | None:
        """Of the base and the candidate, if they have two. Cases of one experiment are named by what differs."""
        if not (self.pair.base and self.pair.candidate):
            return None
        base, candidate = (case.label if self.pair.swept else case.record.label for case in self.pair.cases)
        return (base, candidate) if base != candidate else None

    @property
    def case(self) -> str:
        labels = [case.record.label for case in (self.pair.candidate, self.pair.base) if case]
        return " against ".join(dict.fromkeys(labels)) or self.run_id

    @property
    def differences(self) -> str:
        return "; ".join(map(str, self.pair.changes))

    @property
    def sits_on_tolerance(self) -> bool:
        """Whether its interval is narrow, and still no number of launches is likely to settle it."""
        least, largest = self.judgement.losses
        return self.judgement.more_launches is None and largest - least < self.tolerance

    @property
    def may_be_twice_as_slow(self) -> bool:
        """If so, "no slowdown over 99%" would mislead, since that allows a hundredth of the throughput."""
        low, high = self.judgement.interval
        if self.metric and self.metric.better == Better.HIGHER:
            return low <= 0.5
        return high >= 2

    @property
    def lacks_precision(self) -> bool:
        """Whether the brackets of its searches, and not the noise, leave it open."""
        ratio = self.judgement.ratio
        return self.judgement.more_launches is None and ratio is not None and max(ratio.brackets) > 1

    @property
    def reason(self) -> str:
        judgement, total = self.judgement, self.agreement
        if judgement.obstacles:
            return "; ".join(obstacle.told() for obstacle in judgement.obstacles)
        if total and total.first:
            return (
                f"{total.compared - total.agreed:,} of {total.compared:,} outputs differ, first that of {total.first}"
            )
        if self.topic == LineTopic.SLO and self.values == (0, 0):
            return "no request met the SLO on either side, so only the other points test it"
        if self.verdict == Verdict.PASS:
            return ""
        if self.topic == LineTopic.FAILURES:
            return f"{self.values[1]:.1%} of the candidate's requests failed, and {self.values[0]:.1%} of the base's"
        return "" if self.verdict == Verdict.REGRESSION else self._why_open()

    @property
    def is_forecast(self) -> bool:
        return bool(self.judgement.ratio and self.judgement.ratio.is_forecast)

    def _why_open(self) -> str:
        more, (_, largest) = self.judgement.more_launches, self.judgement.losses
        if math.isnan(largest):
            return f"one launch shows nothing of the noise: add about {counted(more or 1, 'launch')} a side"
        why = "the noise hides the answer" + (f": add about {counted(more, 'launch')} a side" if more else "")
        if self.is_forecast:
            why = "the calibration's errors hide the answer"
        elif self.lacks_precision:
            why = "the searches' brackets are too wide: lower scenario.precision"
        elif self.sits_on_tolerance:
            why = "the ratio sits on the tolerance"
        return why if self.may_be_twice_as_slow else f"no slowdown over {phrases.bound(largest)}, but {why}"

    def row(self) -> dict[str, Any]:
        """None is an empty cell."""
        judgement, case = self.judgement, self.pair.candidate or self.pair.base
        row = {"case_id": case and case.record.case_id, "case": self.case, "tolerance": self.tolerance}
        if self.key and self.metric:
            row |= {"point": self.key.point.name, "metric": self.key.metric, "stat": self.key.stat}
            row |= {"unit": self.metric.unit, "better": self.metric.better.value}
        if self.diagnosis and (culprit := self.diagnosis.culprit):
            share = self.diagnosis.shares.get(culprit)
            row |= {"cause": culprit.value, "cause_share": share and min(1.0, share)}
        estimate = judgement.estimate
        return row | {
            **dict(zip(("base", "candidate"), self.values, strict=True)),
            "ratio": judgement.ratio.value if judgement.ratio else self.values[1] if self.agreement else None,
            **dict(zip(("ci_low", "ci_high"), judgement.interval, strict=True)),
            **dict(zip(("base_runs", "candidate_runs"), self.runs, strict=True)),
            "paired": estimate.paired if estimate else None,
            "verdict": self.verdict.value,
            "more_launches": judgement.more_launches,
            "reason": self.reason,
            "differences": self.differences,
            "method": self.method,
            "rounds": (estimate and estimate.rounds) or None,
            "base_measured": _measured_at(self.pair.base),
            "candidate_measured": _measured_at(self.pair.candidate),
        }


def _measured_at(case: Case | None) -> str | None:
    if case is None:
        return None
    began = min(record.started_at for record in case.records.values())
    return datetime.fromtimestamp(began, UTC).isoformat(timespec="seconds")


@dataclass
class Comparison:
    lines: list[Line] = field(repr=False)
    experiments: Sequence[Results]  # that it was made from

    @property
    def verdict(self) -> str:
        """The worst of its lines."""
        return Verdict.worst([line.verdict for line in self.lines]).value

    @cached_property
    def table(self) -> pd.DataFrame:
        """comparison.csv."""
        table = pd.DataFrame([line.row() for line in self.lines], columns=list(COLUMNS))
        counts = dict.fromkeys(("base_runs", "candidate_runs", "more_launches", "rounds"), "Int64")
        return table.astype(counts | dict.fromkeys(("base", "candidate", "ratio", "cause_share"), float))


def compare(
    base: str | Path,
    candidate: str | Path | None = None,
    *,
    by: str | None = None,
    baseline: str | None = None,
    tolerance: float = 0.05,
    tolerances: Mapping[str, float] | None = None,
    metrics: Sequence[str] = (),
    across: Sequence[str] = (),
) -> Comparison:
    """Compare two experiments, each a folder or a baseline file, or with `by` the values of one swept key.

    `metrics` replaces the gated ones, each as `name` or `name:stat`. `tolerances` overrides `tolerance` by name.
    `across` names what the sides are meant to differ in: `hardware`, `model`, or a key of the scenario or the workload.
    """
    if (candidate is None) == (by is None) or (baseline and not by):
        raise UsageError("compare takes BASE CANDIDATE, or DIR --by KEY [--baseline VALUE]")
    criteria = Criteria(tolerance, dict(tolerances or {}), tuple(metrics), tuple(across))
    further = further_percentiles(map(Selector.parse, metrics))
    percentiles = [*PERCENTILES, *further] if further else None
    sides = [read_folder_or_baseline(Path(folder), percentiles) for folder in (base, candidate) if folder is not None]
    if by and Path(base).is_file():
        raise UsageError("--by needs the experiment's folder, since a baseline lacks its rounds and its gate's level")
    if by:
        return compare_within(sides[0], by, criteria, ConfidenceLevel.after(sides[0].gate), baseline)
    meant = checked_across(across, [record for side in sides for record in side.records.values()])
    pairs = list(pairs_across(sides[0], sides[1], meant))
    is_copy = [any(obstacle.kind == Kind.COPY for obstacle in pair.obstacles) for pair in pairs]
    if Path(base).samefile(str(candidate)) or (pairs and all(is_copy)):
        raise UsageError(
            f"{base} and {candidate} hold the same launches, which cannot differ from themselves. Measure the "
            "candidate into another output_dir, or use --by KEY."
        )
    return _comparison(sides, pairs, criteria, ONE_LOOK)


def compare_within(
    results: Results, key: str, criteria: Criteria, level: ConfidenceLevel, baseline: str | None = None
) -> Comparison:
    across = checked_across(criteria.across, results.records.values())
    return _comparison([results], pairs_within(results, key, baseline, across), criteria, level)


class _Gated(NamedTuple):
    topic: LineTopic
    key: FigureKey
    base: Cell | None
    candidate: Cell | None


def _comparison(
    sides: Sequence[Results], pairs: Iterable[Pair], criteria: Criteria, level: ConfidenceLevel
) -> Comparison:
    asked = [Selector.parse(text) for text in criteria.metrics]
    ratios = [selector for selector in asked if selector.metric != _AGREEMENT.name]
    has_ratios = bool(ratios or not asked)
    gated = {
        pair: [each for each in _gated(pair, ratios) if has_ratios and criteria.point in (None, each.key.point.json)]
        for pair in pairs
    }
    every = [figure for figures in gated.values() for figure in figures]
    if any(launch.figures for side in sides for launch in side.launches.values()):
        _refuse_unknown_names([figure.key for figure in every], criteria)
    lost = [line for side in sides for line in _lost_launch_lines(side, criteria.tolerance)]
    failed = [(pair, each) for pair in gated for each in FailedWork.of(pair)]
    # The tails share a chance of a false alarm of their own, so that they do not delay the other figures' verdicts.
    tails = sum(figure.topic == LineTopic.TAILS for figure in every)
    tests = len(lost) + len(failed) + sum(len(figures) or 1 for figures in gated.values()) - tails
    lines = [_failures_line(pair, each, level.false_alarms / tests) for pair, each in failed]
    for pair, figures in gated.items():
        if len(ratios) < len(asked):
            lines += _output_lines(pair, criteria.tolerance_of(_AGREEMENT.name, "value"))
        if has_ratios and not figures:
            obstacles = pair.obstacles or [Obstacle(Kind.UNKNOWN, "it has none of the gated figures")]
            lines.append(Line(LineTopic.SPEED, pair, Judgement(Verdict.INCONCLUSIVE, obstacles), criteria.tolerance))
        own = [
            _figure_line(pair, each, criteria, tails if each.topic == LineTopic.TAILS else tests, level)
            for each in figures
        ]
        if not asked:
            _excuse_overload(own)
        lines += [line for line in own if line.topic != LineTopic.TAILS or _adds_to(line, own)]
    return Comparison([*lines, *lost], sides)


def _gated(pair: Pair, asked: Sequence[Selector]) -> Iterator[_Gated]:
    """The figures that the user asked for, or else the SLO, those that the scenario gates, and their tails."""
    cases = [case for case in (pair.base, pair.candidate) if case]
    topics: dict[FigureKey, LineTopic] = {}
    for case in cases:
        main, tails = (asked, []) if asked else (selection.judged(case.record), selection.tails(case.record))
        for topic, selectors in ((LineTopic.SPEED, main), (LineTopic.TAILS, tails)):
            topics |= {key: topic for selector in selectors for key in case.keys_of(selector)}
    for key, topic in topics.items():
        if topic == LineTopic.TAILS and any(case.lacks_p99(key) for case in cases):
            key = key._replace(stat="max")
        base, candidate = (case.cell(key) if case else None for case in (pair.base, pair.candidate))
        if asked or not (base and candidate) or base.known or candidate.known:  # decode, say, needs a second token
            yield _Gated(LineTopic.SLO if key.metric == catalog.SLO_ATTAINMENT.name else topic, key, base, candidate)


def _figure_line(pair: Pair, gated: _Gated, criteria: Criteria, tests: int, level: ConfidenceLevel) -> Line:
    topic, key, base, candidate = gated
    tolerance = criteria.tolerance_of(key.metric, key.stat)
    if topic == LineTopic.TAILS:
        tolerance = criteria.tolerances.get(f"{key.metric}:p99", max(tolerance, TAIL_TOLERANCE))
    if not (base and candidate):
        judgement = Judgement(
            Verdict.INCONCLUSIVE, [*pair.obstacles, Obstacle(Kind.MISSING, "only one side has this figure")]
        )
        cell = base or candidate
        return Line(topic, pair, judgement, tolerance, key, cell.metric if cell else None)
    found = difference.compare(base, candidate, pair)
    judgement = judge(found, tolerance, tests, level, topic == LineTopic.TAILS)
    values, runs = (base.value, candidate.value), (len(base.values), len(candidate.values))
    line = Line(topic, pair, judgement, tolerance, key, base.metric, values, runs, candidate.method)
    standing = found.standing(level.tail, tests)
    is_real = standing in (Standing.BETTER, Standing.WORSE) and not found.objections(standing)
    if is_real or judgement.verdict == Verdict.REGRESSION:
        line.real_difference = found
    return line


def _adds_to(tail: Line, lines: Sequence[Line]) -> bool:
    """Not if it is unknown, or if what keeps it from a verdict does the same to another figure."""
    if tail.judgement.ratio:
        return tail.judgement.ratio.launches > 1
    told = [each for line in lines if line.topic != LineTopic.TAILS for each in line.judgement.obstacles]
    return any(each not in told and each.kind not in (Kind.UNKNOWN, Kind.MISSING) for each in tail.judgement.obstacles)


def _excuse_overload(lines: Sequence[Line]) -> None:
    """Among several loads, one that neither side can serve within the SLO does not stand in the way of a pass."""
    of_slo = [line for line in lines if line.topic == LineTopic.SLO]
    if any(line.values[0] for line in of_slo):
        for line in of_slo:
            if line.values == (0, 0) and all(each.kind == Kind.UNKNOWN for each in line.judgement.obstacles):
                line.judgement = Judgement(Verdict.PASS)


def _failures_line(pair: Pair, failures: FailedWork, chance: float) -> Line:
    verdict = Verdict.INCONCLUSIVE if pair.obstacles else failures.verdict(chance)
    judgement = Judgement(verdict, pair.obstacles, is_open=verdict == Verdict.INCONCLUSIVE and not pair.obstacles)
    key, runs = FigureKey(failures.point, _FAILED_SHARE.name, "share"), (len(failures.base), len(failures.candidate))
    return Line(LineTopic.FAILURES, pair, judgement, FAILURE_MARGIN, key, _FAILED_SHARE, failures.shares, runs)


def _output_lines(pair: Pair, tolerance: float) -> Iterator[Line]:
    for point, total, launches, judgement in judge_agreement(pair, tolerance):
        key = FigureKey(point, _AGREEMENT.name, _AGREEMENT.main_stat)
        line = Line(LineTopic.OUTPUTS, pair, judgement, tolerance, key, _AGREEMENT, agreement=total)
        if not total.why_unknown:
            line.values, line.runs = (1.0, None if total.why_too_few else total.share), (launches, launches)
        yield line


def _lost_launch_lines(results: Results, tolerance: float) -> Iterator[Line]:
    """A launch with no record belongs to no known case, so it gets a line of its own."""
    for run_id, (status, error) in results.lost.items():
        judgement = Judgement(Verdict.INCONCLUSIVE, [Obstacle(Kind.INVALID, f"the run is {status}: {error}")])
        yield Line(LineTopic.SPEED, Pair(None, None, swept=False), judgement, tolerance, run_id=run_id)


def _refuse_unknown_names(keys: Sequence[FigureKey], criteria: Criteria) -> None:
    names = {key.metric for key in keys} | {f"{key.metric}:{key.stat}" for key in keys}
    names |= {f"{key.metric}:p99" for key in keys if key.stat == "max"}  # it may stand in for a tail
    if spellings := {_AGREEMENT.name, f"{_AGREEMENT.name}:value"} & set(criteria.metrics):
        names |= {_AGREEMENT.name, *spellings}
    for name in criteria.metrics:
        if name not in names:
            raise UsageError(f"{name} is not a figure that this comparison has. summary.csv lists them.")
    for name in criteria.tolerances:
        if names and name not in names:
            raise UsageError(f"{name} is not a figure that this comparison has. Gate it with --metric.")
