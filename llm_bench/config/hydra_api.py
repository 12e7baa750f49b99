"""Finding and composing configs, and calling a launcher, through Hydra's internals."""

from __future__ import annotations

import contextlib
import functools
import glob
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
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from llm_bench.config import expansion, hints, hydra_keys
from llm_bench.config.choices import GROUPS, Group
from llm_bench.config.hydra_grammar import dimension_of, in_grammar, parsed_override, values_of
from llm_bench.config.limits import MOST_LEVELS
from llm_bench.config.options import defaults, flatten, refuse_unknown
from llm_bench.config.overrides import is_for_hydra, key_of, lenient, value_of
from llm_bench.config.schema import Root, json_in_config
from llm_bench.config.secrets import ENVIRONMENT, Redactor
from llm_bench.config.space import Dimension
from llm_bench.errors import UsageError

PACKAGED = Path(__file__).parent.parent / "conf"
_ENDING = re.compile(r"\.ya?ml$", re.IGNORECASE)
_HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError, AssertionError)
_ONLY_BASIC_SWEEPER = "only Hydra's basic sweeper is supported. To search for the best settings, use `llm-bench tune`."


def found_config(config_name: str, config_dir: str | Path | None) -> str:
    """The name under which Hydra finds it."""
    stem = _ENDING.sub("", config_name)
    packaged = PACKAGED / f"{stem}.yaml"
    is_packaged = not Path(stem).is_absolute() and packaged.is_file()
    if Path(stem).is_absolute() or (not config_dir and not is_packaged and _files_named(Path(stem))):
        raise UsageError(
            f"--config-name takes no path. Use --config-dir {Path(stem).parent} --config-name {Path(stem).name}"
        )
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder")
    files = _files_named(Path(config_dir, stem)) if config_dir else []
    named = (Path(config_name).name, packaged.name)
    own = next((file for name in named for file in files if file.name == name), files[0] if files else None)
    if not is_packaged and own is None:
        names = ", ".join(sorted(path.stem for path in PACKAGED.glob("*.yaml")))
        where = f"{config_dir} or the package" if config_dir else "the package"
        raise UsageError(f"no config {stem}.yaml is in {where} ({names}). Name your folder with --config-dir.")
    if is_packaged and own is not None and own.resolve() != packaged.resolve():
        raise UsageError(f"{own} would be hidden by the packaged config {packaged.stem}. Rename it.")
    if own is None or own.suffix == ".yaml":
        return stem if config_name == stem else f"{stem}.yaml"
    ConfigStore.instance().store(own.name, OmegaConf.load(own))  # Hydra itself opens only .yaml
    return own.name


def _files_named(stem: Path) -> list[Path]:
    files = stem.parent.glob(f"{glob.escape(stem.name)}.*")
    return sorted(file for file in files if _ENDING.sub("", file.name) == stem.name and file.is_file())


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
            node = group.default_node(choice)
            if "engine_args" in node:  # here and not in the backend, so that the value is part of a case's id
                node["engine_args"] = {"enforce_eager": "${eager_by_default:}"}
            store.store(choice.name, node, group=group.name)
    store.store("llm_bench_schema", top_level)


@contextlib.contextmanager
def plain_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Turn whatever goes wrong with a config into a UsageError of one line, without the secrets in `overrides`."""
    try:
        with warnings.catch_warnings(), expansion.bounded_yaml():
            warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
            yield
    except (UsageError, RecursionError, *_HYDRA_ERRORS) as error:
        if isinstance(error, RecursionError) or "maximum recursion depth" in str(error):
            raise UsageError(f"the config is nested more than {MOST_LEVELS} levels deep") from None
        message = str(error).partition("Config search path")[0].partition("See https://")[0]
        if unknown := re.match(r"Could not override '(\w+)'", message):
            hints.refuse_misplaced_at_top({unknown[1]} - defaults(Root).keys())
            refuse_unknown([unknown[1]], defaults(Root), "")
        for group in GROUPS:
            if missing := re.search(rf"Could not find '{group.name}/(.*)'", message):
                hints.refuse_choice(group, missing[1], message.partition("Available options")[2].split()[2:])
        if "hydra/sweeper/" in message:
            raise UsageError(_ONLY_BASIC_SWEEPER) from None
        if launcher := re.search(r"Could not find 'hydra/launcher/(ray|submitit)", message):
            extra = "ray" if launcher[1] == "ray" else "slurm"
            raise UsageError(f"that launcher is not installed. Run: pip install 'llm-bench[{extra}]'") from None
        given = {key_of(override): value_of(override).strip("'\"") for override in overrides}
        message = Redactor(given).text(f"{message} {error.__cause__ or ''}")
        raise UsageError(" ".join(message.split())) from None


def _without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def resolved_keys(config: DictConfig) -> dict[str, Any]:
    """A composed config as plain values. In place of Hydra's own node, it has the key ENVIRONMENT."""
    own = _without_hydra(config)
    keys: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    env_set: Any = HydraConfig.get().job.env_set
    named = _by_name(own, "") | _by_name(env_set, "hydra.job.env_set.")
    if named or env_set:
        keys[ENVIRONMENT] = {"named": named, "env_set": {name: os.environ.get(name, "") for name in env_set}}
    return dict(keys)


