"""Energy, memory and the engine's gauges over a window, each with its method or the reason that it is empty."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from llm_bench.analysis.figures import Figure
from llm_bench.store.reader import Run, Series

_JOULES_PER_KWH = 3.6e6
_GAUGES = {"kv_cache_usage": "share", "requests_running": "count", "requests_waiting": "count"}
_ENGINE_SIZES = {
    "weights_bytes": "bytes",
    "kv_cache_bytes": "bytes",
    "kv_cache_blocks": "count",
    "kv_cache_tokens": "tokens",
}
_UNSAMPLED = "no sample fell inside the window"


def devices(run: Run) -> list[str]:
    return [str(gpu["index"]) for gpu in run.info.get("gpus", [])]


def _absent(run: Run, meter: str) -> str:
    absent = run.info.get("absent_meters", {})
    return str(absent.get("gpu" if meter.startswith("gpu") else meter) or "the meter gave no reading")


def _fault(series: Series, rows: slice) -> str:
    return next((str(note) for note in series.note[rows][np.isnan(series.value[rows])]), "")


def _joules(run: Run, meter: str, device: str, start: float, end: float, phase: str) -> Figure:
    """The difference of a counter, read at the window's edges from the samples on both sides of each."""
    series, shortest_s = run.series.get((meter, device)), run.info["config"]["meters"]["min_window_s"]
    figure = Figure(meter, "J", None, method=series.method if series else "", device=device, phase=phase)
    if series is None:
        figure.note = _absent(run, meter)
        return figure
    if end - start < shortest_s:
        figure.note = f"the window is shorter than meters.min_window_s={shortest_s:g}, too short for the sensors"
        return figure
    first, last = series.time.searchsorted(start, "right") - 1, series.time.searchsorted(end)
    rows = slice(max(first, 0), last + 1)
    if (fault := _fault(series, rows)) or first < 0 or last == len(series.time):
        figure.note = fault or "the samples do not cover the window"
    else:
        before, after = np.interp([start, end], series.time[rows], series.value[rows])
        figure.value, figure.note = (
            (after - before, series.note[0]) if after > before else (None, "the counter stood still")
        )
    return figure


def _added(metric: str, parts: Sequence[Figure], phase: str) -> Figure:
    """A sum is unknown if any part is, and estimated if any part is."""
    methods = sorted({part.method for part in parts} - {""})
    method = "estimated" if "estimated" in methods else "+".join(methods)
    if unknown := next((part for part in parts if part.value is None), None):
        return Figure(metric, "J", None, method=method, note=unknown.note, phase=phase)
    note = parts[0].note if metric == "gpu_energy" else ""
    return Figure(metric, "J", sum(part.value for part in parts), method=method, note=note, phase=phase)


def _scaled(source: Figure, metric: str, unit: str, over: float, factor: float = 1.0) -> Figure:
    value = None if source.value is None or not over else source.value * factor
    note = source.note if over or source.value is None else "no token was generated"
    return Figure(
        metric, unit, value, over=over or 1, method=source.method, note=note, device=source.device, phase=source.phase
    )


def energy(
    run: Run, start: float, end: float, phase: str = "", tokens: float | None = None, passes: int = 1
) -> Iterator[Figure]:
    """Joules are for one of `passes`. `tokens` are those of the whole window."""
    options = run.info["config"]["meters"]
    if not options["energy"]:
        return
    cards = [_joules(run, "gpu_energy", device, start, end, phase) for device in devices(run)]
    gpu = (
        _added("gpu_energy", cards, phase)
        if cards
        else Figure("gpu_energy", "J", None, note=_absent(run, "gpu"), phase=phase)
    )
    cpu, ram = (_joules(run, meter, "", start, end, phase) for meter in ("cpu_energy", "ram_energy"))
    present = [gpu] * bool(cards) + [part for part in (cpu, ram) if (part.metric, "") in run.series]
    if phase and not present:
        return
    total = _added("total_energy", present or [cpu], phase)
    # An engine on a GPU that cannot be read has no energy figure: the rest would pass for the whole.
    if not cards and run.info.get("settings", {}).get("device") == "cuda":
        present, total = [], _added("total_energy", [gpu], phase)
    if phase != "idle":
        for part in (*cards, gpu, cpu, ram, total):
            yield _scaled(part, part.metric, "J", passes)
    for part in (*cards, gpu, cpu):
        yield _scaled(part, part.metric.replace("energy", "power"), "W", end - start)
    if tokens is None:
        return
    sensed = [part for part in present if part.method != "estimated"]
    basis = _added("energy", sensed, phase) if sensed else total
    yield _scaled(basis, "energy_per_token", "J/token", tokens)
    known = basis.value is not None
    yield Figure(
        "tokens_per_joule",
        "tokens/J",
        tokens if known else None,
        over=basis.value or 1,
        method=basis.method,
        note=basis.note,
        phase=phase,
    )
    for metric, unit, per_kwh in (
        ("co2_per_million_tokens", "g", run.info.get("grid_intensity")),
        ("cost_per_million_tokens", "currency", options["price_per_kwh"]),
    ):
        if per_kwh is not None and not phase:
            yield _scaled(total, metric, unit, tokens, 1e6 * per_kwh / _JOULES_PER_KWH)


