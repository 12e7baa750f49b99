"""The one module that touches Hydra's internals: composing configs, reading sweeps, and calling a launcher."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from llm_bench.config.choices import GROUPS
from llm_bench.config.limits import check_launches
from llm_bench.config.options import defaults, flatten, refuse_unknown
from llm_bench.config.overrides import is_for_hydra, key_of, lenient, value_of
from llm_bench.config.schema import Root
from llm_bench.config.secrets import Redactor
from llm_bench.errors import UsageError

_HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError, AssertionError)


@functools.cache
def _register() -> None:
    """Offer each packaged backend, scenario and workload to Hydra, with the defaults that its dataclass declares."""
    version.setbase("1.3")
    setup_globals()
    store = ConfigStore.instance()
    top_level = defaults(Root)
    for group in GROUPS:
        del top_level[group.name]
        for choice in group.choices.values():
            store.store(choice.name, group.default_node(choice), group=group.name)
    store.store("llm_bench_schema", top_level)


@contextlib.contextmanager
def plain_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Turn whatever goes wrong with a config into a UsageError of one line, without the secrets in `overrides`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
            yield
    except (UsageError, *_HYDRA_ERRORS) as error:
        message = str(error).partition("Config search path")[0].partition("See https://")[0]
        if unknown := re.match(r"Could not override '(\w+)'", message):
            refuse_unknown([unknown[1]], defaults(Root), "")
        given = {key_of(override): value_of(override).strip("'\"") for override in overrides}
        message = Redactor(given).text(f"{message} {error.__cause__ or ''}")
        raise UsageError(" ".join(message.split())) from None


def _check_grammar(override: str) -> None:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        key = key_of(override)
        hint = "A value with commas, brackets or other signs needs quotes that the shell passes on"
        raise UsageError(f"Hydra cannot parse the override of {key}. {hint}: \"{key}='...'\"") from None


@functools.lru_cache(maxsize=1024)
def _parsed(override: str) -> Any:
    return OverridesParser.create().parse_override(override)


def resolved_keys(config: DictConfig) -> dict[str, Any]:
    """A composed config as plain values, without Hydra's own node."""
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return dict(OmegaConf.to_container(own, resolve=True, throw_on_missing=True))  # type: ignore[arg-type]


