"""Running a config from a script or a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_bench.config.limits import check_tree
from llm_bench.config.overrides import spelled
from llm_bench.experiment.runner import run_sweep
from llm_bench.experiment.sweep import compose
from llm_bench.records import now
from llm_bench.store.manifest import Criteria

if TYPE_CHECKING:
    from llm_bench.analysis.results.results import Results
    from llm_bench.workflows.gate.bisect.report import Bisection
    from llm_bench.workflows.gate.comparison import Comparison
    from llm_bench.workflows.tune.result import Tuning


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
    return run_sweep(
        compose(config_name, config_dir, _lines(overrides, output_dir), multirun=True, announce=not quiet), quiet
    )


def gate(
    sides: str,
    config_name: str = "default",
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    config_dir: str | Path | None = None,
    output_dir: str | Path | None = None,
    tolerance: float = 0.05,
    tolerances: Mapping[str, float] | None = None,
    metrics: Sequence[str] = (),
    across: Sequence[str] = (),
    budget_s: float = 600.0,
    quiet: bool = False,
) -> Comparison:
    """Measure `sides`, written as KEY=BASE,CANDIDATE, until the verdict is settled or `budget_s` is spent.

    The other arguments are those of `run` and `compare`.
    """
    began = now()
    from llm_bench.workflows.gate.run import compose_gate, run_gate

    criteria = Criteria(tolerance, dict(tolerances or {}), tuple(metrics), tuple(across))
    composed = compose_gate(sides, config_name, config_dir, _lines(overrides, output_dir), criteria, budget_s)
    return run_gate(composed, budget_s, began, quiet)


def bisect(
    values: str,
    config_name: str = "default",
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    prepare: str | None = None,
    config_dir: str | Path | None = None,
    output_dir: str | Path | None = None,
    tolerance: float = 0.05,
    tolerances: Mapping[str, float] | None = None,
    metrics: Sequence[str] = (),
    across: Sequence[str] = (),
    budget_s: float = 600.0,
    quiet: bool = False,
) -> Bisection:
    """Find the first bad one of `values`, written as KEY=V1,...,VN. The other arguments are for each of its gates."""
    from llm_bench.workflows.gate.bisect.plan import BisectPlan
    from llm_bench.workflows.gate.bisect.run import run_bisection

    criteria = Criteria(tolerance, dict(tolerances or {}), tuple(metrics), tuple(across))
    lines = _lines(overrides, output_dir)
    return run_bisection(BisectPlan(values, config_name, config_dir, lines, criteria, budget_s, prepare), quiet)


def tune(
    config_name: str = "default",
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    maximize: str | None = None,
    minimize: str | None = None,
    limits: Sequence[str] = (),
    launches: int | None = None,
    parallel: int | None = None,
    seed: int = 0,
    config_dir: str | Path | None = None,
    output_dir: str | Path | None = None,
    quiet: bool = False,
) -> Tuning:
    """Search the keys that have several values, and measure the winner afresh against the starting settings.

    The space is in `overrides` as strings, or in the config. `limits` are written as `ttft:p99<=0.5`.
    """
    from llm_bench.workflows.tune.plan import Options, TunePlan
    from llm_bench.workflows.tune.run import run_tune

    options = Options(maximize, minimize, [limits] if isinstance(limits, str) else limits, launches, parallel, seed)
    return run_tune(TunePlan(config_name, config_dir, _lines(overrides, output_dir), options), quiet)


def _lines(overrides: Sequence[str] | Mapping[str, Any], output_dir: str | Path | None) -> list[str]:
    if isinstance(overrides, Mapping):
        check_tree(overrides, "overrides")
        lines = [f"{key}={spelled(value)}" for key, value in overrides.items()]
    elif isinstance(overrides, str):
        lines = [overrides]
    else:
        lines = list(overrides)
    if output_dir is not None:
        lines.append(f"output_dir={spelled(output_dir)}")
    return lines
