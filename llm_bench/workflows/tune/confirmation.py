"""The fresh launches of a search's winner and of its starting settings, which alone show the gain."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_bench.analysis.comparison.pairs import Case, Pair, pair_of
from llm_bench.analysis.comparison.ratio import Ratio, half_width, ratio_of
from llm_bench.analysis.comparison.rules import gated_figures, shorter_replies
from llm_bench.analysis.results.results import Results, read
from llm_bench.workflows.tune.scores import Score, Status, geometric_mean, score_of
from llm_bench.workflows.tune.state import Goal, Limit


@dataclass(frozen=True)
class Side:
    scores: list[Score]

    @property
    def problem(self) -> str:
        """Why it has no figure, or nothing."""
        lacking = [score for score in self.scores if not score.is_measured]
        return f"in {len(lacking)} of {len(self.scores)} fresh launches, {lacking[0].why}" if lacking else ""

    @property
    def values(self) -> list[float]:
        return [score.value for score in self.scores]

    @property
    def value(self) -> float:
        return geometric_mean(self.values) or statistics.fmean(self.values)

    def at_limit(self, limit: Limit) -> tuple[float, float]:
        """The mean of the limited figure, and the half-width of its 95% interval."""
        values = [score.known(limit.selector).worst(limit) for score in self.scores]
        error = statistics.stdev(values) / math.sqrt(len(values))
        return statistics.fmean(values), float(half_width(error, len(values) - 1))

    def keeps(self, limit: Limit) -> bool | None:
        """None if its interval has the limit inside it."""
        mean, reach = self.at_limit(limit)
        kept = {limit.excess(edge) <= 0 for edge in (mean - reach, mean + reach)}
        return kept.pop() if len(kept) == 1 else None

    @property
    def is_within_limits(self) -> bool:
        """By its means."""
        limits = self.scores[0].goal.limits
        return not self.problem and all(limit.excess(self.at_limit(limit)[0]) <= 0 for limit in limits)

    @property
    def may_be_within_limits(self) -> bool:
        return not self.problem and all(self.keeps(limit) is not False for limit in self.scores[0].goal.limits)


@dataclass(frozen=True)
class Confirmation:
    results: Results
    start: Side
    winner: Side
    obstacle: str  # why the two cannot be compared, though both have figures

    @property
    def ratio(self) -> Ratio | None:
        """The winner over the starting settings."""
        if self.start.problem or self.winner.problem or self.obstacle:
            return None
        if min(*self.start.values, *self.winner.values) <= 0:
            return None
        return ratio_of(self.start.values, self.winner.values, paired=True)

    @property
    def gain(self) -> tuple[float, float, float]:
        """The mean gain and the ends of its 95% interval, each positive if the winner is better. It needs figures."""
        sign = 1 if self.start.scores[0].goal.maximize else -1
        if ratio := self.ratio:
            mean, error = sign * ratio.log, ratio.error
        else:  # a 0 has no ratio
            gains = [sign * (new - old) for old, new in zip(self.start.values, self.winner.values, strict=True)]
            mean, error = statistics.fmean(gains), statistics.stdev(gains) / math.sqrt(len(gains))
        reach = float(half_width(error, len(self.start.scores) - 1))
        return mean, mean - reach, mean + reach


def read_confirmation(folder: Path, goal: Goal, pairs: Sequence[tuple[str, str]]) -> Confirmation | None:
    """`pairs` has the run ids of the start and of the winner, for each repeat. None until all have ended."""
    starts = [score_of(folder, run_id, goal, start=None) for run_id, _ in pairs]
    winners = [score_of(folder, run_id, goal, start) for (_, run_id), start in zip(pairs, starts, strict=True)]
    if not pairs or any(score.status == Status.UNFINISHED for score in (*starts, *winners)):
        return None
    results = read(folder)
    base, candidate = (
        Case(results, {score.run_id: results.records[score.run_id] for score in scores}) for scores in (starts, winners)
    )
    start, winner = Side(starts), Side(winners)
    obstacles = _obstacles(pair_of(base, candidate, swept=True), goal, starts[0], winners[0])
    return Confirmation(
        results, start, winner, "" if start.problem or winner.problem else next(filter(None, obstacles), "")
    )


def _obstacles(pair: Pair, goal: Goal, start: Score, winner: Score) -> Iterator[str]:
    yield from (text.removeprefix("base ").removeprefix("candidate ") for text in pair.obstacles)
    yield from (each.obstacle for each in gated_figures(pair, [goal.selector]) if each.base and each.candidate)
    for limit in goal.limits:
        yield from (shorter_replies(each.key, pair, "winner") for each in gated_figures(pair, [limit.selector]))
    if len(start.known(goal.selector).at_points) != len(winner.known(goal.selector).at_points):
        yield "they have different numbers of points"