def inside(series: Series, start: float, end: float) -> slice:
    return slice(series.time.searchsorted(start), series.time.searchsorted(end, "right"))


def _peak(run: Run, meter: str, names: Sequence[str], start: float, end: float, **labels: Any) -> Figure:
    """The highest sum over the devices at one time, which can be less than the sum of their peaks."""
    figure = Figure(meter, "bytes", None, "peak", **labels)
    found = [run.series.get((meter, name)) for name in names]
    if not found or None in found:
        figure.note = _absent(run, meter)
        return figure
    lead, *others = (series for series in found if series)
    rows, figure.method = inside(lead, start, end), lead.method
    totals = lead.value[rows].copy()
    for series in others:  # read just after the lead, in the same round
        totals += series.value[np.searchsorted(series.time, lead.time[rows]).clip(max=len(series.time) - 1)]
    # While it loads, an engine is not yet on its GPU.
    usable = totals[~np.isnan(totals)] if meter == "gpu_process_memory" else totals
    if len(usable) and not np.isnan(usable).any():
        figure.value = usable.max()
    else:
        faults = (_fault(series, slice(max(rows.start - 1, 0), rows.stop + 1)) for series in (lead, *others))
        figure.note = next(filter(None, faults), _UNSAMPLED)
    return figure


def memory(run: Run, start: float, end: float, phase: str = "") -> Iterator[Figure]:
    if not run.info["config"]["meters"]["memory"]:
        return
    cards = devices(run)
    for device in cards:
        yield _peak(run, "gpu_memory", [device], start, end, device=device, phase=phase)
    if cards or not phase:
        yield _peak(run, "gpu_memory", cards, start, end, phase=phase)
    if cards and run.info.get("local"):
        yield _peak(run, "gpu_process_memory", cards, start, end, phase=phase)
    if run.info.get("local") or not phase:
        yield _peak(run, "host_memory", [""], start, end, phase=phase)


def gauges(run: Run, start: float, end: float) -> Iterator[Figure]:
    """With several replicas, the whole has the sum of their preemptions, and the highest of their peaks."""
    for meter in (*_GAUGES, "preemptions"):
        parts = []
        for (name, replica), series in run.series.items():
            if name != meter:
                continue
            if meter == "preemptions":
                before, after = np.searchsorted(series.time, start, "right") - 1, np.searchsorted(series.time, end)
                value = series.value[after] - series.value[before] if before >= 0 and after < len(series.time) else None
            else:
                values = series.value[inside(series, start, end)]
                value = values.max() if len(values) else None
            kind: Any = "sum" if meter == "preemptions" else "peak"
            note = _UNSAMPLED if value is None else ""
            parts.append(
                Figure(
                    meter, _GAUGES.get(meter, "count"), value, kind, method=series.method, note=note, replica=replica
                )
            )
        yield from parts
        if len(parts) > 1:
            values = [part.value for part in parts]
            whole = None if None in values else sum(values) if meter == "preemptions" else max(values)
            yield Figure(
                meter, parts[0].unit, whole, parts[0].kind, method=parts[0].method, note=_UNSAMPLED * (whole is None)
            )


def engine_sizes(run: Run) -> Iterator[Figure]:
    for key, unit in _ENGINE_SIZES.items():
        if (value := run.info.get("settings", {}).get(key)) is not None:
            yield Figure(key, unit, value, method="engine")
