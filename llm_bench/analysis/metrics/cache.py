"""How much of a trial's prompts the engine found in its prefix cache, beside how much the workload planned."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure
from llm_bench.records import Metric
from llm_bench.store.stored import Array, Requests, Trial

# Two random prompts can share a first token or two, which a cache that matches single tokens will find.
_CHANCE_HITS = 2


def cache_hit_rates(trial: Trial) -> Iterator[Figure]:
    ok = trial.served.requests
    not_planned, not_reported = "none is planned for real text", "the backend does not report cached tokens"
    yield _share(catalog.PLANNED_CACHE_HIT_RATE, ok.planned_cached_tokens, ok.planned_prompt_tokens, not_planned)
    yield _share(catalog.CACHE_HIT_RATE, ok.cached_tokens, ok.prompt_tokens, not_reported)


def unplanned_hits(ok: Requests, planned: Array) -> Array:
    """For each request, the tokens that it found in the prefix cache beyond those `planned`. Unknown counts as none."""
    added_by_server = np.nan_to_num(ok.prompt_tokens - ok.planned_prompt_tokens).clip(min=0)
    unplanned = ok.cached_tokens - planned - added_by_server
    return np.where((ok.samples == 1) & (unplanned > _CHANCE_HITS), unplanned, 0.0)


def _share(metric: Metric, parts: Array, wholes: Array, why_unknown: str) -> Figure:
    part, whole = parts.sum(), wholes.sum()
    if np.isnan(part) or np.isnan(whole):
        return Figure(metric, note=why_unknown)
    return Figure(metric, part, over=whole)
