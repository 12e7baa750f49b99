"""`llm-bench gate`: measures a base and a candidate afresh, until it knows whether the candidate is slower."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llm_bench.analysis.comparison.difference import ConfidenceLevel
from llm_bench.analysis.comparison.ratio import Estimate
from llm_bench.analysis.comparison.verdict import Judgement
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.results import read
from llm_bench.config.choices import SCENARIO
from llm_bench.config.hydra_keys import environment_with
from llm_bench.config.options import each
from llm_bench.config.overrides import in_full, key_of, value_of
from llm_bench.config.schema import refuse_unknown_stat
from llm_bench.errors import UsageError
from llm_bench.experiment import folder as folders
from llm_bench.experiment.interleaving import Allowance, RoundTimer
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.experiment.runner import raise_if_all_refused, report_interrupted
from llm_bench.experiment.scheduler import Scheduler
from llm_bench.experiment.sweep import Sweep, compose, config_flags
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records import Point, Selector, now
from llm_bench.reporting.files import rebuild
from llm_bench.scenarios.loops import TIME_LIMIT_S
from llm_bench.store.manifest import Criteria, GateRecord
from llm_bench.workflows.gate.comparison import Comparison, Line, LineTopic, compare_within
from llm_bench.workflows.gate.loop import Budget, settle
from llm_bench.workflows.gate.report import comparison_of, write_gate

_BRACKETS_IN_A_TOLERANCE = 4
_POINTS_IN_A_BUDGET = 20  # five launches of two sides, whose leads take as long as their measured requests


class Gate(NamedTuple):
    key: str  # that the sides differ in
    sweep: Sweep
    criteria: Criteria
    launch_limit: int | None  # per side, if the user gave repeats


def compose_gate(
    sides: str,
    config_name: str,
    config_dir: str | Path | None,
    overrides: Sequence[str],
    criteria: Criteria,
    budget_s: float,
) -> Gate:
    """`sides` is KEY=BASE,CANDIDATE."""
    check_budget(budget_s)
    key, values = in_full(key_of(sides)), value_of(sides)
    if not key or not values:
        raise UsageError("gate needs KEY=BASE,CANDIDATE first, as in backend.python=old/bin/python,new/bin/python")
    given = {key_of(override) for override in overrides}
    if key in given or key in ("repeat", "output_dir"):
        raise UsageError(f"the sides of the gate cannot differ in {key}, or it is given twice")
    ours = {"interleave": "true", "resume": "false", "repeat": "0"}
    if not any(Selector.parse(text).metric in catalog.ENERGY.names | catalog.COST.names for text in criteria.metrics):
        ours["meters.energy"] = "false"  # its idle and repeated trials would take time from the rounds
    lines = [*overrides, f"{key}={values}", *(f"{name}={value}" for name, value in ours.items() if name not in given)]
    sweep = compose(config_name, config_dir, lines, multirun=True)
    # The ratio of two searches is only known to within both their brackets, which must leave room for a pass.
    searched = catalog.MAX_RATE, catalog.MAX_SPEED
    precision = min(criteria.tolerance_of(metric.name, "value") for metric in searched) / _BRACKETS_IN_A_TOLERANCE
    scenarios = [launch.config["scenario"] for launch in sweep.launches]
    is_coarse = all(each["name"] == "capacity" and each.get("precision", 0) > precision > 0 for each in scenarios)
    if is_coarse and "scenario.precision" not in {key, *given}:
        sweep = compose(config_name, config_dir, [*lines, f"scenario.precision={precision:g}"], multirun=True)
    if all(_sizes_itself(launch) for launch in sweep.launches):
        limit_s = min(TIME_LIMIT_S, budget_s / _POINTS_IN_A_BUDGET / _points(sweep.launches[0]))
        sweep = compose(config_name, config_dir, [*lines, f"scenario.time_limit_s={limit_s:.3g}"], multirun=True)
    _check(key, sweep, criteria)
    flags = [*config_flags(config_name, config_dir), *_criteria_flags(criteria)]
    sweep = sweep.run_by(["gate", f"{key}={values}", *flags, *overrides])
    repeats = {launch.repeat for launch in sweep.launches}
    if len(repeats) == 1 and (repeat := min(repeats)) > 1:
        raise UsageError(f"repeat={repeat} is one launch, which settles nothing. Write repeat='range({repeat})'.")
    return Gate(key, sweep, criteria, len(repeats) if "repeat" in given else None)


def _sizes_itself(launch: LaunchSpec) -> bool:
    keys = launch.config["scenario"]
    return keys["name"] == "serve" and not any(map(keys.get, ("num_requests", "duration_s", "time_limit_s")))


def _points(launch: LaunchSpec) -> int:
    keys = "scenario.rate", "scenario.concurrency", "workload.input_len", "workload.output_len"
    return math.prod(len(each(launch.config[group].get(name))) for group, name in (key.split(".") for key in keys))


def _criteria_flags(criteria: Criteria) -> list[str]:
    flags = ["--tolerance", f"{criteria.tolerance * 100:g}%"]
    for name, share in criteria.tolerances.items():
        flags += ["--tolerance", f"{name}={share * 100:g}%"]
    for name in criteria.metrics:
        flags += ["--metric", name]
    for name in criteria.across:
        flags += ["--across", name]
    return flags


def _check(key: str, sweep: Sweep, criteria: Criteria) -> None:
    first = sweep.launches[0]
    values = {str(launch.value_of(key)) for launch in sweep.launches}
    if len(values) > 2:
        raise UsageError(
            f"gate takes two values of {key}, and got {len(values)}. Gate each candidate by itself, or run a sweep "
            f"and then `llm-bench compare DIR --by {key}`."
        )
    if key not in first.swept or len(values) < 2:
        raise UsageError(
            f"gate needs two values of {key} that give different cases, as in {key}=BASE,CANDIDATE. "
            "To try vLLM against itself, use backend.engine_args.seed=0,1."
        )
    if sweep.composer.launcher:
        raise UsageError("gate runs on this machine. On a cluster, run a sweep and then `llm-bench compare`.")
    if unknown := set(criteria.across) - {"hardware", "model"}:
        raise UsageError(f"--across {min(unknown)}: a gate takes hardware or model, since it sweeps its own key")
    if first.resume:
        raise UsageError("gate always measures afresh, so it cannot take resume=true")
    check_metrics(first, criteria)


def check_budget(budget_s: float) -> None:
    if not 0 < budget_s < math.inf:
        raise UsageError(f"the budget must be a positive number of seconds, not {budget_s:g}")


def check_metrics(first: LaunchSpec, criteria: Criteria) -> None:
    if SCENARIO.with_target(first.config["scenario"]["_target_"]):  # a user's own may have any metric
        for text in (*criteria.metrics, *criteria.tolerances):
            name, stat = Selector.parse(text)
            if (metric := catalog.find(name)) is None:
                raise UsageError(f"{name} is not a metric. docs/metric-reference.md lists them.")
            refuse_unknown_stat(metric, stat, first.config)


class _Measured:
    """The real engines, as the subject of `settle`."""

    def __init__(self, gate: Gate, folder: Path, progress: ProgressDisplay) -> None:
        self._key, self._criteria, self._folder = gate.key, gate.criteria, folder
        first_repeat = gate.sweep.launches[0].repeat
        self._cases = [launch for launch in gate.sweep.launches if launch.repeat == first_repeat]
        self._repeats = itertools.count(first_repeat)
        self._scheduler = Scheduler(folder, progress)
        self._launched: list[LaunchSpec] = []
        self._lines: list[Line] = []

    def launch(self, allowance: Allowance) -> RoundTimer | None:
        repeat = next(self._repeats)
        specs = [case.repeated(repeat) for case in self._cases]
        self._launched += specs
        folders.plan_only(self._folder, self._launched)
        timer = self._scheduler.run_repeat(specs, allowance)
        self._results = read(self._folder)
        raise_if_all_refused(self._results, specs)
        return timer

    def judge(self, level: ConfidenceLevel) -> Sequence[Judgement]:
        self._lines = compare_within(self._results, self._key, self._criteria, level).lines
        return [line.judgement for line in self._lines]

    def estimates(self) -> Sequence[tuple[Point, Estimate]]:
        lines = (line for line in self._lines if line.topic == LineTopic.SPEED)
        return [(line.key.point, line.judgement.estimate) for line in lines if line.key and line.judgement.estimate]

    def record(self, level: ConfidenceLevel) -> None:
        folders.plan_only(self._folder, self._launched, GateRecord(self._key, self._criteria, *level))


def run_gate(gate: Gate, budget_s: float, began: float, quiet: bool = False, causes: bool = True) -> Comparison:
    """`began` is when the budget started to run."""
    budget = Budget(budget_s, gate.launch_limit)
    folder = folders.choose_new(f"{gate.sweep.name}-gate", gate.sweep.launches)
    progress = ProgressDisplay(None, quiet, causes)
    with environment_with(gate.sweep.cases.variables), folders.claim(folder, gate.sweep.launches):
        measured = _Measured(gate, folder, progress)
        try:
            level = settle(measured, budget, now, began)
        except KeyboardInterrupt:
            report_interrupted(folder, progress)
            raise
        measured.record(level)
        return comparison_of(rebuild(folder, write_gate))
