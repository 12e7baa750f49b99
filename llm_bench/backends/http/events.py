"""Reads server-sent events from bytes that may be cut anywhere.

`read_plain` is the fast path for the middle of a stream, where each read is one HTTP chunk with one event that only
adds tokens. It checks and counts many such events in one call of the decoder, or by comparing them with the first.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

MAX_EVENT_BYTES = 64 << 20
_BOM = b"\xef\xbb\xbf"
_Text = Annotated[str, msgspec.Meta(min_length=1)]
_END = b"\n\n\r\n"  # of the event, and of the chunk
_LONGEST_REMEMBERED = 4096
_STRING = rb'(?:[^"\\\r\n]++|\\[^\r\n])++'  # what stands between the quotes in JSON
_TEXT = re.compile(rb'"(?:content|text)": ?"(%b)"' % _STRING)


class EventReader:
    __slots__ = ("_after_cr", "_data", "_fresh", "_partial", "_size")

    def __init__(self) -> None:
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False
        self._fresh = True

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        # Nearly every piece is one whole event.
        if (
            piece[:6] == b"data: "
            and piece.find(b"\n") == len(piece) - 2
            and piece[-1] == 10
            and not (self._partial or self._data or b"\r" in piece)
        ):
            self._after_cr = self._fresh = False
            return [piece[6:-2]]
        if self._after_cr and piece[:1] == b"\n":
            piece, self._after_cr = piece[1:], False
        if not piece:
            return []
        self._after_cr = piece[-1] == 13
        events = []
        for line in piece.splitlines(keepends=True):
            self._partial += line
            if len(self._partial) + self._size > MAX_EVENT_BYTES:
                raise ValueError(f"an event is larger than {MAX_EVENT_BYTES >> 20} MiB")
            if line[-1] not in b"\r\n":
                break
            line = bytes(self._partial).rstrip(b"\r\n")
            self._partial.clear()
            if self._fresh:
                line, self._fresh = line.removeprefix(_BOM), False
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
                self._size += len(line)
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data, self._size = [], 0
        return events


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
