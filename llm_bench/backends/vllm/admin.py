"""Commands through the admin routes of vLLM's server. Each goes to every replica."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from llm_bench import records
from llm_bench.backends.base import JobError
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.errors import error_text
from llm_bench.backends.vllm.spec import WorkerCall, worker_call
from llm_bench.config.secrets import Redactor
from llm_bench.errors import describe
from llm_bench.records import Cause, Command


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


async def call_workers(pools: Sequence[Pool], call: WorkerCall) -> list[Any]:
    answers = await _call_all(pools, "/collective_rpc", {"method": call.method, "args": call.args})
    return [result for answer in answers for result in answer["results"]]


async def _adapters_on_all(pools: Sequence[Pool]) -> list[str]:
    listings = await _call_all(pools, "/v1/models", method="GET")
    names = [{model["id"] for model in listing["data"] if model.get("parent")} for listing in listings]
    return sorted(set.intersection(*names))


async def run_command(pools: Sequence[Pool], command: Command, has_images: bool = False) -> Any:
    if call := worker_call(command):
        return await call_workers(pools, call)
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
