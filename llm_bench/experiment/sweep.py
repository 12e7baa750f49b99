"""From a config name and overrides to the launches of an experiment, in the order in which they run."""

from __future__ import annotations

import itertools
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from shutil import which
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from llm_bench.config import hydra_keys
from llm_bench.config.choices import GROUPS, Mix
from llm_bench.config.hydra_api import Composer, Configs, found_config, plain_errors, resolved_keys, written_keys
from llm_bench.config.limits import check_launches
from llm_bench.config.options import flatten
from llm_bench.config.overrides import is_for_hydra, key_of, masked_override, spelled
from llm_bench.config.secret_names import is_secret
from llm_bench.config.secrets import ENVIRONMENT, MASK, Redactor
from llm_bench.errors import UsageError
from llm_bench.experiment.progress import announce_left_out, announce_size
from llm_bench.host.machine import device_of_build
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec

LOOK_ALIKE = "its values are kept out of the results, so the cases would look alike"


class Planned(NamedTuple):
    launch: LaunchSpec
    overrides: list[str]  # from which a cluster's worker composes its config


class Cases:
    """Makes the launch that one value for each overridden key gives. A sweep and a search both get theirs here.

    `axes` has, for each overridden key, an override for each of its values, or for some examples of them.
    """

    def __init__(self, composer: Composer, axes: Mapping[str, list[str]], multirun: bool) -> None:
        self.composer, self.axes = composer, axes
        self.swept = [key for key, lines in axes.items() if len(lines) > 1]
        for key in self.swept:
            if is_secret(key, "any value"):
                raise UsageError(f"{key} cannot be swept: {LOOK_ALIKE}")
        self._configs = Configs(composer, axes)
        self._uses_hydra: dict[int, bool] = {}  # by the id of each config, which `_configs` keeps alive
        self._count = 0
        firsts = {key: lines[0] for key, lines in axes.items()}
        first = self._configs.of(list(firsts.values()))
        self._folder: str | None = None  # Hydra's, if it stands in for output_dir
        with composer.current(first):
            hydra_keys.describe_job(first, composer.overrides, 0)
            self.variables = hydra_keys.variables(first)
            own_keys = written_keys(first)
            output_dir = own_keys.get("output_dir")
            if output_dir is None or "${hydra:runtime.output_dir}" in str(output_dir):
                self._folder = hydra_keys.experiment_folder(
                    first, multirun or composer.is_multirun, own_keys, self.swept
                )
        self.mix = Mix()
        self.left_out: dict[str, dict[str, None]] = {}  # for a choice such as backend=vllm, the others' keys
        for group in (group.name for group in GROUPS if group.name in self.swept):
            configs = (self.keys(list((firsts | {group: line}).values())) for line in axes[group])
            self.mix = Mix(self.mix.keys | Mix.of(group, configs).keys)

    def plan(self, chosen: Sequence[str], repeat: str = "") -> Planned:
        """`chosen` has one override for each axis, in order, or none for any that is swept."""
        config, keys = self._keys(list(chosen), repeat, self._count)
        self._count += 1
        for group, key in self.mix.foreign(keys):
            self.left_out.setdefault(f"{group}={keys[group].get('name')}", {})[f"{group}.{key}"] = None
        if hydra_keys.variables(config) != self.variables:
            raise UsageError("hydra.job.env_set must be the same for every launch: it is no part of a case's id")
        with hydra_keys.environment_with(self.variables):
            launch = LaunchSpec.of(self.mix.own_part(keys), self.swept, self.composer.import_paths)
        own = [line for line in (*chosen, repeat) if line and not is_for_hydra(line)]  # a launcher adds Hydra's itself
        if self.composer.launcher and self._mentions_hydra(config, chosen):  # a worker would number its job anew
            flat = flatten(keys)
            written = written_keys(config)
            flat |= keys.get(ENVIRONMENT, {}).get("named", {})  # the launcher stores these overrides
            own += [f"++{key}={spelled(flat[key])}" for key in flat if hydra_keys.is_mentioned(str(written.get(key)))]
        return Planned(launch, own)

    def keys(self, chosen: Sequence[str]) -> dict[str, Any]:
        """The config that `plan` would validate."""
        return self._keys(list(chosen), "", 0)[1]

    def _keys(self, chosen: list[str], repeat: str, number: int) -> tuple[DictConfig, dict[str, Any]]:
        config = self._configs.of(chosen)
        if repeat:
            self.composer.set_value(config, repeat)
        with self.composer.current(config), hydra_keys.environment_with(self.variables):
            if self._mentions_hydra(config, chosen):
                hydra_keys.describe_job(config, [*chosen, repeat], number)
                config.hydra.runtime.output_dir = os.path.abspath(self._folder or config.get("output_dir") or ".")
            keys = resolved_keys(config)
        return config, keys | {"output_dir": keys.get("output_dir") or self._folder}

    def _mentions_hydra(self, config: DictConfig, chosen: Sequence[str]) -> bool:
        if id(config) not in self._uses_hydra:
            self._uses_hydra[id(config)] = hydra_keys.is_mentioned(str(written_keys(config)))
        return self._uses_hydra[id(config)] or any(map(hydra_keys.is_mentioned, chosen))


