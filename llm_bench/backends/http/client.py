"""The client side of the OpenAI protocol, shared by the `openai` backend and vLLM's server mode."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from llm_bench.backends.base import ALL_SHAPES
from llm_bench.backends.http.connection import Pool, raise_file_limit
from llm_bench.backends.http.stream import Stream
from llm_bench.backends.loop import LoopBackend
from llm_bench.records import Command, Reply, Request

Endpoint = Literal["completions", "chat"]
Routing = Literal["round_robin", "least_in_flight", "sticky"]


class HttpBackend(LoopBackend):
    shapes = ALL_SHAPES

    def __init__(self, endpoint: Endpoint, routing: Routing, vllm_fields: bool, extra_body: Mapping[str, Any]) -> None:
        super().__init__()
        self.served_name = ""
        self.pools: list[Pool] = []
        self._chat, self._routing = endpoint == "chat", routing
        self._vllm_fields, self._extra_body = vllm_fields, extra_body
        self._streams: dict[int, tuple[Stream, int]] = {}
        self._turn = 0
        self._homes: dict[int, int] = {}
        if self._chat:
            self.prompt_form = "messages"
        if self._chat or not vllm_fields:
            self.shapes = ALL_SHAPES - {"prompt_logprobs"}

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
        body: dict[str, Any] = {
            "model": request.adapter or self.served_name,
            "messages" if self._chat else "prompt": request.prompt,
            "max_completion_tokens" if self._chat and not self._vllm_fields else "max_tokens": request.output_len,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "n": sampling.n,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if sampling.logprobs is not None:
            wanted = sampling.logprobs
            body |= {"logprobs": True, "top_logprobs": wanted} if self._chat else {"logprobs": wanted}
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
            await asyncio.gather(*(pool.fill(-(-streams // len(self.pools))) for pool in self.pools))

        self._homes.clear()
        self.wait(fill())

    def _route(self, request: Request) -> int:
        if request.conversation in self._homes:
            return self._homes[request.conversation]
        count = len(self.pools)
        index, self._turn = self._turn % count, self._turn + 1
        if self._routing == "least_in_flight":
            index = min((i % count for i in range(index, index + count)), key=self._in_flight.__getitem__)
        elif self._routing == "sticky" and request.conversation is not None:
            self._homes[request.conversation] = index
        return index

    def submit(self, id: int, job: Request | Command) -> None:
        if isinstance(job, Command):
            return self.deliver(Reply(id).finish("error", self.why_not(type(job))))
        body = job.payload or self.prepare(job).payload or b""
        index = self._route(job)
        # A chat template adds tokens that only the server can count.
        reply = Reply(id, prompt_tokens=None if self._chat else job.input_len)
        reply.replica = index if len(self.pools) > 1 else None
        stream = Stream(reply, job, self._ended)
        self._streams[id] = stream, index
        self._in_flight[index] += 1
        self.pools[index].send(
            b"%b%d\r\ncontent-length: %d\r\n\r\n%b" % (self._heads[index], id, len(body), body), stream
        )

    def _ended(self, reply: Reply) -> None:
        self._in_flight[self._streams.pop(reply.id)[1]] -= 1
        self.deliver(reply)

    def cancel(self, id: int) -> None:
        if id in self._streams:
            self._streams[id][0].abort("cancelled")
        super().cancel(id)

    def stop(self) -> None:
        while self.pools:
            self.pools.pop().close()
        super().stop()
