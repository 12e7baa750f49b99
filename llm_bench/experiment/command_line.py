"""The command that runs an experiment again, without its secrets. Each launch stores it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llm_bench.config.choices import GROUPS
from llm_bench.config.masking import MASK
from llm_bench.config.options import flatten
from llm_bench.config.overrides import is_for_hydra, key_of, unquoted, value_of
from llm_bench.config.secret_names import is_secret, spans
from llm_bench.config.secrets import Redactor, only_names
from llm_bench.launch.spec import LaunchSpec


def config_flags(config_name: str, config_dir: str | Path | None) -> list[str]:
    flags = [] if config_dir is None else ["--config-dir", str(config_dir)]
    return flags if config_name == "default" else [*flags, "--config-name", config_name]


def with_command(launches: Sequence[LaunchSpec], arguments: Sequence[str]) -> list[LaunchSpec]:
    """`output_dir` is left out, since with it the command would skip everything as complete."""
    masked_keys = {key for launch in launches if launch.public != launch.config for key in _masked_keys(launch)}
    redactor = Redactor(launches[0].config)
    words = [redactor.text(_masked(word, masked_keys)) for word in arguments if key_of(word) != "output_dir"]
    command = shlex.join(["llm-bench", *words])
    return [replace(launch, command=command) for launch in launches]


def _masked_keys(launch: LaunchSpec) -> list[str]:
    return [key for key, value in flatten(launch.public).items() if MASK in str(value)]


def _masked(word: str, masked_keys: set[str]) -> str:
    key, value = key_of(word).lstrip("~"), value_of(word)
    if key in {group.name for group in GROUPS} and value.isidentifier():
        return word
    holds_secret = is_secret(key, value) or any(f"{masked}.".startswith(f"{key}.") for masked in masked_keys)
    holds_secret |= bool(spans(unquoted(value), key))  # as in one of Hydra's keys, which no launch has
    if is_for_hydra(word):  # a list or a script may spell it in any way
        holds_secret |= any(is_secret(name, value) for name in re.findall(r"[\w-]+", value))
    return f"{word.partition('=')[0]}={MASK}" if value and holds_secret and not only_names(value) else word
