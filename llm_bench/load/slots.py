"""The slots of a plan, each of which holds one task in flight."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from llm_bench.load.plan import Plan
from llm_bench.records import Done, Load

_UNKNOWN_LATENCY_S = 0.1
_WEIGHT_OF_THE_LATEST = 0.05


class Slots:
    def __init__(self, count: int, since: float, stagger_s: Sequence[float] = ()) -> None:
        self._count = count
        self._free_since = [since] * (count - len(stagger_s)) + [since + each for each in sorted(stagger_s)]  # a heap

    @property
    def first_free(self) -> float | None:
        """Since when a slot has been free, or when one will be. None while all are taken."""
        return self._free_since[0] if self._free_since else None

    def take(self) -> None:
        heapq.heappop(self._free_since)

    def free(self, since: float) -> None:
        heapq.heappush(self._free_since, since)

    def free_all(self, since: float) -> None:
        self._free_since = [since] * self._count

    def hold_until(self, time: float) -> None:
        self._free_since = [max(since, time) for since in self._free_since]


class Outage:
    """In a closed loop, a server that is down would refuse thousands of requests in the time that one usually takes.

    They would outweigh all the rest. So while requests fail in a row, each keeps its slot for as long as usual.
    """

    def __init__(self, plan: Plan) -> None:
        self._applies = plan.load == Load.CLOSED
        self._wait_s = plan.usual_wait_s
        self._usual_s: float | None = None
        self._guess_s = plan.usual_request_s or (_UNKNOWN_LATENCY_S if plan.duration_s < math.inf else 0.0)
        self._failures = 0  # in a row

    def slot_free_at(self, done: Done) -> float:
        """Given every finished request."""
        end = done.reply.done
        if not self._applies:
            return end
        if done.reply.status == "ok":
            took_s = end - done.due
            usual_s = took_s if self._usual_s is None else self._usual_s
            self._usual_s, self._failures = usual_s + _WEIGHT_OF_THE_LATEST * (took_s - usual_s), 0
            return end
        self._failures += 1
        return max(end, done.due + (self._usual_s or self._guess_s) + self._wait_s) if self._failures > 1 else end
