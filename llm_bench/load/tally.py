"""Figures for the progress display, in a fixed amount of memory. The results do not come from here."""

from __future__ import annotations

import copy
import math
import random
import statistics
from collections import deque
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from llm_bench.records import Cause, Done, Load, Window

T = TypeVar("T")

_HOPELESS = (Cause.REJECTED, Cause.UNREACHABLE)
_RECENT_S = 10.0
_RECENT_LATENCIES = 3
_RECENT_REQUESTS = 200
_SAMPLED_REQUESTS = 4096


class Sample(Generic[T]):
    """All the items so far, or a random choice of `size` of them."""

    def __init__(self, size: int) -> None:
        self._size, self._random = size, random.Random(0)
        self.items: list[T] = []
        self.seen = 0

    def add(self, item: T) -> None:
        self.seen += 1
        if self.seen <= self._size:
            self.items.append(item)
        elif (place := self._random.randrange(self.seen)) < self._size:
            self.items[place] = item

    @property
    def is_whole(self) -> bool:
        return self.seen <= self._size


class _Latencies(NamedTuple):
    ttft_s: float | None
    tpot_s: float | None
    e2e_s: float


class Counts(NamedTuple):
    requests: int
    failed: int
    hopeless: int  # those of the failed that would fail again


class LiveStats(NamedTuple):
    """How a point stands. The latencies are medians."""

    requests: int = 0
    failed: int = 0
    tokens_per_s: float | None = None
    ttft_s: float | None = None
    tpot_s: float | None = None
    is_exact: bool = True  # its medians are of all its requests, and not of a sample


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


class Tally:
    """Of the trials that follow each other at one point."""

    def __init__(self) -> None:
        self._requests = self._failed = self._hopeless = 0
        self.first_error = ""
        self.closed_s = 0.0  # the length of the trials that have ended
        self._tokens = 0
        self._has_stalled = False  # only the analysis can then tell the throughput
        self._sample = Sample[_Latencies](_SAMPLED_REQUESTS)
        self._recent: deque[_Latencies] = deque(maxlen=_RECENT_REQUESTS)
        self._marks = deque([(0.0, 0)])  # the seconds measured and the tokens so far, at recent moments

    @property
    def counts(self) -> Counts:
        return Counts(self._requests, self._failed, self._hopeless)

    def copy(self) -> Tally:
        other = copy.copy(self)
        other._sample, other._recent, other._marks = copy.copy(self._sample), self._recent.copy(), self._marks.copy()
        other._sample.items = self._sample.items.copy()
        return other

    def close(self, window: Window) -> None:
        self.closed_s += window.length_s
        self._has_stalled |= bool(window.stalls)

    def add(self, done: Done, window: Window | None = None) -> None:
        reply = done.reply
        is_served = reply.status == "ok" and not done.is_canary
        if window and window.is_steady and window.load == Load.OPEN:  # the engine may not keep up with what is due
            is_in_time = not window.is_leading_in and window.start < reply.done <= (window.span_end or math.inf)
        else:
            is_in_time = not done.is_lead
        if is_served and is_in_time:
            self._tokens += (reply.prompt_tokens or 0) if done.embeds else reply.output_tokens
        if done.is_lead:
            return
        self._requests += 1
        if reply.status in ("error", "timeout"):
            self._failed += 1
            self._hopeless += reply.cause in _HOPELESS
            self.first_error = self.first_error or reply.error
        elif is_served and not done.stalled:
            ttft_s = None if done.first is None or done.embeds else done.first - done.due
            latencies = _Latencies(ttft_s, done.tpot, done.end - done.due)
            self._sample.add(latencies)
            self._recent.append(latencies)

    def recent(self, open_s: float, quiet_s: float = 0.0) -> LiveStats:
        """The trial in progress has lasted for `open_s`, and no request has ended in the last `quiet_s` of that.

        Tokens count when their request ends, and requests may end in waves. So the time runs from one end to another,
        unless the quiet has become unusual.
        """
        latency_s = _median(each.e2e_s for each in self._recent)
        if latency_s is None:
            return LiveStats(self._requests, self._failed)
        time_s, marks = self.closed_s + open_s - (quiet_s if quiet_s < 2 * latency_s else 0.0), self._marks
        marks.append((time_s, self._tokens))
        while len(marks) > 2 and time_s - marks[1][0] >= max(_RECENT_S, _RECENT_LATENCIES * latency_s):
            marks.popleft()
        since_s, tokens_before = marks[0]
        return self._stats(self._tokens - tokens_before, time_s - since_s, list(self._recent), is_exact=False)

    def overall(self) -> LiveStats:
        tokens = 0 if self._has_stalled else self._tokens
        return self._stats(tokens, self.closed_s, self._sample.items, self._sample.is_whole)

    def _stats(self, tokens: int, seconds: float, latencies: list[_Latencies], is_exact: bool) -> LiveStats:
        return LiveStats(
            requests=self._requests,
            failed=self._failed,
            tokens_per_s=tokens / seconds if latencies and tokens and seconds > 0 else None,
            ttft_s=_median(each.ttft_s for each in latencies),
            tpot_s=_median(each.tpot_s for each in latencies),
            is_exact=is_exact,
        )
