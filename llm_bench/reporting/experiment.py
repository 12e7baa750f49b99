"""An experiment as the console and report.html show it: the failures, the answer, and then the figures."""

from __future__ import annotations

import dataclasses

from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.names import short_commits
from llm_bench.analysis.results.overview import Column, Overview, point_names
from llm_bench.analysis.results.results import Results
from llm_bench.records import Metric
from llm_bench.records.words import counted
from llm_bench.reporting import notices, setup
from llm_bench.reporting.answers import capacity
from llm_bench.reporting.answers.experiment import about_base, answer
from llm_bench.reporting.answers.loads import over_their_limits
from llm_bench.reporting.answers.modes import ModeCosts
from llm_bench.reporting.charts import figures, launches, steps
from llm_bench.reporting.charts.launches import probes
from llm_bench.reporting.charts.parts import Chart
from llm_bench.reporting.charts.trade_off import trade_off
from llm_bench.reporting.document import (
    Answer,
    Block,
    ColumnRole,
    Definitions,
    Document,
    Failures,
    Findings,
    Footer,
    Heading,
    Links,
    PageSection,
    Paragraph,
    Table,
    link_to,
)
from llm_bench.reporting.numbers import show, show_time
from llm_bench.reporting.tables import brief_table, point_tables

_MOST_LAUNCHES = 500
_MOST_PROBED_CASES = 4
_CHARTED = (catalog.TTFT, catalog.TPOT, catalog.E2E_LATENCY)
_SIMULATED = "Simulated device: these figures show the engine's own cost, and no model's."


def summary(results: Results) -> Document:
    """For about one screen."""
    overview = Overview(results)
    contrasts = Contrasts(overview)
    blocks: list[Block] = [
        Failures(notices.failures(overview)),
        Answer([*answer(contrasts), *about_base(overview)]),
        *ModeCosts(overview).table(),
        brief_table(contrasts, for_page=False),
        *_probes_in_brief(overview),
        Findings(notices.remarks(overview)),
        Footer(f"Results: {results.output_dir} (wide.csv, summary.csv, report.html)"),
    ]
    return Document(_name(results), blocks)


def page(results: Results, gate: Document | None = None) -> Document:
    """It opens with the answer and the chart that shows it, or with a gate's. Everything else is folded away below."""
    overview = Overview(results)
    contrasts = Contrasts(overview, are_judged=gate is not None)
    charts, failures, remarks = _charts(contrasts), notices.failures(overview), notices.remarks(overview)
    table, searches = brief_table(contrasts, for_page=True), _probe_tables(overview)
    if gate:
        *said, lead = gate.blocks
        shown: list[Block] = [lead]
    else:
        said = [Answer([*answer(contrasts), *about_base(overview)])]
        shown, charts = _with_lead(charts, overview)
        shown[:0] = ModeCosts(overview).table()
    blocks: list[Block] = [
        Paragraph(_subtitle(results), "quiet"),
        Failures(failures),
        *said,
        Paragraph(_banner(results), "banner"),
        notices.pointer_to_warnings(remarks),
        *shown,
    ]
    sections = [
        *(gate.sections if gate else ()),
        PageSection("results", "Results", [table if table.rows else Paragraph("Nothing was measured.")], not gate),
        *([PageSection("probe-list", "Probes by rate", searches)] if searches else []),
        PageSection("findings", "Findings", [Findings([*failures, *remarks])]),
        *map(PageSection.of_chart, charts),
        PageSection("figures", "All headline figures", point_tables(contrasts)),
        PageSection("settings", "Settings", setup.settings(results)),
        PageSection("reproduce", "Hardware and command", [*setup.hardware(results), *setup.commands(results)]),
        PageSection("launches", "Launches", [_launches(results)]),
        PageSection("definitions", "Definitions", [Definitions(_metrics(overview))]),
        PageSection("files", "Files", [Links(_files(results))]),
    ]
    return Document(_name(results), blocks, sections)


def _banner(results: Results) -> str:
    records = results.records.values()
    if forecast := next((record.forecast for record in records if record.forecast), None):
        return f"Forecast: the figures that say so were not measured, and rest on the steps of {forecast.source}."
    return _SIMULATED if any(record.simulated for record in records) else ""


def _name(results: Results) -> str:
    return ", ".join(results.parts) or results.output_dir.resolve().name


def _subtitle(results: Results) -> str:
    records, count = results.records.values(), len(results.runs)
    began = [show_time(min(record.started_at for record in records))] if records else []
    models = list(dict.fromkeys(str(record.model) for record in records if record.model))
    tags = list(dict.fromkeys(f"{key}={value}" for record in records for key, value in record.keys.tags.items()))
    return " · ".join([counted(count, "launch"), *began, *models[:3], *map(short_commits, tags[:6])])


