"""The findings about a launch's machine: its meters, its disk, and what else ran on it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.setup import found_disk_cold
from llm_bench.records import Finding, Sized
from llm_bench.records.findings import (
    BUSY_HOST,
    COLD_DISK,
    ENERGY_DISAGREES,
    GPU_SHARED,
    GPU_THROTTLED,
    METER_FAULT,
    PREEMPTED,
)
from llm_bench.records.words import counted
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Run, Series

# A reading of these meters covers the second before it, so one that comes just after a window is about the window.
_LAGGING_METERS = ("other_cpu", "preemptions")
_TOLERANCE = 0.1
_POWER_LAG_S = 1.0  # NVML averages the power of a recent GPU over this long
_COUNTER_STEP_S = 0.1


def energy_findings(run: Run) -> Iterator[Finding]:
    """Holds each GPU's energy counter against its power readings."""
    for card in run.gpu_devices:
        counter = run.series.get((catalog.GPU_ENERGY.name, card))
        integral = run.series.get((catalog.GPU_ENERGY_FROM_POWER.name, card))
        if counter and integral and (disagreement := _disagreement(counter, integral)):
            yield ENERGY_DISAGREES(f"GPU {card}: {disagreement}")


def _disagreement(counter: Series, integral: Series) -> str:
    """Over the whole launch, since the lag of both sensors then counts least. A failed meter has its own finding."""
    if len(integral.time) < 2 or np.isnan(counter.value).any() or np.isnan(integral.value).any():
        return ""
    counted_j, integrated_j = np.ptp(counter.value), np.ptp(integral.value)
    power_w = np.diff(integral.value) / np.diff(integral.time)
    lag_j = _POWER_LAG_S * np.ptp(power_w) + _COUNTER_STEP_S * power_w.max()
    if abs(counted_j - integrated_j) <= _TOLERANCE * integrated_j + lag_j:
        return ""
    return (
        f"over the launch, the energy counter gives {counted_j:,.0f} J and the power readings give "
        f"{integrated_j:,.0f} J. The energy figures use the counter."
    )


def meter_findings(
    meter: str, device: str, series: Series, start: float, end: float, record: RunRecord
) -> Iterator[Finding | Sized]:
    rows = series.between(start, end + 1 if meter in _LAGGING_METERS else end)
    values = series.value[rows]
    if meter == "gpu_throttled" and len(values):
        reasons = ", ".join(sorted(set(series.note[rows])))
        yield GPU_THROTTLED(f"GPU {device} ran at lowered clocks: {reasons}")
    elif meter == "gpu_other_processes" and len(values):
        detail = f"another process is on GPU {device}, and its energy and memory are included"
        yield GPU_SHARED(detail)
    elif meter == "other_cpu" and len(values):
        if (cores := values.mean()) > max(0.5, 0.1 * record.hardware.cpu_count):
            yield BUSY_HOST(f"other processes kept {cores:.1f} cores busy").sized(cores)
    elif meter == "preemptions":
        before = series.value[max(rows.start - 1, 0)]
        if len(values) and values[-1] > before:
            count = values[-1] - before
            yield PREEMPTED(f"the engine preempted requests {counted(count, 'time')}").sized(count)
    else:
        # A meter that died before the window counts too. But an engine is not on its GPU until it has loaded.
        rows = rows if meter == "gpu_process_memory" else slice(0, rows.stop)
        name = f"{meter} of GPU {device}" if device else meter
        for note in sorted(set(series.note[rows][np.isnan(series.value[rows])])):
            yield METER_FAULT(f"{name}: {note}")


def cold_disk(record: RunRecord) -> Iterator[Sized]:
    if found_disk_cold(record):
        mib = (record.load_read_bytes or 0) >> 20
        detail = f"the start read {mib:,} MiB from the disk, which lengthens its load_time"
        yield COLD_DISK(detail).sized(mib)
