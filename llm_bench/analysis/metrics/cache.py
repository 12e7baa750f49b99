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
    yield _share(catalog.CACHE_HIT_RATE, _cached_tokens(ok), ok.prompt_tokens, not_reported)


def _cached_tokens(ok: Requests) -> Array:
    """Some servers give a count only for a hit, so a reply without one has missed if its server gave any."""
    cached, server = ok.cached_tokens, np.nan_to_num(ok.replica)
    is_silent = np.isnan(cached)
    cached = np.where(is_silent & np.isin(server, server[~is_silent]) & (ok.clash == ""), 0.0, cached)
    return np.where(cached > ok.prompt_tokens, np.nan, cached)


def unplanned_hits(requests: Requests, planned: Array) -> Array:
    """For each request, the tokens that it found in the prefix cache beyond those `planned`. Unknown counts as none.

    The plan has the first request with a prefix compute it, but any that is sent with it may win that race. So a hit
    beyond the plan is set against another request's planned hit that was missed, at the same place in the prompt.
    """
    cached = np.nan_to_num(requests.cached_tokens)
    allowed = planned + np.nan_to_num(requests.prompt_tokens - requests.planned_prompt_tokens).clip(min=0)
    gained, missed = (requests.samples == 1) & (cached - allowed > _CHANCE_HITS), cached < allowed
    unplanned = np.zeros(len(requests))
    if gained.any():
        places = np.unique(np.concatenate([cached[gained | missed], allowed[gained | missed]]))
        gains = _covering(places[:-1], allowed[gained], cached[gained])
        misses = _covering(places[:-1], cached[missed], allowed[missed])
        unexplained = np.diff(places) * (gains - misses).clip(min=0) / gains.clip(min=1)
        up_to = np.concatenate([[0], np.cumsum(unexplained)])
        unplanned[gained] = np.interp(cached[gained], places, up_to) - np.interp(allowed[gained], places, up_to)
    return np.where(unplanned > _CHANCE_HITS, unplanned, 0.0)


def _covering(places: Array, starts: Array, ends: Array) -> Array:
    """For each place, how many of the ranges hold it."""
    return np.sort(starts).searchsorted(places, "right") - np.sort(ends).searchsorted(places, "right")


def _share(metric: Metric, parts: Array, wholes: Array, why_unknown: str) -> Figure:
    part, whole = parts.sum(), wholes.sum()
    if np.isnan(part) or np.isnan(whole):
        return Figure(metric, note=why_unknown)
    return Figure(metric, part, over=whole)
