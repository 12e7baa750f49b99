"""Tells tokens that were held back on their way, and so arrived together, from tokens that were made quickly.

A server that the launch did not start may be behind a proxy, which takes a moment to pass each chunk on. It is
therefore judged more loosely.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

FIRST_PIECE_CHUNKS = 4  # fewer that arrive together are more likely a late read
PROXY_GAP_S = 1e-3
_DIRECT_GAP_S = 0.2e-3
_PROXY_SHARE, _DIRECT_SHARE = 0.05, 0.02  # of the wait for the first chunk
_SHARE_OF_MEAN_GAP = 0.1


def is_one_piece(wait_s: Any, span_s: Any, later_tokens: Any, may_be_proxied: bool) -> Any:
    """Whether a whole reply came at once.

    It takes single values or arrays: the wait for the first chunk, the time from it to the last, and the tokens after
    the first. One later token shows nothing, since it may be the end-of-sequence token.
    """
    share, gap_s = (_PROXY_SHARE, PROXY_GAP_S) if may_be_proxied else (_DIRECT_SHARE, _DIRECT_GAP_S)
    is_sudden = (span_s < share * wait_s) & (span_s < gap_s * later_tokens)
    return (later_tokens > 1) & ((span_s == 0) | is_sudden)


def timed_tokens(span_s: Any, later_tokens: Any, later_chunks: Any, in_one_piece: Any) -> Any:
    """TPOT is the span from a reply's first chunk to its last, over these tokens. They are 0 if it has no TPOT.

    It takes single values, for what is decided while a trial runs, or the analysis's arrays. `later_tokens` are those
    that were sent after the first piece. The spans and tokens of a request's samples are added up.
    """
    return later_tokens * ((later_tokens > 0) & (span_s > 0) & (later_chunks > 0) & (in_one_piece ^ True))


def first_piece(times: Sequence[float], may_be_proxied: bool) -> int:
    """How many of a stream's chunks count as its first."""
    if len(times) < FIRST_PIECE_CHUNKS:
        return 1
    mean_gap_s = (times[-1] - times[0]) / (len(times) - 1)
    gap_s = min(PROXY_GAP_S, _SHARE_OF_MEAN_GAP * mean_gap_s) if may_be_proxied else 0.0
    count = 1
    # The gaps are judged by their mean so far, since chunks that are read together have none.
    while count < len(times) and times[count] - times[0] <= gap_s * max(count, FIRST_PIECE_CHUNKS - 1):
        count += 1
    return count if count >= FIRST_PIECE_CHUNKS else 1
