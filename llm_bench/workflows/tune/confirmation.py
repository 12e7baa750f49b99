"""Measures a search's winner afresh, in an experiment of its own, so that its lucky launch counts in no figure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.results import read_launch
from llm_bench.config.overrides import spelled
from llm_bench.experiment import folder as folders
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.experiment.runner import raise_if_all_refused, run_what_is_left
from llm_bench.experiment.sweep import Planned, Sweep
from llm_bench.records import Selector
from llm_bench.store.layout import CONFIRMATION, stored_run_ids
from llm_bench.workflows.tune.plan import TunePlan
from llm_bench.workflows.tune.result import read_confirmation
from llm_bench.workflows.tune.scores import Score, Status, best_of, score_of
from llm_bench.workflows.tune.state import TuningRecord

_MOST_CANDIDATES = 4
_ANOTHER_ENGINE = 2  # times its forecast, or half of it
_DID_NOT_HOLD = (Status.FAILED, Status.OVER_LIMIT)


class Confirmer:
    """`scores` are those of the search, without the start's."""

    def __init__(
        self, plan: TunePlan, folder: Path, record: TuningRecord, scores: Sequence[Score], progress: ProgressDisplay
    ) -> None:
        self._plan, self._folder, self._record, self._scores, self._progress = plan, folder, record, scores, progress
        self._cases = plan.real_cases({"output_dir": spelled(folder / CONFIRMATION), "resume": "true"})

    def run(self) -> None:
        if not (winner := best_of(self._scores)):
            return
        if self._plan.is_forecast:
            self._try_forecasts(winner)
        else:
            self._measure_all(self._pairs(winner))

    def _try_forecasts(self, best: Score) -> None:
        """From the best down. One that does not hold up costs one launch, and shows what margin the next needs."""
        record, by_id = self._record, {score.run_id: score for score in self._scores}
        record.candidates = record.candidates or [best.run_id]
        record.why_unconfirmed = self._plan.why_no_real_engine()
        while not record.why_unconfirmed:
            pairs = self._pairs(candidate := by_id[record.candidates[-1]])
            first = pairs[0][1].launch.run_id
            if not read_confirmation(self._folder, record):
                self._progress.say(f"Measuring the best forecast{' that is left' * (candidate is not best)}.")
                self._launch([pairs[0][1]])
            measured = score_of(first, [read_launch(self._folder / CONFIRMATION, first)], self._plan.goal, None)
            if _is_of_another_engine(measured, candidate):
                record.why_unconfirmed = "the engine here is over twice as fast or as slow as the calibrated one"
                break
            following = self._following(candidate, measured) if measured.status in _DID_NOT_HOLD else None
            if following is None:
                self._measure_all(pairs)
                break
            self._progress.say(f"  It did not hold up: {measured.why}")
            record.candidates.append(following.run_id)
        record.write(self._folder)

    def _following(self, forecast: Score, measured: Score) -> Score | None:
        shortfalls = [0.0] * len(forecast.excess)
        if measured.is_measured:
            shortfalls = [max(0.0, real - own) for real, own in zip(measured.excess, forecast.excess, strict=True)]
        left = [
            score
            for score in self._scores
            if score.status == Status.OK
            and score.run_id not in self._record.candidates
            and all(excess + short <= 0 for excess, short in zip(score.excess, shortfalls, strict=True))
        ]
        return best_of(left) if len(self._record.candidates) < _MOST_CANDIDATES else None

    def _pairs(self, winner: Score) -> list[tuple[Planned, Planned]]:
        """The start's launch and the winner's, for each repeat. They become the record's."""
        plan, record = self._plan, self._record
        setting = next(attempt.setting for attempt in record.attempts if attempt.run_id == winner.run_id)
        pairs = [
            (plan.plan(plan.start_setting, self._cases, repeat), plan.plan(setting, self._cases, repeat))
            for repeat in range(1, plan.repeats + 1)
        ]
        record.confirming = [(start.launch.run_id, won.launch.run_id) for start, won in pairs]
        if set(stored_run_ids(self._folder / CONFIRMATION)) - {run_id for pair in record.confirming for run_id in pair}:
            folders.move_aside(self._folder, CONFIRMATION)  # it is of an earlier winner
        record.write(self._folder)
        return pairs

    def _measure_all(self, pairs: Sequence[tuple[Planned, Planned]]) -> None:
        if read_confirmation(self._folder, self._record):  # all have ended, and one that failed is part of the answer
            return
        self._progress.say(
            f"Measuring the winner against the starting settings, on {len(pairs)} fresh launches of each."
        )
        # Each side goes first in every other repeat, so that neither gains from a drift.
        self._launch([each for place, pair in enumerate(pairs) for each in (pair[::-1] if place % 2 else pair)])

    def _launch(self, planned: Sequence[Planned]) -> None:
        sweep = replace(Sweep.of(self._cases, planned), batch_size=1)  # on a cluster too, none disturbs another
        raise_if_all_refused(run_what_is_left(sweep, self._progress.is_quiet), sweep.launches)


def _is_of_another_engine(measured: Score, forecast: Score) -> bool:
    """By the pace of its tokens, since a latency near saturation can be far off on the right engine too."""
    cells = [each.figure(Selector(catalog.TPOT.name)) if each.is_measured else None for each in (measured, forecast)]
    paces = [cell.value for cell in cells if cell and cell.value]
    return len(paces) == 2 and max(paces) > _ANOTHER_ENGINE * min(paces)
