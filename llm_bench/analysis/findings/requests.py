"""The findings about a trial's requests: how they ended, and how their replies arrived."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics.cache import unplanned_hits
from llm_bench.analysis.metrics.requests import prefill_end
from llm_bench.analysis.metrics.streams import CHUNK_RESOLUTION_S, Streamed, came_in_one_piece
from llm_bench.records import Finding, Load, Severity, Sized
from llm_bench.records.findings import (
    BATCH_SPLIT,
    CHUNK_SIZES_UNKNOWN,
    CHUNKS_COUNTED,
    COUNTS_CLASH,
    HIDDEN_REASONING,
    ONE_PIECE,
    REQUESTS_FAILED,
    REQUESTS_RESENT,
    UNPLANNED_CACHE_HITS,
    WRONG_LENGTH,
)
from llm_bench.records.words import counted
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Array, Trial


def request_findings(trial: Trial, streamed: Streamed, record: RunRecord) -> Iterator[Finding | Sized]:
    yield from _failures(trial)
    yield from _arrival(trial)
    yield from _token_counts(trial.served, streamed)
    yield from _lengths(trial)
    yield from _cache_hits(trial)
    if trial.load == Load.BATCH:
        yield from _batch_split(trial, streamed)


def _failures(trial: Trial) -> Iterator[Finding | Sized]:
    requests = trial.requests
    causes = Counter(requests.error[~trial.ok & (requests.status != "cancelled")])
    if causes:
        listed = "; ".join(f"{number} x {cause}" for cause, number in causes.most_common(3))
        detail = f"{causes.total()} of {len(requests)} requests failed: {listed}"
        yield REQUESTS_FAILED(detail).sized(causes.total() / len(requests))


def _cache_hits(trial: Trial) -> Iterator[Finding | Sized]:
    requests = trial.requests  # one that was cancelled may have filled the cache for the others
    unplanned = unplanned_hits(requests, requests.planned_cached_tokens)
    hits = unplanned[unplanned > 0]
    if len(hits):
        count = f"{len(hits)} of {len(trial.requests)} requests"
        detail = f"{count} found {hits.sum():.0f} unplanned tokens in the prefix cache, so prefill looks too fast"
        yield UNPLANNED_CACHE_HITS(detail).sized(hits.sum())


def _batch_split(batch: Trial, streamed: Streamed) -> Iterator[Finding | Sized]:
    """The first tokens are taken to come from several steps if they are more than half a step apart."""
    boundary = prefill_end(batch)
    if boundary is None:
        return
    requests, steps_s = batch.requests, streamed.tpot_s
    steps_s = steps_s[~np.isnan(steps_s)]
    if not len(steps_s) or np.ptp(requests.first_s) <= np.median(steps_s) / 2:
        return
    early_share = streamed.between(until=boundary - CHUNK_RESOLUTION_S).tokens / requests.output_tokens.sum()
    first_token_share = requests.samples.sum() / requests.output_tokens.sum()
    detail = f"first tokens came in several steps: {early_share:.0%} of all tokens arrived inside prefill_latency"
    yield BATCH_SPLIT(detail, "warning" if early_share - first_token_share > 0.1 else None).sized(early_share)


def _arrival(trial: Trial) -> Iterator[Finding | Sized]:
    ok = trial.served.requests
    if resent := (trial.requests.resent == 1).sum():
        count = counted(resent, "request was", "requests were")
        detail = f"{count} sent again, because a reused connection dropped without an answer"
        yield REQUESTS_RESENT(detail).sized(resent)
    if one_piece := came_in_one_piece(trial.served).sum():
        detail = (
            f"{one_piece} of {len(ok)} replies came in one piece, as when a proxy buffers them or the reader is "
            "slow. Their TPOT is unknown, and their TTFT is the time to the whole reply."
        )
        yield ONE_PIECE(detail).sized(one_piece / len(ok))
    if unseen := ok.unseen_tokens[ok.hides_reasoning].sum():
        detail = (
            f"{unseen / ok.output_tokens.sum():.0%} of the output tokens were reasoning that the server never sent. "
            "They count in the throughput and not in TPOT, and TTFT includes their time."
        )
        yield HIDDEN_REASONING(detail).sized(unseen / ok.output_tokens.sum())


def _token_counts(served: Trial, streamed: Streamed) -> Iterator[Finding | Sized]:
    for clash, count in Counter(filter(None, served.requests.clash)).items():
        yield COUNTS_CLASH(f"in {count} of {len(served.requests)} replies, {clash}").sized(count)
    if served.token_method:
        detail = "the server gives neither token ids nor a usable usage, so the tokens of some replies are unknown"
        yield CHUNKS_COUNTED(detail)
    elif not streamed.between().sizes_are_known:
        detail = "chunks hold several tokens, and only their total is known. The first one's are judged by its text."
        yield CHUNK_SIZES_UNKNOWN(detail)


def _lengths(trial: Trial) -> Iterator[Finding | Sized]:
    ok = trial.served.requests

    def wrong_length(
        side: str, got: Array, planned: Array, wrong: Array, severity: Severity
    ) -> Iterator[Finding | Sized]:
        if wrong.any():
            count = f"{wrong.sum()} of {len(trial.requests)} requests"
            example = f"{got[wrong][0]:.0f} tokens, not {planned[wrong][0]:.0f}"
            detail = f"{count} had the wrong {side} length, such as {example}"
            yield WRONG_LENGTH(detail, severity).sized(wrong.sum() / len(trial.requests))

    # Where no length was planned, the comparisons are with NaN, and so are false.
    # Chunks may be fewer than their tokens, so they show only that a reply ran on.
    beyond = ok.output_tokens - ok.planned_output_tokens
    differs = (beyond > 0) | ((beyond < 0) & (ok.counted_by != "chunks"))
    yield from wrong_length("output", ok.output_tokens, ok.planned_output_tokens, differs, "error")
    # Where a reply may end early, it still must not run on.
    too_long = (ok.output_tokens - ok.unseen_tokens > ok.max_output_tokens) & ~differs
    yield from wrong_length("output", ok.output_tokens, ok.max_output_tokens, too_long, "error")
    # A longer prompt is no fault: a server may add a template or a start token to a prompt that it gets as text.
    shorter = ok.prompt_tokens < ok.planned_prompt_tokens
    yield from wrong_length("prompt", ok.prompt_tokens, ok.planned_prompt_tokens, shorter, "warning")
