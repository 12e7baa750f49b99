"""`llm-bench tune`: searches a space of settings, and then measures the winner afresh against the starting ones."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from llm_bench.analysis.results.results import read, read_launch
from llm_bench.config.hydra_keys import environment_with
from llm_bench.config.identity import digest
from llm_bench.config.overrides import has_written_secret
from llm_bench.config.secrets import ENVIRONMENT, Redactor
from llm_bench.errors import UsageError
from llm_bench.experiment import folder as folders
from llm_bench.experiment.cluster import run_on_cluster
from llm_bench.experiment.folder import Changes
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.experiment.runner import report_interrupted, say_what_is_older
from llm_bench.experiment.scheduler import Scheduler
from llm_bench.experiment.sweep import Planned, Sweep
from llm_bench.launch.spawn import WarmSpawner
from llm_bench.records.words import counted
from llm_bench.reporting.files import rebuild
from llm_bench.store.layout import BEST, OF_A_SEARCH, is_tuning, stored_run_ids
from llm_bench.store.run_record import RunStatus
from llm_bench.workflows.tune import report, search
from llm_bench.workflows.tune.answer import figure_text
from llm_bench.workflows.tune.confirmation import Confirmer
from llm_bench.workflows.tune.plan import TunePlan
from llm_bench.workflows.tune.result import Tuning, read_tuning
from llm_bench.workflows.tune.scores import Score, Status, best_of, held_to_one_work, score_of
from llm_bench.workflows.tune.state import SettingAttempt, TuningRecord

_MOST_WITHOUT_A_LAUNCH = 100  # settings in a row that are invalid, or the same case as an earlier one
# So many launches that all lack a figure for one reason show a fault of the config, and not of their settings.
_ALIKE_WITH_THE_START, _ALIKE_WITHOUT_IT = 3, 6


def run_tune(plan: TunePlan, quiet: bool = False) -> Tuning:
    if not plan.is_forecast:
        search.require_optuna()
    began = time.time()
    with environment_with(plan.cases.variables):
        folder = _choose_folder(plan)
        stored = _record_to_resume(folder, plan)
        searcher = _Searcher(plan, folder, stored or _new_record(plan))
        launches = [each.launch for each in searcher.planned.values()]
        changes = Changes(launches, on_cluster=plan.composer.launcher is not None)
        if stored and folders.outdated(folder, changes):  # its choices rest on launches that no longer count
            stored, searcher = None, _Searcher(plan, folder, _new_record(plan))
            launches = [plan.start.launch]
        with folders.claim(folder, launches, changes, afresh=stored is None):
            progress = ProgressDisplay(searcher.launches_left(), quiet)
            for key, why in plan.left_out.items():
                progress.say(f"{key} is not searched, since {why}.")
            try:
                with contextlib.closing(WarmSpawner()) as spawner:
                    searcher.run(progress, spawner)
            except KeyboardInterrupt:
                report_interrupted(folder, progress, lambda: report.summary(_written(folder)))
                progress.say("The same command resumes the search, unless it has resume=false.")
                raise
            Confirmer(plan, folder, searcher.record, searcher.scores_of_others, progress).run()
            tuning = _written(folder)
    fresh = tuning.confirmation.results.records if tuning.confirmation else {}
    say_what_is_older([*tuning.search.records.values(), *fresh.values()], began)
    return tuning


def _written(folder: Path) -> Tuning:
    return read_tuning(rebuild(folder, report.write))


def _choose_folder(plan: TunePlan) -> Path:
    start = plan.start.launch
    name = f"{Path(plan.composer.config_name).stem}-tune-{digest(msgspec.to_builtins(plan.question), 6)}"

    def is_finished(folder: Path) -> bool:
        return is_tuning(folder) and bool(stored_run_ids(folder)) and read_tuning(read(folder)).chosen is not None

    return folders.choose(name, [start], Changes([start], plan.composer.launcher is not None), is_finished)


def _record_to_resume(folder: Path, plan: TunePlan) -> TuningRecord | None:
    """A search that has measured nothing, as for a mistyped model, starts again."""
    taken = [name for name in OF_A_SEARCH if (folder / name).exists()]
    if taken and not is_tuning(folder):
        raise UsageError(f"output_dir {folder} already holds {taken[0]}, of no known search. Choose another.")
    if not (plan.start.launch.resume and stored_run_ids(folder)):
        return None
    if is_tuning(folder):
        stored = read_tuning(read(folder))
        if not any(entry.score.is_measured for entry in stored.entries):
            return None
        if stored.record.question == plan.question:
            return stored.record
    what = "a search with another config, space, goal or seed" if is_tuning(folder) else "an experiment, and no search"
    raise UsageError(f"output_dir {folder} holds {what}. Nothing was changed. Set another output_dir.")


def _new_record(plan: TunePlan) -> TuningRecord:
    start = plan.start.launch
    for key, dimension in plan.space.items():  # tuning.json stores the values as they are written
        if any(has_written_secret(key, value) for value in getattr(dimension, "values", ())):
            raise UsageError(f"a value of {key} holds a secret. Put it in a variable, and write ${{oc.env:NAME}}.")
    named = start.config.get(ENVIRONMENT, {}).get("named", {})
    variables = {name: named.get(f"hydra.job.env_set.{name}", value) for name, value in plan.cases.variables.items()}
    return TuningRecord(
        question=plan.question,
        start_setting=dict(plan.start_setting),
        import_paths=list(dict.fromkeys(start.import_paths)),
        variables=Redactor(start.config).variables(variables),
    )


class _Searcher:
    def __init__(self, plan: TunePlan, folder: Path, record: TuningRecord) -> None:
        self._plan, self.folder, self.record = plan, folder, record
        self.planned = {plan.start.launch.run_id: plan.start}  # by run id, in order
        for attempt in record.attempts:
            if attempt.run_id and attempt.run_id not in self.planned:
                self.planned[attempt.run_id] = self._as_before(attempt)
        self._own_scores: dict[str, Score] = {}  # of the launches that have ended
        self._scores: dict[str, Score] = {}  # the same, held to one work

    def _as_before(self, attempt: SettingAttempt) -> Planned:
        planned = self._plan.plan(attempt.setting)
        if planned.launch.run_id != attempt.run_id:
            raise UsageError(
                f"a config or file of {attempt.run_id} has changed since the search began. Set another output_dir."
            )
        return planned

    def launches_left(self) -> int:
        self._read_scores()
        return max(self._plan.launches, len(self.planned)) - len(self._scores)

    @property
    def scores_of_others(self) -> list[Score]:
        return [score for run_id, score in self._scores.items() if run_id != self.record.question.start]

    def _read_scores(self, ended: Sequence[str] = ()) -> None:
        """One of those that have `ended` and cannot be read must not be launched for ever."""
        own = self._own_scores
        for run_id in self.planned:
            if run_id not in own:
                launch = read_launch(self.folder, run_id)
                score = score_of(run_id, [launch], self._plan.goal, own.get(self.record.question.start))
                if score.status != Status.UNFINISHED or run_id in ended:
                    own[run_id] = score
        in_order = [own[run_id] for run_id in self.planned if run_id in own]
        self._scores = {score.run_id: score for score in held_to_one_work(in_order)}

    def run(self, progress: ProgressDisplay, spawner: WarmSpawner) -> None:
        if self._scores:
            progress.say(f"Keeping {counted(len(self._scores), 'launch')} of this search in {self.folder}.")
        while batch := self._next_batch():
            folders.move_aside(self.folder, BEST)  # of a shorter search
            self.record.is_searched, self.record.confirming, self.record.candidates = False, [], []
            self.record.write(self.folder)
            folders.plan_only(self.folder, [each.launch for each in self.planned.values()])
            self._launch(batch, progress, spawner)
            self._read_scores(ended=[launch.run_id for launch, _ in batch])
            if self._plan.is_forecast:
                best = best_of(list(self._scores.values()))
                standing = f", the best with {figure_text(best)}" if best else ""
                progress.say(f"{len(self._scores)} of {self._plan.launches} settings are forecast{standing}.")
            for launch, _ in () if self._plan.is_forecast else batch:
                self._tell(self._scores[launch.run_id], launch.label, progress)
            self._stop_if_the_config_is_at_fault()
        self.record.is_searched = True
        self.record.write(self.folder)

    def _next_batch(self) -> list[Planned]:
        batch = [each for run_id, each in self.planned.items() if run_id not in self._scores][: self._plan.at_once]
        while len(batch) < self._plan.at_once and len(self.planned) < self._plan.launches:
            new = self._propose()
            self.record.is_exhausted = new is None
            if new is None:
                break
            batch.append(new)
        return batch

    def _propose(self) -> Planned | None:
        for _ in range(_MOST_WITHOUT_A_LAUNCH):
            cheap = self._plan.launches if self._plan.is_forecast else 0
            setting = search.next_setting(self._plan.space, self._history(), self._plan.options.seed, cheap)
            if setting is None:
                break
            try:
                planned = self._plan.plan(setting)
            except UsageError as error:
                self.record.attempts.append(SettingAttempt(dict(setting), refusal=str(error)))
                continue
            self.record.attempts.append(SettingAttempt(dict(setting), planned.launch.run_id))
            if self.planned.setdefault(planned.launch.run_id, planned) is planned:
                return planned
        return None

    def _history(self) -> list[search.Tried]:
        history = []
        for attempt in self.record.attempts:
            score = self._scores.get(attempt.run_id)
            if score and score.is_measured:
                history.append(search.Tried(attempt.setting, score.merit, score.excess))
            else:
                history.append(search.Tried(attempt.setting, is_pending=not (score or attempt.refusal)))
        return history

    def _launch(self, batch: list[Planned], progress: ProgressDisplay, spawner: WarmSpawner) -> None:
        launches = [each.launch for each in batch]
        if self._plan.is_forecast:
            Scheduler(self.folder, progress).run_forecasts(launches, spawner)
        elif self._plan.composer.launcher is None:
            Scheduler(self.folder, progress).run_repeat(launches)
        else:
            sweep = replace(Sweep.of(self._plan.cases, batch), batch_size=None)
            run_on_cluster(sweep, launches, self.folder.absolute(), progress)

    def _tell(self, score: Score, label: str, progress: ProgressDisplay) -> None:
        on_cluster = self._plan.composer.launcher is not None
        who = f"{label}: " if on_cluster else ""
        if score.is_measured:
            best = best_of(list(self._scores.values()))
            standing = score.why or ("the best so far" if best is score else "")
            progress.say(f"  {who}{', '.join(filter(None, [figure_text(score), standing]))}")
        # Otherwise the launch's own line has said why.
        elif on_cluster or (score.record and score.record.status == RunStatus.OK):
            progress.say(f"  {who}{score.status}: {score.why}")

    def _stop_if_the_config_is_at_fault(self) -> None:
        start, *others = self._scores.values()
        for scores, enough in (([start, *others], _ALIKE_WITH_THE_START), (others, _ALIKE_WITHOUT_IT)):
            reasons = {(score.status, score.cause) for score in scores}
            if len(scores) >= enough and len(reasons) == 1 and scores[0].status in (Status.REFUSED, Status.UNKNOWN):
                _written(self.folder)
                raise UsageError(f"the search stopped, since every setting has the same fault: {scores[0].why}")
