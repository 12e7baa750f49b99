"""Starts a launch's child process, in this or another environment, and makes sure that nothing outlives it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from llm_bench import __version__
from llm_bench.errors import UsageError
from llm_bench.host import machine

_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Child:
    """What the parent holds of a running child."""

    pid: int
    exit_status: Callable[[], int | None]  # None while it runs
    orders: IO[bytes]
    messages: IO[bytes]
    output: IO[bytes]  # everything that it and its engine print
    lingers: bool = False  # it awaits another order once its launch has ended


Spawner = Callable[[str | None], contextlib.AbstractContextManager[Child]]


def interpreter(python: str | None) -> str:
    if not python:
        return sys.executable
    # Not resolved: a virtual environment's python is a link, and its target is another environment.
    return os.path.abspath(shutil.which(Path(python).expanduser()) or python)


@functools.cache
def versions_in(python: str | None) -> dict[str, str | None]:
    if python is None:
        return {"llm_bench": __version__, **machine.versions()}
    done = subprocess.run([interpreter(python), "-P", machine.__file__], capture_output=True, text=True, check=False)
    try:
        return {"llm_bench": __version__, **json.loads(done.stdout)}
    except ValueError:
        raise UsageError(f"backend.python={python} is not Python 3.11 or newer: {done.stderr.strip()[-200:]}") from None


def _lend_package(folder: Path) -> None:
    """Shows another environment this package and its vLLM plugins, and none of this environment's other packages."""
    metadata = folder / f"llm_bench-{__version__}.dist-info"
    metadata.mkdir(parents=True)
    (folder / "llm_bench").symlink_to(_PACKAGE)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: llm-bench\nVersion: {__version__}\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nllm_bench_simulated = llm_bench.plugin:platform\n"
        "[vllm.general_plugins]\nllm_bench_steps = llm_bench.plugin:record_steps\n"
    )


def _environment(python: str | None, scratch: str) -> dict[str, str]:
    env = os.environ | {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_COLOR": "1"}
    # Ray notes a running cluster's address in the temporary folder, which would otherwise be the private one.
    env.setdefault("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp"))
    # The environment's programs, as if it were activated: without its `ninja`, vLLM turns FlashInfer off.
    programs, path = os.path.dirname(interpreter(python)), env.get("PATH", os.defpath)
    if python or programs not in path.split(os.pathsep):
        env["PATH"] = os.pathsep.join([programs, path])
    if python:
        _lend_package(Path(scratch) / "path")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{scratch}/path", env.get("PYTHONPATH")]))
    return env


def _start_reaper(group: int, scratch: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", str(_PACKAGE / "launch" / "reaper.py"), str(group), scratch],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


@contextlib.contextmanager
def spawn_child(python: str | None) -> Iterator[Child]:
    """The child leads a process group, which a reaper ends however this context or this process ends."""
    with contextlib.ExitStack() as stack:
        scratch = tempfile.mkdtemp(prefix="llmb")  # short, since the engine's socket paths have a limit
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        ours, theirs = os.pipe()
        messages = stack.enter_context(os.fdopen(ours, "rb", buffering=0))
        try:
            process = subprocess.Popen(
                [interpreter(python), "-P", "-m", "llm_bench.launch.child", str(theirs)],
                env=_environment(python, scratch),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[theirs],
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        stack.enter_context(process)
        # Leaving this context closes the reaper's input, and waits until it has done its work.
        stack.enter_context(_start_reaper(process.pid, scratch))
        assert process.stdin and process.stdout
        yield Child(process.pid, process.poll, process.stdin, messages, process.stdout)


class WarmSpawner:
    """Gives many forecasts one process, which imports vLLM only once."""

    def __init__(self) -> None:
        self._running = contextlib.ExitStack()
        self._children: dict[str | None, Child] = {}

    @contextlib.contextmanager
    def __call__(self, python: str | None) -> Iterator[Child]:
        if python not in self._children:
            self._children[python] = replace(self._running.enter_context(spawn_child(python)), lingers=True)
        yield self._children[python]

    def close(self) -> None:
        self._children.clear()
        self._running.close()
