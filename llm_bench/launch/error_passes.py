"""A forecast's interval: its scenario twice more, with steps as slow and as fast as the calibration's errors allow.

Near saturation a small error in the steps is a large one in the queue, and only a replay shows how large.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator

from llm_bench.bench import Bench
from llm_bench.errors import RunError
from llm_bench.launch.messages import Progress
from llm_bench.store.layout import ERROR_PASSES
from llm_bench.store.writer import RunFiles

_LOOK_S = 0.05


@contextlib.contextmanager
def beside(bench: Bench, measure: Callable[[], None]) -> Iterator[None]:
    """Each pass is a copy of this process, and so starts from the same state. It has a folder in the launch's."""
    running = [_fork(bench, name, measure) for name in ERROR_PASSES]
    try:
        yield
        while running:
            pid, status = os.waitpid(running[0], os.WNOHANG)
            running = running[1:] if pid else running
            if status:
                raise RunError("a replay for the forecast's interval failed or was killed")
            bench.link.send(Progress())
            time.sleep(0 if pid else _LOOK_S)
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _fork(bench: Bench, name: str, measure: Callable[[], None]) -> int:
    files = RunFiles(bench.files.folder / name, bench.files.origin, bench.files.rows.scrub)
    files.folder.mkdir()
    files.create()
    if pid := os.fork():
        return pid
    try:
        bench.link.mute()
        bench.files = files
        bench.backend.err_on_one_side(is_slower=name == ERROR_PASSES[0])
        measure()
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
