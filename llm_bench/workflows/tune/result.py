"""A search as it is read back from its folder: every setting's result, the winner, and the verdict on it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import yaml

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.results import Results
from llm_bench.records import Selector
from llm_bench.store.layout import CONFIRMATION
from llm_bench.workflows.tune.confirmation import Confirmation, read_confirmation
from llm_bench.workflows.tune.effects import Effect, key_effects
from llm_bench.workflows.tune.scores import Score, Status, best_of, score_of
from llm_bench.workflows.tune.state import Goal, TuningRecord, read_tuning_record


class Outcome(StrEnum):
    BETTER = "better"
    NO_BETTER = "no better"
    NEEDED = "needed"  # it shows no gain, but the starting settings fail or break a limit
    UNKNOWN = "unknown"  # the two cannot be compared
    NO_WINNER = "no winner"  # no setting worked within the limits, or the winner did not when it was measured again
    UNFINISHED = "unfinished"


class Entry(NamedTuple):
    """One setting that was tried."""

    setting: dict[str, str]  # as the search wrote it; empty for the starting settings
    score: Score

    def value_of(self, key: str) -> Any:
        """None if its case lacks the key, or leaves the choice to an engine that does not say what it chose."""
        record = self.score.record
        if record and not record.has_key(key):
            return None
        if key in self.setting and (record is None or "." not in key):
            return _plain(self.setting[key])
        value = record.swept_value(key) if record else None
        return record.setting(key.rpartition(".")[2]) if record and value is None else value


def _plain(text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return value if isinstance(value, int | float | str | None) else text


@dataclass
class Tuning:
    """`table` is tuning.csv, and `best` has the searched keys of best.yaml.

    `ratio`, `ci_low` and `ci_high` are the winner's figure over that of the starting settings, or else NaN.
    """

    output_dir: Path
    record: TuningRecord = field(repr=False)
    search: Results = field(repr=False)
    start: Entry = field(repr=False)
    others: list[Entry] = field(repr=False)
    confirmation: Confirmation | None = field(repr=False)

    @property
    def goal(self) -> Goal:
        return self.record.question.goal

    @property
    def keys(self) -> list[str]:
        return list(self.record.question.space)

    @property
    def entries(self) -> list[Entry]:
        return [self.start, *self.others]

    @cached_property
    def winner(self) -> Entry | None:
        """The best of the search, whether or not the starting settings measured better."""
        best = best_of([entry.score for entry in self.others])
        return next((entry for entry in self.others if entry.score is best), None)

    def role_of(self, entry: Entry) -> str:
        if entry is self.start:
            return "start"
        return "winner" if entry is self.winner else ""

    @cached_property
    def verdict(self) -> Outcome:
        fresh = self.confirmation
        if not self.record.is_searched or (self.winner and not fresh):
            return Outcome.UNFINISHED
        if not (fresh and fresh.winner.may_be_within_limits):
            return Outcome.NO_WINNER
        if fresh.start.problem:
            return Outcome.NEEDED
        if fresh.obstacle:
            return Outcome.UNKNOWN
        _, least, _ = fresh.gain
        if least > 0:
            return Outcome.BETTER
        return Outcome.NO_BETTER if fresh.start.is_within_limits else Outcome.NEEDED

    @cached_property
    def chosen(self) -> Entry | None:
        """What best.yaml holds: the winner, unless its fresh launches speak for the starting settings."""
        fresh = self.confirmation
        if self.verdict == Outcome.UNFINISHED:
            return None
        has_better_mean = fresh and self.verdict == Outcome.NO_BETTER and fresh.gain[0] > 0
        if has_better_mean or self.verdict in (Outcome.BETTER, Outcome.NEEDED):
            return self.winner
        start_will_do = fresh.start.is_within_limits if fresh else self.start.score.status == Status.OK
        return self.start if start_will_do else None

    @property
    def best(self) -> dict[str, Any] | None:
        return {key: self.chosen.value_of(key) for key in self.keys} if self.chosen else None

    @property
    def ratio(self) -> float:
        return self.confirmation.ratio.value if self.confirmation and self.confirmation.ratio else math.nan

    @property
    def ci_low(self) -> float:
        return self.confirmation.ratio.interval()[0] if self.confirmation and self.confirmation.ratio else math.nan

    @property
    def ci_high(self) -> float:
        return self.confirmation.ratio.interval()[1] if self.confirmation and self.confirmation.ratio else math.nan

    @cached_property
    def effects(self) -> list[Effect]:
        measured = [entry for entry in self.others if entry.score.is_measured and entry.score.value > 0]
        settings = [{key: str(entry.value_of(key)) for key in self.keys} for entry in measured]
        return key_effects(settings, [entry.score.merit for entry in measured])

    @cached_property
    def trade_off(self) -> tuple[Selector, Selector]:
        """A throughput and a latency. If the goal names one, it is that."""
        named = self.goal.selectors
        embeds = any(record.embeds for record in self.search.records.values())
        throughputs = [each for each in named if each.metric.endswith(("throughput", "goodput", "max_rate"))]
        latencies = [each for each in named if each.metric.endswith(("latency", "ttft", "tpot", "itl"))]
        usual = catalog.REQUEST_THROUGHPUT if embeds else catalog.OUTPUT_THROUGHPUT
        return (*throughputs, Selector(usual.name))[0], (*latencies, Selector(catalog.E2E_LATENCY.name))[0]

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = [self._row(number, entry) for number, entry in enumerate(self.entries)]
        first = ["setting", "role", *self.keys, "status", "metric", "stat", "unit", "value", "method"]
        figures = dict.fromkeys(name for row in rows for name in row if name not in (*first, "run_id", "note"))
        table = pd.DataFrame(rows, columns=[*first, *figures, "run_id", "note"], dtype=object)
        numbers = ["value", *(name for name in figures if not name.endswith("_method"))]
        return table.astype({"setting": int} | dict.fromkeys(numbers, float))

    def _row(self, number: int, entry: Entry) -> dict[str, Any]:
        score = entry.score
        row: dict[str, Any] = {
            "setting": number,
            "role": self.role_of(entry) or None,
            "status": score.status.value,
            "metric": self.goal.selector.metric,
        }
        row |= {key: entry.value_of(key) for key in self.keys} | {
            "run_id": score.run_id or None,
            "note": score.why or None,
        }
        if score.is_measured:
            sought = score.known(self.goal.selector)
            row |= {
                "stat": sought.stat,
                "unit": sought.metric.unit,
                "value": score.value,
                "method": sought.method or None,
            }
            others = [(values, values.overall) for values in map(score.values, self.trade_off) if values]
            others += [(known := score.known(limit.selector), known.worst(limit)) for limit in self.goal.limits]
            for values, value in others:
                column = values.name.replace(" ", "_")
                row |= {column: value, f"{column}_method": values.method or None}
        return row


def read_tuning(search: Results) -> Tuning:
    folder = search.output_dir
    record = read_tuning_record(folder)
    goal = record.question.goal
    start = Entry(record.start_setting, score_of(folder, record.question.start, goal, start=None))
    others, seen = [], {record.question.start}
    for attempt in record.attempts:
        if attempt.refusal:
            others.append(Entry(attempt.setting, Score("", goal, Status.REFUSED, attempt.refusal)))
        elif attempt.run_id not in seen:
            seen.add(attempt.run_id)
            others.append(Entry(attempt.setting, score_of(folder, attempt.run_id, goal, start.score)))
    return Tuning(
        folder, record, search, start, others, read_confirmation(folder / CONFIRMATION, goal, record.confirming)
    )
