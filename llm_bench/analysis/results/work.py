"""What a point really did, beside what it was asked to do. Two figures are compared only if this is alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics.cache import unplanned_hits
from llm_bench.records import Point, TrialKind
from llm_bench.store.stored import Array, Run, Trial

START_TOKENS = 2  # by which servers may count one prompt differently


class Tokens(NamedTuple):
    """Those of the served requests' prompts, or of their replies. What is unknown is NaN."""

    requests: int = 0
    done: float = 0.0
    squares: float = 0.0  # of each request's
    lacking: float = 0.0  # asked for or allowed, and not done
    cut: float = 0.0  # the requests that lack over a tenth

    @classmethod
    def of(cls, done: Array, asked: Array) -> Tokens:
        lacking = (asked - done).clip(min=0)
        cut = (lacking > np.maximum(asked / 10, START_TOKENS)).sum()
        return cls(
            len(done), float(done.sum()), float(np.square(done, dtype=float).sum()), float(lacking.sum()), int(cut)
        )

    @property
    def mean(self) -> float:
        return self.done / self.requests if self.requests else math.nan

    @property
    def variance(self) -> float:
        return self.squares / self.requests - self.mean**2

    @property
    def share(self) -> float:
        """Of the tokens that were asked for, those that were done."""
        return self.done / (self.done + self.lacking) if self.lacking else 1.0


class Work(NamedTuple):
    """The rows that were skipped, and the set-up, are the same at every point, and so are in the launch's record."""

    served: int = 0
    failed: int = 0
    cached: float = 0.0  # how many prompts' worth was in the prefix cache, beyond what the workload planned
    prompts: Tokens = Tokens()
    replies: Tokens = Tokens()

    @classmethod
    def total(cls, parts: Iterable[Work]) -> Work:
        served, failed, cached, *tokens = zip(cls(), *parts, strict=True)
        prompts, replies = (Tokens(*map(sum, zip(*own, strict=True))) for own in tokens)
        return cls(sum(served), sum(failed), sum(cached), prompts, replies)

    @property
    def requests(self) -> int:
        return self.served + self.failed

    @property
    def failed_share(self) -> float:
        return self.failed / self.requests if self.failed else 0.0


def work_of(run: Run) -> dict[Point, Work]:
    """A capacity search has that of its whole probes. They are meant to miss, so their failures do not count."""
    parts = defaultdict(list)
    for trial in run.trials:
        if trial.kind == TrialKind.MEASURE and not trial.stopped:
            work = _trial_work(trial.measured)
            parts[trial.point.of_result].append(work._replace(failed=0) if trial.point.is_probe else work)
    return {point: Work.total(own) for point, own in parts.items()}


def _trial_work(trial: Trial) -> Work:
    ok = trial.served.requests
    cached = float(unplanned_hits(ok, np.nan_to_num(ok.planned_cached_tokens)).sum())
    return Work(
        served=len(ok),
        failed=int((trial.requests.status != "cancelled").sum()) - len(ok),
        cached=cached and len(ok) * cached / max(cached, float(np.nansum(ok.prompt_tokens))),
        prompts=Tokens.of(ok.prompt_tokens, ok.planned_prompt_tokens),
        replies=Tokens.of(ok.output_tokens, np.fmax(ok.max_output_tokens, ok.planned_output_tokens)),
    )
