"""The regression gate: a ratio, an interval and a verdict for each gated figure."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from llm_bench.analysis import matching, stats
from llm_bench.analysis.gated_figures import GatedFigure, gated_figures
from llm_bench.analysis.matching import Pair
from llm_bench.analysis.stats import Verdict
from llm_bench.analysis.tables import Results, read
from llm_bench.errors import UsageError
from llm_bench.records import Better, Selector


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


COLUMNS = tuple(field.name for field in dataclasses.fields(Row))


@dataclass
class Comparison:
    table: pd.DataFrame

    @property
    def verdict(self) -> str:
        """The worst of its rows."""
        found = set(self.table["verdict"])
        return next((verdict for verdict in Verdict if verdict in found), Verdict.INCONCLUSIVE).value


def compare(
    base: str | Path,
    candidate: str | Path | None = None,
    *,
    by: str | None = None,
    baseline: str | None = None,
    tolerance: float = 0.05,
    tolerances: Mapping[str, float] | None = None,
    metrics: Sequence[str] = (),
) -> Comparison:
    """Compare two experiments, or with `by` the values of one swept key.

    `metrics` replaces the gated ones, each as `name` or `name:stat`. `tolerances` overrides `tolerance` by name.
    """
    tolerances = tolerances or {}
    if (candidate is None) == (by is None) or (baseline and not by):
        raise UsageError("compare takes BASE CANDIDATE, or DIR --by KEY [--baseline VALUE]")
    if not all(0 <= share < 1 for share in (tolerance, *tolerances.values())):
        raise UsageError("a tolerance must be from 0 to below 100%, written as 5% or 0.05")
    sides = [read(folder) for folder in (base, candidate) if folder is not None]
    pairs = matching.within(sides[0], by, baseline) if by else matching.across(*sides)
    asked = [Selector.parse(text) for text in metrics]
    found = [(pair, list(gated_figures(pair, asked))) for pair in pairs]
    if any(len(side.launches) for side in sides):
        _refuse_unknown_names([figure for _, figures in found for figure in figures], metrics, tolerances)

    lost = [row for side in sides for row in _rows_of_lost_launches(side, tolerance)]
    tests = len(lost) + sum(len(figures) or 1 for _, figures in found)
    rows = []
    for pair, figures in found:
        if not figures:
            rows.append(_row_of_pair(pair, tolerance, pair.obstacles or ["it has none of the gated figures"]))
        for figure in figures:
            _, metric, stat = figure.key
            allowed = tolerances.get(f"{metric}:{stat}", tolerances.get(metric, tolerance))
            rows.append(_judged(pair, figure, allowed, tests))
    table = pd.DataFrame([vars(row) for row in (*rows, *lost)], columns=list(COLUMNS))
    return Comparison(table.astype(dict.fromkeys(("base_runs", "candidate_runs", "more_launches"), "Int64")))


def _refuse_unknown_names(
    figures: Sequence[GatedFigure], metrics: Sequence[str], tolerances: Mapping[str, float]
) -> None:
    names = {figure.key.metric for figure in figures} | {f"{figure.key.metric}:{figure.key.stat}" for figure in figures}
    for name in metrics:
        if name not in names:
            raise UsageError(f"{name} is not a figure that this comparison has. summary.csv lists them.")
    for name in tolerances:
        if names and name not in names:
            raise UsageError(f"{name} is not a figure that this comparison has. Gate it with --metric.")


def _rows_of_lost_launches(results: Results, tolerance: float) -> Iterator[Row]:
    """A launch with no record belongs to no known case, so it gets a row of its own."""
    for run in results.runs[~results.runs["run_id"].isin(results.records)].itertuples():
        yield Row(case=run.run_id, tolerance=tolerance, reason=f"the run is {run.status}: {run.error}")


def _row_of_pair(pair: Pair, tolerance: float, obstacles: Sequence[str]) -> Row:
    records = [case.record for case in (pair.candidate, pair.base) if case]
    return Row(
        case_id=records[0].case_id,
        case=" against ".join(dict.fromkeys(record.label for record in records)),
        tolerance=tolerance,
        reason="; ".join(obstacles),
        differences="; ".join(pair.differences),
    )


def _judged(pair: Pair, figure: GatedFigure, tolerance: float, tests: int) -> Row:
    obstacles = [*pair.obstacles, figure.obstacle] if figure.obstacle else pair.obstacles
    row = _row_of_pair(pair, tolerance, obstacles)
    row.point, row.metric, row.stat = figure.key.point.name, figure.key.metric, figure.key.stat
    row.unit, row.better, row.method = figure.unit, figure.better.value, figure.method
    row.paired = pair.paired
    base, candidate = figure.base.tolist(), figure.candidate.tolist()
    if not base or not candidate:
        return row
    row.paired = paired = pair.paired and figure.base.index.equals(figure.candidate.index)
    row.base, row.base_runs = sum(base) / len(base), len(base)
    row.candidate, row.candidate_runs = sum(candidate) / len(candidate), len(candidate)
    if min(*base, *candidate) <= 0:
        if len({*base, *candidate}) == 1 and not obstacles:
            row.verdict = Verdict.PASS.value
        else:
            row.reason = row.reason or "a value of 0 has no ratio"
        return row
    ratio = stats.ratio(base, candidate, paired)
    row.ratio = ratio.value
    row.ci_low, row.ci_high = ratio.interval()
    if obstacles:
        return row
    higher_is_better = figure.better == Better.HIGHER
    row.verdict = stats.verdict(ratio, higher_is_better, tolerance, tests).value
    if row.verdict == Verdict.INCONCLUSIVE:
        row.more_launches = stats.more_launches(ratio, higher_is_better, tolerance, tests)
        row.reason = _why_inconclusive(ratio, row.more_launches)
    return row


def _why_inconclusive(ratio: stats.Ratio, more_launches: int | None) -> str:
    if more_launches is None:
        return "the ratio sits on the tolerance"
    why = "one launch shows nothing of the noise" if ratio.launches < 2 else "the noise hides the answer"
    return f"{why}: add about {more_launches} launch(es) a side"
