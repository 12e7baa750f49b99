"""Hydra's own keys. llm-bench runs the launches itself, so it gives each key its effect, or refuses it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from llm_bench.config.overrides import is_for_hydra, key_of, value_of
from llm_bench.config.secrets import Redactor
from llm_bench.errors import UsageError

_DEFAULT_FOLDERS = {
    "run": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
}
_NO_LOG = "Hydra keeps no log here. Each launch has an engine.log, and VLLM_LOGGING_LEVEL=DEBUG puts more into it."
_SILENT = ("default", "disabled", "none")


def _written(config: DictConfig, key: str) -> Any:
    """Without resolving it."""
    holder, _, name = key.rpartition(".")
    return OmegaConf.to_container(OmegaConf.select(config, holder), resolve=False).get(name)  # type: ignore[union-attr]


def refuse_ignored(config: DictConfig, on_cluster: bool, is_changed: Callable[[str], bool]) -> None:
    """`is_changed` says whether the node of one of Hydra's groups differs from its chosen file."""
    hydra = config.hydra

    def refuse_if(is_set: Any, key: str, remedy: str) -> None:
        if is_set:
            raise UsageError(f"{key} is not supported. {remedy}")

    refuse_if(
        hydra.job.chdir,
        "hydra.job.chdir=true",
        "Paths start from the working folder. Leave it out, and set output_dir.",
    )
    refuse_if(
        _written(config, "hydra.sweep.subdir") != "${hydra.job.num}",
        "hydra.sweep.subdir",
        "A launch's folder is named by its id, so that it can resume. Leave it out, and label cases with tags.NAME.",
    )
    refuse_if(
        hydra.output_subdir not in (None, ".hydra"),
        "hydra.output_subdir",
        "Leave it out: each launch's run.json holds its config.",
    )
    refuse_if(is_changed("help"), "hydra.help", "Leave it out: --help is llm-bench's own.")
    if on_cluster:  # the launcher runs each job as Hydra does
        return
    for key in set(hydra.launcher) - {"_target_"}:
        raise UsageError(f"hydra.launcher.{key} needs a launcher, such as hydra/launcher=submitit_slurm")
    refuse_if(hydra.callbacks, "hydra.callbacks", "Call llm_bench.run from Python, and act on its results.")
    refuse_if(hydra.verbose, "hydra.verbose", _NO_LOG)
    for group in ("job_logging", "hydra_logging"):
        refuse_if(
            hydra.runtime.choices.get(f"hydra/{group}") not in _SILENT or is_changed(group), f"hydra/{group}", _NO_LOG
        )


def is_mentioned(text: str) -> bool:
    return "${hydra:" in text


def experiment_folder(
    config: DictConfig, is_multirun: bool, own_keys: Mapping[str, Any], swept: Sequence[str]
) -> str | None:
    """What stands in for `output_dir`, if anything does. `own_keys` are the others, dotted and unresolved."""
    kinds = ("sweep", "run") if is_multirun else ("run", "sweep")
    for kind in kinds:
        if (written := _written(config, f"hydra.{kind}.dir")) != _DEFAULT_FOLDERS[kind]:
            for key in swept:
                if f"${{{key}}}" in written:
                    raise UsageError(f"hydra.{kind}.dir cannot hold {key}, which is swept: a sweep is one experiment")
            return str(config.hydra[kind].dir)
    is_used = any("${hydra:runtime.output_dir}" in str(value) for value in own_keys.values())
    return str(config.hydra[kinds[0]].dir) if is_used else None


def describe_job(config: DictConfig, overrides: Sequence[str], number: int) -> None:
    """Fill in what `${hydra:job...}` gives. A folder may be named after it, so it holds no secret."""
    job, style = config.hydra.job, config.hydra.job.config.override_dirname
    given = {key_of(line): value_of(line) for line in overrides if line and not is_for_hydra(line)}
    public = Redactor({key: value.strip("'\"") for key, value in given.items()}).tree(given)
    items = sorted(f"{key}{style.kv_sep}{value}" for key, value in public.items() if key not in style.exclude_keys)
    job.override_dirname = style.item_sep.join(items).replace("${", "\\${")
    job.num, job.id = number, str(number)
    if job.name == "UNKNOWN_NAME":
        job.name = "llm-bench"


def variables(config: DictConfig) -> dict[str, str]:
    """Those of `hydra.job.env_set` and `.env_copy`."""
    found = {str(name): str(value) for name, value in config.hydra.job.env_set.items()}
    for name in found:
        if not is_variable(name):
            raise UsageError(f"hydra.job.env_set has the name {name!r}. A variable's name has letters, digits and _.")
    return found


def is_variable(name: str) -> bool:
    return name.isascii() and name.isidentifier()


@contextlib.contextmanager
def environment_with(added: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in added}
    os.environ.update(added)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
