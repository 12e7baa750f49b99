"""The fast path for the middle of a stream, where each read is one HTTP chunk with one event that only adds tokens.

Many such events are checked and counted in one call of the decoder, or by comparing them with the first.
Anything else is left to the general path.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_END = b"\n\n\r\n"  # of the event, and of the chunk
_LONGEST_REMEMBERED = 4096
_STRING = rb'(?:[^"\\\r\n]++|\\[^\r\n])++'  # what stands between the quotes in JSON
_TEXT = re.compile(rb'"(?:content|text)": ?"(%b)"' % _STRING)


class _Delta(msgspec.Struct, gc=False):
    content: _Text
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: tuple[()] | None = None


class _Choice(msgspec.Struct, gc=False):
    index: Literal[0] = 0
    text: _Text | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: Literal[""] | None = None


class _Event(msgspec.Struct, gc=False):
    choices: tuple[_Choice]
    usage: None = None
    error: None = None


_decode = msgspec.json.Decoder(list[_Event]).decode
_decode_texts = msgspec.json.Decoder(list[_Text]).decode


class _Starts(dict[int, bytes]):
    """How a piece of each size begins if it is exactly one chunk."""

    def __missing__(self, piece_bytes: int) -> bytes:
        sizes = (b"%x" % max(0, piece_bytes - digits - 4) for digits in range(1, 8))
        size = next((size for digits, size in enumerate(sizes, 1) if len(size) == digits), b"no chunk has this size")
        start = size + b"\r\ndata: "
        if piece_bytes < _LONGEST_REMEMBERED:
            self[piece_bytes] = start
        return start


_STARTS = _Starts()


def is_one_chunk(piece: bytes, body: bytes) -> bool:
    """Whether a piece is one event in one chunk, of which the HTTP parser has made `body`."""
    return piece.startswith(_STARTS[len(piece)]) and piece.endswith(_END) and piece.partition(b"\r\n")[2][:-2] == body


class Plain(NamedTuple):
    id_counts: list[int]  # for each piece the number of its token ids, which is 0 if it has only text
    text: str


def read_plain(pieces: Sequence[bytes]) -> Plain | None:
    """None unless all pieces are plain."""
    text = _text_if_alike(pieces)
    if text is not None and (first := _decoded(pieces[:1])) and first.id_counts == [0] and text.startswith(first.text):
        return Plain([0] * len(pieces), text)
    return _decoded(pieces)


def _text_if_alike(pieces: Sequence[bytes]) -> str | None:
    """If all are the first with another text that is not empty, then only the first needs decoding."""
    found = _TEXT.search(first := pieces[0])
    if not found or b'"token_ids":[' in first:
        return None
    size_ends = first.find(b"\r")
    before, after = first[size_ends : found.start(1)], first[found.end(1) :]
    has_before = all(map(bytes.startswith, pieces, itertools.repeat(before), itertools.repeat(size_ends)))
    if not (has_before and all(map(bytes.endswith, pieces, itertools.repeat(after)))):
        return None
    texts = b"\n".join(map(operator.itemgetter(slice(found.start(1), -len(after))), pieces))
    if texts.count(b"\n") != len(pieces) - 1:
        return None
    try:
        decoded = _decode_texts(b'["%b"]' % texts.replace(b"\n", b'","'))
    except ValueError:
        return None
    return "".join(decoded) if len(decoded) == len(pieces) else None


def _decoded(pieces: Sequence[bytes]) -> Plain | None:
    events = [piece[len(start) : -4] for piece in pieces if piece.startswith(start := _STARTS[len(piece)])]
    array = b"[%b]" % b",".join(events)
    if len(events) < len(pieces) or b"\n" in array or b"\r" in array:
        return None
    try:
        choices = [event.choices[0] for event in _decode(array)]
    except ValueError:
        return None
    texts = [text for choice in choices if (text := choice.delta.content if choice.delta else choice.text)]
    if not len(texts) == len(choices) == len(pieces):
        return None
    return Plain([len(choice.token_ids or ()) for choice in choices], "".join(texts))
