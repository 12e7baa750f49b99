"""The client side of the OpenAI protocol, shared by every backend that reaches a server."""

from __future__ import annotations

import dataclasses
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from llm_bench.backends.base import SAMPLING_OPTIONS, Traffic
from llm_bench.backends.client_hooks import ClientHooks
from llm_bench.backends.http.access import Access
from llm_bench.backends.http.client_process import Clients, Connect, RemoteStream
from llm_bench.backends.http.connection import Pool, fill_evenly, raise_file_limit
from llm_bench.backends.http.counting import overcounts_prompt
from llm_bench.backends.http.dialects import UNKNOWN, VLLM_FIELDS, Dialect, body_of, params_of
from llm_bench.backends.http.exchange import CANCELLED, ApiCall
from llm_bench.backends.http.scraping import Scraper
from llm_bench.backends.http.stream import exchange_for
from llm_bench.backends.loop import LoopBackend
from llm_bench.config.secrets import Redactor
from llm_bench.errors import UsageError
from llm_bench.records import Cause, Command, Reading, Reply, Request

Endpoint = Literal["completions", "chat"]
Routing = Literal["round_robin", "least_in_flight", "sticky"]

_MOST_HOMES = 50_000


class _Routed(NamedTuple):
    stream: ApiCall | RemoteStream
    server: int
    request: Request
    body: bytes


