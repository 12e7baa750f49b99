"""Makes the launch that one value for each overridden key gives. A sweep and a search both get theirs here."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from omegaconf import DictConfig

from llm_bench.config import hydra_keys
from llm_bench.config.choices import GROUPS
from llm_bench.config.hydra_api import Composer, Configs, resolved_keys, written_keys
from llm_bench.config.mixed import Mix
from llm_bench.config.options import flatten
from llm_bench.config.overrides import is_for_hydra, spelled
from llm_bench.config.secret_names import is_secret
from llm_bench.config.secrets import ENVIRONMENT
from llm_bench.errors import UsageError
from llm_bench.launch.spec import LaunchSpec

LOOK_ALIKE = "its values are kept out of the results, so the cases would look alike"


class Planned(NamedTuple):
    launch: LaunchSpec
    overrides: list[str]  # from which a cluster's worker composes its config


class Cases:
    """`axes` has, for each overridden key, an override for each of its values, or for some examples of them."""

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
            configs = (self._keys(list((firsts | {group: line}).values()), "", 0)[1] for line in axes[group])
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
