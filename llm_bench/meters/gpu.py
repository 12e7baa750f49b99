"""NVIDIA GPUs through NVML: energy, memory, other processes and throttling."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import pynvml

from llm_bench.errors import UsageError
from llm_bench.records import Reading, now

# Reasons that slow a busy GPU. The other bits say that it is idle, or that someone chose its clocks.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}


@dataclass(frozen=True)
class _Sample:
    time: float
    value: float  # joules from a GPU that has an energy counter, and watts from one that has none


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self.handle)
        self.name: str = _optional(pynvml.nvmlDeviceGetName, self.handle) or "unknown"
        self.has_counter = _optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, self.handle) is not None
        self._pids_before_engine = {process.pid for process in self.processes() or ()}
        self._throttle_query = _find_throttle_query(self.handle)
        self._energy_j = 0.0
        self._last_sample: _Sample | None = None

    def processes(self) -> list[Any] | None:
        return _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle)

    def _reading(self, meter: str, value: float | None, note: str = "") -> Reading:
        return Reading(now(), meter, value, method="nvml", device=str(self.index), note=note)

    def _sample(self) -> _Sample:
        query = pynvml.nvmlDeviceGetTotalEnergyConsumption if self.has_counter else pynvml.nvmlDeviceGetPowerUsage
        value = query(self.handle) / 1000  # NVML gives millijoules and milliwatts.
        return _Sample(time=now(), value=value)

    def energy(self) -> Iterator[Reading]:
        last = self._last_sample
        try:
            sample = self._sample()
        except pynvml.NVMLError as error:
            self._last_sample = None
            yield self._reading("gpu_energy", None, f"NVML gives no energy or power: {error}")
            return
        self._last_sample = sample
        note = ""
        if last is None:
            if not self.has_counter:
                note = "integrated from power, since the GPU has no energy counter"
        elif not self.has_counter:
            mean_power_w = (sample.value + last.value) / 2
            self._energy_j += mean_power_w * (sample.time - last.time)
        elif sample.value < last.value:
            yield self._reading("gpu_energy", None, "the GPU's energy counter wrapped or was reset")
        else:
            self._energy_j += sample.value - last.value
        yield self._reading("gpu_energy", round(self._energy_j, 4), note)

    def memory(self) -> Iterator[Reading]:
        try:
            yield self._reading("gpu_memory", pynvml.nvmlDeviceGetMemoryInfo(self.handle).used)
        except pynvml.NVMLError as error:
            yield self._reading("gpu_memory", None, f"NVML gives no memory figure: {error}")

    def company(self, tree: Set[int] | None, memory: bool, neighbours: Set[int] = frozenset()) -> Iterator[Reading]:
        """The engine's own memory, and what disturbs it. `tree` is the engine's pids, or None for a remote engine."""
        throttles = self._throttles()
        if throttles:
            yield self._reading("gpu_throttled", 1, ", ".join(throttles))
        if tree is None:
            return
        listed = self.processes() or []
        own = [process for process in listed if process.pid in tree]
        if memory:
            yield self._process_memory(own)
        others = [process for process in listed if process.pid not in tree and process.pid not in neighbours]
        if not own:
            # Where ids are hidden, only a process that was there before the engine is known to be another's.
            others = [process for process in others if process.pid in self._pids_before_engine]
        if others:
            yield self._reading("gpu_other_processes", len(others))

    def _throttles(self) -> list[str]:
        if self._throttle_query is None:
            return []
        bits = _optional(self._throttle_query, self.handle) or 0
        return sorted({name for bit, name in THROTTLES.items() if bits & bit})

    def _process_memory(self, own: list[Any]) -> Reading:
        used_bytes = [process.usedGpuMemory for process in own]
        if not used_bytes or None in used_bytes:
            note = "NVML does not show the engine's processes, as in a container"
            return self._reading("gpu_process_memory", None, note)
        return self._reading("gpu_process_memory", sum(used_bytes))


def _find_throttle_query(handle: Any) -> Callable[[Any], int] | None:
    """NVML has renamed this query, and an older driver has only the second name."""
    for query in (pynvml.nvmlDeviceGetCurrentClocksEventReasons, pynvml.nvmlDeviceGetCurrentClocksThrottleReasons):
        if _optional(query, handle) is not None:
            return query
    return None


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
    if not gpus:
        return [], "no NVIDIA GPU"
    return gpus, ""


def driver_version() -> str | None:
    return _optional(pynvml.nvmlSystemGetDriverVersion)


def named(gpus: Sequence[Gpu], names: Sequence[int | str]) -> list[Gpu]:
    """The GPUs with these NVML indices, UUIDs or beginnings of UUIDs."""
    chosen: list[Gpu] = []
    for name in map(str, names):
        if name.isdigit():
            matches = [gpu for gpu in gpus if str(gpu.index) == name]
        else:
            matches = [gpu for gpu in gpus if gpu.uuid.startswith(name)]
        if len(matches) != 1:
            known = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus) or "none"
            raise UsageError(f"meters.gpus names {name}, which is not one of this machine's GPUs: {known}")
        (match,) = matches
        if match not in chosen:
            chosen.append(match)
    return chosen
