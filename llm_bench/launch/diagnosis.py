"""Puts a launch's failure into words: the engine's own cause from its log, and the remedy if one is known."""

from __future__ import annotations

import re
import signal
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
