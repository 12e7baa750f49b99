"""CPU and RAM energy from codecarbon's hardware classes.

Its trackers are never built: they look up the machine's location and cloud, and do not say what they estimated.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_bench.records import JOULES_PER_KWH, Reading, now

# The estimate costs more than any other meter, and the load that it reads comes in ticks of 10 ms.
_ESTIMATE_INTERVAL_S = 0.25


def _quiet() -> None:
    import codecarbon  # noqa: F401 - sets its logger up

    logging.getLogger("codecarbon").setLevel(logging.CRITICAL)


@functools.cache
def _processor() -> tuple[str, float | None]:
    """Its name and the rated watts of all sockets. The lookup takes seconds."""
    from codecarbon.core.cpu import TDP
    from codecarbon.core.util import count_physical_cpus

    found = TDP()
    if not found.tdp:
        return found.model, None
    return found.model, found.tdp * count_physical_cpus()


def open_rapl(folder: str) -> tuple[Any, str]:
    """codecarbon's reader of the package counters, or None and why."""
    _quiet()
    from codecarbon.core.cpu import IntelRAPL

    if not Path(folder).exists():
        return None, "this machine shows no RAPL counters"
    try:
        rapl = IntelRAPL(rapl_dir=folder)
    except (OSError, SystemError) as error:
        return None, f"RAPL cannot be read: {error}"
    if not rapl._rapl_files or any(file.last_energy is None for file in rapl._rapl_files):
        return None, f"RAPL cannot be read. Permit it with: sudo chmod a+r {folder}/*/energy_uj"
    rapl.start()
    return rapl, ""


def _open_estimator(why_no_rapl: str) -> Any:
    """codecarbon's model of the CPU's power, from its rating and its load."""
    from codecarbon.external.hardware import CPU

    name, rated_w = _processor()
    if not rated_w:
        raise ValueError(f"{why_no_rapl}, and codecarbon has no power rating for {name}")
    estimator = CPU(output_dir=".", mode="cpu_load", model=name, tdp=rated_w)
    estimator.start()
    return estimator


class CpuEnergy:
    """Read from the RAPL counters where they are open, and estimated elsewhere."""

    def __init__(self, rapl_dir: str) -> None:
        self._rapl, self._why_no_rapl = open_rapl(rapl_dir)
        if not self._rapl:
            self._estimator = _open_estimator(self._why_no_rapl)
        self._energy_j = 0.0
        self._last_time = now()
        self.due = 0.0  # Until this time, a call gives no reading.

    def __call__(self) -> Iterator[Reading]:
        time = now()
        if time < self.due:
            return
        passed_s = time - self._last_time
        self._last_time = time
        if self._rapl:
            yield from self._read_counters(time, passed_s)
        else:
            yield self._estimate(time, passed_s)

    def _estimate(self, time: float, passed_s: float) -> Reading:
        note = self._why_no_rapl
        self._why_no_rapl = ""  # Only the first reading says it.
        self.due = time + _ESTIMATE_INTERVAL_S
        self._energy_j += self._estimator.total_power().W * passed_s
        return Reading(time, "cpu_energy", round(self._energy_j, 4), method="estimated", note=note)

    def _read_counters(self, time: float, passed_s: float) -> Iterator[Reading]:
        from codecarbon.core.units import Time

        details = self._rapl.get_cpu_details(Time.from_seconds(passed_s))
        # codecarbon counts an interval that it could not read as zero.
        if not details or any(file.sample_skipped for file in self._rapl._rapl_files):
            note = "a RAPL counter could not be read, or wrapped at an unknown limit"
            yield Reading(time, "cpu_energy", value=None, method="rapl", note=note)
        used_kwh = sum(value for name, value in details.items() if "Energy Delta" in name)
        self._energy_j += JOULES_PER_KWH * used_kwh
        yield Reading(time, "cpu_energy", round(self._energy_j, 4), method="rapl")


class RamEnergy:
    """A constant that codecarbon models from the size of the machine's memory."""

    def __init__(self) -> None:
        _quiet()
        from codecarbon.external.ram import RAM

        self._power_w = RAM(tracking_mode="machine").total_power().W
        self._since = now()

    def __call__(self) -> Iterator[Reading]:
        time = now()
        energy_j = self._power_w * (time - self._since)
        yield Reading(time, "ram_energy", round(energy_j, 4), method="estimated")
