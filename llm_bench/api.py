"""Running a config from a script or a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_bench.config.overrides import spelled
from llm_bench.experiment.runner import run_sweep
from llm_bench.experiment.sweep import compose

if TYPE_CHECKING:
    from llm_bench.analysis.tables import Results


def run(
    config_name: str = "default",
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    config_dir: str | Path | None = None,
    output_dir: str | Path | None = None,
    quiet: bool = False,
) -> Results:
    """Run a config, and return its tables.

    `overrides` are strings as on the command line, where `key=a,b` sweeps, or a mapping from keys to values.
    Bad input raises UsageError. A failed launch does not raise: it is a row in `runs`, and `ok` is false.
    """
    if isinstance(overrides, Mapping):
        lines = [f"{key}={spelled(value)}" for key, value in overrides.items()]
    elif isinstance(overrides, str):
        lines = [overrides]
    else:
        lines = list(overrides)
    if output_dir is not None:
        lines.append(f"output_dir={spelled(output_dir)}")
    return run_sweep(compose(config_name, config_dir, lines, multirun=True), quiet)
