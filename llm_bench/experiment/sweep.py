"""Hydra: from a config name and overrides to the validated jobs of a sweep, in the order in which they run."""

from __future__ import annotations

import functools
import itertools
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llm_bench.config.options import refuse_unknown
from llm_bench.config.schema import GROUPS, Job, Root, defaults, group_defaults
from llm_bench.config.secrets import MASK, Redactor, is_secret
from llm_bench.errors import UsageError

PACKAGED = Path(__file__).parent.parent / "conf"
_HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError, AssertionError)


@functools.cache
def register() -> None:
    """Offer each packaged backend, scenario and workload to Hydra, with the defaults that its dataclass declares."""
    version.setbase("1.3")
    setup_globals()
    store = ConfigStore.instance()
    store.store("llm_bench_schema", {key: value for key, value in defaults(Root).items() if key not in GROUPS})
    for group, names in GROUPS.items():
        for name in names:
            store.store(name, group_defaults(group, name), group=group)


@dataclass
class Sweep:
    name: str
    jobs: list[Job]
    overrides: dict[str, list[str]]  # for each run id, what a launcher composes it from
    master: DictConfig
    loader: ConfigLoaderImpl

    @property
    def local(self) -> bool:
        return str(self.master.hydra.launcher._target_).endswith("BasicLauncher")


def lenient(override: str) -> str:
    """Lets a key be set whether or not the config file lists it. `validate` knows which keys exist."""
    key = override.partition("=")[0].lstrip("+")
    own = "." in key or key in ("repeat", "output_dir", "meters", "limits")
    return (
        f"++{override.lstrip('+')}" if own and "=" in override and not re.search(r"^~|^hydra\b|[/@]", key) else override
    )


def check_names(config_name: str, config_dir: str | Path | None) -> None:
    name = config_name.removesuffix(".yaml")
    if os.path.isabs(name) or (
        Path(f"{name}.yaml").is_file() and not config_dir and not (PACKAGED / f"{name}.yaml").exists()
    ):
        raise UsageError(
            f"--config-name takes no path. Use --config-dir {Path(name).parent} --config-name {Path(name).name}"
        )
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder")
    places = [folder for folder in (PACKAGED, config_dir) if folder and (Path(folder) / f"{name}.yaml").is_file()]
    if not places:
        packaged = ", ".join(sorted(path.stem for path in PACKAGED.glob("*.yaml")))
        where = f"{config_dir} or " if config_dir else ""
        raise UsageError(
            f"no config {name}.yaml is in {where}the package ({packaged}). Name your folder with --config-dir."
        )
    if len(places) == 2 and Path(places[1]).resolve() != PACKAGED.resolve():
        raise UsageError(f"{Path(places[1]) / name}.yaml would be hidden by the packaged config {name}. Rename it.")


def keys_of(config: DictConfig) -> dict[str, Any]:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return dict(OmegaConf.to_container(own, resolve=True, throw_on_missing=True))  # type: ignore[arg-type]


def _axes(loader: ConfigLoaderImpl, master: DictConfig, given: list[str], multirun: bool) -> dict[str, list[str]]:
    """Each key's overrides, one for each value. The command line replaces an axis of the config's own sweep."""
    own = [lenient(f"{key}={value}") for key, value in (master.hydra.sweeper.get("params") or {}).items()]
    axes = {}
    for place, override in enumerate(OverridesParser.create(loader).parse_overrides([*own, *given])):
        key, element = override.key_or_group, override.get_key_element()
        if not override.is_sweep_override():
            axes[key] = [override.input_line or ""]
        elif not override.is_discrete_sweep():
            raise UsageError(f"{key} needs a list of values or a range, not an interval")
        elif place >= len(own) and not (multirun or master.hydra.mode == RunMode.MULTIRUN):
            raise UsageError(f"{key} has several values. Add -m to sweep them, or write a list as [a,b].")
        else:
            axes[key] = [f"{element}={value}" for value in override.sweep_string_iterator()]
        if not axes[key]:
            raise UsageError(f"{key} sweeps over no values")
    return axes


