"""The client side of the OpenAI protocol, shared by the `openai` backend and vLLM's server mode."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from llm_bench.backends.base import SAMPLING_OPTIONS
from llm_bench.backends.http.connection import CANCELLED, Pool, raise_file_limit
from llm_bench.backends.http.stream import Stream
from llm_bench.backends.loop import LoopBackend
from llm_bench.config.secrets import Redactor
from llm_bench.records import Cause, Command, Reply, Request

Endpoint = Literal["completions", "chat"]
Routing = Literal["round_robin", "least_in_flight", "sticky"]


class _Routed(NamedTuple):
    stream: Stream
    server: int


class HttpBackend(LoopBackend):
    sampling_supported = SAMPLING_OPTIONS
    client_apart = True

    def __init__(self, endpoint: Endpoint, routing: Routing, vllm_fields: bool, extra_body: Mapping[str, Any]) -> None:
        super().__init__()
        self.served_name = ""
        self.redactor = Redactor({})
        self.pools: list[Pool] = []
        self._chat, self._routing = endpoint == "chat", routing
        self._vllm_fields, self._extra_body = vllm_fields, extra_body
        self._streams: dict[int, _Routed] = {}
        self._turn = 0
        self._homes: dict[int, int] = {}  # the server of each conversation, under sticky routing
        if self._chat:
            self.prompt_form = "messages"
        if self._chat or not vllm_fields:
            self.sampling_supported = SAMPLING_OPTIONS - {"prompt_logprobs"}

    def connect(self, urls: Sequence[str], headers: Mapping[str, str]) -> None:
        raise_file_limit()
        self.pools = [Pool(url, headers, self.loop) for url in urls]
        self._in_flight = [0] * len(urls)
        route = "/v1/chat/completions" if self._chat else "/v1/completions"
        self._heads = [pool.head("POST", route) + b"x-request-id: llm-bench-%d-" % os.getpid() for pool in self.pools]
        for pool in self.pools:
            pool.on_limit = self.die

    def prepare(self, request: Request) -> Request:
        sampling = request.sampling
        prompt_field = "messages" if self._chat else "prompt"
        length_field = "max_completion_tokens" if self._chat and not self._vllm_fields else "max_tokens"
        body: dict[str, Any] = {
            "model": request.adapter or self.served_name,
            prompt_field: request.prompt,
            length_field: request.output_len,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "n": sampling.n,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if sampling.logprobs is not None and self._chat:
            body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
        elif sampling.logprobs is not None:
            body["logprobs"] = sampling.logprobs
        if sampling.prompt_logprobs is not None:
            # vLLM refuses prompt_logprobs on a stream. Echo makes the engine compute the same scores.
            body |= {"echo": True, "logprobs": sampling.prompt_logprobs}
        if self._vllm_fields:
            body |= {"ignore_eos": sampling.ignore_eos, "return_token_ids": True}
            if self.prompt_form == "text":
                body["add_special_tokens"] = False  # the workload has counted the text as it stands
        return dataclasses.replace(request, prompt=None, payload=msgspec.json.encode(body | dict(self._extra_body)))

    def expect(self, streams: int) -> None:
        async def fill() -> None:
            await asyncio.gather(*(pool.fill(math.ceil(streams / len(self.pools))) for pool in self.pools))

        self._homes.clear()
        self.wait(fill())

    def _route(self, request: Request) -> int:
        if request.conversation in self._homes:
            return self._homes[request.conversation]
        count = len(self.pools)
        index = self._turn % count
        self._turn += 1
        if self._routing == "least_in_flight":
            in_turn = [(index + step) % count for step in range(count)]  # so that ties go round robin
            index = min(in_turn, key=lambda server: self._in_flight[server])
        elif self._routing == "sticky" and request.conversation is not None:
            self._homes[request.conversation] = index
        return index

    def submit(self, id: int, job: Request | Command) -> None:
        if isinstance(job, Command):
            return self.deliver(Reply(id).finish("error", self.why_not(type(job)), Cause.OTHER))
        body = job.payload or self.prepare(job).payload or b""
        index = self._route(job)
        # A chat template adds tokens that only the server can count.
        reply = Reply(id, prompt_tokens=None if self._chat else job.input_len)
        reply.replica = index if len(self.pools) > 1 else None
        stream = Stream(reply, job, self._ended, self.redactor)
        self._streams[id] = _Routed(stream, index)
        self._in_flight[index] += 1
        self.pools[index].send(
            b"%b%d\r\ncontent-length: %d\r\n\r\n%b" % (self._heads[index], id, len(body), body), stream
        )

    def _ended(self, reply: Reply) -> None:
        self._in_flight[self._streams.pop(reply.id).server] -= 1
        self.deliver(reply)

    def cancel(self, id: int) -> None:
        if id in self._streams:
            self._streams[id].stream.abort(CANCELLED)
        super().cancel(id)

    def stop(self) -> None:
        while self.pools:
            self.pools.pop().close()
        super().stop()
