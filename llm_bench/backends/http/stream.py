"""Turns one streamed completion into a Reply."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from llm_bench.backends.http.connection import Exchange, Failure
from llm_bench.backends.http.events import EventReader
from llm_bench.config.secrets import Redactor
from llm_bench.records import Cause, Reply, Request


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode
_ERROR_BYTES = 1 << 14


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


class Stream(Exchange):
    def __init__(self, reply: Reply, request: Request, deliver: Callable[[Reply], None], redactor: Redactor) -> None:
        super().__init__(self._end)
        self.reply, self._deliver, self._redactor = reply, deliver, redactor
        self._samples = request.sampling.n
        self._unfinished = set(range(self._samples))
        self._feed = EventReader().feed
        self._text: list[str] | None = [] if request.keep_output else None
        self._ids: list[int] = []
        self._uncounted = False  # some chunk had text but no token ids

    def on_sent(self, time: float) -> None:
        self.reply.sent = time

    def on_body(self, piece: bytes, time: float) -> None:
        if self.status != 200:
            self.body += piece[: _ERROR_BYTES - len(self.body)]
            return
        try:
            for data in self._feed(piece):
                if self.closed or self.is_whole:
                    return
                if data == b"[DONE]":
                    self.is_whole = True
                elif data:
                    self._read(data, time)
        except (ValueError, OverflowError) as error:
            self.abort(Failure(Cause.OTHER, f"unreadable event: {error}"))

    def _read(self, data: bytes, time: float) -> None:
        event, reply = _decode(data), self.reply
        if event.error:
            return self.abort(Failure(Cause.OTHER, f"error event: {error_text(data, self._redactor)}"))
        for choice in event.choices or ():
            delta = choice.delta
            if choice.token_ids:
                count = len(choice.token_ids)
            elif choice.text or (
                delta and (delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls)
            ):
                count, self._uncounted = 1, True
            else:
                count = 0
            if count:
                reply.times.append(time)
                reply.counts.append(count)
                if self._samples > 1:
                    reply.choices.append(choice.index or 0)
                if self._text is not None and not choice.index:
                    self._text.append((delta.content if delta else choice.text) or "")
                    self._ids += choice.token_ids or ()
            if choice.finish_reason:
                if choice.finish_reason in ("error", "abort"):
                    text = f"the server ended the request with finish reason {choice.finish_reason}"
                    return self.abort(Failure(Cause.OTHER, text))
                reply.finish_reason = choice.finish_reason
                self._unfinished.discard(choice.index or 0)
        if usage := event.usage:
            reply.usage_tokens = usage.completion_tokens
            reply.prompt_tokens = usage.prompt_tokens or reply.prompt_tokens
            if usage.prompt_tokens_details:
                reply.cached_tokens = usage.prompt_tokens_details.cached_tokens

    def _end(self, failure: Failure | None) -> None:
        reply = self.reply
        if self._uncounted or reply.output_tokens != sum(reply.counts):
            reply.counted_by = "chunks" if reply.usage_tokens is None else "usage"
        if self._text is not None:
            reply.text = "".join(self._text)
            reply.token_ids = None if self._uncounted else self._ids
        if failure and failure.cause is Cause.CANCELLED:
            reply.finish("cancelled")
        elif self.status not in (0, 200):
            text = error_text(self.body, self._redactor)
            reply.finish("error", f"HTTP {self.status}: {text}", Cause.of_http_status(self.status))
        elif not self._unfinished and (failure is None or failure.cause is Cause.CONNECTION_LOST):
            # Once every sample has its finish reason, a close is only an older way to end a body.
            reply.finish()
        elif failure:
            reply.finish("error", failure.text, failure.cause)
        else:
            reply.finish("error", "the stream ended with no finish reason", Cause.OTHER)
        self._deliver(reply)
