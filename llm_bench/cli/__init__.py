"""The command line. Each command imports what it needs only when it runs, so that help and errors come at once."""

from __future__ import annotations

import argparse
import io
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from llm_bench.cli.run import run
from llm_bench.cli.subcommands import SUBCOMMANDS
from llm_bench.errors import BenchError, UsageError
from llm_bench.experiment.screen import write_or_discard

_ECHO_S = 0.2  # `timeout` sends its signal twice, which must not count as a second Ctrl-C


def execute(argv: Sequence[str]) -> int:
    try:
        if argv and (command := SUBCOMMANDS.get(argv[0])):
            return command(argparse.ArgumentParser(f"llm-bench {argv[0]}", description=command.__doc__), argv[1:])
        return run(argv)
    except BenchError as error:
        write_or_discard(sys.stderr, f"llm-bench: {error}\n")
        return 2 if isinstance(error, UsageError) else 1


def main() -> NoReturn:
    received, received_at = signal.SIGINT.value, -math.inf

    def interrupt(number: int, frame: Any) -> None:
        nonlocal received, received_at
        if time.monotonic() - received_at > _ECHO_S:
            received, received_at = number, time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Findings quote a file's own names, which the locale may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = execute(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 128 + received
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)
