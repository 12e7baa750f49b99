"""One HTTP request and its answer, whichever connection carries it."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from llm_bench.records import Cause

if TYPE_CHECKING:
    from llm_bench.backends.http.connection import Connection

_MOST_BODY_BYTES = 16 << 20  # of an answer that is kept whole


class Failure(NamedTuple):
    """Why an exchange ended without a whole answer."""

    cause: Cause
    text: str


CANCELLED = Failure(Cause.CANCELLED, "cancelled")


class Exchange:
    """One request and its answer. This base keeps the body whole."""

    def __init__(self, ended: Callable[[Failure | None], None]) -> None:
        self.ended = ended
        self.link: Connection | None = None
        self.is_whole = False  # the answer has arrived, though its HTTP body may not have ended
        self.may_repeat = True  # it does no harm to send it twice
        self.is_long = False  # its answer is to be a stream of many pieces
        self.closed = False
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.body = bytearray()

    def header(self, name: bytes) -> str:
        return next((value.decode(errors="replace") for key, value in self.headers if key.lower() == name), "")

    @property
    def content(self) -> bytes:
        """The body, decompressed. Some gateways compress it though they were not asked to."""
        if self.header(b"content-encoding").lower() in ("gzip", "x-gzip", "deflate"):
            with contextlib.suppress(zlib.error):
                return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(self.body, _MOST_BODY_BYTES)
        return bytes(self.body)

    def on_sent(self, time: float) -> None: ...

    def on_body(self, piece: bytes, time: float) -> None:
        self.body += piece
        if len(self.body) > _MOST_BODY_BYTES:
            self.abort(Failure(Cause.OTHER, f"the answer is longer than the limit of {_MOST_BODY_BYTES >> 20} MiB"))

    @property
    def takes_whole_chunks(self) -> bool:
        return False

    def on_whole_chunks(self, times: Sequence[float], pieces: Sequence[bytes]) -> bool:
        """An offer of pieces that may each be one HTTP chunk. If it is declined, they come through `on_body`."""
        return False

    def close(self, failure: Failure | None = None) -> None:
        if not self.closed:
            self.closed = True
            self.ended(None if self.is_whole else failure)
            del self.ended  # it may point back here, and a frozen cycle is never collected

    def abort(self, failure: Failure) -> None:
        """End the exchange, and its connection with it."""
        if self.link and failure.cause is Cause.CANCELLED:
            self.link.parse()  # what has arrived may hold the real cause
        self.close(failure)
        if self.link:
            self.link.transport.abort()
