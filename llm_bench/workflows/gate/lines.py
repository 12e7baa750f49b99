"""One line of a comparison: a figure of a pair of cases, its verdict, and its row in comparison.csv."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

from llm_bench.analysis.comparison.rules import Pair
from llm_bench.analysis.comparison.verdict import Judgement, Verdict
from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.analysis.results.outputs import Total
from llm_bench.records import Better, Metric
from llm_bench.reporting import phrases

COLUMNS = (
    "case_id", "case", "point", "metric", "stat", "unit", "better", "base", "candidate", "ratio", "ci_low", "ci_high",
    "base_runs", "candidate_runs", "paired", "tolerance", "verdict", "more_launches", "reason", "differences", "method",
    "rounds", "base_measured", "candidate_measured",
)  # fmt: skip


class Topic(Enum):
    """The answer has a sentence for each. Of those with the same verdict, they come in this order."""

    SLO = auto()
    FAILURES = auto()
    SPEED = auto()
    TAILS = auto()
    OUTPUTS = auto()


@dataclass
class Line:
    topic: Topic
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

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict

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
        if self.topic == Topic.SLO and self.values == (0, 0):
            return "no request met the SLO on either side, so only the other points test it"
        if self.verdict == Verdict.PASS:
            return ""
        if self.topic == Topic.FAILURES:
            return f"{self.values[1]:.1%} of the candidate's requests failed, and {self.values[0]:.1%} of the base's"
        return "" if self.verdict == Verdict.REGRESSION else self._why_open()

    def _why_open(self) -> str:
        more, (_, largest) = self.judgement.more_launches, self.judgement.losses
        if math.isnan(largest):
            return f"one launch shows nothing of the noise: add about {more} launch(es) a side"
        why = "the noise hides the answer" + (f": add about {more} launch(es) a side" if more else "")
        if self.lacks_precision:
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
