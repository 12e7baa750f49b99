"""From a config name and overrides to the launches of an experiment, in the order in which they run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import OmegaConf

from llm_bench.config.hydra_api import Composer, Configs, plain_errors, resolved_keys
from llm_bench.config.limits import check_launches
from llm_bench.config.lookup import check_config_name
from llm_bench.config.options import flatten
from llm_bench.config.overrides import is_for_hydra
from llm_bench.config.secret_names import is_secret
from llm_bench.config.secrets import Redactor
from llm_bench.errors import UsageError
from llm_bench.experiment import by_device
from llm_bench.experiment.command_line import config_flags, with_command
from llm_bench.experiment.progress import announce_size
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec

_LOOK_ALIKE = "its values are kept out of the results, so the cases would look alike"


@dataclass(frozen=True)
class Sweep:
    name: str
    launches: list[LaunchSpec]
    overrides: dict[str, list[str]]  # for each run id, what a cluster's worker composes its config from
    composer: Composer

    def run_by(self, arguments: Sequence[str]) -> Sweep:
        """The same, with each launch knowing the command that has these arguments."""
        return replace(self, launches=with_command(self.launches, arguments))

    def config_yaml(self) -> str:
        """The first launch's config, without secrets."""
        return OmegaConf.to_yaml(self.launches[0].public)

    def hydra_yaml(self) -> str:
        return Redactor(self.launches[0].config).text(self.composer.hydra_yaml())


def compose(
    config_name: str,
    config_dir: str | Path | None,
    overrides: Sequence[str],
    multirun: bool,
    announce: bool = False,
) -> Sweep:
    """With `announce`, a large sweep says its size before it is composed."""
    check_config_name(config_name, config_dir)
    by_device.register()
    versions_in.cache_clear()  # a notebook may have changed its packages since its last experiment
    with plain_errors(overrides):
        sweep = _expand(Path(config_name).stem, Composer(config_name, config_dir, overrides), multirun, announce)
    flags = ["-m"] if multirun and len(sweep.launches) > 1 else []
    return sweep.run_by([*flags, *config_flags(config_name, config_dir), *overrides])


def _refuse_lookalike(earlier: LaunchSpec, launch: LaunchSpec) -> None:
    """Two launches with one id are two spellings of one case, unless they differ in a secret."""
    if earlier.public == launch.public and earlier.config != launch.config:
        ours, theirs = flatten(launch.config), flatten(earlier.config)
        key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        raise UsageError(f"two cases differ only in a secret in {key}: {_LOOK_ALIKE}")


def _expand(name: str, composer: Composer, multirun: bool, announce: bool) -> Sweep:
    axes = composer.axes(multirun)
    repeats = axes.pop("repeat", [""])  # with no override, the config's own value stands
    swept = [key for key, values in axes.items() if len(values) > 1]
    for key in swept:
        if is_secret(key, "any value"):
            raise UsageError(f"{key} cannot be swept: {_LOOK_ALIKE}")
    case_count = math.prod(map(len, axes.values()))
    check_launches(case_count * len(repeats), "the sweep")
    if announce:
        announce_size(case_count * len(repeats), case_count)
    cases = [list(chosen) for chosen in itertools.product(*axes.values())]
    configs = Configs(composer, axes)
    launches: dict[str, LaunchSpec] = {}  # by run id, so that two spellings of one case run once
    lines: dict[str, list[str]] = {}
    for repeat in repeats:  # the outer loop, so that drift hits every case alike
        for chosen in cases:
            config = configs.of(chosen)
            own = [line for line in chosen if not is_for_hydra(line)]  # a launcher adds Hydra's itself
            if repeat:
                composer.set_value(config, repeat)
                own.append(repeat)
            launch = LaunchSpec.of(resolved_keys(config), swept, composer.import_paths)
            _refuse_lookalike(launches.setdefault(launch.run_id, launch), launch)
            lines.setdefault(launch.run_id, own)
    # A name with the time in it may change while the launches are composed. The first launch's is used.
    has_time = "${now:" in str(composer.written_keys().get("output_dir"))
    if len({launch.output_dir for launch in launches.values()}) > 1 and not has_time:
        raise UsageError("output_dir must be the same for every launch: a sweep is one experiment")
    for key in ("interleave", "resume"):
        if len({launch.config[key] for launch in launches.values()}) > 1:
            raise UsageError(f"{key} cannot be swept or differ between cases: it says how the whole experiment runs")
    return Sweep(name, list(launches.values()), lines, composer)