def _charts(contrasts: Contrasts) -> list[Chart]:
    overview = contrasts.overview
    every = [
        figures.failed_requests(overview),
        probes(overview),
        figures.ratios(contrasts),
        figures.over_load(overview),
        figures.against_slo(overview),
        trade_off(contrasts),
        figures.values(overview),
        figures.phases(overview),
        steps.where_time_went(overview),
        steps.engine_states(overview),
        launches.distributions(overview),
        launches.over_time(overview),
        launches.timelines(overview),
        figures.resources(overview),
        launches.meters(overview),
    ]
    return [chart for chart in every if chart]


def _with_lead(charts: list[Chart], overview: Overview) -> tuple[list[Block], list[Chart]]:
    """The one panel that shows the answer, and the other charts. If its chart has more panels, that stays whole."""
    by_id = {chart.id: chart for chart in charts}
    lead = next((by_id[id] for id in (*_preferred(overview), *by_id) if id in by_id), None)
    has_failures_only = all(series.has_failed for series in overview.series)
    if lead is None or (has_failures_only and lead.id != "failed"):
        return [], charts
    first = dataclasses.replace(lead, id="answer", panels=lead.panels[:1])
    return [first], [chart for chart in charts if chart is not lead or lead.panels[1:]]


def _preferred(overview: Overview) -> list[str]:
    """The charts that show this answer better than those that come first."""
    rows = overview.rows
    if any(row.work.failed for row in rows):
        return []
    if (with_slo := [row for row in rows if row.cell(catalog.SLO_ATTAINMENT)]) and not overview.results.probes:
        broken = (row.cells.get(Column(*cell.key[1:3])) for row in with_slo for cell in over_their_limits(row))
        return ["load", "slo"] if all(broken) else ["slo"]  # a curve has only the p99
    if ModeCosts(overview).are_settled:
        return ["time"]
    if len(overview.measured) > 1:
        return ["values"] if overview.results.probes else []
    if any(row.cell(catalog.STARTUP_TIME) or row.cell(catalog.JOB_TIME) for row in rows):
        return ["phases"]
    loaded = [row for row in rows if row.work.served]
    return ["distributions"] if len(loaded) == 1 and loaded[0].cell(catalog.MEASURED_TIME) else []


def _probes_in_brief(overview: Overview) -> list[Block]:
    """Only where each case has one search, and they are few. The page has them all."""
    searches = {(probe.run_id, probe.search) for probe in overview.results.probes}
    if not 0 < len(searches) <= min(_MOST_PROBED_CASES, len(overview.series)):
        return []
    paragraphs: list[Block] = []
    for series in overview.series:
        by_outcome: dict[str, list[str]] = {}
        for tried in capacity.rates_tried(capacity.probes_of(overview, series)):
            if tried.met:
                by_outcome.setdefault("met", []).append(show(tried.load, "count"))
            if tried.missed:
                by_outcome.setdefault(tried.reason, []).append(show(tried.load, "count"))
        if by_outcome:
            outcomes = "; ".join(f"{outcome} at {', '.join(rates)}" for outcome, rates in by_outcome.items())
            whose = f" of {series.name}" if len(overview.series) > 1 else ""
            paragraphs.append(Paragraph(f"Probes{whose}: {outcomes}."))
    return paragraphs


def _probe_tables(overview: Overview) -> list[Table]:
    tables = []
    for series in overview.series[: figures.MOST_SERIES]:
        own = capacity.probes_of(overview, series)
        for search, name in point_names(list(dict.fromkeys(probe.search for probe in own))).items():
            rates = capacity.rates_tried([each for each in own if each.search == search])
            rows = [[f"{each.load:g}", str(each.met or ""), str(each.missed or ""), each.reason] for each in rates]
            headings = list(map(Heading, (capacity.LOAD_UNITS[own[0].load_name], "met", "missed", "why")))
            tables.append(Table(headings, rows, title=f"{series.name} {name}".strip()))
    return tables


def _launches(results: Results) -> Table:
    headings = [*map(Heading, ("launch", "case", "status", "started")), Heading("error", ColumnRole.NOTE)]
    rows = results.runs.reindex(columns=["run_id", "label", "status", "started", "error"]).astype(object)
    texts = rows.where(rows.notna(), "").to_numpy().tolist()
    return Table(
        headings, texts[:_MOST_LAUNCHES], "runs", rows_left_out=len(texts[_MOST_LAUNCHES:]), rest_in="runs.csv"
    )


def _metrics(overview: Overview) -> list[Metric]:
    only_embeds = all(record.embeds for record in overview.results.records.values())
    charted = [catalog.E2E_LATENCY] if only_embeds else _CHARTED
    shown = [*(cell.metric for row in overview.rows for cell in row.cells.values()), *charted]
    return sorted({metric.name: metric for metric in shown}.values(), key=lambda metric: metric.name)


def _files(results: Results) -> dict[str, str]:
    """Each link's text, and its address from the page."""
    names = ["wide.csv", "summary.csv", "metrics.csv", "runs.csv", "checks.csv"]
    if len(results.over_time):
        names.append("over_time.csv")
    files = {name: name for name in (*(["comparison.md", "comparison.csv"] if results.gate else []), *names)}
    for name, part in results.parts.items():
        if link := link_to(part.output_dir / "report.html", results.output_dir):
            files[f"the report of {name}"] = link
    return files
