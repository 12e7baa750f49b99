"""The processes of `scenario.clients`, as the launch's process sees them.

The one driver stays in the launch's process, and so do the schedule, the cap and the routing. Only the work that grows
with the tokens is spread out: reading, stamping and parsing. All processes of a machine share one clock.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import socket
import subprocess
import sys
from collections.abc import Callable

import psutil

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.channel import Answered, Cancel, Channel, Connect, Expect, Fatal, Ready, Send
from llm_bench.backends.http.exchange import Failure
from llm_bench.backends.loop import LoopBackend
from llm_bench.records import Reply, Request

_PATIENCE_S = 10.0
_COMMAND = (sys.executable, "-P", "-m", "llm_bench.backends.http.client_process")


class RemoteStream:
    """Stands for a stream that a client process reads."""

    def __init__(self, client: _Client, id: int) -> None:
        self._client, self._id = client, id

    @property
    def status(self) -> int:
        """Of the HTTP answer. Only whether its client has any that is being answered is known here."""
        return 200 if self._client.is_answered else 0

    def abort(self, failure: Failure) -> None:
        self._client.cancel(self._id)


class _Client:
    def __init__(self, number: int, backend: LoopBackend, connect: Connect) -> None:
        self.number, self._backend = number, backend
        self.in_flight: dict[int, Callable[[Reply], None]] = {}  # whom to give each reply
        self.ready = asyncio.Event()
        self.is_answered = False
        self._is_stopped = False
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            self.process = psutil.Popen([*_COMMAND, str(fd)], stdin=subprocess.DEVNULL, pass_fds=[fd])
        self.channel = Channel(self._on_message, self._on_close)
        backend.wait(backend.loop.create_unix_connection(lambda: self.channel, sock=ours))
        self.channel.send(connect)

    def _on_message(self, message: Reply | Ready | Answered | Fatal) -> None:
        if isinstance(message, Reply):
            self.in_flight.pop(message.id)(message)
        elif isinstance(message, Answered):
            self.is_answered = message.any_stream
        elif isinstance(message, Ready):
            self.ready.set()
        else:
            self._backend.die(EngineError(message.error))

    def cancel(self, id: int) -> None:
        self.channel.send(Cancel(id))
        self._backend.loop.call_later(_PATIENCE_S, self._require_ended, id)

    def _require_ended(self, id: int) -> None:
        if id in self.in_flight and not self._is_stopped:
            self._backend.die(EngineError(f"client {self.number} of scenario.clients does not answer"))

    def _on_close(self) -> None:
        self.ready.set()
        if not self._is_stopped:
            self._backend.die(EngineError(f"client {self.number} of scenario.clients died"))

    def cpu_s(self) -> float:
        with contextlib.suppress(psutil.Error):
            times = self.process.cpu_times()
            return float(times.user + times.system)
        return 0.0

    def stop(self) -> None:
        self._is_stopped = True
        self.channel.transport.abort()
        with contextlib.suppress(psutil.Error):
            self.process.kill()
        self.process.wait()


class Clients:
    def __init__(self, count: int, backend: LoopBackend, connect: Connect) -> None:
        self._backend = backend
        self._clients = [_Client(number, backend, connect) for number in range(count)]
        self._turn = 0

    def expect(self, streams: int) -> None:
        """It returns once each client has obeyed all its orders, so the first call waits for them to start."""
        for client in self._clients:
            if client.channel.transport.is_closing():  # it has died, which `poll` reports
                return
            client.ready.clear()
            client.channel.send(Expect(math.ceil(streams / len(self._clients))))
        for client in self._clients:
            self._backend.wait(client.ready.wait())

    def send(
        self, server: int, message: bytes, path: str, reply: Reply, request: Request, ended: Callable[[Reply], None]
    ) -> RemoteStream:
        """Through the client with the fewest requests in flight. Ties go round robin."""
        self._turn = (self._turn + 1) % len(self._clients)
        in_turn = self._clients[self._turn :] + self._clients[: self._turn]
        client = min(in_turn, key=lambda client: len(client.in_flight))
        client.in_flight[reply.id] = ended
        reply.client = client.number
        bare = dataclasses.replace(request, prompt=None, payload=None, params=None)
        client.channel.send(Send(server, message, path, reply, bare))
        return RemoteStream(client, reply.id)

    def cpu_s(self) -> list[float]:
        return [client.cpu_s() for client in self._clients]

    def stop(self) -> None:
        for client in self._clients:
            client.stop()
