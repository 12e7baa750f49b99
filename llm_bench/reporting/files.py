"""Writes the files that people and CI systems read, for an experiment and for a comparison."""

from __future__ import annotations

import gc
from pathlib import Path

from llm_bench.analysis.comparison import Comparison
from llm_bench.analysis.tables import Results, read
from llm_bench.errors import RunError, UsageError
from llm_bench.reporting.junit import as_junit
from llm_bench.reporting.markdown import as_markdown
from llm_bench.store.csv_file import write_csv
from llm_bench.store.text_files import write_atomically


def report(output_dir: str | Path) -> Results:
    """Rebuild the tables and the report from the raw files."""
    from llm_bench.reporting.page import render  # matplotlib is slow to import, and a comparison does not need it

    # Collecting less often saves a tenth of the time on a large sweep, whose rows all stay alive.
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        results = read(output_dir)
    finally:
        gc.set_threshold(*thresholds)
    try:
        results.write()
        write_atomically(results.output_dir / "report.html", render(results))
    except OSError as error:
        raise RunError(
            f"cannot write the tables in {output_dir}: {error.strerror}. "
            f"The raw files are intact: when there is room, run `llm-bench report {output_dir}`."
        ) from None
    return results


def write_comparison(comparison: Comparison, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(comparison.table, folder / "comparison.csv")
        write_atomically(folder / "comparison.md", as_markdown(comparison))
        write_atomically(folder / "comparison.xml", as_junit(comparison))
    except OSError as error:
        raise UsageError(f"cannot write the comparison to {folder}: {error.strerror}. Set --output.") from None