class HttpBackend(LoopBackend, ClientHooks):
    """In `extra_body`, a value of None leaves that field out."""

    sampling_supported = SAMPLING_OPTIONS
    client_apart = True
    features = frozenset({"embeddings"})

    def __init__(self, endpoint: Endpoint, routing: Routing, vllm_fields: bool, extra_body: Mapping[str, Any]) -> None:
        super().__init__()
        self.served_name = ""
        self.redactor = Redactor({})
        self.pools: list[Pool] = []
        self.scraper = Scraper(self)
        self.is_chat, self._routing = endpoint == "chat", routing
        self._vllm_fields, self._extra_body = vllm_fields, extra_body
        self.dialect = self.as_configured(UNKNOWN)
        self.streams: dict[int, _Routed] = {}
        self._turn = 0
        self._report_hits: set[int] = set()  # the servers that have given a count of cached tokens
        self.traffic = Traffic()
        self._take: Callable[[Reply], bool] | None = None
        self._clients: Clients | None = None
        self._homes = OrderedDict[int, int]()  # the server of each conversation, under sticky routing
        if self.is_chat:
            self.prompt_form = "messages"
            self.features |= {"images"}
        if self.is_chat or not vllm_fields:
            self.sampling_supported = SAMPLING_OPTIONS - {"prompt_logprobs"}

    @property
    def params_supported(self) -> frozenset[str]:  # type: ignore[override]
        return self.dialect.params_on(self.is_chat)

    def why_not(self, missing: type[Command] | str) -> str:
        if not isinstance(missing, str):
            return super().why_not(missing)
        if missing == "images":
            return "only a server's chat route takes images (backend.endpoint=chat)"
        if missing in self.dialect.params_on(chat=True):
            return "only the server's chat route honours it. Set backend.endpoint=chat."
        return f"the {self.dialect.name} dialect does not have it. A server's own fields go in backend.extra_body."

    def plan_for(self, traffic: Traffic) -> None:
        if traffic.embeds and self.is_chat:
            raise UsageError("workload.task=embed has a route of its own. Leave backend.endpoint unset.")
        self.traffic = traffic

    def as_configured(self, dialect: Dialect) -> Dialect:
        """The dialect without the fields that the user has turned off."""
        if self._extra_body.get(dialect.length_field, 0) is None:
            dialect = dialect.with_other_length_field()
        return dialect if self._vllm_fields else dialect.without(*VLLM_FIELDS)

    def connect(self, servers: Sequence[Access]) -> None:
        raise_file_limit()
        self.pools = [Pool(server, self.loop) for server in servers]
        self._in_flight = [0] * len(servers)
        for pool in self.pools:
            pool.on_limit = self.die

    def body(self, request: Request, dialect: Dialect) -> dict[str, Any]:
        body = body_of(request, self.served_name, dialect, self.is_chat)
        if request.cache_salt and self.takes_cache_salt:
            body["cache_salt"] = request.cache_salt
        if not (request.params or self._extra_body):
            return body
        merged = {**body, **params_of(request, dialect, self.is_chat), **self._extra_body}
        return {field: value for field, value in merged.items() if value is not None}

    def encode(self, request: Request, dialect: Dialect) -> bytes:
        return msgspec.json.encode(self.body(request, dialect))

    def prepare(self, request: Request) -> Request:
        return dataclasses.replace(request, prompt=None, payload=self.encode(request, self.dialect))

    def expect(self, streams: int) -> None:
        self._homes.clear()
        if self.needs.clients > 1 and not self._clients:
            servers = [pool.access for pool in self.pools]
            self._clients = Clients(self.needs.clients, self, Connect(servers, self.redactor))
        if self._clients:
            self._clients.expect(streams)
        else:
            self.wait(fill_evenly(self.pools, streams))

    def _route(self, request: Request) -> int:
        if request.conversation is not None and request.conversation in self._homes:
            self._homes.move_to_end(request.conversation)
            return self._homes[request.conversation]
        count = len(self.pools)
        index = self._turn % count
        self._turn += 1
        if self._routing == "least_in_flight":
            in_turn = [(index + step) % count for step in range(count)]  # so that ties go round robin
            index = min(in_turn, key=lambda server: self._in_flight[server])
        elif self._routing == "sticky" and request.conversation is not None:
            self._homes[request.conversation] = index
            if len(self._homes) > _MOST_HOMES:  # nothing says when a conversation has ended
                self._homes.popitem(last=False)
        return index

    def submit(self, id: int, job: Request | Command) -> None:
        if isinstance(job, Command):
            return self.deliver(Reply(id).finish("error", self.why_not(type(job)), Cause.OTHER))
        body = job.payload or self.prepare(job).payload or b""
        index = self._route(job)
        # A chat template adds tokens that only the server can count.
        reply = Reply(id, prompt_tokens=None if self.is_chat else job.input_len)
        reply.replica = index if len(self.pools) > 1 else None
        reply.may_stop_early = not self._extra_body.get("ignore_eos", "ignore_eos" not in self.dialect.left_out)
        reply.may_be_proxied = not self.local
        self._in_flight[index] += 1
        pool = self.pools[index]
        if self._clients:
            path, message = self._message(pool, id, body)
            stream = self._clients.send(index, message, path, reply, job, self._ended)
            self.streams[id] = _Routed(stream, index, job, body)
        else:
            self.streams[id] = _Routed(self.send(pool, reply, job, body, self._ended), index, job, body)

    def api_route(self, pool: Pool) -> str:
        completions = "/chat/completions" if self.is_chat else "/completions"
        return pool.api_prefixes[0] + ("/embeddings" if self.traffic.embeds else completions)

    def _message(self, pool: Pool, id: int, body: bytes) -> tuple[str, bytes]:
        """The path that a request goes to, and all of its bytes."""
        route = self.api_route(pool)
        last_lines = b"x-request-id: llm-bench-%d-%d\r\ncontent-length: %d\r\n\r\n" % (os.getpid(), id, len(body))
        return pool.root + route, pool.head("POST", route) + last_lines + body

    def send(self, pool: Pool, reply: Reply, request: Request, body: bytes, ended: Callable[[Reply], None]) -> ApiCall:
        """From this process."""
        path, message = self._message(pool, reply.id, body)
        stream = exchange_for(reply, request, ended, self.redactor, path)
        pool.send(message, stream)
        return stream

    def _ended(self, reply: Reply) -> None:
        stream, server, request, body = self.streams.pop(reply.id)
        self._in_flight[server] -= 1
        if reply.status == "ok":
            self._settle_prompt(reply, request, body, server)
            self.check_honoured(reply, request)
        self.on_reply(reply, self.pools[server], stream.complaint)

    def _settle_prompt(self, reply: Reply, request: Request, body: bytes, server: int) -> None:
        if overcounts_prompt(reply.prompt_tokens or 0, request, body, self.prompt_form == "ids"):
            reply.prompt_tokens, reply.cached_tokens = None if self.is_chat else request.input_len, None
            reply.clash = reply.clash or "usage does not count the prompt's tokens, so it was not used"
        elif reply.cached_tokens is not None:
            self._report_hits.add(server)
        elif server in self._report_hits:  # some give a count only for a hit
            reply.cached_tokens = 0

    def check_honoured(self, reply: Reply, request: Request) -> None:
        """A served reply may show that the server has dropped a field without a word."""
        wanted = reply.dimensions and {**(request.params or {}), **self._extra_body}.get("dimensions")
        if wanted and wanted != reply.dimensions:
            cause = f"the server ignores dimensions={wanted}, and sends {reply.dimensions} numbers"
            reply.finish("error", cause, Cause.REJECTED)

    def on_reply(self, reply: Reply, pool: Pool, complaint: str) -> None:
        if not (self._take and self._polling and reply.status == "ok"):
            return self.deliver(reply)
        try:
            if self._take(reply):
                self._wake()
        except Exception as error:  # the loop would only log it
            self.die(error)

    def hand_over_to(self, take: Callable[[Reply], bool] | None) -> None:
        self._take = take

    def cancel(self, id: int) -> None:
        if id in self.streams:
            self.streams[id].stream.abort(CANCELLED)
        super().cancel(id)

    def drop_jobs(self) -> None:
        """End every stream, and forget the replies that `poll` has not returned and what it would raise."""
        for id in list(self.streams):
            self.cancel(id)
        if self._clients:
            self._clients.expect(0)  # each obeys its orders in turn
        self._replies, self._fatal = [], None

    def readings(self) -> list[Reading]:
        return self.scraper.readings()

    def gathered_readings(self) -> list[Reading]:
        return self.scraper.gathered_readings()

    def clients_cpu_s(self) -> Sequence[float]:
        return self._clients.cpu_s() if self._clients else ()

    def stop(self) -> None:
        if self._clients:
            self._clients.stop()
            self._clients = None
        for pool in self.pools:
            pool.close()
        super().stop()
        self.pools = []
