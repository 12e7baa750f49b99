"""Running a config from a script or a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_bench.experiment.runner import run_sweep
from llm_bench.experiment.sweep import compose

if TYPE_CHECKING:
    from llm_bench.analysis.tables import Results


def _spelled(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelled(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, str | Path):
        return "'" + str(value).replace("'", "\\'") + "'"
    return "null" if value is None else str(value)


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
    Bad input raises UsageError. A failed run does not raise: it is a row in `runs`, and `ok` is false.
    """
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_spelled(value)}" for key, value in overrides.items()]
    lines = [overrides] if isinstance(overrides, str) else list(overrides)
    lines += [f"output_dir={_spelled(output_dir)}"] if output_dir is not None else []
    return run_sweep(compose(config_name, config_dir, lines, multirun=True), quiet)
