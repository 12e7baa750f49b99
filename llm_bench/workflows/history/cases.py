"""Follows each case from experiment to experiment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.setup import changed_keys
from llm_bench.config.secrets import is_same
from llm_bench.workflows.history.experiments import Experiment


@dataclass(eq=False)
class Observation:
    """One case in one experiment."""

    experiment: Experiment
    case: Case

    @property
    def commit(self) -> str | None:
        """The tag of that name, or else the commit of a vLLM that ran from a checkout."""
        return self.case.record.keys.tags.get("commit") or self.case.record.versions.get("vllm_commit")

    @property
    def fault(self) -> str:
        """Why none of its figures can be trusted, or nothing."""
        return next((f"{row.check}: {row.detail}" for row in self.case.checks.values() if row.is_failure), "")


@dataclass(eq=False)
class CaseHistory:
    observations: list[Observation] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.observations[-1].case.label


def case_histories(experiments: Sequence[Experiment]) -> list[CaseHistory]:
    """A case continues the history that had its `case_id`, or else that of a like case which has not come again."""
    last_experiments = {
        case.record.case_id: place for place, experiment in enumerate(experiments) for case in experiment.cases
    }
    histories: list[CaseHistory] = []
    by_id: dict[str, list[CaseHistory]] = {}
    for place, experiment in enumerate(experiments):
        taken: dict[CaseHistory, Case] = {}
        for case in sorted(experiment.cases, key=lambda case: case.record.case_id not in by_id):
            same_id = [history for history in by_id.get(case.record.case_id, ()) if history not in taken]
            history = _with_same_id(case, experiment, same_id)
            if history is None:
                free = [history for history in histories if history not in taken]
                history = _predecessor(case, free, experiments[place : last_experiments[case.record.case_id] + 1])
            if history is None:
                histories.append(history := CaseHistory())
            taken[history] = case
            if history not in by_id.setdefault(case.record.case_id, []):
                by_id[case.record.case_id].append(history)
        for history, case in taken.items():
            history.observations.append(Observation(experiment, case))
    return histories


def _with_same_id(case: Case, experiment: Experiment, histories: Sequence[CaseHistory]) -> CaseHistory | None:
    """Cases that differ only in where they run share an id, and then their labels tell them apart.

    New labels, as of servers on other ports, are taken in order, but only while the number of such cases stays.
    """
    lasts = {history: history.observations[-1] for history in histories}
    present = _labels_of_id(experiment, case)
    for history, last in lasts.items():
        if is_same(last.case.record.label, case.record.label):
            return history
    for history, last in lasts.items():
        is_gone = not any(is_same(last.case.record.label, label) for label in present)
        if is_gone and len(_labels_of_id(last.experiment, last.case)) == len(present):
            return history
    return None


def _labels_of_id(experiment: Experiment, case: Case) -> list[str]:
    return [other.record.label for other in experiment.cases if other.record.case_id == case.record.case_id]


def _predecessor(
    case: Case, histories: Sequence[CaseHistory], own_experiments: Sequence[Experiment]
) -> CaseHistory | None:
    """The nearest whose case does not run in `own_experiments`, which reach from this case's first to its last.

    So of two jobs that take turns, neither continues the other. Nor does one value of a swept key continue another.
    """
    running = {other.record.case_id for experiment in own_experiments for other in experiment.cases}
    distances = {}
    for history in histories:
        last, new = history.observations[-1].case.record, case.record
        changed = changed_keys(last, new)
        if last.case_id not in running and {*last.swept, *new.swept}.isdisjoint(changed):
            distances[history] = not is_same(last.label, new.label), len(changed)
    return min(distances, key=lambda history: distances[history], default=None)
