"""Writes an experiment's tables and its page."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from llm_bench.analysis.results.results import Results, read
from llm_bench.errors import RunError
from llm_bench.reporting.document import Document
from llm_bench.reporting.experiment import page
from llm_bench.reporting.html import as_html
from llm_bench.store.text_files import write_atomically


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """It saves a tenth of the time on a large sweep, whose rows all stay alive."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def write_page(content: Document, path: Path) -> None:
    write_atomically(path, as_html(content))


def write_usual_page(results: Results) -> None:
    write_page(page(results), results.output_dir / "report.html")


def rebuild(
    folder: Path, write_rest: Callable[[Results], None] = write_usual_page, percentiles: Sequence[float] | None = None
) -> Results:
    """The tables from the raw files, and then the page and whatever else the folder's command writes."""
    try:
        with seldom_collecting():
            results = read(folder, percentiles=percentiles)
            results.write()
            write_rest(results)
            return results
    except OSError as error:
        raise RunError(
            f"cannot write the tables in {folder}: {error.strerror}. "
            f"The raw files are intact: when there is room, run `llm-bench report {folder}`."
        ) from None
