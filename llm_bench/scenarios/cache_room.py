"""Warns of a point whose requests cannot all be in the KV cache at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llm_bench.bench import Bench
from llm_bench.records import Point
from llm_bench.records.findings import KV_CACHE_TOO_SMALL
from llm_bench.workloads.synthetic import Synthetic


class Demand(NamedTuple):
    point: Point
    tokens: int


def demands(bench: Bench, key: str, sizes: Sequence[int]) -> Iterator[Demand]:
    """For each point at which `key` says how many requests run together."""
    workload = bench.workload
    for shape in workload.points():
        for size in sizes:
            if isinstance(workload, Synthetic) and (tokens := workload.tokens_held(shape, size)):
                yield Demand(Point({key: size, **shape}), tokens)


def _overflows(wanted: Sequence[Demand], room: int | None) -> dict[Point, str]:
    return {
        demand.point: f"{demand.point.name} needs {demand.tokens:,} tokens of KV cache, and there is room for at most "
        f"{room:,}. Requests will wait or be preempted. Lower the load, or enlarge the cache."
        for demand in wanted
        if room is not None and demand.tokens > room
    }


@contextlib.contextmanager
def checked_around_start(bench: Bench, wanted: Sequence[Demand]) -> Iterator[None]:
    """An estimate spares the user the wait for the engine. What is stored rests on the started engine's own size."""
    expected = _overflows(wanted, bench.backend.estimate_cache_tokens() if wanted else None)
    for detail in expected.values():
        bench.warn(detail)
    yield
    tokens = bench.settings.get("kv_cache_tokens")
    found = _overflows(wanted, tokens * bench.settings.get("replicas", 1)) if tokens else expected
    for point, detail in found.items():
        bench.finding(*KV_CACHE_TOO_SMALL(detail), was_shown=point in expected)
