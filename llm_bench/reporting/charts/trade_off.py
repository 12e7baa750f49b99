"""The chart that a sweep over loads is read by: each user's speed against each GPU's, with the SLO and the cost."""

from __future__ import annotations

from collections.abc import Sequence

from llm_bench.analysis.comparison.contrasts import Contrast, Contrasts
from llm_bench.analysis.comparison.difference import Standing
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.overview import CaseSeries, Column, Row, label
from llm_bench.reporting import phrases
from llm_bench.reporting.answers import loads
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.figures import MOST_SERIES, look_of
from llm_bench.reporting.charts.parts import Chart, Json, Panel
from llm_bench.reporting.figures import marked
from llm_bench.reporting.numbers import show
from llm_bench.store.run_record import RunRecord

_COLUMNS = Column(catalog.TPOT.name, "p50"), Column(catalog.OUTPUT_THROUGHPUT.name, "value")
_MOST_CLAIMS = 4


def trade_off(contrasts: Contrasts) -> Chart | None:
    every = [curve for series in contrasts.overview.measured for curve in loads.curves_of(series)]
    known = [curve._replace(rows=[row for row in curve.rows if _has_both(row)]) for curve in every]
    curves, left_out = parts.at_most([curve for curve in known if curve.rows[1:]], MOST_SERIES, "curves")
    if not curves:
        return None
    records = [curve.rows[0].case.record for curve in curves]
    by_gpu = all(map(_gpus, records))
    units = [_gpus(record) if by_gpu else record.setting("replicas") or 1 for record in records]
    limits = sorted(filter(None, {record.slo_limits.get("tpot") for record in records}))
    layout = {
        "xaxis": parts.from_zero("tokens/s for each user (1 / tpot p50)"),
        "yaxis": parts.from_zero(f"output tokens/s for each {'GPU' if by_gpu else 'replica'}"),
        "shapes": [_slo_line(limit) for limit in limits],
    }
    data = [_trace(curve, count) for curve, count in zip(curves, units, strict=True)]
    caption = ["Up and to the right is better, and each point is one load."]
    if any(any(record.slo_limits.values()) for record in records):
        caption.append("A cross misses the SLO.")
    if any(trace["mode"].endswith("text") for trace in data):
        caption.append("The label is the cost of a million output tokens, at the highest load that is no cross.")
    series = list(dict.fromkeys(curve.rows[0].series for curve in curves))
    if len(series) > 1:
        caption.append(_claims(contrasts, dict(zip((curve.rows[0].series for curve in curves), units, strict=True))))
    panel = Panel("Speed for each user against throughput", data, layout, height=380)
    looks = list(map(look_of, series))
    return Chart("users", "Each user's speed against throughput", " ".join(caption) + left_out, [panel], looks)


def _has_both(row: Row) -> bool:
    return all((cell := row.cells.get(column)) and cell.value for column in _COLUMNS)


def _gpus(record: RunRecord) -> int:
    """0 if that is not known."""
    return 0 if record.spans_machines or record.simulated else len(record.engine_gpus or record.gpus)


def _slo_line(tpot_s: float) -> Json:
    line = parts.level_line(0, f"SLO: tpot {show(tpot_s, 's')}")
    line["label"]["textposition"] = "middle"
    return line | {"xref": "x", "yref": "paper", "x0": 1 / tpot_s, "x1": 1 / tpot_s, "y0": 0, "y1": 1}


def _trace(curve: loads.Curve, units: int) -> Json:
    look, rows = look_of(curve.rows[0].series), curve.rows
    tpots, totals = ([row.cells[column] for row in rows] for column in _COLUMNS)
    speeds, each = [1 / (cell.value or 1) for cell in tpots], [(cell.value or 0) / units for cell in totals]
    costs = [row.cell(catalog.COST_PER_MILLION_TOKENS) for row in rows]
    texts = [
        parts.hover(
            look.name,
            f"{curve.key}={label(row.point[curve.key])}",
            f"{show(speed, 'tokens/s')} for each user, and {marked(total)} in all",
            f"{marked(cost)} per million output tokens" if cost else "",
            f"{marked(met)} met the SLO" if (met := row.cell(catalog.SLO_ATTAINMENT)) else "",
        )
        for row, speed, total, cost in zip(rows, speeds, totals, costs, strict=True)
    ]
    best = len(curve.met) - 1
    labels = [show(cost.value, "currency") if cost and place == best else "" for place, cost in enumerate(costs)]
    mode = "lines+markers+text" if any(labels) else "lines+markers"
    trace = look.trace(speeds, each, mode, text=labels, textposition="top right", **parts.on_hover(texts))
    trace["marker"]["symbol"] = [look.symbol if loads.is_within_slo(row) else "x" for row in rows]
    across = [(1 / ends[1], 1 / ends[0]) if (ends := cell.interval) and ends[0] else None for cell in tpots]
    up = [(ends[0] / units, ends[1] / units) if (ends := cell.interval) else None for cell in totals]
    errors = {"error_x": (speeds, across), "error_y": (each, up)}
    return trace | {name: parts.error_bars(*own, look.colour) for name, own in errors.items()} | {"cliponaxis": False}


def _claims(contrasts: Contrasts, units: dict[CaseSeries, int]) -> str:
    """A case beats another at a load if it is shown to be better on one axis, and is no worse on the other."""
    wins: dict[tuple[str, str], list[str]] = {}
    for series, base in contrasts.bases.items():
        for row in series.rows.values() if units.get(series) == units.get(base) else ():
            if winner := _winner([contrasts.to_base(row, column) for column in _COLUMNS]):
                names = (series.name, base.name) if winner == Standing.BETTER else (base.name, series.name)
                wins.setdefault(names, []).append(loads.load_of(row))
    said = [f"{one} beats {other} at {phrases.listed(at)}." for (one, other), at in wins.items()]
    return " ".join(said[:_MOST_CLAIMS]) or "The intervals do not show that any case beats another."


def _winner(both: Sequence[Contrast | None]) -> Standing | None:
    if not all(each and each.standing for each in both):
        return None
    shown = {each.standing for each in both if each and each.differs}
    return shown.pop() if len(shown) == 1 else None
