"""`llm-bench report`: the files and the summary of a stored experiment, gate or search, or of several experiments."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from llm_bench.analysis.comparison.pairs import checked_across
from llm_bench.analysis.results.results import Results, read_together
from llm_bench.config.schema import checked_percentiles
from llm_bench.errors import UsageError
from llm_bench.records import Selector
from llm_bench.records.metrics import further_percentiles
from llm_bench.reporting import experiment
from llm_bench.reporting.document import Document
from llm_bench.reporting.files import rebuild, seldom_collecting, write_usual_page
from llm_bench.store.layout import is_experiment, is_tuning
from llm_bench.store.manifest import read_manifest
from llm_bench.workflows.gate import report as gate
from llm_bench.workflows.tune import report as tune
from llm_bench.workflows.tune.result import read_tuning
from llm_bench.workflows.tune.state import read_tuning_record


def report(
    output_dir: str | Path,
    *others: str | Path,
    output: str | Path | None = None,
    across: Sequence[str] = (),
    percentiles: Sequence[float] | None = None,
) -> Results:
    """Rebuild the tables and the report from the raw files.

    With `output`, they are written there instead, and show this experiment and the `others` side by side.
    `across` is as for `compare`, and `percentiles` replaces those of the config.
    """
    if output is not None and (others or Path(output).resolve() != Path(output_dir).resolve()):
        return _report_together([output_dir, *others], Path(output), across, percentiles)
    if others:
        raise UsageError("a report of several experiments needs --output DIR")
    if percentiles is not None:
        percentiles = sorted({*checked_percentiles(percentiles), *further_percentiles(_judged(Path(output_dir)))})
    return rebuild(Path(output_dir), lambda results: _write_own_files(results, across), percentiles)


def _judged(folder: Path) -> list[Selector]:
    """The figures without which a search or a gate cannot give its answer again."""
    if is_tuning(folder):
        return read_tuning_record(folder).question.goal.selectors
    manifest = read_manifest(folder) if is_experiment(folder) else None
    return list(map(Selector.parse, manifest.gate.criteria.metrics)) if manifest and manifest.gate else []


def _write_own_files(results: Results, across: Sequence[str]) -> None:
    results.across = checked_across(across, results.records.values())
    if is_tuning(results.output_dir):
        tune.write(results)
    elif results.gate:
        gate.write_gate(results)
    else:
        write_usual_page(results)


def _report_together(
    folders: list[str | Path], output: Path, across: Sequence[str], percentiles: Sequence[float] | None
) -> Results:
    if is_experiment(output):
        raise UsageError(f"--output {output} holds an experiment, whose tables would be overwritten. Choose another.")
    with seldom_collecting():
        results = read_together(folders, output, percentiles)
        results.across = checked_across(across, results.records.values())
        try:
            output.mkdir(parents=True, exist_ok=True)
            results.write()
            write_usual_page(results)
        except OSError as error:
            raise UsageError(f"cannot write the report to {output}: {error.strerror}") from None
    return results


def summary(results: Results) -> Document:
    if is_tuning(results.output_dir):
        return tune.summary(read_tuning(results))
    return gate.summary(gate.comparison_of(results)) if results.gate else experiment.summary(results)
