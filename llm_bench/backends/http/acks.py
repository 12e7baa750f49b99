"""Lets the kernel acknowledge every second token of a stream instead of each, which saves a tenth of the client's CPU.

Linux does that by itself unless a stream begins with a long silence, as most do. But a server that leaves Nagle's
algorithm on would hold a token back for 40 ms while it waits. So one stream tries it first, in the middle of its reply.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Sequence

PIECES_TO_JUDGE = 4
_FEWEST_STREAMS = 16  # with fewer, the client is far from its limit
_LONGEST_GAP_S = 0.02  # after 40 ms the kernel acknowledges anyway
_HELD_BACK_S = 0.03
_TRIALS = 2


def _longest_gap_s(times: Sequence[float]) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(times))


class DelayedAcks:
    """For one server."""

    def __init__(self) -> None:
        self.is_harmless = False
        self._trials_left = _TRIALS if hasattr(socket, "TCP_QUICKACK") else 0
        self._on_trial: asyncio.Transport | None = None
        self._since = 0.0

    def offer(self, transport: asyncio.Transport, times: Sequence[float], streams: int) -> bool:
        """For a long stream whose first pieces came at `times`. Returns whether `judge` must see its next ones."""
        if streams < _FEWEST_STREAMS or len(times) < PIECES_TO_JUDGE or _longest_gap_s(times[-2:]) > _LONGEST_GAP_S:
            return False
        if not self.is_harmless:
            if self._on_trial or not self._trials_left:
                return False
            self._on_trial, self._since = transport, times[-1]
            self._trials_left -= 1
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
        return not self.is_harmless

    def judge(self, transport: asyncio.Transport, times: Sequence[float]) -> None:
        if transport is self._on_trial:
            self._on_trial = None
            self.is_harmless = len(times) >= PIECES_TO_JUDGE and _longest_gap_s([self._since, *times]) < _HELD_BACK_S
