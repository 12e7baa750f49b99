"""One HTTP request and its answer, whichever connection carries it, and the Reply that is made of it."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from llm_bench.backends.http.counting import Usage
from llm_bench.config.secrets import Redactor, public_url
from llm_bench.records import Cause, Reply

if TYPE_CHECKING:
    from llm_bench.backends.http.connection import Connection

_MOST_BODY_BYTES = 16 << 20  # of an answer that is kept whole


class Failure(NamedTuple):
    """Why an exchange ended without a whole answer."""

    cause: Cause
    text: str
    error: OSError | None = None  # of the attempt to connect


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


def error_text(body: bytes | bytearray, redactor: Redactor) -> str:
    """The message in an error body, on one line and without secrets."""
    try:
        found = msgspec.json.decode(body)
    except ValueError:
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return redactor.excerpt(str(found))


def http_error(answer: Exchange, redactor: Redactor, path: str = "") -> str:
    """`path` is the one that was asked for."""
    if 300 <= answer.status < 400 and (location := answer.header(b"location")):
        moved = redactor.excerpt(public_url(location))
        return f"HTTP {answer.status}: it has moved to {moved}. Redirects are not followed, so change backend.base_url"
    where = f" for {redactor.excerpt(path)}" if path and answer.status in (404, 405) else ""
    return f"HTTP {answer.status}{where}: {error_text(answer.content, redactor) or 'no reason was given'}"


class ApiCall(Exchange):
    """One that fills in a Reply. `path` is what was asked for, which an error may have to name."""

    def __init__(self, reply: Reply, deliver: Callable[[Reply], None], redactor: Redactor, path: str = "") -> None:
        super().__init__(self._end)
        self.reply, self._deliver, self._redactor, self._path = reply, deliver, redactor, path
        self.complaint = ""  # the server's own words, if it has refused

    def on_sent(self, time: float) -> None:
        self.reply.note_sent(time)

    def _complain(self, body: bytes | bytearray) -> str:
        self.complaint = error_text(body, self._redactor)
        return self.complaint

    def _end(self, failure: Failure | None) -> None:
        reply = self.reply
        if failure and failure.cause is Cause.CANCELLED:
            reply.finish("cancelled")
        elif self.status not in (0, 200):
            reply.http_status = self.status
            self._complain(self.content)
            reply.finish("error", http_error(self, self._redactor, self._path), Cause.of_http_status(self.status))
        elif fault := self._fault(failure):
            reply.finish("error", fault.text, fault.cause)
        else:
            reply.finish()
        self._deliver(reply)

    def _fault(self, failure: Failure | None) -> Failure | None:
        """Why an answer with no error status does not serve the request."""
        raise NotImplementedError


class _Item(msgspec.Struct, gc=False):
    embedding: msgspec.Raw  # decoding its numbers would cost more than the rest of the request


class _Answer(msgspec.Struct, gc=False):
    data: tuple[_Item]
    usage: Usage | None = None


_decode = msgspec.json.Decoder(_Answer).decode
_EMPTY = (b"null", b"[]", b'""')


class Embedding(ApiCall):
    """The answer of the embeddings route, which comes in one piece."""

    _arrived = 0.0

    def on_body(self, piece: bytes, time: float) -> None:
        self._arrived = time
        super().on_body(piece, time)

    def _fault(self, failure: Failure | None) -> Failure | None:
        if self._read():
            return None
        return failure or Failure(
            Cause.REJECTED, f"the answer does not hold one embedding: {self._complain(self.content)}"
        )

    def _read(self) -> bool:
        try:
            answer = _decode(self.content)
        except ValueError:
            return False
        embedding = bytes(answer.data[0].embedding)
        if embedding in _EMPTY:
            return False
        if embedding.startswith(b"["):  # base64 does not say how wide its numbers are
            self.reply.dimensions = embedding.count(b",") + 1
        if answer.usage:
            answer.usage.tell(self.reply)
        self.reply.embedded_at(self._arrived)
        return True
