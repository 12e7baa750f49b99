"""vLLM as a server: the HTTP client, on replicas that this mode starts and watches."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

from llm_bench.backends.base import EngineError, Traffic
from llm_bench.backends.http import dialects
from llm_bench.backends.http.client import HttpBackend
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.supervisor import Supervisor
from llm_bench.backends.vllm import admin, gauges
from llm_bench.backends.vllm.replicas import start_replicas
from llm_bench.backends.vllm.spec import EngineSpec, WorkerCall
from llm_bench.backends.vllm.worker import guard
from llm_bench.records import Command, Reading, Reply, Request, now
from llm_bench.records.params import TEMPLATE_FIELDS, for_bare_engine

_SCRAPE_S = {gauges.FILTERED_PAGE: 0.25, gauges.WHOLE_PAGE: 1.0}  # the whole page costs the server more
_ANSWER_S = 5


class ServerMode(HttpBackend):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec.options.endpoint, spec.options.routing, vllm_fields=True, extra_body={})
        self.spec = spec
        self.dialect = dialects.named("vllm", self.is_chat)
        self._supervisor = Supervisor(self)
        self._readings: list[Reading] = []
        self._gauge_page = gauges.FILTERED_PAGE
        self._commands: set[int] = set()  # the ids of those in flight

    def plan_for(self, traffic: Traffic) -> None:
        self.is_chat = traffic.is_chat or self.spec.options.endpoint == "chat"
        self.prompt_form = "messages" if self.is_chat else "ids"
        super().plan_for(traffic)

    def prepare(self, request: Request) -> Request:
        """Without a tool parser, the chat route refuses to choose a tool. It then gets what the other modes get."""
        params = request.params
        if self.is_chat and params and "tools" in params and not self.spec.options.engine_args.get("tool_call_parser"):
            in_template = {name: params[name] for name in TEMPLATE_FIELDS & params.keys()}
            bare = dataclasses.replace(request, params=for_bare_engine(params) | in_template | {"tool_choice": "none"})
            return dataclasses.replace(super().prepare(bare), params=params)
        return super().prepare(request)

    def start(self) -> Mapping[str, object]:
        args = self.spec.engine_args(self.needs)
        if isinstance(args["served_model_name"], str):
            args["served_model_name"] = [args["served_model_name"]]
        self.served_name = args["served_model_name"][0]
        token = secrets.token_hex(16)
        urls = start_replicas(self._supervisor, self.spec, args, self.needs, token)
        self.connect(urls, headers={guard.HEADER: token})
        self._supervisor.wait_until_ready(self.pools)
        self._require_guard(urls[0])
        self.wait(self._scrape())
        if not self._readings:  # with several API servers, the filter lets nothing through
            self._gauge_page = gauges.WHOLE_PAGE
        self._scraper = self.loop.create_task(self._keep_scraping())
        return {}

    def _require_guard(self, url: str) -> None:
        with contextlib.closing(Pool(url, {}, self.loop)) as without_token:
            if self.wait(without_token.ask("GET", "/v1/models")).status != 401:
                raise EngineError(
                    "this front end of vLLM runs no middleware, so its admin routes would be open to every local user. "
                    "Unset VLLM_USE_RUST_FRONTEND, or start the server with backend=command."
                )

    async def _keep_scraping(self) -> None:
        while True:
            await asyncio.sleep(_SCRAPE_S[self._gauge_page])
            await self._scrape()

    async def _scrape(self) -> None:
        for index, pool in enumerate(self.pools):
            replica = str(index) if len(self.pools) > 1 else ""
            with contextlib.suppress(ConnectionError, TimeoutError):
                _, page = await asyncio.wait_for(pool.call("GET", self._gauge_page), _ANSWER_S)
                self._readings += gauges.scraped(page.decode(), now(), replica)

    def readings(self) -> list[Reading]:
        self._supervisor.confirm_alive()
        self.wait(self._scrape())
        return self.gathered_readings()

    def gathered_readings(self) -> list[Reading]:
        readings, self._readings = self._readings, []
        return readings

    def call_workers(self, call: WorkerCall) -> list[Any]:
        return self.wait(admin.call_workers(self.pools, call))

    def why_not(self, command: type[Command]) -> str:
        return self.spec.why_not(command)

    def submit(self, id: int, job: Request | Command) -> None:
        if isinstance(job, Command) and type(job) in self.spec.commands:
            self._commands.add(id)
            self.spawn(Reply(id, sent=now()), admin.run_command(self.pools, job, self.spec.traffic.has_images))
        else:
            super().submit(id, job)

    def poll(self, until: float) -> list[Reply]:
        replies = super().poll(until)
        failed = [reply for reply in replies if reply.status == "error"]
        if failed:
            self._supervisor.suspect()
        if any(reply.id in self._commands for reply in failed):  # the trial is lost anyway
            self._supervisor.confirm_alive()
        self._commands.difference_update(reply.id for reply in replies)
        return replies

    def stop(self) -> None:
        super().stop()
        self._supervisor.stop()
