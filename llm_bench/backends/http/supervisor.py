"""Starts, watches and stops the servers that a launch owns. vLLM's server mode and `backend=command` share it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.loop import LoopBackend

_WATCH_S = 0.25
_ANSWER_S = 5
_STOP_S = 5
_LINES_KEPT = 30
_COMPLAINT = re.compile(r"error|fail|fatal|invalid|not found|no such|denied|unknown", re.IGNORECASE)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


async def _status(pool: Pool, route: str, timeout_s: float) -> int | None:
    """0 with no connection, and None if the server does not answer in time, which a busy one may not."""
    try:
        return (await asyncio.wait_for(pool.ask("GET", route), timeout_s)).status
    except TimeoutError:
        return None
    except ConnectionError:
        return 0


async def _is_healthy(pool: Pool, timeout_s: float) -> bool | None:
    status = await _status(pool, "/health", timeout_s)
    if status and 300 <= status < 500:  # it has no such route, or guards it
        status = await _status(pool, f"{pool.api_prefixes[0]}/models", timeout_s)
    return None if status is None else 0 < status < 500


class _Server:
    """Its output goes to the launch's log, each line after `prefix`."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], order: bytes, prefix: str) -> None:
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert self.process.stdin and self.process.stdout
        self._last_lines: deque[bytes] = deque(maxlen=_LINES_KEPT)
        self._relay = threading.Thread(target=self._relay_log, args=(self.process.stdout, prefix.encode()), daemon=True)
        self._relay.start()
        with contextlib.suppress(BrokenPipeError), self.process.stdin:
            self.process.stdin.write(order)

    def _relay_log(self, lines: IO[bytes], prefix: bytes) -> None:
        with lines:
            for line in lines:
                self._last_lines.append(line)
                os.write(2, prefix + line)

    def complaint(self) -> str:
        """Of a server that has ended: the first of its last lines that reports a fault, or else its very last."""
        self._relay.join(timeout=1)
        lines = [text for line in list(self._last_lines) if (text := line.decode(errors="replace").strip())]
        if any(line.startswith("Traceback") for line in lines):
            return lines[-1]
        return next(filter(_COMPLAINT.search, lines), lines[-1] if lines else "")

    def family(self) -> list[psutil.Process]:
        try:
            process = psutil.Process(self.process.pid)
            return [process, *process.children(recursive=True)]
        except psutil.Error:
            return []


class Supervisor:
    """It works on the loop of `backend`, and makes that backend's `poll` raise if a server dies.

    If this process is killed instead, the launch's reaper ends the servers.
    """

    def __init__(self, backend: LoopBackend) -> None:
        self._backend = backend
        self._servers: list[_Server] = []
        self._pools: Sequence[Pool] = ()
        self._health_check: asyncio.Task[None] | None = None

    def start(self, command: Sequence[str], env: Mapping[str, str], order: bytes = b"") -> None:
        """Start one more server, with `order` on its standard input."""
        try:
            self._servers.append(_Server(command, env, order, prefix=f"[replica {len(self._servers)}] "))
        except OSError as error:
            raise EngineError(f"cannot run {command[0]}: {error.strerror}") from None

    def wait_until_ready(self, pools: Sequence[Pool]) -> None:
        """The parent process holds the deadline, `limits.start_s`."""

        async def until_ready() -> None:
            for pool in pools:
                while not await _is_healthy(pool, timeout_s=_ANSWER_S):
                    self._check_alive()
                    await asyncio.sleep(0.05)

        self._pools = pools
        self._backend.wait(until_ready())
        self._watcher = self._backend.loop.create_task(self._watch())

    def _check_alive(self) -> None:
        for replica, server in enumerate(self._servers):
            if (status := server.process.poll()) is not None:
                raise ServerEnded(replica, status, server.complaint())

    async def _watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(_WATCH_S)
                self._check_alive()
        except EngineError as error:
            self._backend.die(error)

    def suspect(self) -> None:
        """A job has failed. A dead server first shows as failed jobs, which would hide the cause."""
        if self._health_check is None:
            self._health_check = self._backend.loop.create_task(self._check_health())

    async def _check_health(self) -> None:
        """It runs beside the requests, since a busy server may take seconds to answer."""
        try:
            for replica, pool in enumerate(self._pools):
                if await _is_healthy(pool, _ANSWER_S) is False:
                    await asyncio.sleep(0.5)  # if the whole server is ending, its exit status says more
                    self._check_alive()
                    if await _is_healthy(pool, _ANSWER_S) is False:
                        raise EngineError(f"replica {replica} died: its /health says that its engine has stopped")
        except EngineError as error:
            self._backend.die(error)
        finally:
            self._health_check = None

    def confirm_alive(self) -> None:
        """Wait for a health check that is under way, and raise if a server has died."""
        if self._health_check:
            self._backend.wait(self._health_check)
        self._backend.raise_if_dead()

    def listens_on(self, port: int) -> bool:
        """Whether the port is held by a process that was started here. A container's is not."""
        for process in (process for server in self._servers for process in server.family()):
            with contextlib.suppress(psutil.Error):
                if any(each.status == "LISTEN" and each.laddr.port == port for each in process.net_connections("tcp")):
                    return True
        return False

    def stop(self, whole_family: bool = False, grace_s: float = _STOP_S) -> None:
        """Ask each server to end, and kill what is left of it and its children after `grace_s`.

        With `whole_family`, its children are asked too, since a shell does not pass the signal on.
        """
        servers, self._servers = self._servers, []
        everyone = []
        for server in servers:
            if server.process.poll() is None:
                family = server.family()
                everyone += family
                for process in family if whole_family else family[:1]:
                    with contextlib.suppress(psutil.Error):
                        process.terminate()
        _, survivors = psutil.wait_procs(everyone, timeout=grace_s)
        for process in survivors:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for server in servers:
            server.process.wait()


class ServerEnded(EngineError):
    def __init__(self, replica: int, status: int, complaint: str) -> None:
        self.status, self.complaint = status, complaint
        self.how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        super().__init__(f"replica {replica} died: its server {self.how}")
