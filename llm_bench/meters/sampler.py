"""Chooses the meters that apply to a run, and reads them. A meter that fails leaves a reason, and the run goes on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llm_bench.config.meters import Meters
from llm_bench.config.options import each
from llm_bench.errors import describe
from llm_bench.meters import cpu, gpu
from llm_bench.meters.host import Tree
from llm_bench.records import Reading, now

Meter = Callable[[], Iterable[Reading]]


class Sampler:
    def __init__(self, options: Meters, pid: int, local: bool, simulated: bool) -> None:
        self.options = options
        self.absent: dict[str, str] = {}  # why a figure has no meter
        self.gpus: list[gpu.Gpu] = []
        self._tree = Tree(pid) if local else None
        self._meters: dict[str, Meter] = {"other_cpu": self._tree.rescan} if self._tree else {}
        remote = "the server is not this machine's to measure. To measure its GPUs here, set meters.gpus."
        no_energy = "the device is simulated" if simulated else "" if local else remote
        if simulated or not (local or options.gpus is not None):
            self.absent["gpu"] = no_energy
        else:
            self.gpus, self.absent["gpu"] = gpu.find_gpus()
            if options.gpus is not None:
                self.gpus = gpu.named(self.gpus, each(options.gpus))
        if options.energy:
            self._open("cpu_energy", lambda: cpu.CpuEnergy(options.rapl_dir), no_energy)
            self._open("ram_energy", cpu.RamEnergy, no_energy)
        if options.memory:
            self._open("host_memory", lambda: self._tree.memory, "" if local else remote)  # type: ignore[union-attr]

    def _open(self, name: str, make: Callable[[], Meter], why_not: str) -> None:
        try:
            if not why_not:
                self._meters[name] = make()
        except Exception as error:
            why_not = describe(error)
        if why_not:
            self.absent[name] = why_not

    @property
    def reads_energy(self) -> bool:
        return self.options.energy and bool(self.gpus or "cpu_energy" in self._meters)

    def narrow(self, uuids: Sequence[str]) -> None:
        """Keep the GPUs that the started engine uses. Until then all are read, for the sake of the load's peak."""
        if self.options.gpus is not None or not self.gpus or self._tree is None:
            return
        list(self._tree.rescan(force=True))
        pids = self._tree.processes.keys()
        unseen = set(uuids) - {card.uuid for card in self.gpus}
        self.gpus = [c for c in self.gpus if c.uuid in uuids or any(p.pid in pids for p in c.processes() or ())]
        if unseen:  # a total over the rest would look whole
            self.gpus, self.absent["gpu"] = (
                [],
                f"the engine uses {min(unseen)}, which NVML does not show on this machine",
            )
        elif not self.gpus:
            self.absent["gpu"] = "the engine uses no GPU"

    def describe(self) -> dict[str, Any]:
        return {
            "gpus": [{"index": card.index, "uuid": card.uuid, "name": card.name} for card in self.gpus],
            "gpu_driver": gpu.driver_version() if self.gpus else None,
            "absent_meters": {name: why for name, why in self.absent.items() if why},
            "grid_intensity": self.options.intensity(),
        }

    def sample(self, last: bool = False) -> list[Reading]:
        if last and isinstance(estimate := self._meters.get("cpu_energy"), cpu.CpuEnergy):
            estimate.due = 0.0
        readings: list[Reading] = []
        for name, meter in list(self._meters.items()):
            try:
                readings += meter()
            except Exception as error:
                del self._meters[name]
                readings.append(Reading(now(), name, None, note=f"the meter failed: {describe(error)}"))
        for card in self.gpus:
            readings += card.energy() if self.options.energy else ()
            readings += card.memory() if self.options.memory else ()
            readings += card.company(self._tree.processes.keys() if self._tree else None, self.options.memory)
        return readings