@dataclass(frozen=True)
class Sweep:
    name: str
    launches: list[LaunchSpec]
    overrides: dict[str, list[str]]  # for each run id, what a cluster's worker composes its config from
    cases: Cases
    batch_size: int | None  # the most launches that a cluster runs at once

    @classmethod
    def of(cls, cases: Cases, planned: Sequence[Planned]) -> Sweep:
        overrides = {launch.run_id: lines for launch, lines in planned}
        name = Path(cases.composer.config_name).stem
        return cls(name, [each.launch for each in planned], overrides, cases, cases.composer.batch_size)

    @property
    def composer(self) -> Composer:
        return self.cases.composer

    def run_by(self, arguments: Sequence[str]) -> Sweep:
        """The same, with each launch knowing the command that has these arguments."""
        return replace(self, launches=with_command(self.launches, arguments))


def open_config(config_name: str, config_dir: str | Path | None, overrides: Sequence[str]) -> Composer:
    OmegaConf.register_new_resolver("cpu_or_gpu", _cpu_or_gpu, replace=True)
    OmegaConf.register_new_resolver("eager_by_default", _eager_by_default, replace=True)
    versions_in.cache_clear()  # a notebook may have changed its packages since its last experiment
    with plain_errors(overrides):
        return Composer(found_config(config_name, config_dir), config_dir, overrides)


def compose(
    config_name: str,
    config_dir: str | Path | None,
    overrides: Sequence[str],
    multirun: bool,
    announce: bool = False,
) -> Sweep:
    """With `announce`, a large sweep says its size before it is composed."""
    composer = open_config(config_name, config_dir, overrides)
    with plain_errors(overrides):
        sweep = _expand(composer, multirun, announce)
    flags = ["-m"] if multirun and len(sweep.launches) > 1 else []
    return sweep.run_by([*flags, *config_flags(config_name, config_dir), *overrides])


def _refuse_lookalike(earlier: LaunchSpec, launch: LaunchSpec) -> None:
    """Two launches with one id are two spellings of one case, unless they differ in a secret."""
    if earlier.public == launch.public and earlier.config != launch.config:
        ours, theirs = flatten(launch.config), flatten(earlier.config)
        key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        raise UsageError(f"two cases differ only in a secret in {key}: {LOOK_ALIKE}")


