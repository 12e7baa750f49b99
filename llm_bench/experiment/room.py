"""Whether the engines of one repeat fit in memory together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llm_bench.host import memory
from llm_bench.records import Footprint

_USABLE = 0.95  # of the free memory


class CannotInterleave(Exception):
    """Its text completes the sentence "the cases do not take turns, because ..."."""


class Free(NamedTuple):
    host_bytes: int
    gpu_bytes: int | None  # None with no GPU

    @classmethod
    def now(cls) -> Free:
        card = memory.first_gpu()
        return cls(memory.free_host_bytes(), card.free_bytes if card else None)


def require_room(footprints: Sequence[Footprint], free: Free) -> None:
    """Raises CannotInterleave unless engines of these sizes can be loaded. An unknown size counts as nothing."""
    for footprint in footprints:
        if footprint.obstacle:
            raise CannotInterleave(footprint.obstacle)
    for kind, needed, available in (
        ("memory", sum(footprint.host_bytes or 0 for footprint in footprints), free.host_bytes),
        ("GPU memory", sum(footprint.gpu_bytes or 0 for footprint in footprints), free.gpu_bytes),
    ):
        if available is not None and needed > _USABLE * available:
            raise CannotInterleave(
                f"loading them all needs about {needed / 2**30:.1f} GiB more {kind}, and {available / 2**30:.1f} GiB "
                "is free. Sweep fewer cases, or make each engine's KV cache smaller"
            )


def can_load_at_once(footprints: Sequence[Footprint]) -> bool:
    """An engine of unknown size is measured as it loads. One on a GPU sizes itself by what it sees to be free."""
    return all(footprint.host_bytes is not None and footprint.gpu_bytes == 0 for footprint in footprints)


def assumed(footprint: Footprint, measured: Sequence[Footprint]) -> Footprint:
    """Where its size is unknown, an engine is taken to be as large as the largest that has loaded."""
    host_bytes, gpu_bytes = footprint.host_bytes, footprint.gpu_bytes
    if host_bytes is None:
        host_bytes = max((other.host_bytes or 0 for other in measured), default=0)
    if gpu_bytes is None:
        gpu_bytes = max((other.gpu_bytes or 0 for other in measured), default=0)
    return Footprint(host_bytes, gpu_bytes)
