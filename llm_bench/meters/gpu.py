"""NVIDIA GPUs through NVML: energy, memory, other processes and throttling."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import pynvml

from llm_bench.errors import UsageError
from llm_bench.records import Reading, now

# Reasons that slow a busy GPU. The other bits say that it is idle, or that someone chose its clocks.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}


class Gpu:
    def __init__(self, index: int) -> None:
        self.index, self.handle = index, pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self.handle)
        self.name: str = _optional(pynvml.nvmlDeviceGetName, self.handle) or "unknown"
        self.has_counter = _optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, self.handle) is not None
        self._earlier = {process.pid for process in self.processes() or ()}
        self._throttles = next(
            (
                query
                for query in (
                    pynvml.nvmlDeviceGetCurrentClocksEventReasons,
                    pynvml.nvmlDeviceGetCurrentClocksThrottleReasons,
                )
                if _optional(query, self.handle) is not None
            ),
            None,
        )
        self._energy_j = 0.0
        self._last: tuple[float, float] | None = None

    def processes(self) -> list[Any] | None:
        return _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle)

    def _reading(self, meter: str, value: float | None, note: str = "") -> Reading:
        return Reading(now(), meter, value, "nvml", str(self.index), note)

    def energy(self) -> Iterator[Reading]:
        last, self._last = self._last, None
        try:
            query = pynvml.nvmlDeviceGetTotalEnergyConsumption if self.has_counter else pynvml.nvmlDeviceGetPowerUsage
            value, time = query(self.handle) / 1000, now()
        except pynvml.NVMLError as error:
            yield self._reading("gpu_energy", None, f"NVML gives no energy or power: {error}")
            return
        self._last = time, value
        if last and self.has_counter and value < last[1]:
            yield self._reading("gpu_energy", None, "the GPU's energy counter wrapped or was reset")
        elif last:
            self._energy_j += value - last[1] if self.has_counter else (value + last[1]) / 2 * (time - last[0])
        note = "" if last or self.has_counter else "integrated from power, since the GPU has no energy counter"
        yield self._reading("gpu_energy", round(self._energy_j, 4), note)

    def memory(self) -> Iterator[Reading]:
        try:
            yield self._reading("gpu_memory", pynvml.nvmlDeviceGetMemoryInfo(self.handle).used)
        except pynvml.NVMLError as error:
            yield self._reading("gpu_memory", None, f"NVML gives no memory figure: {error}")

    def company(self, tree: Set[int] | None, memory: bool) -> Iterator[Reading]:
        """The engine's own memory, and what disturbs it. `tree` is None for a remote engine."""
        if self._throttles and (reasons := (_optional(self._throttles, self.handle) or 0) & sum(THROTTLES)):
            names = sorted({name for bit, name in THROTTLES.items() if reasons & bit})
            yield self._reading("gpu_throttled", 1, ", ".join(names))
        if tree is None:
            return
        listed = self.processes() or []
        own = [process.usedGpuMemory for process in listed if process.pid in tree]
        if memory and own and None not in own:
            yield self._reading("gpu_process_memory", sum(own))
        elif memory:
            yield self._reading(
                "gpu_process_memory", None, "NVML does not show the engine's processes, as in a container"
            )
        # Where ids are hidden, only a process that was there before the engine is known to be another's.
        if others := [p for p in listed if p.pid not in tree and (own or p.pid in self._earlier)]:
            yield self._reading("gpu_other_processes", len(others))


def _optional(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def find_gpus() -> tuple[list[Gpu], str]:
    """Every GPU that NVML can reach, or why there is none."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [], f"no NVIDIA GPU: {error}"
    gpus = []
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # a card that this container may not open
            gpus.append(Gpu(index))
    return gpus, "" if gpus else "no NVIDIA GPU"


def driver_version() -> str | None:
    return _optional(pynvml.nvmlSystemGetDriverVersion)


def named(gpus: Sequence[Gpu], names: Sequence[int | str]) -> list[Gpu]:
    """The GPUs with these NVML indices, UUIDs or beginnings of UUIDs."""
    chosen = {}
    for name in map(str, names):
        matches = [gpu for gpu in gpus if (str(gpu.index) == name if name.isdigit() else gpu.uuid.startswith(name))]
        if len(matches) != 1:
            known = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus) or "none"
            raise UsageError(f"meters.gpus names {name}, which is not one of this machine's GPUs: {known}")
        chosen[matches[0].index] = matches[0]
    return list(chosen.values())