def _expand(composer: Composer, multirun: bool, announce: bool) -> Sweep:
    axes = composer.axes(multirun)
    repeats = axes.pop("repeat", [""])  # with no override, the config's own value stands
    case_count = math.prod(map(len, axes.values()))
    check_launches(case_count * len(repeats), "the sweep")
    cases = Cases(composer, axes, multirun)
    if announce and not cases.mix.keys:
        announce_size(case_count * len(repeats), case_count)
    planned: dict[str, Planned] = {}  # by run id, so that two spellings of one case run once
    for repeat in repeats:  # the outer loop, so that drift hits every case alike
        for chosen in itertools.product(*axes.values()):
            new = cases.plan(chosen, repeat)
            _refuse_lookalike(planned.setdefault(new.launch.run_id, new).launch, new.launch)
    sweep = Sweep.of(cases, list(planned.values()))
    if announce and cases.mix.keys:  # only now is it known how many cases are left
        announce_size(len(planned), len(planned) // len(repeats))
        announce_left_out(cases.left_out)
    # A name with the time in it may change while the launches are composed. The first launch's is used.
    output_dir = str(written_keys(composer.master).get("output_dir"))
    has_time = any(part in output_dir for part in ("${now:", "${hydra:run.dir}", "${hydra:sweep.dir}"))
    if len({launch.output_dir for launch in sweep.launches}) > 1 and not has_time:
        raise UsageError("output_dir must be the same for every launch: a sweep is one experiment")
    for key in ("interleave", "resume", "percentiles"):
        if len({str(launch.config[key]) for launch in sweep.launches}) > 1:
            raise UsageError(f"{key} cannot be swept or differ between cases: it says how the whole experiment runs")
    return sweep


def config_flags(config_name: str, config_dir: str | Path | None) -> list[str]:
    flags = [] if config_dir is None else ["--config-dir", str(config_dir)]
    return flags if config_name == "default" else [*flags, "--config-name", config_name]


def with_command(launches: Sequence[LaunchSpec], arguments: Sequence[str]) -> list[LaunchSpec]:
    """Each launch stores the command that runs its experiment again, without its secrets.

    `output_dir` is left out, since with it the command would skip everything as complete.
    """
    masked = (flatten(launch.public) for launch in launches if launch.public != launch.config)
    masked_keys = {key for flat in masked for key, value in flat.items() if MASK in str(value)}
    redactor = Redactor(launches[0].config)
    words = [redactor.text(masked_override(word, masked_keys)) for word in arguments if key_of(word) != "output_dir"]
    command = shlex.join(["llm-bench", *words])
    return [replace(launch, command=command) for launch in launches]


def _device(config: DictConfig) -> str | None:
    """vLLM's build decides, and not the GPUs here: a cluster's login node has none. None if there is no vLLM."""
    if step_model := OmegaConf.select(config, "backend.step_model", default=None):
        from llm_bench.backends.vllm.calibrated import measured_device

        return measured_device(Path(str(step_model)).expanduser())
    device = OmegaConf.select(config, "backend.device", default="auto")
    if device != "auto":
        return str(device)
    python = OmegaConf.select(config, "backend.python", default=None)
    if python and not which(Path(str(python)).expanduser()):
        return None  # validation names the cause
    try:
        version = versions_in(python or None).get("vllm")
    except UsageError:  # it is raised again before any launch, without OmegaConf's words around it
        return None
    return version and device_of_build(version)


def _cpu_or_gpu(on_cpu: Any, on_gpu: Any, *, _root_: DictConfig) -> Any:
    """`${cpu_or_gpu:A,B}`, with which a config chooses a value by the device that vLLM will run on."""
    return on_gpu if _device(_root_) == "cuda" else on_cpu


def _eager_by_default(*, _parent_: DictConfig, _root_: DictConfig) -> bool | None:
    """On a CPU, compiling adds minutes to a start. Eager mode would silently undo a user's settings of the compiler."""
    asks_to_compile = any(_parent_.get(key) is not None for key in ("compilation_config", "optimization_level"))
    is_forecast = OmegaConf.select(_root_, "backend.step_model", default=None)
    return True if not (asks_to_compile or is_forecast) and _device(_root_) == "cpu" else None
