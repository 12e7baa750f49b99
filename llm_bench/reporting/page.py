"""report.html: one file that fetches nothing and runs no script."""

from __future__ import annotations

import gc
from pathlib import Path

import jinja2

from llm_bench.analysis.tables import Results, read, settings_table
from llm_bench.errors import RunError
from llm_bench.reporting import charts, overview
from llm_bench.store.writer import write_atomically

_MOST_CASES, _MOST_ROWS = 24, 500


def render(results: Results) -> str:
    labels, lines, cut = overview.side_by_side(results, _MOST_CASES)
    settings = dict(list(settings_table(results).items())[:_MOST_CASES])
    keys = [key for key in dict.fromkeys(key for case in settings.values() for key in case) if "_target_" not in key]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("llm_bench.reporting", "."), autoescape=True, trim_blocks=True
    )
    runs = results.runs.astype(object).where(results.runs.notna(), "")
    return templates.get_template("report.html.jinja").render(
        name=results.output_dir.resolve().name,
        labels=labels,
        lines=lines[:_MOST_ROWS],
        more=cut or len(lines) > _MOST_ROWS,
        findings=overview.findings(results),
        most=_MOST_ROWS,
        charts=list(charts.charts(results)),
        settings=settings,
        keys=[(key, len({repr(case.get(key)) for case in settings.values()}) > 1) for key in keys],
        runs=runs.to_dict("records"),
        simulated=any(info.get("simulated") for info in results.infos.values()),
    )


def report(output_dir: str | Path) -> Results:
    """Rebuild the tables and the report from the raw files."""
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
