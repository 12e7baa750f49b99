"""Energy and power over a window, each with its method or the reason that it is empty."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Breakdown, Figure
from llm_bench.records import JOULES_PER_KWH, Metric
from llm_bench.store.stored import Run

ESTIMATED = "estimated"  # the `method` of a figure that no sensor measured
_LONGEST_GAP_S = 5.0  # between the two samples from which a counter is read at an edge


def energy_figures(
    run: Run, start: float, end: float, phase: str = "", tokens: float | None = None, passes: int = 1
) -> Iterator[Figure]:
    """If the window repeats its work `passes` times, joules are for one pass. `tokens` are those of all passes."""
    if not run.record.keys.meters.energy:
        return
    part = Breakdown(phase=phase)
    cards = [_joules(run, catalog.GPU_ENERGY, start, end, part._replace(device=card)) for card in run.gpu_devices]
    cpu = _joules(run, catalog.CPU_ENERGY, start, end, part)
    ram = _joules(run, catalog.RAM_ENERGY, start, end, part)
    metered = [figure for figure in (cpu, ram) if (figure.metric.name, "") in run.series]
    if cards:
        gpu = _sum(catalog.GPU_ENERGY, cards, part)
        metered.insert(0, gpu)
    else:
        gpu = Figure(catalog.GPU_ENERGY, note=run.why_absent("gpu"), part=part)
    if phase and not metered:  # the rows of the whole window already say why
        return
    if not cards and run.record.may_use_unmetered_gpus:
        metered = [gpu]  # unknown, as it should be: the energy of the rest would pass for the whole
    whole = _sum(catalog.TOTAL_ENERGY, metered or [cpu], part)

    if phase != "idle":
        for joules in (*cards, gpu, cpu, ram, whole):
            yield _divided(joules, joules.metric, passes)
        for joules in _from_power(run, start, end, part):
            yield _divided(joules, joules.metric, passes)
    for joules in (*cards, gpu):
        yield _divided(joules, catalog.GPU_POWER, end - start)
    yield _divided(cpu, catalog.CPU_POWER, end - start)
    if tokens is not None:
        measured = [figure for figure in metered if figure.method != ESTIMATED]
        yield from _per_token(_sum(catalog.TOTAL_ENERGY, measured, part) if measured else whole, tokens)
        if not phase:
            yield from _per_million_tokens(run, whole, tokens)


def total(run: Run, spans: Sequence[tuple[float, float]], part: Breakdown) -> Figure:
    """`total_energy` over several spans, which need only be long enough together."""
    parts = [(catalog.GPU_ENERGY, card) for card in run.gpu_devices]
    if not parts and run.record.may_use_unmetered_gpus:
        return Figure(catalog.TOTAL_ENERGY, note=run.why_absent("gpu"), part=part)
    parts += [(metric, "") for metric in (catalog.CPU_ENERGY, catalog.RAM_ENERGY) if (metric.name, "") in run.series]
    length_s = sum(end - start for start, end in spans)
    terms = [
        _joules(run, metric, start, end, part._replace(device=device), length_s)
        for metric, device in parts or [(catalog.CPU_ENERGY, "")]
        for start, end in spans
    ]
    return _sum(catalog.TOTAL_ENERGY, terms, part)


def _from_power(run: Run, start: float, end: float, part: Breakdown) -> list[Figure]:
    metric, devices = catalog.GPU_ENERGY_FROM_POWER, run.gpu_devices
    if not devices or not all((metric.name, card) in run.series for card in devices):
        return []
    cards = [_joules(run, metric, start, end, part._replace(device=card)) for card in devices]
    return [*cards, _sum(metric, cards, part)]


def _joules(
    run: Run, metric: Metric, start: float, end: float, part: Breakdown, length_s: float | None = None
) -> Figure:
    """The difference of a counter, read at the window's edges from the samples on both sides of each."""
    series = run.series.get((metric.name, part.device))
    if series is None:
        return Figure(metric, note=run.why_absent(metric.name), part=part)

    def unknown(why: str) -> Figure:
        return Figure(metric, method=series.method, note=why, part=part)

    shortest_s = run.record.keys.meters.min_window_s
    if (length_s or end - start) < shortest_s:
        return unknown(f"the window is shorter than meters.min_window_s={shortest_s:g}, too short for the sensors")
    first, last = int(series.time.searchsorted(start, "right")) - 1, int(series.time.searchsorted(end))
    rows = slice(max(first, 0), last + 1)
    if fault := series.fault(rows):
        return unknown(fault)
    if first < 0 or last == len(series.time) or last < first:
        return unknown("the samples do not cover the window")
    around_the_edges_s = np.diff(series.time[rows])[[0, -1]] if last > first else np.zeros(1)
    if around_the_edges_s.max() > _LONGEST_GAP_S:  # as when the command was suspended
        return unknown("the samples do not cover the window")
    before, after = np.interp([start, end], series.time[rows], series.value[rows])
    if after > before:
        return Figure(metric, after - before, method=series.method, note=series.note[0], part=part)
    return unknown("the counter stood still")


def _sum(metric: Metric, terms: Sequence[Figure], part: Breakdown) -> Figure:
    """A sum is unknown if any term is, and estimated if any term is."""
    methods = sorted({term.method for term in terms} - {""})
    method = ESTIMATED if ESTIMATED in methods else "+".join(methods)
    joules = 0.0
    for term in terms:
        if term.amount is None:
            return Figure(metric, method=method, note=term.note, part=part)
        joules += term.amount
    note = terms[0].note if metric is catalog.GPU_ENERGY else ""  # it says how the cards were read
    return Figure(metric, joules, method=method, note=note, part=part)


def _divided(joules: Figure, metric: Metric, over: float, factor: float = 1.0) -> Figure:
    """A large sweep calls this so often that `dataclasses.replace` would take a twentieth of its report's time."""
    if joules.amount is None:
        return Figure(metric, method=joules.method, note=joules.note, part=joules.part)
    if math.isnan(over):
        return Figure(metric, method=joules.method, note="the prompts' lengths are unknown", part=joules.part)
    if not over:
        return Figure(metric, method=joules.method, note="no token was generated", part=joules.part)
    return Figure(metric, joules.amount * factor, over, method=joules.method, note=joules.note, part=joules.part)


def _per_token(joules: Figure, tokens: float) -> Iterator[Figure]:
    yield (per_token := _divided(joules, catalog.ENERGY_PER_TOKEN, tokens))
    if joules.amount is None or math.isnan(tokens):
        yield dataclasses.replace(per_token, metric=catalog.TOKENS_PER_JOULE)
    else:
        yield dataclasses.replace(joules, metric=catalog.TOKENS_PER_JOULE, amount=tokens, over=joules.amount)


def _per_million_tokens(run: Run, total: Figure, tokens: float) -> Iterator[Figure]:
    meters = run.record.keys.meters
    for metric, per_kwh in (
        (catalog.CO2_PER_MILLION_TOKENS, run.record.grid_intensity),
        (catalog.COST_PER_MILLION_TOKENS, None if meters.price_per_hour else meters.price_per_kwh),
    ):
        if per_kwh is not None:
            yield _divided(total, metric, tokens, factor=1e6 * per_kwh / JOULES_PER_KWH)
