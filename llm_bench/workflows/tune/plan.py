"""From the command line of `llm-bench tune` to its space, its starting settings and the launch of any setting."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from llm_bench.analysis.metrics import catalog
from llm_bench.config.choices import SCENARIO
from llm_bench.config.hydra_api import plain_errors
from llm_bench.config.limits import check_launches
from llm_bench.config.options import flatten
from llm_bench.config.overrides import spelled, value_of
from llm_bench.config.schema import refuse_unknown_stat
from llm_bench.config.space import Dimension, Setting, Space
from llm_bench.errors import UsageError
from llm_bench.experiment.sweep import Cases, Planned, config_flags, open_config, with_command
from llm_bench.host import machine
from llm_bench.launch.spawn import versions_in
from llm_bench.records import Metric, Selector
from llm_bench.workflows.tune.result import why_idle
from llm_bench.workflows.tune.state import Goal, Limit, Question

_REPEATS, _REPEATS_AFTER_FORECASTS, _MOST_REPEATS = 4, 3, 1000
_LAUNCHES, _FORECASTS, _FORECASTS_AT_ONCE = 30, 200, 10
_AT_ONCE_ON_A_CLUSTER = 4
_CHOOSE_THE_DEVICE = ("backend", "backend.device", "backend.python", "backend.engine_args.kv_cache_memory_bytes")
_COMPANIONS = 40  # settings in which a value is tried, before it is refused as invalid in all


@dataclass(frozen=True)
class Options:
    """The flags of `tune`."""

    maximize: str | None
    minimize: str | None
    limits: Sequence[str]
    launches: int | None
    parallel: int | None
    seed: int

    def __post_init__(self) -> None:
        if bool(self.maximize) == bool(self.minimize):
            raise UsageError("tune needs either --maximize METRIC or --minimize METRIC")
        if self.launches is not None and self.launches < 2:
            raise UsageError("--launches must be at least 2: the first measures the starting settings")
        if self.seed < 0 or (self.parallel is not None and self.parallel < 1):
            raise UsageError("--parallel must be at least 1, and --seed at least 0")
        check_launches(self.launches or 0, "--launches")

    @property
    def goal(self) -> Goal:
        sought = Selector.parse(self.maximize or self.minimize or "")
        return Goal(sought, bool(self.maximize), tuple(sorted(map(Limit.parse, self.limits), key=str)))

    @property
    def flags(self) -> list[str]:
        flags = ["--maximize", self.maximize] if self.maximize else ["--minimize", str(self.minimize)]
        flags += [word for limit in self.limits for word in ("--limit", limit)]
        flags += ["--launches", str(self.launches)] if self.launches else []
        flags += ["--parallel", str(self.parallel)] if self.parallel else []
        return [*flags, "--seed", str(self.seed)] if self.seed else flags


class TunePlan:
    def __init__(
        self, config_name: str, config_dir: str | Path | None, overrides: Sequence[str], options: Options
    ) -> None:
        self.options, self.goal, self._overrides = options, options.goal, overrides
        self._command = ["tune", *options.flags, *config_flags(config_name, config_dir), *overrides]
        self.composer = open_config(config_name, config_dir, overrides)
        with plain_errors(overrides):
            dimensions = self.composer.dimensions()
        repeats = _repeats(dimensions.pop("repeat")[1]) if "repeat" in dimensions else None
        self.space: Space = {key: dimension for key, (_, dimension) in dimensions.items() if dimension.size > 1}
        self._starts = {key: start for key, (start, _) in dimensions.items()}
        self._axes = {
            key: [start + value for value in dict.fromkeys(each.examples)] for key, (start, each) in dimensions.items()
        }
        self._check_space()
        self._fixed = {"interleave": "false"}  # each setting runs alone
        self.cases = self.cases_with(self._fixed)
        self._check_values()
        example = self.plan(self._valid_setting_with({}, random.Random(0))).launch
        self.is_forecast = bool(example.config["backend"].get("step_model"))
        self._fixed |= {"backend.clock": "virtual"} if self.is_forecast else {}
        self.launches = options.launches or (_FORECASTS if self.is_forecast else _LAUNCHES)
        self.repeats = repeats or (_REPEATS_AFTER_FORECASTS if self.is_forecast else _REPEATS)
        self.left_out = self._leave_out_idle_keys()  # each with the reason
        self.start_setting = self._runnable_start()
        self.start = self.plan(self.start_setting)
        self._real_keys = self.start.launch.backend_options.real_keys(self.start.launch.config["backend"])
        self._check_goal()

    @property
    def at_once(self) -> int:
        if self.is_forecast:
            return _FORECASTS_AT_ONCE
        if self.composer.launcher is None:
            return 1
        return self.options.parallel or self.composer.batch_size or _AT_ONCE_ON_A_CLUSTER

    @cached_property
    def question(self) -> Question:
        space = {key: msgspec.json.decode(msgspec.json.encode(dimension)) for key, dimension in self.space.items()}
        return Question(self.goal, space, self.start.launch.run_id, self.options.seed)

    def cases_with(self, fixed: Mapping[str, str]) -> Cases:
        with plain_errors(self._overrides):
            return Cases(self.composer, self._axes | {key: [f"++{key}={value}"] for key, value in fixed.items()}, True)

    def real_cases(self, fixed: Mapping[str, str]) -> Cases:
        """After a search of forecasts, they are of the engine that was calibrated."""
        real = {f"backend.{key}": spelled(value) for key, value in self._real_keys.items()}
        return self.cases_with({key: value for key, value in real.items() if key not in self.space} | dict(fixed))

    def why_no_real_engine(self) -> str:
        keys = self.plan(self.start_setting, self.real_cases({})).launch.config["backend"]
        if keys["device"] == "simulated" and "device" not in self._real_keys:
            return "a table names no engine to measure, and backend.device is simulated"
        if keys["device"] == "cuda" and self.composer.launcher is None and not machine.visible_gpus():
            return "this machine has no GPU"
        return ""

    def plan(self, setting: Setting, cases: Cases | None = None, repeat: int = 0) -> Planned:
        """With no `setting`, the config's own values stand. Raises UsageError for one that is invalid."""
        cases = cases or self.cases
        chosen = [
            self._starts[key] + setting[key] if key in self.space else lines[0]
            for key, lines in cases.axes.items()
            if key in setting or key not in self.space
        ]
        with plain_errors(self._overrides):
            launch, overrides = cases.plan(chosen, f"++repeat={repeat}")
        return Planned(with_command([launch], self._command)[0], overrides)

    def _check_space(self) -> None:
        if not self.space:
            raise UsageError(
                "tune needs a key with several values, as in 'backend.engine_args.max_num_seqs=range(8,513)', "
                "or space=vllm_scheduler"
            )
        if key := next(
            (
                key
                for key in ("output_dir", "interleave", "resume", "backend.step_model", "backend.clock")
                if key in self.space
            ),
            None,
        ):
            raise UsageError(f"{key} cannot be searched: it says how the whole search runs")
        if self.composer.launcher is None and (self.options.parallel or 1) > 1:
            raise UsageError(
                "--parallel needs a cluster, since launches on one device would slow each other down. "
                "Add hydra/launcher=ray or hydra/launcher=submitit_slurm."
            )

    def _leave_out_idle_keys(self) -> dict[str, str]:
        """Those that do nothing on the device, whichever values the keys that choose the device take."""
        chance = random.Random(0)
        choices = [
            {key: value} for key in _CHOOSE_THE_DEVICE if key in self.space for value in self.space[key].examples
        ]
        configs = [self.plan(self._valid_setting_with(fixed, chance)).launch.config for fixed in choices or [{}]]
        idle = {}
        for key in self.space:
            reasons = [why_idle(key, each, versions_in(each["backend"].get("python")), {}) for each in configs]
            if all(reasons):
                idle[key] = reasons[0]
        if len(idle) == len(self.space):
            listed = "; ".join(f"{key}, since {why}" for key, why in idle.items())
            raise UsageError(f"there is nothing to search. Left out: {listed}")
        self.space = {key: dimension for key, dimension in self.space.items() if key not in idle}
        self._axes = {key: lines for key, lines in self._axes.items() if key not in idle}
        self.cases = self.cases_with(self._fixed)
        return idle

    def _check_values(self) -> None:
        """A value may be invalid only beside some others, which the search learns. One that never works is a slip."""
        chance, valid = random.Random(0), set[tuple[str, str]]()
        for key, dimension in self.space.items():
            for value in dimension.examples:
                if (key, value) not in valid:
                    valid.update(self._valid_setting_with({key: value}, chance).items())

    def _valid_setting_with(self, fixed: Setting, chance: random.Random) -> Setting:
        for tries_left in reversed(range(_COMPANIONS)):
            setting = {key: chance.choice(each.examples) for key, each in self.space.items()} | dict(fixed)
            try:
                launch = self.plan(setting).launch
                break
            except UsageError:
                if not tries_left:
                    raise
        config, public = flatten(launch.config), flatten(launch.public)
        for key, value in setting.items():  # tuning.json stores the values as they are written
            is_masked = any(public[name] != config[name] for name in config if f"{name}.".startswith(f"{key}."))
            if is_masked and "." in key and "${oc.env:" not in value:
                raise UsageError(f"a value of {key} holds a secret. Put it in a variable, and write ${{oc.env:NAME}}.")
        return setting

    def _runnable_start(self) -> Setting:
        """The config's own values. If it cannot do without those of the space, each key gets its first."""
        try:
            self.plan({})
            return {}
        except UsageError:
            return {key: value_of(self._axes[key][0]) for key in self.space}

    def _check_goal(self) -> None:
        config = self.start.launch.config
        if not SCENARIO.with_target(config["scenario"]["_target_"]):  # a user's own may have any metric
            return
        for name, stat in self.goal.selectors:
            metric = catalog.find(name)
            if metric is None:
                raise UsageError(f"{name} is not a metric. docs/metric-reference.md lists them.")
            refuse_unknown_stat(metric, stat, config)
            if need := _what_it_needs(metric, config):
                raise UsageError(f"{name} needs {need}")
        for limit in self.goal.limits:
            if limit.unit not in ("", unit := catalog.BY_NAME[limit.selector.metric].unit):
                raise UsageError(f"{limit.selector.metric} is in {unit}, so write its limit as a plain number of those")


