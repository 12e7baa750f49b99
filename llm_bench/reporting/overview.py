"""The answer that the console and the report open with: the cases side by side, and the findings in brief."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

from llm_bench.analysis import stats
from llm_bench.analysis.tables import Results

_HEADLINES = {
    "value": "load_time startup_time max_rate cold_latency prefill_latency decode_latency prefill_throughput "
    "decode_throughput output_throughput steady_output_throughput request_throughput goodput slo_attainment "
    "requests_failed sync_bandwidth memory_freed cycle_time energy_per_token max_sequence_len "
    "planned_cache_hit_rate cache_hit_rate step_time time_per_token",
    "p50": "ttft tpot e2e_latency load_adapter_latency unload_adapter_latency list_adapters_latency swap_ttft "
    "sync_weights_latency sync_ttft stall sleep_latency wake_latency wake_ttft",
    "p99": "ttft",
    "max": "gpu_memory host_memory",
}
_SHOWN = {(metric, stat) for stat, names in _HEADLINES.items() for metric in names.split()}
_BY_PHASE = ("startup_time", "cycle_time", "wake_latency")
_ONLY_IF_SET = ("requests_failed", "planned_cache_hit_rate", "cache_hit_rate")
_HIGHER = (
    "slo_attainment",
    "requests_ok",
    "output_tokens",
    "memory_freed",
    "max_sequence_len",
    "cache_hit_rate",
    "healthy",
)
_SEVERITIES = ("error", "warning", "info")


def higher_is_better(metric: str, unit: str) -> bool:
    return unit.endswith(("/s", "/J")) or metric in _HIGHER or metric in ("kv_cache_tokens", "kv_cache_blocks")


def show(value: float | None, unit: str) -> str:
    if value is None or math.isnan(value):
        return ""
    if unit == "share":
        return f"{value:.1%}"
    if unit.startswith("bytes"):
        scale, name = (1 << 30, "GiB") if value >= 1 << 30 else (1 << 20, "MiB")
        value, unit = value / scale, unit.replace("bytes", name)
    elif unit == "s" and value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 or value == 0 else (value * 1e6, "µs")
    return (
        f"{value:,.0f} {unit}".removesuffix(" count") if value >= 1000 else f"{value:.3g} {unit}".removesuffix(" count")
    )


def point_name(point: str) -> str:
    return " ".join(f"{name}={value}" for name, value in json.loads(point).items())


@dataclass
class Cell:
    text: str
    launches: dict[int, float]
    ratio: str = ""
    judgement: str = ""  # better, worse, within noise, or one launch


@dataclass
class Line:
    point: str
    name: str
    cells: dict[str, Cell]


def side_by_side(results: Results, most_cases: int) -> tuple[list[str], list[Line], int]:
    """The cases' labels, a line for each headline figure with ratios to the first case, and how many cases are cut."""
    label_of = {id: info["label"] for id, info in results.infos.items()}
    table = results.launches.assign(label=results.launches["run_id"].map(label_of)).dropna(subset="value")
    every = list(dict.fromkeys(table["label"]))
    labels = every[:most_cases]
    table = table[table["label"].isin(labels) & (table["device"] + table["replica"] + table["adapter"] == "")]
    table = table[table["metric"].isin({metric for metric, _ in _SHOWN})]
    found: dict[tuple[str, ...], dict[str, list[Any]]] = {}
    for row in table.itertuples():
        probe = '"probe"' in row.point and (row.metric, row.stat) not in (("slo_attainment", "value"), ("ttft", "p99"))
        tail_in_batch = row.stat == "p99" and row.scenario not in ("serve", "capacity")
        if (
            (row.metric, row.stat) in _SHOWN
            and (not row.phase or row.metric in _BY_PHASE)
            and not (probe or tail_in_batch)
        ):
            key = row.point, row.metric, row.stat, row.phase, row.unit
            found.setdefault(key, {}).setdefault(row.label, []).append(row)
    lines, ratios = [], []
    for (point, metric, stat, phase, unit), cases in found.items():
        if metric in _ONLY_IF_SET and not any(row.value for rows in cases.values() for row in rows):
            continue
        cells = {}
        for label, rows in cases.items():
            mark = next((f" ({row.method})" for row in rows if row.method in ("estimated", "chunks")), "")
            launches = {row.repeat: row.value for row in rows}
            cells[label] = Cell(show(sum(launches.values()) / len(launches), unit) + mark, launches)
        base = cells.get(labels[0])
        for cell in cells.values():
            if base and cell is not base and min(*base.launches.values(), *cell.launches.values()) > 0:
                paired = base.launches.keys() == cell.launches.keys()
                sides = ([side.launches[repeat] for repeat in sorted(side.launches)] for side in (base, cell))
                ratios.append((cell, stats.ratio(next(sides), next(sides), paired), higher_is_better(metric, unit)))
        lines.append(Line(point_name(point), " ".join(filter(None, (metric, phase, stat * (stat != "value")))), cells))
    for cell, ratio, higher in ratios:
        low, high = ratio.interval()
        cell.ratio = f"x{ratio.value:.2f}" + (f" [{low:.2f}, {high:.3g}]" if ratio.launches > 1 else "")
        real = "better" if (low > 1) == higher else "worse"
        cell.judgement = "one launch" if ratio.launches < 2 else "within noise" if low <= 1 <= high else real
    order = list(dict.fromkeys(line.point for line in lines))
    return labels, sorted(lines, key=lambda line: order.index(line.point)), len(every) - len(labels)


