"""What this process, and those below it, have read, loaded and waited for."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import psutil

# Read at import, since vLLM later changes it for the processes that it spawns.
_PRELOAD = os.environ.get("LD_PRELOAD", "")


def bytes_read_from_disk() -> int | None:
    """Reads that the page cache served do not count. None where the system does not say."""
    if sys.platform != "linux":
        return None
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):
            total += process.io_counters().read_bytes
    return total


def preloaded_libraries() -> str:
    """The names of those that this process started with."""
    names = {Path(path).name.partition(".so")[0] for path in _PRELOAD.replace(":", " ").split()}
    return ", ".join(sorted(names)) or "none"


def waited_for_core_s() -> float:
    """For how long this thread has been ready to run without a core. It stays 0 where the system does not say."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0
