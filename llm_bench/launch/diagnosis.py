"""Puts a launch's failure into words: the engine's own cause from its log, and the remedy if one is known."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

from llm_bench.store.run_record import LOG_FOLLOWS

_TAIL_BYTES = 1 << 18
_MOST_CHARACTERS = 600
_RAISED = re.compile(r"(?<![`\w])(\w*(?:Error|Exception): .+)")  # one in backticks is only quoted, as advice
# Lines that only pass on another process's failure, or report none.
_NO_CAUSE = re.compile(
    r"EngineError|EngineDead|root cause|initialization failed|Cancelled|ConnectionError|BrokenPipe|WARNING"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|allocate memory")
DISK_FULL = "the disk is full"
_NEARLY_FULL_BYTES = 4 << 20


def cause_in_log(log: Path, since_byte: int = 0) -> str:
    """The last exception that says something. vLLM's front end says only that its core failed."""
    with log.open("rb") as file:
        file.seek(max(since_byte, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    for place in reversed(range(len(lines))):
        raised = _RAISED.search(lines[place])
        if raised and not _NO_CAUSE.search(lines[place]):
            # pydantic gives the reason on a later line.
            reason = re.search(r"Value error, .+", "\n".join(lines[place : place + 4]))
            return (reason[0] if reason else raised[1])[:_MOST_CHARACTERS]
    return ""


def explained(error: str, logged_cause: str, log_name: Path, advice: str = "") -> str:
    sentences = [error.rstrip(".")]
    if logged_cause and logged_cause not in error:
        sentences.append(f"Its log says: {logged_cause.rstrip('.')}")
    if any(_OUT_OF_MEMORY.search(sentence) for sentence in sentences):
        sentences.append("Lower the load, or the engine's gpu_memory_utilization, max_num_seqs or max_model_len")
    if advice:
        sentences.append(advice)
    return f"{'. '.join(sentences)}{LOG_FOLLOWS}{log_name}"


def sudden_exit(status: int) -> str:
    """For a child that ended without a word."""
    if status == -signal.SIGKILL:
        return f"the run's process was killed by signal {-status}, as when memory runs out"
    if status < 0:
        return f"the run's process was killed by signal {-status}"
    return f"the run's process exited with status {status}"


def _is_full(folder: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
    return False


def temporary_folder_advice(error: str, results: Path) -> str:
    """For a launch that has failed with `error`. It must be asked before the launch's temporary files are removed."""
    # Python passes over a TMPDIR that it cannot write to.
    named = [folder for folder in (os.environ.get("TMPDIR"), tempfile.gettempdir()) if folder]
    if full := next(filter(_is_full, named), None):
        return f"The temporary folder {full} is full: make room there, or set TMPDIR"
    if (DISK_FULL in error or "No space left" in error) and not _is_full(results):
        return f"The results' disk has room, so the temporary folder {named[-1]} or /dev/shm may be full: set TMPDIR"
    return ""