def findings(results: Results) -> list[tuple[str, str, str, str]]:
    """Severity, check, where and detail: one line for each check and case, the gravest first."""
    groups: dict[tuple[str, str, str], list[Any]] = {}
    for row in results.checks.itertuples():
        label = results.infos.get(row.run_id, {}).get("label", row.run_id)
        about_trial = isinstance(row.trial, int) or hasattr(row.trial, "item")
        groups.setdefault((row.severity, row.check, label if about_trial else row.detail), []).append(
            (label, row.detail)
        )
    lines = []
    for (severity, check, _), rows in groups.items():
        labels = list(dict.fromkeys(label for label, _ in rows))
        where = ", ".join(labels[:4]) + (f" and {len(labels) - 4} more" if labels[4:] else "")
        where += f", {len(rows)} times" if len(rows) > len(labels) else ""
        lines.append((severity, check, where, rows[0][1]))
    return sorted(lines, key=lambda line: _SEVERITIES.index(line[0]) if line[0] in _SEVERITIES else 1)


def as_console_text(results: Results) -> str:
    labels, lines, cut = side_by_side(results, most_cases=12)
    out = []
    for start in range(0, len(labels), 4):
        shown = labels[start : start + 4]
        rows, point = [["", *shown]], None
        for line in lines:
            if line.cells.keys() & set(shown):
                rows += [[line.point or "the whole run"]] if line.point != point else []
                cells = [line.cells.get(label, Cell("", {})) for label in shown]
                rows.append([f"  {line.name}", *(f"{cell.text}  {cell.ratio}".strip() for cell in cells)])
                point = line.point
        widths = [max(len(row[i]) for row in rows if len(row) > 1) for i in range(len(shown) + 1)]
        out += [
            "   ".join(text.ljust(width) for text, width in zip(row, widths, strict=False)).rstrip() for row in rows
        ]
        out.append("")
    if cut:
        out.append(f"{cut} more case(s) are in summary.csv.")
    if any(cell.judgement == "one launch" for line in lines for cell in line.cells.values()):
        out.append("Ratios are to the first column. One launch cannot tell them from noise: add -m repeat='range(5)'.")
    notes = findings(results)
    out += [f"{severity}: {check} ({where}): {detail}" for severity, check, where, detail in notes[:30]]
    out += [f"{len(notes) - 30} more findings are in checks.csv."] if notes[30:] else []
    return "\n".join([*out, f"Results: {results.output_dir} (summary.csv, report.html)"])