def _compose(config_name: str, config_dir: str | Path | None, overrides: list[str], multirun: bool) -> Sweep:
    register()
    for override in overrides:
        try:
            OverridesParser.create().parse_override(override)
        except HydraException:
            key = override.partition("=")[0].lstrip("+")
            hint = "A value with commas, brackets or other signs needs quotes that the shell passes on"
            raise UsageError(f"Hydra cannot parse the override of {key}. {hint}: \"{key}='...'\"") from None
    path = create_config_search_path("pkg://llm_bench.conf")
    import_paths = [os.getcwd()]
    if config_dir is not None:
        import_paths.append(str(Path(config_dir).resolve()))
        path.prepend("command-line", f"file://{import_paths[-1]}", anchor=SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(path)
    master = loader.load_configuration(config_name, overrides, RunMode.MULTIRUN)
    if not str(master.hydra.sweeper._target_).endswith("BasicSweeper"):
        raise UsageError("only Hydra's basic sweeper is supported, since launches must alternate between cases")
    axes = _axes(loader, master, overrides, multirun)
    repeats = axes.pop("repeat", [""])
    swept = [key for key, values in axes.items() if len(values) > 1]
    for key in (key for key in swept if is_secret(key, "value")):
        raise UsageError(
            f"{key} cannot be swept: its values are kept out of the results, so the cases would look alike"
        )
    jobs: dict[str, Job] = {}
    lines: dict[str, list[str]] = {}
    composed: list[tuple[list[str], DictConfig]] = []
    for chosen in map(list, itertools.product(*axes.values())):
        composed.append(
            (chosen, master if chosen == overrides else loader.load_configuration(config_name, chosen, RunMode.RUN))
        )
    # Repeats are the outer loop, so that drift hits every case alike.
    for repeat, (chosen, config) in itertools.product(repeats, composed):
        if repeat:
            value = OverridesParser.create().parse_override(repeat).value()
            OmegaConf.update(config, "repeat", value, force_add=True)
        job = Job.of(keys_of(config), swept, import_paths)
        jobs.setdefault(job.run_id, job)
        # A launcher adds Hydra's own overrides itself.
        lines.setdefault(job.run_id, [line for line in (*chosen, repeat) if not re.match(r"[+~]*hydra\b|$", line)])
    folders = {job.config["output_dir"] for job in jobs.values()}
    if len(folders) > 1 and "${now:" not in str(master._get_node("output_dir")):
        raise UsageError("output_dir must be the same for every job: a sweep is one experiment")
    return Sweep(Path(config_name).stem, list(jobs.values()), lines, master, loader)


def compose(config_name: str, config_dir: str | Path | None, overrides: Sequence[str], multirun: bool) -> Sweep:
    check_names(config_name, config_dir)
    given = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
            return _compose(config_name, config_dir, [lenient(override) for override in overrides], multirun)
    except (UsageError, *_HYDRA_ERRORS) as error:
        message = str(error).partition("Config search path")[0].partition("See https://")[0]
        if unknown := re.match(r"Could not override '(\w+)'", message):
            refuse_unknown([unknown[1]], defaults(Root), "")
        message = " ".join(f"{message} {error.__cause__ or ''}".split())
        for key, value in given.items():
            message = message.replace(value, MASK) if is_secret(key, value) and len(value) > 3 else message
        raise UsageError(Redactor(given).text(message)) from None


def as_yaml(sweep: Sweep, part: str) -> str:
    """The first job's config, or Hydra's own, without secrets."""
    if part == "job":
        return OmegaConf.to_yaml(sweep.jobs[0].public)
    own = {key: value for key, value in sweep.master.hydra.items_ex(resolve=False) if key not in ("overrides", "job")}
    return Redactor(sweep.jobs[0].config).text(OmegaConf.to_yaml({"hydra": own}))
