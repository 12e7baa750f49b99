"""Time per output token, from the chunks of a trial's requests."""

from __future__ import annotations

import numpy as np

from llm_bench.records.pieces import FIRST_PIECE_CHUNKS, PROXY_GAP_S, first_piece, is_one_piece
from llm_bench.store.stored import Array, Block, Chunks, Trial

CHUNK_RESOLUTION_S = 1e-6


def came_in_one_piece(trial: Trial | Block) -> Array:
    """For each request, whether its tokens arrived all at once, so that the time between them is unknown."""
    requests = trial.requests
    later_tokens = requests.output_tokens - requests.unseen_tokens - requests.samples
    wait_s, span_s = requests.first_s - requests.due_s, requests.end_s - requests.first_s
    return is_one_piece(wait_s, span_s, later_tokens, trial.may_be_proxied)


def time_per_output_token(block: Block) -> Array:
    """One value for each request: NaN if no token came after its first chunk, or all came in one piece.

    A request for several samples has several streams. Their spans are added up, and so are their tokens.
    """
    requests = block.requests
    chunks, request_of, continues = block.streams
    if not len(request_of):
        return np.full(len(requests), np.nan)
    breaks = np.flatnonzero(~continues)
    first = np.concatenate([[0], breaks + 1])
    last = np.concatenate([breaks, [len(request_of) - 1]])

    def total_per_request(per_stream: Array) -> Array:
        return np.bincount(request_of[first], weights=per_stream, minlength=len(requests))

    span_s = total_per_request(chunks.time[last] - chunks.time[first])
    first_tokens = total_per_request(_first_tokens(chunks, first, last, block.may_be_proxied))
    tokens = requests.output_tokens - requests.unseen_tokens - first_tokens
    tokens[(tokens <= 0) | (span_s == 0) | (requests.chunks <= requests.samples) | came_in_one_piece(block)] = np.nan
    computed = span_s / tokens
    # Chunk times are stored in whole microseconds. requests.csv has the digits beyond them, which are kept if they fit.
    fits = np.abs(requests.tpot_s - computed) * tokens <= 1.01 * CHUNK_RESOLUTION_S * requests.samples
    return np.where(fits, requests.tpot_s, computed)


def _first_tokens(chunks: Chunks, first: Array, last: Array, may_be_proxied: bool) -> Array:
    """For each stream, the tokens of its first piece. A chunk of unknown size is taken to hold one."""
    tokens = np.nan_to_num(chunks.tokens[first], nan=1)
    # Few streams begin so quickly that they need a closer look.
    ahead = np.minimum(first + FIRST_PIECE_CHUNKS - 1, last)
    limit_s = PROXY_GAP_S * FIRST_PIECE_CHUNKS if may_be_proxied else 0.0
    for stream in np.flatnonzero((ahead > first) & (chunks.time[ahead] - chunks.time[first] <= limit_s)):
        own = chunks[first[stream] : last[stream] + 1]
        tokens[stream] = np.nan_to_num(own.tokens[: first_piece(own.time.tolist(), may_be_proxied)], nan=1).sum()
    return tokens
