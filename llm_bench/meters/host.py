"""The engine's process tree: its memory, and how much CPU everything else takes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from llm_bench.meters.pages import PageCounter
from llm_bench.records import Reading, now

_RESCAN_S = 1.0  # Finding the tree reads all of /proc.


def _newest_pid() -> bytes | None:
    """While this stays the same, no process has started."""
    try:
        return Path("/proc/loadavg").read_bytes().split()[-1]
    except OSError:
        return None


def _family(root: psutil.Process) -> dict[int, psutil.Process]:
    return {process.pid: process for process in (root, *root.children(recursive=True))}


def _cpu_seconds(processes: Mapping[int, psutil.Process]) -> dict[int, float]:
    seconds = {}
    for pid, process in processes.items():
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            seconds[pid] = times.user + times.system
    return seconds


@dataclass(frozen=True)
class _CpuTimes:
    machine_s: float  # of all processes but this one
    engine_s: dict[int, float]  # by pid, for this engine and its neighbours


class Tree:
    """`neighbour_pids` lead the trees of the launches that take turns with this one. They are no strangers."""

    def __init__(self, pid: int, neighbour_pids: Sequence[int] = ()) -> None:
        self._root = psutil.Process(pid)
        self._adopted: list[psutil.Process] = []
        self._neighbour_roots = []
        for neighbour in neighbour_pids:
            with contextlib.suppress(psutil.Error):
                self._neighbour_roots.append(psutil.Process(neighbour))
        self.processes = {pid: self._root}
        self.neighbours: dict[int, psutil.Process] = {}
        self._last_scan_time = -_RESCAN_S
        self._last_newest_pid: bytes | None = None
        self._last_cpu: _CpuTimes | None = None
        self._memory = PageCounter()

    def adopt(self, pids: Sequence[int]) -> None:
        """Count these too. A running Ray cluster starts an engine's workers outside its tree."""
        self._find_processes(force=True)
        for pid in set(pids) - self.processes.keys():
            with contextlib.suppress(psutil.Error):
                self._adopted.append(psutil.Process(pid))
                self._last_cpu = None
        self._find_processes(force=True)

    def rescan(self, force: bool = False) -> Iterator[Reading]:
        """Finds the engine's processes, and reads how many cores all others have used since the last scan."""
        time = now()
        passed_s = time - self._last_scan_time
        if passed_s < _RESCAN_S and not force:
            return
        self._last_scan_time = time
        self._find_processes(force)
        before = self._last_cpu
        after = self._cpu_times()
        self._last_cpu = after
        if before is None or passed_s < _RESCAN_S / 2:
            return
        # The time of a process that has ended is lost, and would pass for another's.
        if any(pid not in after.engine_s for pid in before.engine_s):
            return
        engine_s = sum(after.engine_s.values()) - sum(before.engine_s.values())
        others_s = after.machine_s - before.machine_s - engine_s
        cores = max(0.0, others_s / passed_s)
        yield Reading(time, "other_cpu", round(cores, 3), method="os")

    def _find_processes(self, force: bool) -> None:
        newest_pid = _newest_pid()
        none_started = newest_pid is not None and newest_pid == self._last_newest_pid
        self._last_newest_pid = newest_pid
        if none_started and not force:
            return
        if force:
            self._memory.count_soon()
        with contextlib.suppress(psutil.Error):
            self.processes = _family(self._root)
        for root in self._adopted:
            with contextlib.suppress(psutil.Error):
                self.processes |= _family(root)
        self.neighbours = {}
        for root in self._neighbour_roots:
            with contextlib.suppress(psutil.Error):
                self.neighbours |= _family(root)

    def _cpu_times(self) -> _CpuTimes:
        engine_s = _cpu_seconds(self.processes | self.neighbours)
        machine = psutil.cpu_times()
        busy_s = sum(getattr(machine, kind, 0) for kind in ("user", "nice", "system", "steal"))
        own = os.times()
        return _CpuTimes(machine_s=busy_s - (own.user + own.system), engine_s=engine_s)

    def cpu_s(self) -> float:
        """What the engine's processes have used so far."""
        return sum(_cpu_seconds(self.processes).values())

    def memory(self) -> Iterator[Reading]:
        if total := self._memory.bytes_of(self.processes):
            yield Reading(now(), "host_memory", total, method="pss")
