"""Standard error, with a status that is redrawn in place if it is a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TextIO

_DEFAULT_COLUMNS = 80
_UP, _ERASE_BELOW = "\x1b[A", "\r\x1b[J"


def write_or_discard(stream: TextIO, text: str) -> None:
    """If the terminal or the reader of a pipe has gone away, the experiment goes on without it."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class Screen:
    def __init__(self) -> None:
        self.is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._status_lines = 0

    def say(self, text: str) -> None:
        write_or_discard(sys.stderr, f"{self._erased()}{text}\n")

    def show_status(self, lines: Sequence[str]) -> None:
        """A line that wrapped could not be erased, so each is cut to fit."""
        width = self.columns - 1
        write_or_discard(sys.stderr, self._erased() + "\n".join(line[:width] for line in lines))
        self._status_lines = len(lines)

    def clear_status(self) -> None:
        if self._status_lines:
            write_or_discard(sys.stderr, self._erased())

    def forget_status(self) -> None:
        """Something else has written below it, such as the shell after Ctrl-Z."""
        self._status_lines = 0

    @property
    def columns(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            return os.get_terminal_size(sys.stderr.fileno()).columns or _DEFAULT_COLUMNS
        return _DEFAULT_COLUMNS

    def _erased(self) -> str:
        lines, self._status_lines = self._status_lines, 0
        return _UP * (lines - 1) + _ERASE_BELOW if lines else ""
