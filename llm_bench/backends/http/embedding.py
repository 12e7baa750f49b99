"""Turns the answer of the embeddings route, which comes in one piece, into a Reply."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from llm_bench.backends.http.errors import error_text, http_error
from llm_bench.backends.http.exchange import Exchange, Failure
from llm_bench.backends.http.usage import Usage
from llm_bench.config.secrets import Redactor
from llm_bench.records import Cause, Reply


class _Item(msgspec.Struct, gc=False):
    embedding: msgspec.Raw  # decoding its numbers would cost more than the rest of the request


class _Answer(msgspec.Struct, gc=False):
    data: tuple[_Item]
    usage: Usage | None = None


_decode = msgspec.json.Decoder(_Answer).decode
_EMPTY = (b"null", b"[]", b'""')


class Embedding(Exchange):
    """`path` is what was asked for, which an error may have to name."""

    def __init__(self, reply: Reply, deliver: Callable[[Reply], None], redactor: Redactor, path: str) -> None:
        super().__init__(self._end)
        self.reply, self._deliver, self._redactor, self._path = reply, deliver, redactor, path
        self._arrived = 0.0

    def on_sent(self, time: float) -> None:
        self.reply.note_sent(time)

    def on_body(self, piece: bytes, time: float) -> None:
        self._arrived = time
        super().on_body(piece, time)

    def _end(self, failure: Failure | None) -> None:
        reply = self.reply
        if failure and failure.cause is Cause.CANCELLED:
            reply.finish("cancelled")
        elif self.status not in (0, 200):
            reply.http_status = self.status
            reply.finish("error", http_error(self, self._redactor, self._path), Cause.of_http_status(self.status))
        elif self._read():
            reply.finish()
        elif failure:
            reply.finish("error", failure.text, failure.cause)
        else:
            said = error_text(self.content, self._redactor)
            reply.finish("error", f"the answer does not hold one embedding: {said}", Cause.REJECTED)
        self._deliver(reply)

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
