"""A search as it is read back from its folder: every setting's result, the winner, and the keys that mattered."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from scipy.special import fdtrc

from llm_bench.analysis.comparison.difference import Difference, Standing, compare
from llm_bench.analysis.comparison.ratio import Ratio
from llm_bench.analysis.comparison.rules import Kind, Obstacle
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.results import Results, read
from llm_bench.config.choices import BACKEND
from llm_bench.records import Selector
from llm_bench.store.layout import CONFIRMATION, stored_run_ids
from llm_bench.store.table import Array
from llm_bench.workflows.tune.scores import Score, Status, best_of, differences, held_to_one_work, pair_of, score_of
from llm_bench.workflows.tune.state import Goal, TuningRecord, read_tuning_record

_CHANCE = 0.05  # that any key which does nothing is said to matter
_FEWEST_SPARE = 4  # launches beyond the fit's terms


class Conclusion(StrEnum):
    BETTER = "better"
    NO_BETTER = "no better"
    NEEDED = "needed"  # it shows no gain, but the starting settings fail or break a limit
    UNKNOWN = "unknown"  # the two cannot be compared
    NO_WINNER = "no winner"  # no setting worked within the limits, or the winner did not when it was measured again
    UNFINISHED = "unfinished"


def why_idle(key: str, config: Mapping[str, Any], versions: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Why a key does nothing in a launch. Empty if it may do something."""
    group, _, name = key.partition(".")
    if group != "backend":
        return ""
    return BACKEND.options_class(config[group]).why_idle(name, config[group], versions.get("vllm"), settings)


class SettingResult(NamedTuple):
    """One setting that was tried."""

    setting: dict[str, str]  # as the search wrote it; empty for the starting settings
    score: Score

    def uses(self, key: str) -> bool:
        """Whether its case has the key, and the key has an effect there."""
        record = self.score.record
        if record is None:
            return True
        return record.has_key(key) and not why_idle(key, record.config, record.versions, record.settings or {})

    def value_of(self, key: str) -> Any:
        """None if it does not use the key, or leaves the choice to an engine that does not say what it chose."""
        record = self.score.record
        if not self.uses(key):
            return None
        if key in self.setting and (record is None or "." not in key):
            return _plain(self.setting[key])
        value = record.swept_value(key) if record else None
        return record.setting(key.rpartition(".")[2]) if record and value is None else value

    def level_of(self, key: str) -> str:
        """For the fit. A switch that the engine overruled stands as the engine set it."""
        record = self.score.record
        is_overruled = record and record.has_key(key) and not self.uses(key)
        return str(record.setting(key.rpartition(".")[2]) if record and is_overruled else self.value_of(key))


