"""The command that runs an experiment again, without its secrets. Each launch stores it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llm_bench.config.options import flatten
from llm_bench.config.overrides import key_of, masked_override
from llm_bench.config.secrets import MASK, Redactor
from llm_bench.launch.spec import LaunchSpec


def config_flags(config_name: str, config_dir: str | Path | None) -> list[str]:
    flags = [] if config_dir is None else ["--config-dir", str(config_dir)]
    return flags if config_name == "default" else [*flags, "--config-name", config_name]


def with_command(launches: Sequence[LaunchSpec], arguments: Sequence[str]) -> list[LaunchSpec]:
    """`output_dir` is left out, since with it the command would skip everything as complete."""
    masked = (flatten(launch.public) for launch in launches if launch.public != launch.config)
    masked_keys = {key for flat in masked for key, value in flat.items() if MASK in str(value)}
    redactor = Redactor(launches[0].config)
    words = [redactor.text(masked_override(word, masked_keys)) for word in arguments if key_of(word) != "output_dir"]
    command = shlex.join(["llm-bench", *words])
    return [replace(launch, command=command) for launch in launches]
