"""vLLM as a server: one API server on loopback for each replica, their admin routes, and the HTTP client."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import secrets
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from llm_bench import records
from llm_bench.backends.base import EngineError, JobError, Needs, Traffic
from llm_bench.backends.http import dialects
from llm_bench.backends.http.access import Access
from llm_bench.backends.http.client import HttpBackend
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.exchange import error_text
from llm_bench.backends.http.scraping import GAUGES
from llm_bench.backends.http.supervisor import Supervisor, free_ports
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.backend import VllmBackend
from llm_bench.backends.vllm.spec import REPLICA_ENV, EngineSpec, WorkerCall, worker_call
from llm_bench.backends.vllm.worker import middleware
from llm_bench.config.secrets import Redactor
from llm_bench.errors import describe
from llm_bench.host import machine
from llm_bench.records import Cause, Command, Reading, Reply, Request, now
from llm_bench.records.params import TEMPLATE_FIELDS, for_bare_engine

T = TypeVar("T")

_ALL_RANKS_ROUTE = f"{middleware.__name__}.AllRanksRoute"
_GUARD = f"{middleware.__name__}.OnlyTheLaunch"
_SERVER_DEFAULTS = {"enable_prompt_tokens_details": True, "disable_uvicorn_access_log": True}
_COMMAND = (sys.executable, "-P", "-m", "llm_bench.backends.vllm.worker.api_server")


def share_out(items: list[T], parts: int, size: int | None = None) -> list[list[T]]:
    size = size or len(items) // parts
    return [items[part * size : (part + 1) * size] for part in range(parts)]


def server_args(spec: EngineSpec, engine_args: dict[str, Any], needs: Needs) -> dict[str, Any]:
    """All of a server's arguments but its address."""
    args: dict[str, Any] = _SERVER_DEFAULTS | engine_args
    all_ranks = [_ALL_RANKS_ROUTE] if spec.data_parallel_size > 1 else []
    args["middleware"] = [*args.get("middleware", []), *all_ranks, _GUARD]  # the last sees a request first
    if needs.adapters:  # vLLM would start an API server for each rank, and they cannot share what is loaded
        args["api_server_count"] = 1
    return args


def _environment(spec: EngineSpec, needs: Needs, replica: int, variables: dict[str, str]) -> dict[str, str]:
    admin_routes = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if needs.adapters else "0"}
    env = os.environ | variables | admin_routes | {REPLICA_ENV: str(replica)}
    env.pop("VLLM_API_KEY", None)
    if spec.device == "cuda" and spec.options.replicas > 1:
        gpus = share_out(machine.visible_gpus(), spec.options.replicas, spec.workers_per_replica)[replica]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return env


async def _call(pool: Pool, method: str, route: str, body: Any) -> Any:
    try:
        status, answer = await pool.call(method, route, body)
    except ConnectionError as error:
        raise JobError(describe(error), Cause.CONNECTION_LOST) from None
    if status != 200:
        raise JobError(f"HTTP {status}: {error_text(answer, Redactor({}))}", Cause.of_http_status(status))
    return json.loads(answer) if answer.startswith(b"{") else None


async def _call_all(pools: Sequence[Pool], route: str, body: Any = None, method: str = "POST") -> list[Any]:
    return await asyncio.gather(*(_call(pool, method, route, body) for pool in pools))


async def _call_workers(pools: Sequence[Pool], call: WorkerCall) -> list[Any]:
    answers = await _call_all(pools, "/collective_rpc", {"method": call.method, "args": call.args})
    return [result for answer in answers for result in answer["results"]]


async def _adapters_on_all(pools: Sequence[Pool]) -> list[str]:
    listings = await _call_all(pools, "/v1/models", method="GET")
    names = [{model["id"] for model in listing["data"] if model.get("parent")} for listing in listings]
    return sorted(set.intersection(*names))


