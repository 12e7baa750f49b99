"""Writes the files that people and CI systems read, for experiments and for a comparison."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

from llm_bench.analysis.results.results import Results, read
from llm_bench.analysis.results.together import read_together
from llm_bench.errors import RunError, UsageError
from llm_bench.reporting.console import as_console_text
from llm_bench.reporting.markdown import as_markdown
from llm_bench.reporting.page import render
from llm_bench.store.csv_file import write_csv
from llm_bench.store.layout import is_experiment
from llm_bench.store.text_files import write_atomically
from llm_bench.workflows.gate.comparison import Comparison
from llm_bench.workflows.gate.report import as_junit
from llm_bench.workflows.tune import report as tuning
from llm_bench.workflows.tune.result import read_tuning
from llm_bench.workflows.tune.state import is_tuning


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """It saves a tenth of the time on a large sweep, whose rows all stay alive."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def report(output_dir: str | Path, *others: str | Path, output: str | Path | None = None) -> Results:
    """Rebuild the tables and the report from the raw files.

    With `output`, they are written there instead, and show this experiment and the `others` side by side.
    """
    if output is not None and (others or Path(output).resolve() != Path(output_dir).resolve()):
        return _report_together([output_dir, *others], Path(output))
    if others:
        raise UsageError("a report of several experiments needs --output DIR")
    try:
        with _seldom_collecting():
            return _written(read(output_dir))
    except OSError as error:
        raise RunError(
            f"cannot write the tables in {output_dir}: {error.strerror}. "
            f"The raw files are intact: when there is room, run `llm-bench report {output_dir}`."
        ) from None


def _report_together(folders: list[str | Path], output: Path) -> Results:
    if is_experiment(output):
        raise UsageError(f"--output {output} holds an experiment, whose tables would be overwritten. Choose another.")
    with _seldom_collecting():
        results = read_together(folders, output)
        try:
            output.mkdir(parents=True, exist_ok=True)
            return _written(results)
        except OSError as error:
            raise UsageError(f"cannot write the report to {output}: {error.strerror}") from None


def _written(results: Results) -> Results:
    results.write()
    if is_tuning(results.output_dir):  # the usual page would name the luckiest launch as the best
        tuning.write(read_tuning(results))
    else:
        write_atomically(results.output_dir / "report.html", render(results))
    return results


def console_text(results: Results) -> str:
    """What goes with `report`, for an experiment or for a search."""
    return tuning.as_console_text(read_tuning(results)) if is_tuning(results.output_dir) else as_console_text(results)


def write_comparison(comparison: Comparison, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(comparison.table, folder / "comparison.csv")
        write_atomically(folder / "comparison.md", as_markdown(comparison))
        write_atomically(folder / "comparison.xml", as_junit(comparison))
    except OSError as error:
        raise UsageError(f"cannot write the comparison to {folder}: {error.strerror}. Set --output.") from None
