"""Finds the figures that the gate judges for a pair of cases, with each launch's value on both sides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from llm_bench.analysis import side_effects, starts, unloading
from llm_bench.analysis.comparison import failures
from llm_bench.analysis.comparison.failures import Outcomes
from llm_bench.analysis.comparison.pairing import FigureKey, LaunchValue
from llm_bench.analysis.comparison.pairs import Case, Pair
from llm_bench.analysis.metrics import selection
from llm_bench.analysis.results.tables import whole_only
from llm_bench.records import Better, Point, Selector

_OF_SURVIVORS = {"ttft", "tpot", "itl", "e2e_latency", "job_time", "job_energy", "job_cost", "valid_output_rate"}
_OF_WHOLE_REPLIES = {
    "e2e_latency", "decode_latency", "request_throughput", "goodput", "slo_attainment", "max_rate", "job_time",
    "job_energy", "job_cost",
}  # fmt: skip
_SHORTER_REPLIES = 0.98


@dataclass(frozen=True)
class GatedFigure:
    key: FigureKey
    unit: str
    better: Better
    method: str
    base: list[LaunchValue]  # those that are known
    candidate: list[LaunchValue]
    obstacle: str  # why it cannot pass, or nothing
    doubt: str = ""  # why it cannot be a regression, or nothing


def gated_figures(pair: Pair, asked: Sequence[Selector]) -> Iterator[GatedFigure]:
    """Those that the user asked for, or else those that the scenario gates."""
    cases = [case for case in (pair.base, pair.candidate) if case]
    records = [record for case in cases for record in case.records.values()]
    selectors = asked or list(dict.fromkeys(selector for case in cases for selector in selection.gated(case.record)))
    base, candidate = _launches(pair.base, selectors), _launches(pair.candidate, selectors)
    outcomes = failures.outcomes_of(pair)
    for key in base | candidate:
        sides = [side[key] for side in (base, candidate) if key in side]
        launches = pd.concat(sides)
        if len(sides) == 2 and not asked and launches["value"].isna().all():
            continue  # such as decode, for replies of one token
        unit = launches["unit"].iloc[0]
        obstacle = _obstacle(launches) if len(sides) == 2 else "only one side has this figure"
        obstacle = obstacle or side_effects.why_not_compared(key.metric, records)
        obstacle = obstacle or starts.why_not_compared(key.metric, records)
        obstacle = obstacle or unloading.why_not_compared(key.metric, records)
        obstacle = obstacle or unlike_jobs(key, pair)
        yield GatedFigure(
            key=key,
            unit=unit,
            better=selection.metric_named(cases[-1].record, key.metric, unit).better,
            method=sides[-1]["method"].iloc[0],
            base=_known_values(pair.base, base.get(key)),
            candidate=_known_values(pair.candidate, candidate.get(key)),
            obstacle=obstacle or _flattered_candidate(key, outcomes.get(key.point)) or shorter_replies(key, pair),
            doubt=_flattered_base(key, outcomes.get(key.point)),
        )


def _launches(case: Case | None, selectors: Sequence[Selector]) -> dict[FigureKey, pd.DataFrame]:
    """For each figure, its rows of `Results.launches`."""
    if case is None:
        return {}
    table = case.results.launches
    table = whole_only(table[table["run_id"].isin(case.records)])
    found = {}
    for metric, asked_stat in selectors:
        rows = table[table["metric"] == metric]
        stat = asked_stat or _main_stat(set(rows["stat"]))
        for text, launches in rows[rows["stat"] == stat].groupby("point", sort=False):
            point = Point.from_json(text)
            if not point.is_probe:
                found[FigureKey(point, metric, stat)] = launches
    return found


def _main_stat(stats: set[str]) -> str:
    """Read from the table and not from the catalog, since a user's scenario need not declare its metrics."""
    return next((stat for stat in ("p50", "value", "max", "mean") if stat in stats), "value")


def _known_values(case: Case | None, launches: pd.DataFrame | None) -> list[LaunchValue]:
    if case is None or launches is None:
        return []
    return case.results.launch_values(launches.dropna(subset="value").itertuples())


def _flattered_candidate(key: FigureKey, outcomes: Outcomes | None) -> str:
    if outcomes is None:
        return ""
    if outcomes.candidate_share == 1:
        return "every request of the candidate failed"
    return _of_survivors(key, outcomes, more_failed=outcomes.candidate_share - outcomes.base_share)


def _flattered_base(key: FigureKey, outcomes: Outcomes | None) -> str:
    return _of_survivors(key, outcomes, more_failed=outcomes.base_share - outcomes.candidate_share) if outcomes else ""


def _of_survivors(key: FigureKey, outcomes: Outcomes, more_failed: float) -> str:
    if key.metric in _OF_SURVIVORS and more_failed > failures.margin_of(key.stat):
        return f"{outcomes}, and this figure describes only the rest"
    return ""


def shorter_replies(key: FigureKey, pair: Pair, side: str = "candidate") -> str:
    """Ending requests sooner must not be a way to pass. Lengths that were forced differ only by their draws."""
    if key.metric not in _OF_WHOLE_REPLIES or pair.base is None or pair.candidate is None:
        return ""
    may_stop = pair.candidate.record.config["workload"].get("ignore_eos") is False
    if not (may_stop or pair.candidate.details_of(["wrong_length", "may_stop_early"])):
        return ""
    base, candidate = (failures.tokens_per_reply(case, key.point) for case in (pair.base, pair.candidate))
    if candidate < _SHORTER_REPLIES * base:
        return f"the {side}'s replies are shorter: {candidate:.3g} tokens against {base:.3g}"
    return ""


def unlike_jobs(key: FigureKey, pair: Pair) -> str:
    """A job that skips rows is over sooner, and is no faster for that."""
    if pair.base is None or pair.candidate is None or not pair.base.record.is_job:
        return ""
    sizes = [failures.requests_per_launch(case, key.point) for case in (pair.base, pair.candidate)]
    if all(sizes) and max(sizes[0]) != max(sizes[1]):
        return f"the jobs are not the same: one has {max(sizes[1]):,} request(s), and the other {max(sizes[0]):,}"
    return ""


def _obstacle(launches: pd.DataFrame) -> str:
    unknown = launches[launches["value"].isna()]
    if len(unknown):
        return f"the figure is unknown: {unknown['note'].iloc[0]}"
    methods = sorted({method or "directly" for method in launches["method"]})
    return f"it was measured in different ways: {', '.join(methods)}" if len(methods) > 1 else ""
