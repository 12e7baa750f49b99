"""How much memory is still free on this machine and on its GPUs."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

from llm_bench.host.machine import gpu_handle, visible_gpus

_CGROUP = Path("/sys/fs/cgroup")


class GpuMemory(NamedTuple):
    free_bytes: int
    total_bytes: int


def free_host_bytes() -> int:
    """In a container, its own limit may be lower than the machine's."""
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> list[int]:
    """Under each limit of this process's cgroup (version 2) and of those above it."""
    try:
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    except OSError:
        return []
    free = []
    for level in (Path(own), *Path(own).parents):
        folder = _CGROUP / level
        with contextlib.suppress(OSError, ValueError, KeyError):  # a group with no limit says "max"
            limit, used = (int((folder / name).read_text()) for name in ("memory.max", "memory.current"))
            counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            page_cache = int(counters["inactive_file"]) + int(counters["active_file"])  # given up when needed
            free.append(limit - used + page_cache)
    return free


def first_gpu() -> GpuMemory | None:
    """Of the first visible GPU, which every engine on this machine uses. None if there is none to read."""
    import pynvml

    visible = visible_gpus()
    if not visible:
        return None
    pynvml.nvmlInit()
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu_handle(visible[0]))
        return GpuMemory(int(memory.free), int(memory.total))
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()
