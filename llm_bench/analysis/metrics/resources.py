"""Peak memory, the sizes that the engine reserved, its own gauges and counters, and its GPUs' clocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Breakdown, Figure
from llm_bench.records import Metric, Pooling
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Run, Series

_NOT_SAMPLED = "no sample fell inside the window"
_ENGINE_SIZES = (catalog.WEIGHTS_BYTES, catalog.KV_CACHE_BYTES, catalog.KV_CACHE_BLOCKS, catalog.KV_CACHE_TOKENS)
# A backend's readings have these metrics' names. One that pools as a sum is a counter, and the others are gauges.
_METRICS = (catalog.KV_CACHE_USAGE, catalog.REQUESTS_RUNNING, catalog.REQUESTS_WAITING, catalog.PREEMPTIONS)
_OF_DRAFTS = ("drafts", "drafted_tokens", "accepted_tokens")


def memory_figures(run: Run, start: float, end: float, phase: str = "") -> Iterator[Figure]:
    """A meter that is absent gets a row for the whole window, which says why, and none for a phase."""
    if not run.record.keys.meters.memory:
        return
    cards, part = run.gpu_devices, Breakdown(phase=phase)
    for card in cards:
        yield _peak(run, catalog.GPU_MEMORY, [card], start, end, part._replace(device=card))
    if cards or not phase:
        yield _peak(run, catalog.GPU_MEMORY, cards, start, end, part)
    if cards and run.record.local:
        yield _peak(run, catalog.GPU_PROCESS_MEMORY, cards, start, end, part)
    if run.record.spans_machines or run.record.setting("outside_launch"):
        yield Figure(catalog.HOST_MEMORY, note="some of the engine's processes are out of the meter's sight", part=part)
    elif run.record.local or not phase:
        yield _peak(run, catalog.HOST_MEMORY, [""], start, end, part)


def _peak(run: Run, metric: Metric, devices: Sequence[str], start: float, end: float, part: Breakdown) -> Figure:
    """The highest sum over the devices at one time, which can be less than the sum of their peaks."""
    keys = [(metric.name, device) for device in devices]
    if not keys or not all(key in run.series for key in keys):
        return Figure(metric, note=run.why_absent(metric.name), part=part)
    first, *others = (run.series[key] for key in keys)
    rows = first.between(start, end)
    totals = first.value[rows].copy()
    for series in others:  # each is read just after the first, in the same round
        same_round = np.searchsorted(series.time, first.time[rows]).clip(max=len(series.time) - 1)
        totals += series.value[same_round]
    if metric is catalog.GPU_PROCESS_MEMORY:  # while it loads, an engine is not yet on its GPU
        totals = totals[~np.isnan(totals)]
    if len(totals) and not np.isnan(totals).any():
        return Figure(metric, totals.max(), method=first.method, part=part)
    nearby = slice(max(rows.start - 1, 0), rows.stop + 1)
    faults = [fault for series in (first, *others) if (fault := series.fault(nearby))]
    return Figure(
        metric, method=first.method, note=faults[0] if faults else _NOT_SAMPLED, part=part, is_unsampled=not faults
    )


def engine_sizes(record: RunRecord) -> Iterator[Figure]:
    for metric in _ENGINE_SIZES:
        size = record.setting(metric.name)
        if isinstance(size, int | float):
            yield Figure(metric, size, method="engine")


def gauge_figures(run: Run, start: float, end: float) -> Iterator[Figure]:
    for metric in _METRICS:
        read = increase if metric.pooling == Pooling.SUM else _highest
        replicas = [
            _figure(metric, read(series, start, end), series.method, replica)
            for (meter, replica), series in run.series.items()
            if meter == metric.name
        ]
        yield from replicas
        if len(replicas) > 1:
            yield _figure(metric, _combined(replicas), replicas[0].method)
    yield from _acceptance(run, start, end)
    for card in run.gpu_devices:
        if clock := run.series.get((catalog.GPU_CLOCK.name, card)):
            yield _mean_clock(clock, start, end, card)


def _acceptance(run: Run, start: float, end: float) -> Iterator[Figure]:
    """Over all replicas."""
    counters = [[series for (meter, _), series in run.series.items() if meter == name] for name in _OF_DRAFTS]
    if not (any(counters) or run.record.setting("num_speculative_tokens")):
        return
    counts = [np.array([increase(series, start, end) for series in own] or [None], float) for own in counters]
    rate, length = catalog.ACCEPTANCE_RATE, catalog.MEAN_ACCEPTED_LENGTH
    drafts, drafted, accepted = (of_replicas.sum() for of_replicas in counts)
    if np.isnan([drafts, drafted, accepted]).any():
        yield from (Figure(metric, note="the engine's counters were not read") for metric in (rate, length))
        return
    # One method in every mode, so that modes can be compared.
    method, why_empty = "engine", "the engine drafted nothing"
    yield Figure(rate, accepted, over=drafted, method=method, why_empty=why_empty)
    yield Figure(length, accepted + drafts, over=drafts, method=method, why_empty=why_empty)


def _mean_clock(clock: Series, start: float, end: float, card: str) -> Figure:
    megahertz, part = clock.value[clock.between(start, end)], Breakdown(device=card)
    if not len(megahertz):
        return Figure(catalog.GPU_CLOCK, method=clock.method, note=_NOT_SAMPLED, part=part, is_unsampled=True)
    return Figure(catalog.GPU_CLOCK, megahertz.sum(), over=len(megahertz), method=clock.method, part=part)


def _figure(metric: Metric, amount: float | None, method: str, replica: str = "") -> Figure:
    note = _NOT_SAMPLED if amount is None else ""
    return Figure(
        metric, amount, method=method, note=note, part=Breakdown(replica=replica), is_unsampled=amount is None
    )


def _highest(gauge: Series, start: float, end: float) -> float | None:
    values = gauge.value[gauge.between(start, end)]
    return values.max() if len(values) else None


def increase(counter: Series, start: float, end: float) -> float | None:
    before, after = counter.time.searchsorted(start, "right") - 1, counter.time.searchsorted(end)
    if before < 0 or after == len(counter.time):
        return None
    gained = counter.value[after] - counter.value[before]
    return gained if gained >= 0 else None  # the server has restarted, or a balancer has asked another


def _combined(replicas: Sequence[Figure]) -> float | None:
    """The sum of the replicas' counts, or the highest of their peaks."""
    amounts = [figure.amount for figure in replicas if figure.amount is not None]
    if len(amounts) < len(replicas):
        return None
    return sum(amounts) if replicas[0].metric.pooling == Pooling.SUM else max(amounts)
