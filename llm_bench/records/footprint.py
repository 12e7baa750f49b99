"""What an engine needs in order to stay loaded beside others."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """A size of None is unknown. The harness then loads one engine at a time, and measures what each takes."""

    host_bytes: int | None = None
    gpu_bytes: int | None = None  # on the first visible GPU
    obstacle: str = ""  # why it cannot take turns with other engines, whatever their sizes
