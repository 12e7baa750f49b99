"""Runs a bisection: builds each value when it is first needed, gates it, and stores the result."""

from __future__ import annotations

from pathlib import Path

import msgspec

from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.analysis.metrics import catalog
from llm_bench.config.hydra_keys import environment_with
from llm_bench.errors import RunError, UsageError
from llm_bench.experiment import folder as folders
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.records import now
from llm_bench.reporting import phrases
from llm_bench.reporting.answers.causes import cause_sentence
from llm_bench.store import layout
from llm_bench.store.manifest import Criteria, are_repeats
from llm_bench.workflows.gate.answer import gate_answer
from llm_bench.workflows.gate.bisect.building import build
from llm_bench.workflows.gate.bisect.plan import BisectPlan
from llm_bench.workflows.gate.bisect.report import Bisection, write_bisection
from llm_bench.workflows.gate.bisect.search import Search, surest_loss
from llm_bench.workflows.gate.bisect.state import BisectRecord, Followed, GateResult, Purpose, read_bisect_record
from llm_bench.workflows.gate.comparison import Comparison, Line, LineTopic
from llm_bench.workflows.gate.run import run_gate

_GATES, _BUILDS = "gates", "builds"
_LARGEST = 1e9
_OUR_NAMES = (layout.BISECTION, layout.BISECTION_TABLE, "report.html", _GATES, _BUILDS)
_WITH_RATIOS = ((LineTopic.SPEED,), (LineTopic.SLO, LineTopic.TAILS))  # the steadier ones first


def run_bisection(plan: BisectPlan, quiet: bool = False) -> Bisection:
    folder, progress = plan.folder(), ProgressDisplay(None, quiet)
    with folders.locked(folder, before=_refuse_foreign_files):
        runner = _Runner(plan, folder, progress)
        if runner.record.is_finished:
            progress.say(f"Nothing was measured now. To replace the search in {folder}, set resume=false.")
        try:
            Search(len(plan.values), runner.gate).run()
        except KeyboardInterrupt:
            progress.say(f"The search so far is in {folder}. Without resume=false, the same command resumes it.")
            raise
        runner.record.is_finished = True
        return runner.store()


def _refuse_foreign_files(folder: Path) -> None:
    for name in () if (folder / layout.BISECTION).exists() else (*_OUR_NAMES, layout.MANIFEST):
        if (folder / name).exists():
            raise UsageError(f"output_dir {folder} already holds {name}, of no bisection. Choose another.")


class _Runner:
    def __init__(self, plan: BisectPlan, folder: Path, progress: ProgressDisplay) -> None:
        self._plan, self._progress, self._folder = plan, progress, folder
        self.record = self._open()
        self._asked = 0
        self.store()

    def _open(self) -> BisectRecord:
        plan, folder = self._plan, self._folder
        if not (plan.resume and (folder / layout.BISECTION).exists()):
            for name in reversed(_OUR_NAMES):
                folders.move_aside(folder, name)
        elif (stored := read_bisect_record(folder)).question == plan.question:
            return stored
        else:
            raise UsageError(
                f"output_dir {folder} holds a bisection with other values, keys or criteria. Nothing was changed. "
                "Set another output_dir, or resume=false."
            )
        return BisectRecord(question=plan.question, key=plan.key, values=plan.names)

    def store(self) -> Bisection:
        self.record.write(self._folder)
        return write_bisection(self._folder)

    def gate(self, purpose: Purpose, base: int, candidate: int, tolerance: float | None) -> GateResult:
        gates, names = self.record.gates, self._plan.names
        if self._asked == len(gates):
            self._progress.say(f"Gate {len(gates) + 1} ({purpose}): {names[candidate]} against {names[base]}")
            gates.append(self._usable_result(purpose, base, candidate, tolerance))
            for place, why in gates[-1].unusable.items():
                self._progress.say(f"  {names[place]} is skipped: {why}")
            if not gates[-1].unusable:
                self._progress.say(f"  verdict: {gates[-1].verdict}")
            self.store()
        self._asked += 1
        return gates[self._asked - 1]

    def _usable_result(self, purpose: Purpose, base: int, candidate: int, tolerance: float | None) -> GateResult:
        """A value that has run before is never skipped, since its failure says that something else has changed."""
        has_run = {place for each in self.record.gates if not each.unusable for place in (each.base, each.candidate)}
        for _ in range(2):
            result = self._measure(GateResult(purpose, base, candidate), tolerance)
            self.record.built = [place for place in self.record.built if place not in result.unusable]
            self.record.write(self._folder)
            if not (broken := has_run & result.unusable.keys()):
                break
        if broken or len(result.unusable) > 1:
            faults = (f"{self._plan.names[place]}: {why.rstrip('.')}." for place, why in result.unusable.items())
            what = "a value that ran before now fails" if broken else "neither end can be measured"
            raise RunError(f"{what}. {' '.join(faults)} Once that is mended, the same command resumes.")
        return result

    def _why_not_ready(self, place: int) -> str:
        plan = self._plan
        if plan.prepare and place not in self.record.built:
            log = self._folder / _BUILDS / f"{place + 1}.log"
            self._progress.say(f"  building {plan.names[place]} (log: {log})")
            with environment_with(plan.variables):
                if why := build(plan.prepare, plan.values[place], log, plan.redactor):
                    return why
            self.record.built.append(place)
            self.record.write(self._folder)
        return plan.why_unusable(place)

    def _measure(self, result: GateResult, tolerance: float | None) -> GateResult:
        sides = result.base, result.candidate
        result.unusable = {place: why for place in sides if (why := self._why_not_ready(place))}
        if result.unusable:
            return result
        followed = next((each.followed for each in self.record.gates if each.followed), None)
        criteria = self._plan.criteria
        if followed and tolerance:
            criteria = Criteria(tolerance, {}, (f"{followed.metric}:{followed.stat}",), criteria.across, followed.point)
        result.folder = f"{_GATES}/{len(self.record.gates) + 1}"
        gate = self._plan.gate(*sides, criteria, self._folder / result.folder)
        comparison = run_gate(gate, self._plan.budget_s, now(), self._progress.is_quiet)
        result.answer = gate_answer(comparison)
        results = comparison.experiments[0]
        for place, launch in zip(sides, gate.sweep.launches, strict=False):
            own = (row for row in results.check_rows if are_repeats(row.run_id, launch.run_id))
            if fault := next((row for row in own if row.is_failure), None):
                result.unusable[place] = fault.detail
        if result.unusable:
            return result
        if result.purpose == Purpose.ENDS:
            return _of_the_ends(result, comparison, criteria.tolerance)
        assert followed
        return _of_one_figure(result, comparison, followed)