def _what_it_needs(metric: Metric, config: Mapping[str, Any]) -> str:
    """Of the config, if it lacks it."""
    meters, scenario = config["meters"], config["scenario"]
    if metric.name in catalog.ENERGY.names and not meters["energy"]:
        return "meters.energy=true"
    if metric.unit == "currency" and not meters["price_per_hour"]:
        is_by_energy = metric in (catalog.COST_PER_MILLION_TOKENS, catalog.JOB_COST)
        if not (is_by_energy and meters["energy"] and meters["price_per_kwh"] is not None):
            return "meters.price_per_hour" + ", or meters.price_per_kwh with meters.energy=true" * is_by_energy
    if metric.bounded_by and catalog.MAX_RATE.name not in SCENARIO.options_class(scenario).gated_metrics:
        return "scenario=capacity, with an SLO such as scenario.slo.ttft=0.5"
    if metric.bounded_by and (metric is catalog.MAX_SPEED) != (scenario.get("arrival") == "trace"):
        return "a trace at its own times" if metric is catalog.MAX_SPEED else "scenario.arrival=poisson with a trace"
    if metric in (catalog.GOODPUT, catalog.SLO_ATTAINMENT) and not any((scenario.get("slo") or {}).values()):
        return "scenario=serve, with an SLO such as scenario.slo.ttft=0.5"
    return ""


def _repeats(dimension: Dimension) -> int:
    if not 2 <= dimension.size <= _MOST_REPEATS:
        raise UsageError("for tune, repeat gives the number of fresh launches of each side, as in 'repeat=range(6)'")
    return int(dimension.size)
