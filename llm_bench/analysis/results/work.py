"""What a point really did, beside what it was asked to do. Two figures are compared only if this is alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics.requests import unplanned_hits
from llm_bench.records import Point, TrialKind
from llm_bench.store.stored import Array, Run, Trial


class Work(NamedTuple):
    """Tokens are those of the served requests, and NaN if unknown. The rows that were skipped, and the set-up, are the
    same at every point, and so are in the launch's record.
    """

    served: int = 0
    failed: int = 0
    prompt_tokens: float = 0.0
    cut_tokens: float = 0.0  # of the prompts: sent, and not counted by the engine
    cached_prompts: float = 0.0  # how many prompts' worth was in the prefix cache, beyond what the workload planned
    output_tokens: float = 0.0
    unused_tokens: float = 0.0  # of the replies: allowed, and not generated

    @classmethod
    def total(cls, parts: Iterable[Work]) -> Work:
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def requests(self) -> int:
        return self.served + self.failed

    @property
    def failed_share(self) -> float:
        return self.failed / self.requests if self.failed else 0.0

    @property
    def prompt_len(self) -> float:
        return _divided(self.prompt_tokens, self.served)

    @property
    def reply_len(self) -> float:
        return _divided(self.output_tokens, self.served)

    @property
    def prompt_share(self) -> float:
        """Of the tokens that were sent, those that the engine took."""
        return _divided(self.prompt_tokens, self.prompt_tokens + self.cut_tokens) if self.cut_tokens else 1.0

    @property
    def reply_share(self) -> float:
        """Of the tokens that were allowed, those that the engine generated."""
        return _divided(self.output_tokens, self.output_tokens + self.unused_tokens) if self.unused_tokens else 1.0

    @property
    def cached_share(self) -> float:
        return _divided(self.cached_prompts, self.served) if self.cached_prompts else 0.0


def _divided(amount: float, over: float) -> float:
    return amount / over if over else math.nan


def work_of(run: Run) -> dict[Point, Work]:
    """A capacity search has that of its whole probes. They are meant to miss, so their failures do not count."""
    parts = defaultdict(list)
    for trial in run.trials:
        if trial.kind == TrialKind.MEASURE and not trial.stopped:
            work = _of_trial(trial.without_canaries)
            parts[trial.point.of_result].append(work._replace(failed=0) if trial.point.is_probe else work)
    return {point: Work.total(own) for point, own in parts.items()}


def _of_trial(trial: Trial) -> Work:
    ok = trial.served.requests
    allowed = np.fmax(ok.max_output_tokens, ok.planned_output_tokens)
    cached = float(unplanned_hits(ok, np.nan_to_num(ok.planned_cached_tokens)).sum())
    return Work(
        served=len(ok),
        failed=int((trial.requests.status != "cancelled").sum()) - len(ok),
        prompt_tokens=float(ok.prompt_tokens.sum()),
        cut_tokens=_lacking(ok.prompt_tokens, ok.planned_prompt_tokens),
        cached_prompts=cached and len(ok) * cached / max(cached, float(np.nansum(ok.prompt_tokens))),
        output_tokens=float(ok.output_tokens.sum()),
        unused_tokens=_lacking(ok.output_tokens, allowed),
    )


def _lacking(done: Array, asked: Array) -> float:
    return float((asked - done).clip(min=0).sum())