def _of_the_ends(result: GateResult, comparison: Comparison, tolerance: float) -> GateResult:
    """Failed requests and changed outputs have no ratio, so each later gate judges those as this one has."""
    result.verdict = Verdict(comparison.verdict)
    lines = [line for line in comparison.lines if line.verdict == result.verdict != Verdict.PASS and line.key]
    chosen = next((line for line in lines if line.verdict == Verdict.REGRESSION and not line.has_interval), None)
    for topics in _WITH_RATIOS:
        own = [line for line in lines if line.topic in topics]
        surest = surest_loss([line.judgement for line in own], max([tolerance, *(line.tolerance for line in own)]))
        chosen = chosen or next((line for line in own if line.judgement is surest), None)
    if chosen is None:
        return result
    assert chosen.key and chosen.metric
    key, has_points = chosen.key, len({line.key.point for line in comparison.lines if line.key}) > 1
    name = f"{key.name} at {key.point.name}" if has_points and key.point else key.name
    followed = Followed(key.metric, key.stat, key.point.json, name, chosen.metric.better, chosen.tolerance)
    return msgspec.structs.replace(_with_ratio(result, chosen), differs=True, followed=followed)


def _of_one_figure(result: GateResult, comparison: Comparison, followed: Followed) -> GateResult:
    named = followed.metric, followed.stat, followed.point
    line = next(
        (each for each in comparison.lines if each.key and (*each.key[1:3], each.key.point.json) == named), None
    )
    if line is None and followed.metric == catalog.REQUESTS_FAILED.name:  # no request failed
        return msgspec.structs.replace(result, verdict=Verdict.PASS)
    if line:
        result = _with_ratio(msgspec.structs.replace(result, verdict=line.verdict), line)
    if result.purpose == Purpose.STEP and result.verdict == Verdict.INCONCLUSIVE and result.loss is None:
        why = line.reason if line else f"it has no {followed.name}"
        result.unusable = {result.candidate: f"it cannot be compared: {phrases.in_short(why)}"}
    return result


def _with_ratio(result: GateResult, line: Line) -> GateResult:
    """JSON has no infinity, which the ratio to a base of 0 is."""
    judgement = line.judgement
    if not (judgement.ratio and line.has_interval):
        return result
    loss, value, low, high = (
        min(each, _LARGEST) for each in (judgement.loss, judgement.ratio.value, *judgement.interval)
    )
    cause = cause_sentence(line.diagnosis)
    return msgspec.structs.replace(result, loss=loss, ratio=(value, low, high), method=line.method, cause=cause)
