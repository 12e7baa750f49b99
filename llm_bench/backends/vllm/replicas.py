"""The server mode's processes: one vLLM API server for each replica, on loopback and on its own GPUs or cores."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, TypeVar

from llm_bench.backends.base import Needs
from llm_bench.backends.http.supervisor import Supervisor, free_ports
from llm_bench.backends.vllm.spec import REPLICA_ENV, EngineSpec
from llm_bench.backends.vllm.worker import guard
from llm_bench.host import machine

T = TypeVar("T")

_ALL_RANKS_ROUTE = "llm_bench.backends.vllm.all_ranks.AllRanksRoute"
_GUARD = f"{guard.__name__}.{guard.OnlyTheLaunch.__name__}"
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


def _environment(spec: EngineSpec, needs: Needs, replica: int) -> dict[str, str]:
    admin_routes = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if needs.adapters else "0"}
    env = os.environ | spec.environment() | admin_routes | {REPLICA_ENV: str(replica)}
    env.pop("VLLM_API_KEY", None)
    if spec.device == "cuda" and spec.options.replicas > 1:
        gpus = share_out(machine.visible_gpus(), spec.options.replicas, spec.workers_per_replica)[replica]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return env


def start_replicas(
    supervisor: Supervisor, spec: EngineSpec, engine_args: dict[str, Any], needs: Needs, token: str
) -> list[str]:
    """Start the processes, and return their URLs. They do not answer yet, and later only to `token`."""
    ports = free_ports(spec.options.replicas)
    args = server_args(spec, engine_args, needs)
    for replica, port in enumerate(ports):
        cores = share_out(machine.cores(), len(ports))[replica] if spec.device == "cpu" else None
        order = {"cores": cores, "args": args | {"host": "127.0.0.1", "port": port}}
        env = _environment(spec, needs, replica) | {guard.TOKEN_ENV: token}
        supervisor.start(_COMMAND, env, json.dumps(order).encode())
    return [f"http://127.0.0.1:{port}" for port in ports]
