"""The verdict on one figure of one pair of cases."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

import numpy as np

from llm_bench.analysis.comparison import pairing
from llm_bench.analysis.comparison.failures import MARGIN, Outcomes
from llm_bench.analysis.comparison.pairs import Pair
from llm_bench.analysis.comparison.ratio import Level, Ratio, Rule, Verdict
from llm_bench.analysis.comparison.rules import GatedFigure
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.outputs import Total
from llm_bench.records import Better


@dataclass(kw_only=True)
class Row:
    """A row of comparison.csv. None and NaN are empty cells."""

    case_id: str | None = None
    case: str
    point: str | None = None
    metric: str | None = None
    stat: str | None = None
    unit: str | None = None
    better: str | None = None
    base: float = math.nan
    candidate: float = math.nan
    ratio: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    base_runs: int | None = None
    candidate_runs: int | None = None
    paired: bool | None = None
    tolerance: float
    verdict: str = Verdict.INCONCLUSIVE.value
    more_launches: int | None = None
    reason: str = ""
    differences: str | None = None
    method: str | None = None
    rounds: int | None = None
    base_measured: str | None = None  # when each side's first launch began
    candidate_measured: str | None = None

    @property
    def largest_slowdown(self) -> float:
        """The share by which its interval allows the candidate to be worse. NaN if it has no interval."""
        return 1 - self.ci_low if self.better == Better.HIGHER else self.ci_high - 1

    @property
    def least_slowdown(self) -> float:
        """The same at the interval's other end."""
        return 1 - self.ci_high if self.better == Better.HIGHER else self.ci_low - 1

    @property
    def sits_on_tolerance(self) -> bool:
        """Whether its interval is narrow, and still no number of launches is likely to settle it."""
        return self.more_launches is None and self.largest_slowdown - self.least_slowdown < self.tolerance


@dataclass
class Judgement:
    """A row, and what it was made from."""

    row: Row
    pair: Pair | None = None
    figure: GatedFigure | None = None
    estimate: pairing.Estimate | None = None
    obstacles: list[str] = field(default_factory=list)
    outcomes: Outcomes | None = None  # in place of a figure, for the row about failed requests
    agreement: Total | None = None  # the same, for a row of output_agreement

    @property
    def is_open(self) -> bool:
        """Whether only noise keeps it from a verdict, so that more launches could settle it."""
        has_evidence = self.estimate is not None or self.outcomes is not None
        return self.row.verdict == Verdict.INCONCLUSIVE and has_evidence and not self.obstacles


def without_figure(pair: Pair, tolerance: float, obstacles: list[str]) -> Judgement:
    records = [case.record for case in (pair.candidate, pair.base) if case]
    row = Row(
        case_id=records[0].case_id,
        case=" against ".join(dict.fromkeys(record.label for record in records)),
        tolerance=tolerance,
        reason="; ".join(obstacles),
        differences="; ".join(pair.differences),
        base_measured=pair.base.measured_at if pair.base else None,
        candidate_measured=pair.candidate.measured_at if pair.candidate else None,
    )
    return Judgement(row, pair, obstacles=obstacles)


def judge_failures(pair: Pair, outcomes: Outcomes, tests: int, level: Level) -> Judgement:
    judgement = without_figure(pair, MARGIN, pair.obstacles)
    judgement.outcomes = outcomes
    row = judgement.row
    row.point, row.metric, row.stat = outcomes.point.name, catalog.REQUESTS_FAILED.name, "share"
    row.unit, row.better, row.paired = "share", Better.LOWER.value, False
    row.base, row.base_runs = outcomes.base_share, len(outcomes.base)
    row.candidate, row.candidate_runs = outcomes.candidate_share, len(outcomes.candidate)
    if not judgement.obstacles:
        row.verdict = outcomes.verdict(level.false_alarms / tests).value
        row.reason = "" if row.verdict == Verdict.PASS else str(outcomes)
    return judgement


def judge(pair: Pair, figure: GatedFigure, tolerance: float, tests: int, level: Level) -> Judgement:
    """`tests` counts the figures of the whole comparison."""
    judgement = without_figure(pair, tolerance, [*pair.obstacles, *filter(None, [figure.obstacle])])
    judgement.figure = figure
    row = judgement.row
    row.point, row.metric, row.stat = figure.key.point.name, figure.key.metric, figure.key.stat
    row.unit, row.better, row.method, row.paired = figure.unit, figure.better.value, figure.method, pair.paired
    base, candidate = [launch.value for launch in figure.base], [launch.value for launch in figure.candidate]
    if not base or not candidate:
        return judgement
    row.base, row.base_runs = statistics.fmean(base), len(base)
    row.candidate, row.candidate_runs = statistics.fmean(candidate), len(candidate)
    estimate = judgement.estimate = pairing.estimate(figure.base, figure.candidate, figure.key.stat, pair.paired)
    if estimate is None:
        if len({*base, *candidate}) == 1 and not judgement.obstacles:
            row.verdict = Verdict.PASS.value
        else:
            row.reason = row.reason or "a value of 0 has no ratio"
        return judgement
    row.paired, row.rounds = estimate.paired, estimate.rounds or None
    rule = Rule(figure.better == Better.HIGHER, tolerance, tests, level)
    ratio = deciding_ratio(estimate, rule)
    row.ratio = ratio.value
    row.ci_low, row.ci_high = ratio.interval(level.tail)
    verdict = rule.verdict(ratio)
    if not judgement.obstacles:
        doubts = {Verdict.PASS: pair.reservations, Verdict.REGRESSION: [figure.doubt] if figure.doubt else []}
        judgement.obstacles = doubts.get(verdict, [])
        row.reason = "; ".join(judgement.obstacles)
    if not judgement.obstacles:
        row.verdict = verdict.value
    if judgement.is_open:
        row.more_launches = rule.more_launches(ratio)
        row.reason = _why_inconclusive(row)
    return judgement


def deciding_ratio(estimate: pairing.Estimate, rule: Rule) -> Ratio:
    """The rounds cannot pass a candidate whose totals are beyond the tolerance, as rare long stalls would make them."""
    if rule.verdict(estimate.ratio) == Verdict.PASS and rule.is_beyond_tolerance(estimate.of_totals):
        return estimate.of_totals
    return estimate.ratio


def _why_inconclusive(row: Row) -> str:
    if math.isnan(row.ci_low):
        return f"one launch shows nothing of the noise: add about {row.more_launches} launch(es) a side"
    ruled_out = f"no slowdown over {np.ceil(row.largest_slowdown * 1000) / 10:g}%"
    if row.sits_on_tolerance:
        return f"{ruled_out}, but the ratio sits on the tolerance"
    if row.more_launches is None:
        return f"{ruled_out}, but the noise hides the answer"
    return f"{ruled_out}, but the noise hides the answer: add about {row.more_launches} launch(es) a side"