def _by_name(config: DictConfig, prefix: str) -> dict[str, Any]:
    """The dotted keys whose values draw on the environment, resolved with `${oc.env:NAME}` for each variable."""
    written = OmegaConf.to_container(config)
    if "oc.env" not in str(written):
        return {}

    def resolved(node: Any, name: Any, text: Any) -> Any:
        try:
            if isinstance(text, dict):
                return {key: resolved(node[name], key, inner) for key, inner in text.items()}
            return OmegaConf.to_container(node[name], resolve=True) if OmegaConf.is_config(node[name]) else node[name]
        except OmegaConfBaseException:  # a resolver needs the variable's value
            used = [word for word in re.findall(r"\w+", str(text)) if word in os.environ]
            return f"${{oc.env:{used[0]}}}" if used else None

    names = os.environ.keys() & set(re.findall(r"\w+", str(written)))
    with hydra_keys.environment_with({name: f"${{oc.env:{name}}}" for name in names}):
        tree = resolved({"": config}, "", written)
    with contextlib.suppress(UsageError):
        tree = json_in_config(tree)
    return {key: value for key, value in flatten(tree, prefix).items() if "${oc.env:" in str(value)}


def written_keys(config: DictConfig) -> dict[str, Any]:
    """The same with dotted keys, and with the interpolations unresolved."""
    return flatten(OmegaConf.to_container(_without_hydra(config), resolve=False))  # type: ignore[arg-type]


