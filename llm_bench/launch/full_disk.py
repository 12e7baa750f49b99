"""Finds out which disk is full. An engine that cannot write its temporary files seldom says so."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

DISK_FULL = "the disk is full"
_NEARLY_FULL_BYTES = 4 << 20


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
