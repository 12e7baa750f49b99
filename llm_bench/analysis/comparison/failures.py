"""Compares the shares of requests that failed. Every other figure describes only the requests that succeeded."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llm_bench.analysis.comparison.pairs import Case, Pair
from llm_bench.analysis.comparison.ratio import Verdict
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.tables import whole_only
from llm_bench.records import Point

MARGIN = 0.01  # of all requests: two shares that are closer than this leave the other figures comparable
_SUSPECT = 0.05  # the chance of so many failures, below which the candidate cannot pass


class Counts(NamedTuple):
    """Of one launch at one point."""

    ok: int
    failed: int
    output_tokens: float


def _share(launches: Sequence[Counts]) -> float:
    failed = sum(launch.failed for launch in launches)
    return failed / (failed + sum(launch.ok for launch in launches)) if failed else 0.0


def _median_share(launches: Sequence[Counts]) -> float:
    return statistics.median(_share([launch]) for launch in launches)


@dataclass(frozen=True)
class Outcomes:
    """How the requests of both sides ended, at one point."""

    point: Point
    base: list[Counts]
    candidate: list[Counts]

    @property
    def base_share(self) -> float:
        return _share(self.base)

    @property
    def candidate_share(self) -> float:
        return _share(self.candidate)

    @property
    def any_failed(self) -> bool:
        return bool(self.base_share or self.candidate_share)

    def __str__(self) -> str:
        return f"{self.candidate_share:.1%} of the candidate's requests failed, and {self.base_share:.1%} of the base's"

    def verdict(self, chance: float) -> Verdict:
        """A regression if the candidate fails more than it would but for this `chance`, and in most of its launches.

        Failures come in bursts, so many of them in one launch may be no fault of the candidate.
        """
        base_median, candidate_median = _median_share(self.base), _median_share(self.candidate)
        by_chance = self._chance_of_so_many() if candidate_median > base_median else 1.0
        if by_chance < chance:
            return Verdict.REGRESSION
        is_suspect = by_chance < _SUSPECT or (candidate_median > 0 and not self.base_share)
        return Verdict.INCONCLUSIVE if is_suspect or self.candidate_share > self.base_share + MARGIN else Verdict.PASS

    def _chance_of_so_many(self) -> float:
        from scipy.stats import fisher_exact  # slow to import, and seldom needed

        sides = (self.candidate, self.base)
        table = [[sum(each.failed for each in side), sum(each.ok for each in side)] for side in sides]
        return float(fisher_exact(table, alternative="greater").pvalue)


def margin_of(stat: str) -> float:
    """A tail is a small share of the requests, so a smaller difference in failures can hide it."""
    return {"p99": 0.001, "max": 0.0}.get(stat, MARGIN)


def tokens_per_reply(case: Case, point: Point) -> float:
    """At the result of a capacity search, it is that of the search's probes. NaN if there was no reply."""
    counts = _counts(case)
    probes = [each for other in counts if other.is_probe and other.shape == point.shape for each in counts[other]]
    launches = counts.get(point, probes)
    replies = sum(launch.ok for launch in launches)
    return sum(launch.output_tokens for launch in launches) / replies if replies else math.nan


def requests_per_launch(case: Case, point: Point) -> set[int]:
    return {launch.ok + launch.failed for launch in _counts(case).get(point, ())}


def outcomes_of(pair: Pair) -> dict[Point, Outcomes]:
    """At each point that both sides have. A capacity probe is meant to fail, and is left out."""
    if pair.base is None or pair.candidate is None:
        return {}
    base, candidate = _counts(pair.base), _counts(pair.candidate)
    shared = (point for point in base if point in candidate and not point.is_probe)
    return {point: Outcomes(point, base[point], candidate[point]) for point in shared}


def _counts(case: Case) -> dict[Point, list[Counts]]:
    names = [metric.name for metric in (catalog.REQUESTS_OK, catalog.REQUESTS_FAILED, catalog.OUTPUT_TOKENS)]
    table = case.results.launches
    table = whole_only(table[table["metric"].isin(names) & table["run_id"].isin(case.records)])
    values: dict[tuple[str, str], dict[str, float]] = {}
    for row in table.itertuples():
        values.setdefault((row.point, row.run_id), {})[row.metric] = row.value
    found: dict[Point, list[Counts]] = {}
    for (point, _), counts in values.items():
        ok, failed, tokens = (counts.get(name, 0.0) for name in names)
        found.setdefault(Point.from_json(point), []).append(Counts(int(ok), int(failed), tokens))
    return found
