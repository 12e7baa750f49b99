"""vLLM as a server: replicas on loopback that this backend starts, watches, commands and stops."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from typing import IO, Any

import psutil

from llm_bench import records
from llm_bench.backends.base import EngineError
from llm_bench.backends.http.client import HttpBackend
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.stream import error_text
from llm_bench.backends.vllm.options import Options
from llm_bench.backends.vllm.spec import REPLICA_ENV, VllmBackend, worker_call
from llm_bench.errors import RunError
from llm_bench.host import machine
from llm_bench.records import Command, Reading, Reply, Request, now

_SCRAPE_S = 0.25
_GAUGES = {
    "vllm:kv_cache_usage_perc": "kv_cache_usage",
    "vllm:num_requests_running": "requests_running",
    "vllm:num_requests_waiting": "requests_waiting",
    "vllm:num_preemptions_total": "preemptions",
}
# Asking for four series spares the server from writing out all its histograms while it is measured.
_METRICS = "/metrics?" + "&".join(f"name[]={name}" for name in _GAUGES)


def share_out(items: list[Any], parts: int, size: int | None = None) -> list[list[Any]]:
    size = size or len(items) // parts
    return [items[part * size : (part + 1) * size] for part in range(parts)]


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _relay(lines: IO[bytes], replica: int) -> None:
    with lines:
        for line in lines:
            os.write(2, b"[replica %d] %b" % (replica, line))


class ServerBackend(HttpBackend, VllmBackend):
    def __init__(self, options: Options) -> None:
        super().__init__(options.endpoint, options.routing, vllm_fields=True, extra_body={})
        self.configure(options)
        self.servers: list[subprocess.Popen[bytes]] = []
        self._readings: list[Reading] = []

    def launch(self) -> None:
        count, args = self.options.replicas, self.engine_args()
        name = args["served_model_name"]
        args["served_model_name"] = [name] if isinstance(name, str) else name
        self.served_name = args["served_model_name"][0]
        env = os.environ | self.environment() | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        env.pop("VLLM_API_KEY", None)
        ports = _free_ports(count)
        for replica, port in enumerate(ports):
            own = {REPLICA_ENV: str(replica)}
            if self.device == "cuda" and count > 1:
                gpus = share_out(machine.visible_gpus(), count, self.workers_each)[replica]
                own["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            cores = share_out(machine.cores(), count)[replica] if self.device == "cpu" else None
            front = {"enable_prompt_tokens_details": True, "disable_uvicorn_access_log": True}
            order = {"cores": cores, "args": front | args | {"host": "127.0.0.1", "port": port}}
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", "llm_bench.backends.vllm.worker.api_server"],
                env=env | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            self.servers.append(server)
            assert server.stdin and server.stdout
            threading.Thread(target=_relay, args=(server.stdout, replica), daemon=True).start()
            with server.stdin:
                server.stdin.write(json.dumps(order).encode())
        self.connect([f"http://127.0.0.1:{port}" for port in ports], {})
        self.wait(self._await_health())
        self._watcher = self.loop.create_task(self._watch())

    def _check_alive(self) -> None:
        for replica, server in enumerate(self.servers):
            if (status := server.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise EngineError(f"replica {replica} died: its server {how}")

    async def _await_health(self) -> None:
        """The parent process holds the deadline, `limits.start_s`."""
        for pool in self.pools:
            while True:
                self._check_alive()
                with contextlib.suppress(ConnectionError, TimeoutError):
                    if (await asyncio.wait_for(pool.call("GET", "/health"), 1))[0] == 200:
                        break
                await asyncio.sleep(0.1)

    async def _watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(_SCRAPE_S)
                self._check_alive()
                await self._scrape()
        except EngineError as error:
            self.die(error)

    async def _scrape(self) -> None:
        for replica, pool in enumerate(self.pools):
            with contextlib.suppress(ConnectionError, TimeoutError):
                _, body = await asyncio.wait_for(pool.call("GET", _METRICS), 5)
                time, device = now(), str(replica) if len(self.pools) > 1 else ""
                found: dict[str, list[float]] = {}
                for line in body.decode().splitlines():
                    if meter := _GAUGES.get(line.partition("{")[0]):
                        found.setdefault(meter, []).append(float(line.rpartition(" ")[2]))
                for meter, values in found.items():  # one value for each data-parallel engine
                    value = max(values) if meter == "kv_cache_usage" else sum(values)
                    self._readings.append(Reading(time, meter, value, "scraped", device))

    def readings(self) -> list[Reading]:
        self.wait(self._scrape())
        readings, self._readings = self._readings, []
        return readings

    def poll(self, until: float) -> list[Reply]:
        replies = super().poll(until)
        if any(reply.status == "error" for reply in replies):
            # A dead replica first shows as failed requests, which would hide the cause.
            self.wait(self._check_health())
        return replies

    async def _check_health(self) -> None:
        for replica, pool in enumerate(self.pools):
            try:
                healthy = (await asyncio.wait_for(pool.call("GET", "/health"), 5))[0] == 200
            except TimeoutError:
                continue
            except ConnectionError:
                healthy = False
            if not healthy:
                await asyncio.sleep(0.5)
                self._check_alive()
                raise EngineError(f"replica {replica} died: its engine core has stopped")

    async def _admin(self, pool: Pool, method: str, route: str, body: Any = None) -> Any:
        status, answer = await pool.call(method, route, body)
        if status != 200:
            raise RunError(f"HTTP {status}: {error_text(answer)}")
        return json.loads(answer) if answer.startswith(b"{") else None

    async def _everywhere(self, route: str, body: Any = None, method: str = "POST") -> list[Any]:
        return await asyncio.gather(*(self._admin(pool, method, route, body) for pool in self.pools))

    async def _rpc(self, method: str, args: list[str]) -> list[Any]:
        answers = await self._everywhere("/collective_rpc", {"method": method, "args": args})
        return [result for answer in answers for result in answer["results"]]

    def call_workers(self, method: str) -> list[Any]:
        return self.wait(self._rpc(method, []))

    def submit(self, id: int, job: Request | Command) -> None:
        if type(job) in self.commands:
            self.spawn(Reply(id, now()), self._command(job))
        else:
            super().submit(id, job)

    async def _command(self, command: Any) -> Any:
        if call := worker_call(command):
            return await self._rpc(*call)
        match command:
            case records.ResetCache(running):
                answers = await self._everywhere(f"/reset_prefix_cache?reset_running_requests={str(running).lower()}")
                if not all(answer["success"] for answer in answers):
                    raise RunError("the engine refused the reset_cache command")
            case records.LoadAdapter(name, path):
                await self._everywhere("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
            case records.UnloadAdapter(name):
                await self._everywhere("/v1/unload_lora_adapter", {"lora_name": name})
            case records.ListAdapters():
                lists = await self._everywhere("/v1/models", method="GET")
                return sorted(
                    set.intersection(*({m["id"] for m in found["data"] if m.get("parent")} for found in lists))
                )
            case records.Sleep(level):
                await self._everywhere(f"/sleep?level={level}")
            case records.Wake(part):
                await self._everywhere(f"/wake_up?tags={part}" if part else "/wake_up")
            case records.Profile(start):
                await self._everywhere("/start_profile" if start else "/stop_profile")

    def stop(self) -> None:
        super().stop()
        servers, self.servers = self.servers, []
        family = []
        for server in servers:
            if server.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family += [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
                server.terminate()
        for process in psutil.wait_procs(family, timeout=5)[1]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for server in servers:
            server.wait()
