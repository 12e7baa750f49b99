"""Holds each GPU's energy counter against its power readings."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.records import Finding
from llm_bench.store.stored import Run, Series

_TOLERANCE = 0.1
_POWER_LAG_S = 1.0  # NVML averages the power of a recent GPU over this long
_COUNTER_STEP_S = 0.1


def energy_findings(run: Run) -> Iterator[Finding]:
    for card in run.gpu_devices:
        counter = run.series.get((catalog.GPU_ENERGY.name, card))
        integral = run.series.get((catalog.GPU_ENERGY_FROM_POWER.name, card))
        if counter and integral and (disagreement := _disagreement(counter, integral)):
            yield Finding("energy_disagrees", "warning", f"GPU {card}: {disagreement}")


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
