"""The engine's process tree: its memory, and how much CPU everything else takes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from llm_bench.records import Reading, now

_RESCAN_S = 1.0  # finding the tree reads all of /proc


def _newest_pid() -> bytes | None:
    """While this stays the same, no process has started."""
    try:
        return Path("/proc/loadavg").read_bytes().split()[-1]
    except OSError:
        return None


class Tree:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self.processes = {pid: self._root}
        self._scanned = -_RESCAN_S
        self._newest: bytes | None = None
        self._cpu: tuple[float, dict[int, float]] | None = None

    def rescan(self, force: bool = False) -> Iterator[Reading]:
        time, passed_s = now(), now() - self._scanned
        if passed_s < _RESCAN_S and not force:
            return
        self._scanned, own = time, {}
        newest, self._newest = self._newest, _newest_pid()
        with contextlib.suppress(psutil.Error):
            if force or newest is None or newest != self._newest:
                self.processes = {
                    process.pid: process for process in (self._root, *self._root.children(recursive=True))
                }
        for pid, process in self.processes.items():
            with contextlib.suppress(psutil.Error):
                own[pid] = sum(process.cpu_times()[:2])
        times = psutil.cpu_times()
        busy_s = sum(getattr(times, kind, 0) for kind in ("user", "nice", "system", "steal")) - sum(os.times()[:2])
        before, self._cpu = self._cpu, (busy_s, own)
        # The time of a process that has ended is lost, and would pass for another's.
        if before and passed_s >= _RESCAN_S / 2 and before[1].keys() <= own.keys():
            others_s = busy_s - before[0] - (sum(own.values()) - sum(before[1].values()))
            yield Reading(time, "other_cpu", round(max(0.0, others_s / passed_s), 3), "os")

    def memory(self) -> Iterator[Reading]:
        """Each process's private pages, and the shared ones once: the processes map the same libraries."""
        private = shared = 0
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                info = process.memory_info()
                mapped = getattr(info, "shared", 0)
                private, shared = private + info.rss - mapped, max(shared, mapped)
        if private:
            yield Reading(now(), "host_memory", private + shared, "rss")