class Composer:
    """One command's config file and overrides. `_master` is their composition, before any sweep is expanded."""

    def __init__(self, config_name: str, config_dir: str | Path | None, overrides: Sequence[str]) -> None:
        _register()
        self._config_name = config_name
        self._overrides = [lenient(override) for override in overrides]
        for override in self._overrides:
            _check_grammar(override)
        search_path = create_config_search_path("pkg://llm_bench.conf")
        self.import_paths = [os.getcwd()]  # where a user's own `_target_` is looked for
        if config_dir is not None:
            folder = str(Path(config_dir).resolve())
            self.import_paths.append(folder)
            search_path.prepend("command-line", f"file://{folder}", anchor=SearchPathQuery(provider="schema"))
        self._loader = ConfigLoaderImpl(search_path)
        self._master = self._loader.load_configuration(config_name, self._overrides, RunMode.MULTIRUN)
        if not str(self._master.hydra.sweeper._target_).endswith("BasicSweeper"):
            raise UsageError("only Hydra's basic sweeper is supported, since launches must alternate between cases")

    @property
    def launcher(self) -> str | None:
        """The class of the cluster launcher. None if the launches run on this machine."""
        name = str(self._master.hydra.launcher._target_).rpartition(".")[2]
        return None if name.endswith("BasicLauncher") else name

    def written_keys(self) -> dict[str, Any]:
        """Every dotted key as it was written, with its interpolations unresolved."""
        return flatten(OmegaConf.to_container(self._master, resolve=False))  # type: ignore[arg-type]

    def hydra_yaml(self) -> str:
        """Hydra's own node, without the parts that repeat the overrides."""
        items = self._master.hydra.items_ex(resolve=False)
        return OmegaConf.to_yaml({"hydra": {key: value for key, value in items if key not in ("overrides", "job")}})

    def axes(self, multirun: bool) -> dict[str, list[str]]:
        """For each overridden key, an override for each of its values. The command line replaces the file's sweep."""
        in_file = [lenient(f"{key}={value}") for key, value in (self._master.hydra.sweeper.get("params") or {}).items()]
        may_sweep = multirun or self._master.hydra.mode == RunMode.MULTIRUN
        return self._axes_of(in_file, may_sweep=True) | self._axes_of(self._overrides, may_sweep)

    def _axes_of(self, lines: list[str], may_sweep: bool) -> dict[str, list[str]]:
        axes = {}
        for override in OverridesParser.create(self._loader).parse_overrides(lines):
            key = override.key_or_group
            if not override.is_sweep_override():
                axes[key] = [override.input_line or ""]
            elif not override.is_discrete_sweep():
                raise UsageError(f"{key} needs a list of values or a range, not an interval")
            elif not may_sweep:
                raise UsageError(f"{key} has several values. Add -m to sweep them, or write a list as [a,b].")
            else:
                sweep: Any = override.value()
                if override.is_range_sweep() and sweep.step:
                    check_launches((sweep.stop - sweep.start) / sweep.step, f"the range of {key}")
                axes[key] = [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
            if not axes[key]:
                raise UsageError(f"{key} sweeps over no values")
        return axes

    def compose(self, overrides: list[str]) -> DictConfig:
        """The config for one value of each axis."""
        if overrides == self._overrides:  # nothing is swept, and composing is slow
            return self._master
        return self._loader.load_configuration(self._config_name, overrides, RunMode.RUN)

    @staticmethod
    def set_value(config: DictConfig, override: str) -> None:
        """Apply an override of a plain key, at a fraction of the cost of composing again."""
        parsed = _parsed(override)
        OmegaConf.update(config, parsed.key_or_group, parsed.value(), force_add=True)

    def launch(
        self, task: Callable[[DictConfig], Any], overrides: Sequence[Sequence[str]], folder: Path
    ) -> list[Any | Exception]:
        """Run `task` on the cluster for each list of overrides, and give what each call returned or raised.

        The launcher keeps its own files in `folder`.
        """
        hydra = self._master.hydra
        fixed = [f"hydra.sweep.dir='{folder}'", "hydra.output_subdir=null", "hydra.job.chdir=false"]
        with open_dict(self._master):
            hydra.sweep.dir = str(folder)
            hydra.output_subdir = None
            hydra.overrides.hydra = [*hydra.overrides.hydra, *fixed]
        if (ray := OmegaConf.select(hydra, "launcher.ray.init")) is not None:
            with open_dict(ray):  # the launcher would set a size, which Ray refuses for a cluster that is running
                ray.setdefault("object_store_memory", None)
        context = HydraContext(config_loader=self._loader, callbacks=Callbacks(self._master))
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=task, config=self._master
        )
        outcomes = []
        for returned in launcher.launch(overrides, 0):
            try:
                outcomes.append(returned.return_value)
            except Exception as error:
                outcomes.append(error)
        return outcomes


class Configs:
    """The configs of a sweep's cases. Composing is slow, so cases that differ in plain values share one."""

    def __init__(self, composer: Composer, axes: Mapping[str, list[str]]) -> None:
        self._composer = composer
        self._is_plain = [len(lines) > 1 and _sets_plain_values(key, axes) for key, lines in axes.items()]
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def of(self, overrides: list[str]) -> DictConfig:
        """For one value of each axis. It holds until the next call."""
        others = tuple(line for line, is_plain in zip(overrides, self._is_plain, strict=True) if not is_plain)
        if others not in self._composed:
            self._composed[others] = self._composer.compose(overrides)
        config = self._composed[others]
        for line in itertools.compress(overrides, self._is_plain):
            self._composer.set_value(config, line)
        return config


def _sets_plain_values(key: str, axes: Mapping[str, list[str]]) -> bool:
    """Whether an axis sets one value that no other override touches. A dict or a list would be merged instead."""
    overlaps = (other for other in axes if other != key and other not in {group.name for group in GROUPS})
    if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in overlaps):
        return False
    lines = axes[key]
    if not lines[0].startswith("++") or is_for_hydra(lines[0]):
        return False
    return all(isinstance(_parsed(line).value(), bool | int | float | str | None) for line in lines)
