"""CPU and RAM energy from codecarbon's hardware classes.

Its trackers are never built: they look up the machine's location and cloud, and do not say what they estimated.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_bench.records import Reading, now

_JOULES_PER_KWH = 3.6e6
_ESTIMATE_S = 0.25  # the model is the dearest meter, and the load that it reads comes in ticks of 10 ms


def _quiet() -> None:
    import codecarbon  # noqa: F401 - sets its logger up

    logging.getLogger("codecarbon").setLevel(logging.CRITICAL)


@functools.cache
def _processor() -> tuple[str, float | None]:
    """Its name and the rated watts of all sockets. The lookup takes seconds."""
    from codecarbon.core.cpu import TDP
    from codecarbon.core.util import count_physical_cpus

    found = TDP()
    return found.model, found.tdp and found.tdp * count_physical_cpus()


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


class CpuEnergy:
    def __init__(self, rapl_dir: str) -> None:
        self._rapl, self._note = open_rapl(rapl_dir)
        from codecarbon.core.units import Time
        from codecarbon.external.hardware import CPU

        self._seconds = Time.from_seconds
        if not self._rapl:
            model, watts = _processor()
            if not watts:
                raise ValueError(f"{self._note}, and codecarbon has no power rating for {model}")
            self._model = CPU(output_dir=".", mode="cpu_load", model=model, tdp=watts)
            self._model.start()
        self._energy_j, self._time = 0.0, now()
        self.due = 0.0

    def __call__(self) -> Iterator[Reading]:
        if now() < self.due:
            return
        time, note, self._note = now(), self._note, ""
        passed_s, self._time = time - self._time, time
        if not self._rapl:
            self.due = time + _ESTIMATE_S
            self._energy_j += self._model.total_power().W * passed_s
            yield Reading(time, "cpu_energy", round(self._energy_j, 4), "estimated", note=note)
            return
        details = self._rapl.get_cpu_details(self._seconds(passed_s))
        # codecarbon counts an interval that it could not read as zero.
        if not details or any(file.sample_skipped for file in self._rapl._rapl_files):
            yield Reading(
                time,
                "cpu_energy",
                None,
                "rapl",
                note="a RAPL counter could not be read, or wrapped at an unknown limit",
            )
        self._energy_j += _JOULES_PER_KWH * sum(kwh for name, kwh in details.items() if "Energy Delta" in name)
        yield Reading(time, "cpu_energy", round(self._energy_j, 4), "rapl")


class RamEnergy:
    """A constant that codecarbon models from the size of the machine's memory."""

    def __init__(self) -> None:
        _quiet()
        from codecarbon.external.ram import RAM

        self._watts, self._since = RAM(tracking_mode="machine").total_power().W, now()

    def __call__(self) -> Iterator[Reading]:
        time = now()
        yield Reading(time, "ram_energy", round(self._watts * (time - self._since), 4), "estimated")
