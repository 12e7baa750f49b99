"""report.html: the failures, the answer and the chart that shows it, with everything else folded away below."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.results import Results
from llm_bench.records import Metric, Point
from llm_bench.reporting import html_file, notices, setup
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.answers.capacity import RateTried
from llm_bench.reporting.answers.experiment import answer
from llm_bench.reporting.brief_table import about_base, about_ratios, brief_table
from llm_bench.reporting.charts import figures, launches
from llm_bench.reporting.charts.parts import Chart
from llm_bench.reporting.charts.probes import probes
from llm_bench.reporting.contrasts import Contrasts
from llm_bench.reporting.numbers import show_time
from llm_bench.reporting.overview import Column, Overview, Row, point_names

_MOST_ROWS = 500
_MOST_DETAILED_ROWS = 200
_CHARTED = (catalog.TTFT, catalog.TPOT, catalog.E2E_LATENCY)


class _PointTable(NamedTuple):
    point: Point
    columns: list[Column]
    rows: list[Row]


def render(results: Results) -> str:
    overview = Overview(results)
    contrasts = Contrasts(overview)
    charts = _charts(contrasts)
    records = list(results.records.values())
    return html_file.render(
        "report.html.jinja",
        charts,
        name=", ".join(results.parts) or results.output_dir.resolve().name,
        models=list(dict.fromkeys(str(record.model) for record in records if record.model)),
        tags=list(dict.fromkeys(f"{key}={value}" for record in records for key, value in record.keys.tags.items())),
        began=show_time(min(record.started_at for record in records)) if records else "",
        simulated=any(record.simulated for record in records),
        failures=notices.failures(overview),
        answer=[*answer(contrasts), *filter(None, [about_base(overview)])],
        lead=charts[0] if charts else None,
        other_charts=charts[1:],
        table=brief_table(contrasts, _MOST_ROWS),
        contrasts=contrasts,
        about_ratios=about_ratios(contrasts) if contrasts.bases else "",
        point_tables=_point_tables(overview),
        detailed_rows_left_out=max(0, len(overview.rows) - _MOST_DETAILED_ROWS),
        searches=_searches(overview),
        findings=notices.remarks(overview),
        metrics=_metrics(overview),
        settings=setup.settings(results),
        hardware=setup.hardware(results),
        commands=setup.commands(results),
        runs=results.runs.astype(object).where(results.runs.notna(), "").to_dict("records"),
        files=_files(results),
        most_rows=_MOST_ROWS,
    )


def _charts(contrasts: Contrasts) -> list[Chart]:
    """The first is the one panel that shows the answer. If its chart has others, that also comes whole."""
    overview = contrasts.overview
    every = [
        figures.failed_requests(overview),
        probes(overview),
        figures.ratios(contrasts),
        figures.over_load(overview),
        figures.values(overview),
        figures.phases(overview),
        launches.distributions(overview),
        launches.over_time(overview),
        launches.timelines(overview),
        figures.resources(overview),
        launches.meters(overview),
    ]
    charts = {chart.id: chart for chart in every if chart}
    lead = next((charts[id] for id in (*_preferred(overview), *charts) if id in charts), None)
    if lead is None:
        return []
    first = dataclasses.replace(lead, id="answer", panels=lead.panels[:1])
    return [first, *(chart for chart in charts.values() if chart is not lead or lead.panels[1:])]


def _preferred(overview: Overview) -> list[str]:
    """The charts that show this answer better than those that come first."""
    rows = overview.rows
    if any(row.failed for row in rows):
        return []
    if len(overview.measured) > 1:
        return ["values"] if overview.results.probes else []
    if any(row.cell(catalog.STARTUP_TIME) or row.cell(catalog.JOB_TIME) for row in rows):
        return ["phases"]
    loaded = [row for row in rows if row.served]
    return ["distributions"] if len(loaded) == 1 and loaded[0].cell(catalog.MEASURED_TIME) else []


def _point_tables(overview: Overview) -> list[_PointTable]:
    by_point: dict[Point, list[Row]] = {}
    for row in overview.rows[:_MOST_DETAILED_ROWS]:
        by_point.setdefault(row.point, []).append(row)
    return [
        _PointTable(point, columns, rows) for point, rows in by_point.items() if (columns := overview.columns(rows))
    ]


def _searches(overview: Overview) -> dict[str, list[RateTried]]:
    found = {}
    for series in overview.series[: figures.MOST_SERIES]:
        own = capacity.probes_of(overview, series)
        for search, name in point_names(list(dict.fromkeys(probe.search for probe in own))).items():
            found[f"{series.name} {name}".strip()] = capacity.rates_tried(
                [each for each in own if each.search == search]
            )
    return found


def _metrics(overview: Overview) -> dict[str, Metric]:
    only_embeds = all(record.embeds for record in overview.results.records.values())
    charted = [catalog.E2E_LATENCY] if only_embeds else _CHARTED
    shown = [*(cell.metric for row in overview.rows for cell in row.cells.values()), *charted]
    return dict(sorted({metric.name: metric for metric in shown}.items()))


def _files(results: Results) -> dict[str, str]:
    """Each link's text, and its address from the page."""
    names = ["summary.csv", "metrics.csv", "runs.csv", "checks.csv"]
    if len(results.over_time):
        names.append("over_time.csv")
    if results.gate and (results.output_dir / "comparison.csv").exists():
        names.append("comparison.csv")
    files = {name: name for name in names}
    for name, part in results.parts.items():
        path = os.path.relpath(part.output_dir.resolve() / "report.html", results.output_dir.resolve())
        if Path(results.output_dir.resolve(), path).exists():
            files[f"the report of {name}"] = "./" + quote(path, errors="surrogateescape")
    return files
