"""Time per output token, from the chunks of a trial's requests."""

from __future__ import annotations

import numpy as np

from llm_bench.store.stored import Array, Trial

_CHUNK_RESOLUTION_S = 1e-6


def time_per_output_token(trial: Trial) -> Array:
    """One value for each request: NaN if no token came after its first chunk.

    A request for several samples has several streams. Their spans are added up, and so are their tokens.
    """
    requests = trial.requests
    chunks, request_of, continues = trial.streams
    if not len(request_of):
        return np.full(len(requests), np.nan)
    breaks = np.flatnonzero(~continues)
    first = np.concatenate([[0], breaks + 1])
    last = np.concatenate([breaks, [len(request_of) - 1]])

    def total_per_request(per_stream: Array) -> Array:
        return np.bincount(request_of[first], weights=per_stream, minlength=len(requests))

    span_s = total_per_request(chunks.time[last] - chunks.time[first])
    # Where a server gives only a total, the first chunk is taken to hold one token.
    tokens = requests.output_tokens - total_per_request(np.nan_to_num(chunks.tokens[first], nan=1))
    tokens[(tokens <= 0) | (requests.chunks <= requests.samples)] = np.nan
    computed = span_s / tokens
    # Chunk times are stored in whole microseconds. requests.csv has the digits beyond them, which are kept if they fit.
    fits = np.abs(requests.tpot_s - computed) * tokens <= 1.01 * _CHUNK_RESOLUTION_S * requests.samples
    return np.where(fits, requests.tpot_s, computed)
