"""Turns one streamed completion into a Reply."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from llm_bench.backends.http.counting import Blank, Evidence, Place, Usage, settle
from llm_bench.backends.http.events import EventReader, read_plain
from llm_bench.backends.http.exchange import ApiCall, Embedding, Failure
from llm_bench.config.secrets import Redactor
from llm_bench.records import Cause, Reply, Request


class _Part(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: Any = None


class _Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: str | list[_Part] | None = None
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    function_call: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Timings(msgspec.Struct, gc=False):
    cache_n: int | None = None  # llama.cpp's cached tokens


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    timings: _Timings | list[Any] | float | str | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode
_ERROR_BYTES = 1 << 14
_LONG_TOKENS = 32
_ONE = array("I", [1])


def _text_and_reasoning(delta: _Delta) -> tuple[str, bool]:
    reasons = bool(delta.reasoning or delta.reasoning_content)
    if isinstance(delta.content, list):
        text = "".join(part.text or "" for part in delta.content)
        return text, reasons or any(part.thinking for part in delta.content)
    return delta.content or "", reasons


class Stream(ApiCall):
    def __init__(
        self, reply: Reply, request: Request, deliver: Callable[[Reply], None], redactor: Redactor, path: str = ""
    ) -> None:
        super().__init__(reply, deliver, redactor, path)
        self._samples = request.sampling.n
        self._limit = request.output_len * self._samples
        self._unfinished = set(range(self._samples))
        self._feed = EventReader().feed
        self._text: list[str] = []
        self._other_texts: dict[int, list[str]] = {}  # of the samples after the first
        self._reasoning: list[str] = []
        self._tool_calls: list[str] = []
        self._ids: list[int] | None = [] if request.keep_output else None
        self._seen = Evidence()
        self._has_events = False
        self.is_long = request.output_len >= _LONG_TOKENS
        self._may_be_plain = self._samples == 1 and not request.keep_output

    def on_body(self, piece: bytes, time: float) -> None:
        if not self._has_events:  # it may turn out to be an error's text
            self.body += piece[: _ERROR_BYTES - len(self.body)]
            if self.status != 200:
                return
        try:
            for data in self._feed(piece):
                self._has_events = True
                if self.closed or self.is_whole:
                    return
                if data == b"[DONE]":
                    self.is_whole = True
                elif data:
                    self._read(data, time)
        except (ValueError, OverflowError) as error:
            self.abort(Failure(Cause.OTHER, f"unreadable event: {error}"))

    @property
    def takes_whole_chunks(self) -> bool:
        return self._may_be_plain and self.reply.answer_time is not None and not (self.closed or self.is_whole)

    def on_whole_chunks(self, times: Sequence[float], pieces: Sequence[bytes]) -> bool:
        plain = read_plain(pieces)
        if plain is None:
            self._may_be_plain = False  # so that a server with other habits is not decoded twice
            return False
        counts = plain.id_counts
        without_ids = counts.count(0)
        self._text.append(plain.text)
        self.reply.times.fromlist(list(times))
        if without_ids == len(counts) or counts.count(1) == len(counts):
            self.reply.counts.extend(_ONE * len(counts))
        else:
            self.reply.counts.extend([count or 1 for count in counts])
        self._seen.chunks_without_ids += without_ids
        return True

    def _read(self, data: bytes, time: float) -> None:
        event, reply = _decode(data), self.reply
        if event.error:
            return self.abort(Failure(Cause.OTHER, f"error event: {self._complain(data)}"))
        usage = event.usage
        for choice in event.choices or ():
            delta, ids = choice.delta, choice.token_ids
            text = delta.content if delta else choice.text
            if text and type(text) is str:  # nearly every chunk
                if reply.answer_time is None:
                    reply.answer_time = time
            else:
                text = self._read_other_content(choice, time, usage)
            if text is not None or ids:
                reply.times.append(time)
                reply.counts.append(len(ids) if ids else 1)
                if not ids:
                    self._seen.chunks_without_ids += 1
                    if usage:
                        self._seen.running_totals.append(usage.completion_tokens or 0)
                if self._samples > 1:
                    reply.choices.append(choice.index or 0)
                if choice.index:
                    self._other_texts.setdefault(choice.index, []).append(text or "")
                else:
                    self._text.append(text or "")
                    if self._ids is not None:
                        self._ids += ids or ()
            if choice.finish_reason:
                if choice.finish_reason in ("error", "abort"):
                    cause = f"the server ended the request with finish reason {choice.finish_reason}"
                    return self.abort(Failure(Cause.OTHER, cause))
                reply.finish_reason = choice.finish_reason
                self._seen.has_stopped |= choice.finish_reason != "length"
                self._unfinished.discard(choice.index or 0)
        if isinstance(event.timings, _Timings) and event.timings.cache_n is not None:
            Usage(cached_tokens=event.timings.cache_n).tell(reply)
        if usage:
            self._read_usage(usage)

    def _read_other_content(self, choice: _Choice, time: float, usage: Usage | None) -> str | None:
        """The answer's text in a chunk that is known to hold a token, which may be none. None for any other chunk."""
        reply, delta = self.reply, choice.delta
        text, reasons = _text_and_reasoning(delta) if delta else ("", False)
        answers = bool(text or (delta and (delta.tool_calls or delta.function_call or delta.refusal)))
        if delta and not choice.index:
            self._keep_parsed(delta)
        if reasons:
            reply.reasoned = True
        if reasons and not answers:
            self._seen.reasoning_chunks.append(len(reply.times))
        if answers and reply.answer_time is None:
            reply.answer_time = time
        if answers or reasons:
            return text
        has_empty_text = (delta.content if delta else choice.text) is not None
        only_names_role = bool(delta and delta.role) and (not reply.times or self._samples > 1)
        is_open = (choice.index or 0) in self._unfinished
        if has_empty_text and is_open and not only_names_role and not choice.token_ids:
            place = Place.FINISH if choice.finish_reason else Place.LATER if reply.times else Place.LEADING
            self._seen.blanks.append(Blank(time, choice.index or 0, place, (usage and usage.completion_tokens) or 0))
        return None

    def _keep_parsed(self, delta: _Delta) -> None:
        if reasoning := delta.reasoning or delta.reasoning_content:
            self._reasoning.append(str(reasoning))
        calls = delta.tool_calls if isinstance(delta.tool_calls, list) else []
        for function in (delta.function_call, *(call.get("function") for call in calls if isinstance(call, dict))):
            if isinstance(function, dict):  # a call's id is random, and no part of the output
                self._tool_calls += [str(function.get(key) or "") for key in ("name", "arguments")]

    def _read_usage(self, usage: Usage) -> None:
        reply, seen = self.reply, self._seen
        details = usage.completion_tokens_details
        reasoning = max(0, (details and details.reasoning_tokens) or usage.reasoning_tokens or 0)
        if (output := usage.completion_tokens) is not None and (output > 0 or not seen.usage):
            # Some APIs count reasoning beside completion_tokens, and not inside.
            is_beside = reasoning > output or usage.total_tokens == (usage.prompt_tokens or 0) + output + reasoning
            seen.usage, seen.reasoning_usage = max(0, output + reasoning if is_beside else output), reasoning
        usage.tell(reply)

    def _end(self, failure: Failure | None) -> None:
        reply = self.reply
        reply.text = "".join(self._text)
        if self._samples > 1:
            reply.other_texts = ["".join(self._other_texts.get(sample, ())) for sample in range(1, self._samples)]
        reply.reasoning, reply.tool_calls = "".join(self._reasoning), "".join(self._tool_calls)
        self._seen.first_text = next(iter(self._reasoning or self._text), "")
        settle(reply, self._seen, self._samples, self._limit)
        reply.token_ids = None if self._seen.chunks_without_ids else self._ids or None
        super()._end(failure)

    def _fault(self, failure: Failure | None) -> Failure | None:
        if not self._unfinished and (failure is None or failure.cause is Cause.CONNECTION_LOST):
            return None  # once every sample has its finish reason, a close is only an older way to end a body
        if failure:
            return failure
        if self.body.strip() and not self._has_events:
            return Failure(Cause.REJECTED, self._why_no_stream())
        if 0 not in self._unfinished and not self._other_texts and len(self._unfinished) == self._samples - 1:
            return Failure(Cause.REJECTED, f"the server ignores workload.n={self._samples}, and sends one sample")
        return Failure(Cause.OTHER, "the stream ended with no finish reason")

    def _why_no_stream(self) -> str:
        if encoding := self.header(b"content-encoding").removeprefix("identity"):
            return f"the answer is compressed with {self._redactor.excerpt(encoding)}, so its tokens cannot be timed"
        if b'"choices"' in self.body:
            return "the server ignores stream=true, and answers with one JSON body, so its tokens cannot be timed"
        return f"the answer is not a stream of events: {self._complain(self.body)}"


def exchange_for(
    reply: Reply, request: Request, deliver: Callable[[Reply], None], redactor: Redactor, path: str
) -> ApiCall:
    if request.embeds:
        return Embedding(reply, deliver, redactor, path)
    return Stream(reply, request, deliver, redactor, path)
