"""Service-level objectives, and the one definition of meeting them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_bench.config.options import Positive
from llm_bench.records import Done, Finding
from llm_bench.records.findings import SLO_IN_SECONDS

# Hardly anyone would wait this long, so such a limit is more likely meant in milliseconds.
_IMPLAUSIBLE_S = {"ttft": 20, "tpot": 2, "e2e_latency": 200}


@dataclass(frozen=True)
class Slo:
    ttft: Positive | None = None
    tpot: Positive | None = None
    e2e_latency: Positive | None = None

    def __bool__(self) -> bool:
        return bool(self.ttft or self.tpot or self.e2e_latency)

    def doubts(self) -> Iterator[Finding]:
        for name, implausible_s in _IMPLAUSIBLE_S.items():
            if (limit_s := getattr(self, name) or 0) >= implausible_s:
                detail = f"scenario.slo.{name}={limit_s:g} is in seconds. For {limit_s:g} ms, write {limit_s / 1000:g}."
                yield SLO_IN_SECONDS(detail)

    def met(self, ok: Any, ttft: Any, tpot: Any, e2e_latency: Any, one_piece: Any = False) -> Any:
        """For single values or arrays.

        A reply of one token has no TPOT, and so cannot miss it. A longer one that came in `one_piece` cannot meet it.
        """
        ok = ok & np.logical_not(np.logical_and(one_piece, self.tpot is not None))
        prompt = np.logical_and(ttft <= (self.ttft or math.inf), e2e_latency <= (self.e2e_latency or math.inf))
        return ok & prompt & np.logical_not(tpot > (self.tpot or math.inf))

    def met_by(self, done: Done) -> bool:
        ttft = math.nan if done.first is None else done.first - done.due
        is_ok = done.reply.status == "ok"
        return bool(self.met(is_ok, ttft, done.tpot or math.nan, done.end - done.due, done.came_in_one_piece))