async def _run_command(pools: Sequence[Pool], command: Command, has_images: bool = False) -> Any:
    if call := worker_call(command):
        return await _call_workers(pools, call)
    match command:
        case records.ResetCache(running):
            answers = await _call_all(pools, f"/reset_prefix_cache?reset_running_requests={str(running).lower()}")
            if not all(answer["success"] for answer in answers):
                raise JobError("the engine refused the reset_cache command", Cause.BUSY)
            if has_images:
                await _call_all(pools, "/reset_mm_cache")
                await _call_all(pools, "/reset_encoder_cache")
        case records.LoadAdapter(name, path):
            await _call_all(pools, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        case records.UnloadAdapter(name):
            await _call_all(pools, "/v1/unload_lora_adapter", {"lora_name": name})
        case records.ListAdapters():
            return await _adapters_on_all(pools)
        case records.Sleep(level):
            await _call_all(pools, f"/sleep?level={level}")
        case records.Wake(part):
            await _call_all(pools, f"/wake_up?tags={part}" if part else "/wake_up")
        case records.Profile(start):
            await _call_all(pools, "/start_profile" if start else "/stop_profile")


class ServerMode(VllmBackend, HttpBackend):
    def __init__(self, options: Vllm) -> None:
        HttpBackend.__init__(self, options.endpoint, options.routing, vllm_fields=True, extra_body={})
        VllmBackend.__init__(self, options)
        self.dialect = dialects.named("vllm", self.is_chat)
        self._supervisor = Supervisor(self)
        self._commands: set[int] = set()  # the ids of those in flight

    def _params_of_mode(self) -> frozenset[str]:
        return self.dialect.params_on(self.is_chat)

    def plan_for(self, traffic: Traffic) -> None:
        VllmBackend.plan_for(self, traffic)
        self.is_chat = self.prompt_form == "messages"
        if self.is_chat:
            self.sampling_supported -= {"prompt_logprobs"}
        HttpBackend.plan_for(self, traffic)

    def prepare(self, request: Request) -> Request:
        """Without a tool parser, the chat route refuses to choose a tool. It then gets what the other modes get."""
        params = request.params
        if self.is_chat and params and "tools" in params and not self.options.engine_args.get("tool_call_parser"):
            in_template = {name: params[name] for name in TEMPLATE_FIELDS & params.keys()}
            bare = dataclasses.replace(request, params=for_bare_engine(params) | in_template | {"tool_choice": "none"})
            return dataclasses.replace(super().prepare(bare), params=params)
        return super().prepare(request)

    def start_engine(self) -> None:
        args = self.spec.engine_args(self.needs)
        if isinstance(args["served_model_name"], str):
            args["served_model_name"] = [args["served_model_name"]]
        self.served_name = args["served_model_name"][0]
        token = secrets.token_hex(16)
        urls = self._start_replicas(server_args(self.spec, args, self.needs), token)
        servers = [Access(url) for url in urls]
        for server in servers:
            server.headers = {middleware.HEADER: token}
        self.connect(servers)
        self._supervisor.wait_until_ready(self.pools)
        self._require_guard(urls[0])
        self.scraper.start(self.pools, GAUGES)

    def _start_replicas(self, args: dict[str, Any], token: str) -> list[str]:
        """Start the processes, and return their URLs. They do not answer yet, and later only to `token`."""
        ports = free_ports(self.options.replicas)
        for replica, port in enumerate(ports):
            cores = share_out(machine.cores(), len(ports))[replica] if self.spec.device == "cpu" else None
            order = {"cores": cores, "args": args | {"host": "127.0.0.1", "port": port}}
            env = _environment(self.spec, self.needs, replica, self.engine_variables(replica))
            self._supervisor.start(_COMMAND, env | {middleware.TOKEN_ENV: token}, json.dumps(order).encode())
        return [f"http://127.0.0.1:{port}" for port in ports]

    def _require_guard(self, url: str) -> None:
        with contextlib.closing(Pool(Access(url), self.loop)) as without_token:
            if self.wait(without_token.ask("GET", "/v1/models")).status != 401:
                raise EngineError(
                    "this front end of vLLM runs no middleware, so its admin routes would be open to every local user. "
                    "Unset VLLM_USE_RUST_FRONTEND, or start the server with backend=command."
                )

    def readings(self) -> list[Reading]:
        self._supervisor.confirm_alive()
        return super().readings()

    def call_workers(self, call: WorkerCall) -> list[Any]:
        return self.wait(_call_workers(self.pools, call))

    def submit(self, id: int, job: Request | Command) -> None:
        if isinstance(job, Command) and type(job) in self.spec.commands:
            self._commands.add(id)
            self.spawn(Reply(id, sent=now()), _run_command(self.pools, job, self.spec.traffic.has_images))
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
        self._supervisor.stop(grace_s=self.grace_s)
