"""Runs the user's `--prepare` command for one value."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterable
from pathlib import Path

from llm_bench.config.secrets import Redactor
from llm_bench.errors import UsageError

_PLACEHOLDER = "{}"
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def check_command(template: str, values: Iterable[str]) -> None:
    """Within the user's quotes, ours would not keep a value from the shell."""
    if _PLACEHOLDER not in template:
        raise UsageError("--prepare needs {} where the value goes, as in './build.sh {}'")
    is_in_quotes = any(_PLACEHOLDER in part for part in _QUOTED.findall(template))
    if is_in_quotes and any(shlex.quote(value) != value for value in values):
        raise UsageError("--prepare must have {} outside any quotes, since a value has a character that needs quoting")


def build(template: str, value: str, log: Path, redactor: Redactor) -> str:
    """Returns why it failed, or nothing. If this is interrupted, so is all that the command has started."""
    command, last = template.replace(_PLACEHOLDER, shlex.quote(value)), ""
    log.parent.mkdir(exist_ok=True)
    with (
        log.open("w", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                print(text := redactor.text(line.rstrip()), file=file)
                last = text or last
            status = process.wait()
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    said = f" ({redactor.excerpt(last)})" if last else ""
    return f"--prepare ended with status {status}{said}" if status else ""
