"""What an engine got done in the time that a trial counts, though requests straddle the ends of that time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics.streams import Streamed
from llm_bench.records import Load
from llm_bench.store.stored import Array, Requests, Trial


class Throughput(NamedTuple):
    requests: Requests  # those that were served
    shares: Array | None  # how much of each counts. None if all of each does.
    seconds: float

    @classmethod
    def of(cls, trial: Trial, streamed: Streamed | None = None) -> Throughput:
        """`trial` still has its lead-in and lead-out. Only a loop needs what was `streamed`."""
        if not (trial.is_steady or (trial.stalls and trial.is_loop)):
            return cls(trial.measured.served.requests, None, trial.length_s)
        ok = trial.served.requests
        spans = [
            (trial.start, trial.end, 1),
            *((*np.clip(stall, trial.start, trial.end), -1) for stall in trial.stalls),
        ]
        seconds = sum(sign * (end - start) for start, end, sign in spans) - (trial.paused_s or 0.0)
        if trial.load == Load.OPEN and (trial.has_room or not trial.is_steady):
            # The engine serves what arrives, and a stall has put the arrivals off.
            return cls(trial.measured.served.requests, None, seconds)
        if trial.load == Load.OPEN and streamed and not trial.stalls:
            return cls(ok, streamed.shares_in_time, seconds)
        # A closed loop's requests end in waves, so each is spread over its whole life, as in Little's law.
        # In an open loop most of that life may be waiting, and it is spread over its stream.
        began = ok.due_s if trial.load == Load.CLOSED else np.fmin(ok.first_s, ok.end_s - 1e-6)
        life_s = np.maximum(ok.end_s - began, 1e-9)
        inside_s = sum(sign * (ok.end_s.clip(start, end) - began.clip(start, end)) for start, end, sign in spans)
        return cls(ok, inside_s / life_s, seconds)

    def only(self, mask: Array) -> Throughput:
        return Throughput(self.requests[mask], None if self.shares is None else self.shares[mask], self.seconds)

    @property
    def served(self) -> float:
        return len(self.requests) if self.shares is None else float(self.shares.sum())

    def total(self, tokens: Array) -> float:
        """Of a column of its requests."""
        return float(tokens.sum() if self.shares is None else tokens @ self.shares)

    def energy_tokens(self, embeds: bool) -> float:
        """Those that energy is divided by. NaN if they are unknown."""
        return self.total(self.requests.prompt_tokens if embeds else self.requests.output_tokens)
