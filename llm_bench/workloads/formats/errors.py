"""What a reader raises for a file that it refuses."""

from __future__ import annotations

_EXCERPT_CHARS = 60


class FileError(Exception):
    """`read_workload` puts the path and the line in front of the cause."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def excerpt(value: object) -> str:
    """The beginning of a value, in quotes, for a message."""
    return repr(str(value)[:_EXCERPT_CHARS])
