"""Starts a run's child process, in this or another environment, and makes sure that nothing outlives it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from llm_bench import __version__
from llm_bench.errors import UsageError
from llm_bench.host import machine

_PACKAGE = Path(__file__).resolve().parent.parent


def interpreter(python: str | None) -> str:
    # Not resolved: a virtual environment's python is a link, and its target is another environment.
    return os.path.abspath(shutil.which(Path(python).expanduser()) or python) if python else sys.executable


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
    """Shows another environment this package and its vLLM plugin, and none of this environment's other packages."""
    metadata = folder / f"llm_bench-{__version__}.dist-info"
    metadata.mkdir(parents=True)
    (folder / "llm_bench").symlink_to(_PACKAGE)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: llm-bench\nVersion: {__version__}\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nllm_bench_simulated = llm_bench.plugin:platform\n"
    )


@contextlib.contextmanager
def child_process(python: str | None) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """The child, and the pipe of its events. It leads a process group that a reaper ends, however this ends."""
    with contextlib.ExitStack() as stack:
        scratch = tempfile.mkdtemp(prefix="llmb")  # short, since the engine's socket paths have a limit
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        env = os.environ | {
            "TMPDIR": scratch,
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_COLOR": "1",
        }
        if python:
            _lend_package(Path(scratch) / "path")
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{scratch}/path", env.get("PYTHONPATH")]))
            env["PATH"] = os.pathsep.join([os.path.dirname(interpreter(python)), env.get("PATH", "")])
        ours, theirs = os.pipe()
        events = stack.enter_context(os.fdopen(ours, "rb", buffering=0))
        with os.fdopen(theirs, "wb"):
            command = [interpreter(python), "-P", "-m", "llm_bench.launch.child", str(theirs)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            child = subprocess.Popen(command, env=env, pass_fds=[theirs], start_new_session=True, bufsize=0, **pipes)  # type: ignore[call-overload]
        stack.enter_context(child)
        reaper = [sys.executable, "-P", str(_PACKAGE / "launch" / "reaper.py"), str(child.pid), scratch]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # Leaving this context closes the reaper's input, and waits until it has done its work.
        stack.enter_context(subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True, **quiet))  # type: ignore[call-overload]
        yield child, events