def _plain(text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return value if isinstance(value, int | float | str | None) else text


@dataclass(frozen=True)
class Confirmation:
    """The fresh launches of the starting settings and of the winner, which alone show the gain."""

    results: Results
    start: Score
    winner: Score

    @cached_property
    def difference(self) -> Difference | None:
        """The winner against the start, in the figure that is sought. None unless both have it."""
        if not (self.start.has_figures and self.winner.has_figures):
            return None
        pair, sought = pair_of(self.start, self.winner), self.start.goal.selector
        whole = compare(self.start.known(sought), self.winner.known(sought), pair)
        at_points = [each for own in differences(self.start, self.winner, pair) for each in own.obstacles]
        obstacles = [*whole.obstacles, *(each for each in at_points if each.kind.is_less_work)]
        if len(self.start.at_points(sought)) != len(self.winner.at_points(sought)):
            obstacles.append(Obstacle(Kind.MISSING, "they have different numbers of points"))
        return replace(whole, obstacles=obstacles, is_reversed=whole.higher_is_better != self.start.goal.maximize)

    @cached_property
    def standing(self) -> Standing | None:
        return self.difference.standing() if self.difference else None

    @property
    def obstacle(self) -> str:
        """Why the two cannot be compared, though both have figures."""
        objections = self.difference.objections(self.standing) if self.difference else []
        return objections[0].told("the start", "the winner") if objections else ""

    @property
    def ratio(self) -> Ratio | None:
        estimate = self.difference.estimate if self.difference and not self.obstacle else None
        return estimate.ratio if estimate else None


@dataclass
class Tuning:
    """`table` is tuning.csv, and `best` has the searched keys of best.yaml.

    `ratio`, `ci_low` and `ci_high` are the winner's figure over that of the starting settings, or else NaN.
    """

    output_dir: Path
    record: TuningRecord = field(repr=False)
    search: Results = field(repr=False)
    start: SettingResult = field(repr=False)
    others: list[SettingResult] = field(repr=False)
    confirmation: Confirmation | None = field(default=None, repr=False)

    @property
    def goal(self) -> Goal:
        return self.record.question.goal

    @property
    def keys(self) -> list[str]:
        return list(self.record.question.space)

    @property
    def entries(self) -> list[SettingResult]:
        return [self.start, *self.others]

    @property
    def experiments(self) -> list[Results]:
        """The search's launches, and then any fresh ones."""
        return [self.search, *([self.confirmation.results] if self.confirmation else [])]

    @cached_property
    def winner(self) -> SettingResult | None:
        """The best of the search, whether or not the starting settings measured better."""
        scores = [entry.score for entry in self.others]
        best = best_of([score for score in scores if score.run_id in self.record.candidates[-1:]] or scores)
        return next((entry for entry in self.others if entry.score is best), None)

    @property
    def is_forecast(self) -> bool:
        return any(record.config["backend"].get("step_model") for record in self.search.records.values())

    def role_of(self, entry: SettingResult) -> str:
        if entry is self.start:
            return "start"
        return "winner" if entry is self.winner else ""

    @cached_property
    def verdict(self) -> Conclusion:
        fresh = self.confirmation
        if not self.record.is_searched or (self.winner and not fresh):
            return Conclusion.UNFINISHED
        # Both sides are held to the limits by their means.
        if not (fresh and fresh.winner.status in (Status.OK, Status.NOT_COMPARABLE)):
            return Conclusion.NO_WINNER
        if not fresh.start.has_figures:
            return Conclusion.NEEDED
        if fresh.obstacle:
            return Conclusion.UNKNOWN
        if fresh.standing == Standing.BETTER:
            return Conclusion.BETTER
        return Conclusion.NO_BETTER if fresh.start.status == Status.OK else Conclusion.NEEDED

    @property
    def has_won(self) -> bool:
        """Whether fresh launches show that the search's best is to be preferred."""
        return self.verdict in (Conclusion.BETTER, Conclusion.NEEDED)

    @cached_property
    def chosen(self) -> SettingResult | None:
        """What best.yaml holds: the winner, unless its fresh launches speak for the starting settings."""
        fresh = self.confirmation
        if self.verdict == Conclusion.UNFINISHED or (self.is_forecast and not fresh):
            return None
        has_better_mean = (
            self.verdict == Conclusion.NO_BETTER and fresh and fresh.difference and fresh.difference.gain > 0
        )
        if has_better_mean or self.has_won:
            return self.winner
        return self.start if (fresh.start if fresh else self.start.score).status == Status.OK else None

    @property
    def best(self) -> dict[str, Any] | None:
        return {key: self.as_measured(self.chosen).value_of(key) for key in self.keys} if self.chosen else None

    def as_measured(self, entry: SettingResult) -> SettingResult:
        """The start or the winner, with its fresh launches in place of its forecast."""
        if not (self.is_forecast and (fresh := self.confirmation)):
            return entry
        return entry._replace(score=fresh.start if entry is self.start else fresh.winner)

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
        settings = [{key: entry.level_of(key) for key in self.keys} for entry in measured]
        return key_effects(settings, [entry.score.merit for entry in measured])

    @cached_property
    def trade_off(self) -> tuple[Selector, Selector]:
        """A throughput and a latency. If the goal names one, it is that."""
        named = self.goal.selectors
        embeds = any(record.embeds for record in self.search.records.values())
        units = {each: metric.unit for each in named if (metric := catalog.find(each.metric))}
        throughputs = [each for each in units if units[each] in ("tokens/s", "requests/s")]
        latencies = [each for each in units if units[each] == "s"]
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

    def _row(self, number: int, entry: SettingResult) -> dict[str, Any]:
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
        if score.has_figures:
            sought = score.known(self.goal.selector)
            row |= {"stat": sought.key.stat, "unit": sought.metric.unit}
            row |= {"value": score.value, "method": sought.method or None}
            limited = [score.known(limit.selector, limit) for limit in self.goal.limits]
            for cell in (*filter(None, map(score.figure, self.trade_off)), *limited):
                column = cell.key.name.replace(" ", "_")
                row |= {column: cell.value, f"{column}_method": cell.method or None}
        return row


def read_tuning(search: Results) -> Tuning:
    record = read_tuning_record(search.output_dir)
    goal, first = record.question.goal, record.question.start
    settings, scores = [record.start_setting], [score_of(first, [search.launches.get(first)], goal, start=None)]
    for attempt in record.attempts:
        if attempt.refusal:
            scores.append(Score("", goal, Status.OK).without_result(Status.REFUSED, attempt.refusal))
        elif all(attempt.run_id != score.run_id for score in scores):
            scores.append(score_of(attempt.run_id, [search.launches.get(attempt.run_id)], goal, scores[0]))
        else:
            continue
        settings.append(attempt.setting)
    start, *others = map(SettingResult, settings, held_to_one_work(scores))
    tuning = Tuning(search.output_dir, record, search, start, others)
    fresh, winner = read_confirmation(search.output_dir, record), tuning.winner
    # A corrected analysis may choose another winner than the one that was measured again.
    if fresh and winner:
        variants = {each.record and each.record.variant_id for each in (fresh.winner, winner.score)}
        if len(variants) == 1 or winner.score.run_id in record.candidates[-1:]:
            tuning.confirmation = fresh
    return tuning


def read_confirmation(folder: Path, record: TuningRecord) -> Confirmation | None:
    """None until all its launches have ended."""
    if not (record.confirming and stored_run_ids(folder / CONFIRMATION)):
        return None
    results, goal = read(folder / CONFIRMATION), record.question.goal
    starts, winners = (
        [results.launches.get(run_id) for run_id in side] for side in zip(*record.confirming, strict=True)
    )
    start = score_of("", starts, goal, start=None)
    scores = held_to_one_work([start, score_of("", winners, goal, start)])
    return None if any(score.status == Status.UNFINISHED for score in scores) else Confirmation(results, *scores)


class Effect(NamedTuple):
    key: str
    factor: float  # of the figure, between the key's worst value and its best
    is_clear: bool  # it is more than the fit's scatter explains


def key_effects(settings: Sequence[Mapping[str, str]], logs: Sequence[float]) -> list[Effect]:
    """A least-squares fit in which each key adds a curve of its own. `logs` are the logarithms of the figure.

    The largest effect comes first. There are none if the settings are too few to tell.
    """
    terms = {key: _terms([setting[key] for setting in settings]) for key in (settings[0] if settings else ())}
    if not terms:
        return []
    target = np.array(logs)
    weights, squares, rank = _fit(list(terms.values()), target)
    if (spare := len(logs) - rank) < _FEWEST_SPARE:
        return []
    found, start = [], 0
    for key, own in terms.items():
        curve = own @ weights[start : (start := start + own.shape[1])]
        _, squares_without, rank_without = _fit([other for name, other in terms.items() if name != key], target)
        if freedom := rank - rank_without:  # otherwise it had one value, or always changed together with another key
            ratio = max(0.0, squares_without - squares) / freedom / max(squares / spare, 1e-12)
            found.append(
                Effect(key, math.exp(np.ptp(curve)), bool(fdtrc(freedom, spare, ratio) < _CHANCE / len(terms)))
            )
    return sorted(found, key=lambda effect: (not effect.is_clear, -effect.factor))


def _terms(values: Sequence[str]) -> Array:
    """A few values get a level each. Many numbers get a parabola, over their logarithms if they span a wide range."""
    distinct = list(dict.fromkeys(values))
    try:
        numbers = np.array(values, dtype=float) if len(distinct) > 3 else None
    except ValueError:
        numbers = None
    if numbers is None or not np.isfinite(numbers).all():
        return np.array([[value == level for level in distinct[1:]] for value in values], dtype=float)
    if numbers.min() > 0 and numbers.max() > 4 * numbers.min():
        numbers = np.log(numbers)
    centred = (numbers - numbers.mean()) / numbers.std()
    return np.column_stack([centred, centred**2])


def _fit(terms: Sequence[Array], target: Array) -> tuple[Array, float, int]:
    """The weights, the sum of the squared errors, and the number of independent terms."""
    matrix = np.column_stack([*terms, np.ones(len(target))])
    weights, _, rank, _ = np.linalg.lstsq(matrix, target)
    return weights, float(((matrix @ weights - target) ** 2).sum()), int(rank)
