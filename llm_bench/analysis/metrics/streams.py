"""What only a trial's chunks can tell. There may be billions of them, so they are gone through once, block by block."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import WHOLE, Breakdown, Figure, distribution, pool, with_repeats_counted
from llm_bench.records import Point
from llm_bench.records.pieces import FIRST_PIECE_CHUNKS, PROXY_GAP_S, first_piece, is_one_piece, timed_tokens
from llm_bench.store.stored import Array, Block, Chunks, Requests, Trial

CHUNK_RESOLUTION_S = 1e-6


class Arrived(NamedTuple):
    """Between two moments."""

    chunks: int
    tokens: float
    sizes_are_known: bool  # otherwise `tokens` takes all chunks of such a reply to be of one size


def parts(requests: Requests, point: Point) -> Iterator[tuple[Breakdown, Array]]:
    """Each replica and each adapter, with the mask of its requests."""
    replicas = requests.replica
    for replica in np.unique(replicas[~np.isnan(replicas)]):
        yield Breakdown(replica=str(int(replica))), replicas == replica
    if "adapters" in point:
        adapters = requests.adapter
        for name in sorted(set(adapters) - {""}):
            yield Breakdown(adapter=name), adapters == name


class Streamed:
    """Of a trial's served requests, without its canaries. `between` can be asked about any two of the `moments`.

    Only `between` and `shares_in_time` count the lead-in and the lead-out.
    """

    def __init__(self, trial: Trial, moments: Iterable[float]) -> None:
        self._moments = np.array(sorted({*moments, math.inf}))
        # For each moment: the chunks since the one before, their tokens, and how many have an unknown size.
        self._arrivals = np.zeros((3, len(self._moments)))
        self.gaps: dict[Breakdown, Figure] = {}
        tpots_s, shares = [np.empty(0)], [np.empty(0)]
        for block in trial.blocks():
            served = block.only((block.requests.status == "ok") & ~block.requests.is_canary)
            self._add_arrivals(served)
            if trial.is_steady:
                shares.append(_shares_between(served, trial.start, trial.end))
            served = served.only(~served.requests.lead)
            tpots_s.append(np.where(served.requests.stalled, np.nan, time_per_output_token(served)))
            self._add_gaps(served, trial)
        self.tpot_s = np.concatenate(tpots_s)  # of each request
        self.shares_in_time = np.concatenate(shares)  # of each request's chunks, if the trial is steady

    def _add_gaps(self, served: Block, trial: Trial) -> None:
        chunks, request, continues = served.streams
        gaps_s, request = np.diff(chunks.time), request[1:]
        one_piece = came_in_one_piece(served)
        is_gap = continues & ~one_piece[request] if one_piece.any() else continues
        for stall in trial.stalls:
            is_gap = is_gap & ((chunks.time[1:] < stall.began) | (chunks.time[:-1] > stall.settled))
        masks = {part: is_gap & mask[request] for part, mask in parts(served.requests, trial.point)}
        for part, mask in ({WHOLE: is_gap} | masks).items():
            figure = with_repeats_counted(distribution(catalog.ITL, gaps_s[mask]))
            self.gaps[part] = pool([self.gaps[part], figure]) if part in self.gaps else figure

    def _add_arrivals(self, served: Block) -> None:
        requests, tokens = served.requests, served.chunks.tokens
        places, size = self._moments.searchsorted(served.chunks.time), len(self._moments)
        if (has_no_size := np.isnan(tokens)).any():
            mean_size = (requests.output_tokens - requests.unseen_tokens) / requests.chunks.clip(min=1)
            tokens = np.where(has_no_size, served.per_chunk(mean_size), tokens)
            self._arrivals[2] += np.bincount(places[has_no_size], minlength=size)
        self._arrivals[0] += np.bincount(places, minlength=size)
        self._arrivals[1] += np.bincount(places, tokens, minlength=size)

    def between(self, after: float = -math.inf, until: float = math.inf) -> Arrived:
        first, last = self._moments.searchsorted([after, until], "right")
        chunks, tokens, without_size = self._arrivals[:, first:last].sum(axis=1)
        return Arrived(int(chunks), float(tokens), not without_size)


def _shares_between(served: Block, start: float, end: float) -> Array:
    """A reply with no chunk counts when it ends."""
    requests, (chunks, request_of, _) = served.requests, served.streams
    inside = np.bincount(request_of, (start < chunks.time) & (chunks.time <= end), minlength=len(requests))
    ended_inside = (start < requests.end_s) & (requests.end_s <= end)
    return np.where(requests.chunks > 0, inside / requests.chunks.clip(min=1), ended_inside)


def came_in_one_piece(trial: Trial | Block) -> Array:
    """For each request, whether its tokens arrived all at once, so that the time between them is unknown."""
    requests = trial.requests
    later_tokens = requests.output_tokens - requests.unseen_tokens - requests.samples
    wait_s, span_s = requests.first_s - requests.due_s, requests.end_s - requests.first_s
    return is_one_piece(wait_s, span_s, later_tokens, trial.may_be_proxied) & ~requests.stalled


def time_per_output_token(block: Block) -> Array:
    """One value for each request, or NaN. A request for several samples has several streams."""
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
    tokens = timed_tokens(span_s, tokens, requests.chunks - requests.samples, came_in_one_piece(block))
    computed = span_s / np.where(tokens, tokens, np.nan)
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
