"""The resident memory of several processes, with each page counted once.

Only a walk through a process's page tables tells which pages it shares, and that takes milliseconds for each GiB. So
walks get a fixed share of the time, and between them the kernel's counters, which cost nothing, give the growth.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from llm_bench.records import now

_SHARE_OF_A_CORE = 0.002


class _Counters(NamedTuple):
    """In bytes. After a fork, both processes count the same anonymous pages."""

    anonymous: int
    mapped: int  # files and shared memory


class _Walk(NamedTuple):
    own: int  # the bytes that no other process has
    proportional: int  # with each shared page divided among those that have it
    counters: _Counters


def _counters(info: object) -> _Counters:
    mapped = getattr(info, "shared", 0)
    return _Counters(getattr(info, "rss", 0) - mapped, mapped)


def _walk(process: psutil.Process) -> _Walk:
    try:
        info = process.memory_full_info()
        return _Walk(info.uss, getattr(info, "pss", 0), _counters(info))
    except psutil.AccessDenied:  # it has changed its user
        counters = _counters(process.memory_info())
        return _Walk(counters.anonymous, counters.anonymous, counters)


class PageCounter:
    def __init__(self) -> None:
        self._walks: dict[int, _Walk] = {}  # by pid
        self._due = -math.inf

    def count_soon(self) -> None:
        self._due = -math.inf

    def bytes_of(self, processes: Mapping[int, psutil.Process]) -> int:
        """A new process counts from the next walk, since its counters may repeat its parent's."""
        if now() >= self._due:
            began_s, self._walks = time.thread_time(), {}
            for pid, process in processes.items():
                with contextlib.suppress(psutil.Error):
                    self._walks[pid] = _walk(process)
            self._due = now() + (time.thread_time() - began_s) / _SHARE_OF_A_CORE
        alive: list[tuple[_Walk, _Counters]] = []
        for pid in self._walks.keys() & processes.keys():
            with contextlib.suppress(psutil.Error):
                if any(counters := _counters(processes[pid].memory_info())):
                    alive.append((self._walks[pid], counters))
        if not alive:
            return 0
        # The proportional sizes lack the part of each library that is booked to processes outside the launch.
        most_shared = max(sum(walk.counters) - walk.own for walk, _ in alive)
        walked = max(sum(walk.proportional for walk, _ in alive), sum(walk.own for walk, _ in alive) + most_shared)
        grown = sum(max(counters.anonymous - walk.counters.anonymous, -walk.own) for walk, counters in alive)
        mapped = [max(counters.mapped - walk.counters.mapped, -walk.own) for walk, counters in alive]
        return walked + grown + max(0, *mapped) + min(0, *mapped)  # several may have mapped the same pages