class Composer:
    """One command's config file and overrides. `master` is their composition, before any sweep is expanded."""

    def __init__(self, config_name: str, config_dir: str | Path | None, overrides: Sequence[str]) -> None:
        _register()
        self.config_name = config_name
        self.overrides = [in_grammar(lenient(override)) for override in overrides]
        search_path = create_config_search_path("pkg://llm_bench.conf")
        self.import_paths = [os.getcwd()]  # where a user's own `_target_` is looked for
        if config_dir is not None:
            folder = str(Path(config_dir).resolve())
            self.import_paths.append(folder)
            search_path.prepend("command-line", f"file://{folder}", anchor=SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search_path)
        try:
            self.master = self._load(self.overrides, RunMode.MULTIRUN)
            if replaced := [f"~{group.name}" for group in GROUPS if self._is_replaced(group)]:
                self.overrides = [*replaced, *self.overrides]
                self.master = self._load(self.overrides, RunMode.MULTIRUN)
        except KeyError as error:
            if isinstance(error, OmegaConfBaseException):
                raise
            raise UsageError(f"hydra.job.env_copy names the variable {error}, which is not set") from None
        hydra = self.master.hydra
        self.import_paths += [
            os.path.abspath(path.removeprefix("file://")) for path in hydra.searchpath if "pkg:" not in path
        ]
        if not str(hydra.sweeper._target_).endswith("BasicSweeper"):
            raise UsageError(_ONLY_BASIC_SWEEPER)
        hydra_keys.refuse_ignored(self.master, self.launcher is not None, self._is_changed)

    def _load(self, overrides: list[str], mode: RunMode) -> DictConfig:
        config = self.loader.load_configuration(self.config_name, overrides, mode)
        expansion.check_interpolations(OmegaConf.to_container(config))
        for name in config.hydra.job.env_copy:  # Hydra copies the value, which a launcher would then store
            config.hydra.job.env_set[name] = f"${{oc.env:{name}}}"
        return config

    def _is_replaced(self, group: Group) -> bool:
        """Whether a user's class stands over the default choice, whose keys nobody has typed and it need not take."""
        given = {key_of(line).lstrip("~"): line for line in self.overrides}
        if group.name in given or self.master.hydra.runtime.choices.get(group.name) != group.default:
            return False
        line = given.get(f"{group.name}._target_")
        written = written_keys(self.master).get(f"{group.name}._target_")
        targets = value_of(line).split(",") if line else [written]
        return not any(group.with_target(str(target).strip("'\"")) for target in targets)

    def _is_changed(self, group: str) -> bool:
        hydra = self.master.hydra
        file = self.loader.repository.load_config(f"hydra/{group}/{hydra.runtime.choices.get(f'hydra/{group}')}")
        return file is None or OmegaConf.to_container(file.config) != OmegaConf.to_container(hydra[group])

    @property
    def is_multirun(self) -> bool:
        """Whether the config asks for it."""
        return bool(self.master.hydra.mode == RunMode.MULTIRUN)

    @property
    def batch_size(self) -> int | None:
        """The most jobs to hand a launcher at once."""
        size = self.master.hydra.sweeper.get("max_batch_size")
        return size if size and size > 0 else None

    @staticmethod
    @contextlib.contextmanager
    def current(config: DictConfig) -> Iterator[None]:
        """Meanwhile `${hydra:...}` reads this config. The caller may be a Hydra application with one of its own."""
        holder = HydraConfig.instance()
        before, holder.cfg = holder.cfg, config  # type: ignore[assignment]
        try:
            yield
        finally:
            holder.cfg = before

    @property
    def launcher(self) -> str | None:
        """The class of the cluster launcher. None if the launches run on this machine."""
        name = str(self.master.hydra.launcher._target_).rpartition(".")[2]
        return None if name.endswith("BasicLauncher") else name

    def hydra_node(self) -> dict[str, Any]:
        """Without the parts that repeat the overrides, and so their secrets."""
        node: Any = OmegaConf.to_container(self.master.hydra, resolve=False, enum_to_str=True)
        del node["overrides"], node["job"]["override_dirname"], node["help"], node["hydra_help"]
        return dict(node)

    def _by_key(self) -> dict[str, Override]:
        """The command line replaces the file's sweep."""
        parser = OverridesParser.create(self.loader)
        return {each.key_or_group: each for each in parser.parse_overrides([*self._in_file(), *self.overrides])}

    def _in_file(self) -> list[str]:
        params = self.master.hydra.sweeper.get("params") or {}
        return [in_grammar(lenient(f"{key}={value}")) for key, value in params.items()]

    def axes(self, multirun: bool) -> dict[str, list[str]]:
        """For each overridden key, an override for each of its values."""
        axes = {}
        for key, override in self._by_key().items():
            if not override.is_sweep_override():
                axes[key] = [override.input_line or ""]
            elif not override.is_discrete_sweep():
                raise UsageError(f"{key} needs a list of values or a range. Only `llm-bench tune` takes an interval.")
            elif override.input_line in self.overrides and not (multirun or self.is_multirun):
                raise UsageError(f"{key} has several values. Add -m to sweep them, or write a list as [a,b].")
            else:
                axes[key] = [f"{override.get_key_element()}={value}" for value in values_of(override)]
        return axes

    def dimensions(self) -> dict[str, tuple[str, Dimension]]:
        """The same for a search: for each overridden key, what stands before its value, and its values."""
        return {key: dimension_of(override) for key, override in self._by_key().items()}

    def compose(self, overrides: list[str]) -> DictConfig:
        """The config for one value of each axis."""
        if overrides == self.overrides:  # nothing is swept, and composing is slow
            return self.master
        config = self._load(overrides, RunMode.RUN)
        config.hydra.mode = self.master.hydra.mode
        return config

    @staticmethod
    def set_value(config: DictConfig, override: str) -> None:
        """Apply an override of a plain key, at a fraction of the cost of composing again."""
        parsed = parsed_override(override)
        OmegaConf.update(config, parsed.key_or_group, parsed.value(), force_add=True)

    def launch(
        self, task: Callable[[DictConfig], Any], overrides: Sequence[Sequence[str]], folder: Path, first_number: int
    ) -> list[Any | Exception]:
        """Run `task` on the cluster for each list of overrides, and give what each call returned or raised.

        The launcher keeps its own files in `folder`.
        """
        hydra = self.master.hydra
        fixed = [f"hydra.sweep.dir='{folder}'", "hydra.output_subdir=null", "hydra.job.chdir=false"]
        with open_dict(self.master):
            hydra.sweep.dir = str(folder)
            hydra.output_subdir = None
            hydra.overrides.hydra = list(dict.fromkeys([*hydra.overrides.hydra, *fixed]))
        if (ray := OmegaConf.select(hydra, "launcher.ray.init")) is not None:
            with open_dict(ray):  # the launcher would set a size, which Ray refuses for a cluster that is running
                ray.setdefault("object_store_memory", None)
        callbacks = Callbacks(self.master)
        context = HydraContext(config_loader=self.loader, callbacks=callbacks)
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=task, config=self.master
        )
        outcomes = []
        callbacks.on_multirun_start(config=self.master, config_name=self.config_name)
        for returned in launcher.launch(overrides, first_number):
            try:
                outcomes.append(returned.return_value)
            except Exception as error:
                outcomes.append(error)
        callbacks.on_multirun_end(config=self.master, config_name=self.config_name)
        return outcomes


class Configs:
    """The configs of a sweep's cases. Composing is slow, so cases that differ in plain values share one."""

    def __init__(self, composer: Composer, axes: Mapping[str, list[str]]) -> None:
        self._composer = composer
        self._is_plain = [len(lines) > 1 and _sets_plain_values(key, axes) for key, lines in axes.items()]
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def of(self, overrides: list[str]) -> DictConfig:
        """For one value of each axis, or of only some. It holds until the next call."""
        if len(overrides) < len(self._is_plain):
            partial = "", *overrides  # unlike any key below
            if partial not in self._composed:
                self._composed[partial] = self._composer.compose(overrides)
            return self._composed[partial]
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
    return all(isinstance(parsed_override(line).value(), bool | int | float | str | None) for line in lines)
