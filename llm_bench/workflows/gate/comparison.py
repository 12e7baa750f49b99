"""A comparison: a ratio, an interval and a verdict for each gated figure of each pair of cases."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from llm_bench.analysis.comparison import failures
from llm_bench.analysis.comparison.agreement import judge_agreement
from llm_bench.analysis.comparison.pairs import Pair, pairs_across, pairs_within
from llm_bench.analysis.comparison.ratio import ONE_LOOK, Level, Verdict
from llm_bench.analysis.comparison.rules import GatedFigure, gated_figures
from llm_bench.analysis.comparison.verdict import Judgement, Row, judge, judge_failures, without_figure
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.results import Results
from llm_bench.analysis.results.together import read_folder_or_baseline
from llm_bench.errors import UsageError
from llm_bench.records import Selector
from llm_bench.store.manifest import Criteria

COLUMNS = tuple(field.name for field in dataclasses.fields(Row))
_AGREEMENT = catalog.OUTPUT_AGREEMENT.name  # it is about both sides at once, so it is no ratio


@dataclass
class Comparison:
    """`table` is comparison.csv."""

    table: pd.DataFrame
    judgements: list[Judgement] = field(default_factory=list, repr=False)  # one for each row
    experiments: Sequence[Results] = field(default=(), repr=False)  # that it was made from

    @property
    def verdict(self) -> str:
        """The worst of its rows."""
        found = set(self.table["verdict"])
        return next((verdict for verdict in Verdict if verdict in found), Verdict.INCONCLUSIVE).value

    def only(self, mask: Sequence[bool]) -> Comparison:
        judgements = [each for each, is_kept in zip(self.judgements, mask, strict=True) if is_kept]
        return Comparison(self.table[list(mask)], judgements, self.experiments)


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
    """Compare two experiments, each a folder or a baseline file, or with `by` the values of one swept key.

    `metrics` replaces the gated ones, each as `name` or `name:stat`. `tolerances` overrides `tolerance` by name.
    """
    if (candidate is None) == (by is None) or (baseline and not by):
        raise UsageError("compare takes BASE CANDIDATE, or DIR --by KEY [--baseline VALUE]")
    criteria = Criteria(tolerance, dict(tolerances or {}), tuple(metrics))
    sides = [read_folder_or_baseline(folder) for folder in (base, candidate) if folder is not None]
    if candidate is not None and Path(base).samefile(candidate):
        raise UsageError(
            f"both sides are the folder {candidate}, which cannot differ from itself. Measure the candidate into "
            "another output_dir, or use --by KEY."
        )
    if by and Path(base).is_file():
        raise UsageError("--by needs the experiment's folder, since a baseline lacks its rounds and its gate's level")
    if by:
        return compare_within(sides[0], by, criteria, sides[0].level, baseline)
    return _comparison(sides, pairs_across(*sides), criteria, ONE_LOOK)


def compare_within(
    results: Results, key: str, criteria: Criteria, level: Level, baseline: str | None = None
) -> Comparison:
    return _comparison([results], pairs_within(results, key, baseline), criteria, level)


def _comparison(sides: Sequence[Results], pairs: Iterable[Pair], criteria: Criteria, level: Level) -> Comparison:
    asked = [Selector.parse(text) for text in criteria.metrics]
    ratios = [selector for selector in asked if selector.metric != _AGREEMENT]
    has_ratios = bool(ratios or not asked)
    found = [(pair, list(gated_figures(pair, ratios)) if has_ratios else []) for pair in pairs]
    if any(len(side.launches) for side in sides):
        _refuse_unknown_names([figure for _, figures in found for figure in figures], criteria)
    lost = [judgement for side in sides for judgement in _of_lost_launches(side, criteria.tolerance)]
    failed = [(pair, each) for pair, _ in found for each in failures.outcomes_of(pair).values() if each.any_failed]
    tests = len(lost) + len(failed) + sum(len(figures) or 1 for _, figures in found)
    judgements = [judge_failures(pair, outcomes, tests, level) for pair, outcomes in failed]
    for pair, figures in found:
        if len(ratios) < len(asked):
            judgements += judge_agreement(pair, criteria.tolerance_of(_AGREEMENT, "value"))
        if has_ratios and not figures:
            obstacles = pair.obstacles or ["it has none of the gated figures"]
            judgements.append(without_figure(pair, criteria.tolerance, obstacles))
        for figure in figures:
            tolerance = criteria.tolerance_of(figure.key.metric, figure.key.stat)
            judgements.append(judge(pair, figure, tolerance, tests, level))
    judgements += lost
    table = pd.DataFrame([vars(judgement.row) for judgement in judgements], columns=list(COLUMNS))
    table = table.astype(dict.fromkeys(("base_runs", "candidate_runs", "more_launches", "rounds"), "Int64"))
    return Comparison(table, judgements, sides)


def _refuse_unknown_names(figures: Sequence[GatedFigure], criteria: Criteria) -> None:
    names = {figure.key.metric for figure in figures} | {f"{figure.key.metric}:{figure.key.stat}" for figure in figures}
    if spellings := {_AGREEMENT, f"{_AGREEMENT}:value"} & set(criteria.metrics):
        names |= {_AGREEMENT, *spellings}
    for name in criteria.metrics:
        if name not in names:
            raise UsageError(f"{name} is not a figure that this comparison has. summary.csv lists them.")
    for name in criteria.tolerances:
        if names and name not in names:
            raise UsageError(f"{name} is not a figure that this comparison has. Gate it with --metric.")


def _of_lost_launches(results: Results, tolerance: float) -> Iterator[Judgement]:
    """A launch with no record belongs to no known case, so it gets a row of its own."""
    for run in results.runs[~results.runs["run_id"].isin(results.records)].itertuples():
        reason = f"the run is {run.status}: {run.error}"
        yield Judgement(Row(case=run.run_id, tolerance=tolerance, reason=reason), obstacles=[reason])
