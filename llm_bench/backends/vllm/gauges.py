"""The engine's gauges as readings, from a stat logger in this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llm_bench.backends.http.scraping import over_ranks
from llm_bench.backends.vllm.compat import preempted
from llm_bench.records import Reading, now

_INTERVAL_S = 0.1


class _Levels(NamedTuple):
    """The fields are named as the gauges are."""

    kv_cache_usage: float
    requests_running: float
    requests_waiting: float


class GaugeLogger:
    """A vLLM stat logger. It keeps ten readings per second and each new peak, so no peak falls between samples."""

    def __init__(self, ranks: int = 1, speculative: bool = False, now: Callable[[], float] = now) -> None:
        self._now = now
        self._ranks_expected = ranks
        self._ranks: dict[int, _Levels] = {}  # the latest of each data-parallel rank
        self._preemptions = 0
        self._speculative = speculative
        self._drafts = self._drafted_tokens = self._accepted_tokens = 0
        self._forget()

    def _forget(self) -> None:
        self._kept: list[tuple[float, _Levels]] = []
        self._peak = _Levels(-1.0, -1, -1)
        self._next = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, engine_idx: int = 0, **__: Any) -> None:
        """vLLM calls this after every step of every rank."""
        self._preemptions += preempted(scheduler_stats, iteration_stats)
        if scheduler_stats is None:
            return
        if self._speculative and (drafted := scheduler_stats.spec_decoding_stats):
            self._drafts += drafted.num_drafts
            self._drafted_tokens += drafted.num_draft_tokens
            self._accepted_tokens += drafted.num_accepted_tokens
        usage = scheduler_stats.kv_cache_usage
        running, waiting = scheduler_stats.num_running_reqs, scheduler_stats.num_waiting_reqs
        if self._ranks_expected > 1:
            self._ranks[engine_idx] = _Levels(usage, running, waiting)
            usage, running, waiting = map(over_ranks, _Levels._fields, zip(*self._ranks.values(), strict=True))
        time, peak = self._now(), self._peak
        is_peak = usage > peak.kv_cache_usage or running > peak.requests_running or waiting > peak.requests_waiting
        if is_peak or time >= self._next:
            levels = _Levels(usage, running, waiting)
            self._kept.append((time, levels))
            self._peak = _Levels._make(map(max, levels, peak))
            self._next = time + _INTERVAL_S

    def drain(self) -> list[Reading]:
        readings = [
            Reading(time, gauge, value, "engine")
            for time, levels in self._kept
            for gauge, value in levels._asdict().items()
        ]
        self._forget()
        counters = {"preemptions": self._preemptions}
        if self._speculative:
            counters["drafts"] = self._drafts
            counters |= {"drafted_tokens": self._drafted_tokens, "accepted_tokens": self._accepted_tokens}
        return [*readings, *(Reading(self._now(), name, count, "engine") for name, count in counters.items())]

    def log(self) -> None: ...

    def log_engine_initialized(self) -> None: ...

    def record_sleep_state(self, *_: Any, **__: Any) -> None: ...
