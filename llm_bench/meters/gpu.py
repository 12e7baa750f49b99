"""NVIDIA GPUs through NVML: energy, memory, clocks, other processes and throttling."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import pynvml

from llm_bench.errors import UsageError
from llm_bench.records import Reading, now

# Reasons that slow a busy GPU. The other bits say that it is idle, or that someone chose its clocks.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}


class _PowerIntegral:
    """Joules since the first reading, by the trapezoidal rule."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._energy_j = 0.0
        self._last: tuple[float, float] | None = None  # a time, and the watts then

    def read(self) -> tuple[float, float]:
        """A time, and the joules until then."""
        last, self._last = self._last, None  # no line is drawn across a failed reading
        power_w, time = pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000, now()
        if last:
            last_time, last_power_w = last
            self._energy_j += (power_w + last_power_w) / 2 * (time - last_time)
        self._last = time, power_w
        return time, round(self._energy_j, 4)


class GpuLimits(NamedTuple):
    """None where NVML does not tell."""

    power_limit_w: float | None
    max_clock_mhz: int | None
    max_memory_clock_mhz: int | None


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self.handle)
        self.name: str = _optional(pynvml.nvmlDeviceGetName, self.handle) or "unknown"
        self.has_counter = _optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, self.handle) is not None
        self._pids_before_engine = {process.pid for process in self.processes() or ()}
        self._throttle_query = _find_throttle_query(self.handle)
        self._has_power = _optional(pynvml.nvmlDeviceGetPowerUsage, self.handle) is not None
        self._power = _PowerIntegral(self.handle)
        self._has_been_read = False
        self._counted_j = 0.0
        self._last_count_j: float | None = None

    def processes(self) -> list[Any] | None:
        return _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle)

    def _reading(self, meter: str, value: float | None, note: str = "") -> Reading:
        return Reading(now(), meter, value, method="nvml", device=str(self.index), note=note)

    def limits(self) -> GpuLimits:
        milliwatts = _optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, self.handle)
        return GpuLimits(
            power_limit_w=milliwatts and milliwatts / 1000,
            max_clock_mhz=_optional(pynvml.nvmlDeviceGetMaxClockInfo, self.handle, pynvml.NVML_CLOCK_SM),
            max_memory_clock_mhz=_optional(pynvml.nvmlDeviceGetMaxClockInfo, self.handle, pynvml.NVML_CLOCK_MEM),
        )

    def energy(self) -> Iterator[Reading]:
        try:
            if self.has_counter:
                yield from self._count()
            else:
                note = "" if self._has_been_read else "integrated from power, since the GPU has no energy counter"
                yield self._integrated("gpu_energy", note)
                self._has_been_read = True
        except pynvml.NVMLError as error:
            yield self._reading("gpu_energy", None, f"NVML gives no energy or power: {error}")

    def _integrated(self, meter: str, note: str = "") -> Reading:
        time, energy_j = self._power.read()
        return Reading(time, meter, energy_j, method="nvml", device=str(self.index), note=note)

    def _count(self) -> Iterator[Reading]:
        last_j, self._last_count_j = self._last_count_j, None
        self._last_count_j = count_j = pynvml.nvmlDeviceGetTotalEnergyConsumption(self.handle) / 1000
        if last_j is not None and count_j < last_j:
            yield self._reading("gpu_energy", None, "the GPU's energy counter wrapped or was reset")
        elif last_j is not None:
            self._counted_j += count_j - last_j
        yield self._reading("gpu_energy", round(self._counted_j, 4))

    def energy_from_power(self) -> Iterator[Reading]:
        """A second opinion on the counter, for a GPU that gives both."""
        if self.has_counter and self._has_power:
            try:
                yield self._integrated("gpu_energy_from_power")
            except pynvml.NVMLError as error:
                yield self._reading("gpu_energy_from_power", None, f"NVML gives no power: {error}")

    def clock(self) -> Iterator[Reading]:
        if megahertz := _optional(pynvml.nvmlDeviceGetClockInfo, self.handle, pynvml.NVML_CLOCK_SM):
            yield self._reading("gpu_clock", megahertz)

    def memory(self) -> Iterator[Reading]:
        try:
            yield self._reading("gpu_memory", pynvml.nvmlDeviceGetMemoryInfo(self.handle).used)
        except pynvml.NVMLError as error:
            yield self._reading("gpu_memory", None, f"NVML gives no memory figure: {error}")

    def other_processes(
        self, tree: Set[int] | None, memory: bool, neighbours: Set[int] = frozenset()
    ) -> Iterator[Reading]:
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
