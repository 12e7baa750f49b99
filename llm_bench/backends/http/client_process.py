"""The processes of `scenario.clients`: their messages, the launch's side, and their own side.

The one driver stays in the launch's process, and so do the schedule, the cap and the routing. Only the work that grows
with the tokens is spread out: reading, stamping and parsing. All processes of a machine share one clock.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import gc
import math
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.access import Access
from llm_bench.backends.http.connection import Pool, fill_evenly, raise_file_limit
from llm_bench.backends.http.exchange import CANCELLED, ApiCall, Failure
from llm_bench.backends.http.stream import exchange_for
from llm_bench.backends.loop import LoopBackend
from llm_bench.config.secrets import Redactor
from llm_bench.host.stalls import LOOK_S, Stalls
from llm_bench.records import Reply, Request, now

_SIZE = struct.Struct("!Q")
_PATIENCE_S = 10.0
_COMMAND = (sys.executable, "-P", "-m", "llm_bench.backends.http.client_process")


class Connect(NamedTuple):
    servers: Sequence[Access]
    redactor: Redactor


class Expect(NamedTuple):
    """Open connections for this many requests, and answer with Ready."""

    streams: int


class Send(NamedTuple):
    """The answer is `reply`, filled in."""

    server: int
    message: bytes
    path: str
    reply: Reply
    request: Request  # without its prompt


class Cancel(NamedTuple):
    id: int


class Ready(NamedTuple):
    pass


class Refused(NamedTuple):
    """It goes ahead of a failed reply."""

    complaint: str
    is_answering: bool  # the server is answering another request of this client


class Fatal(NamedTuple):
    error: str


class Channel(asyncio.Protocol):
    """Both ends are this launch's own processes, on a socket that nobody else has, so pickle is safe."""

    def __init__(self, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._buffer = bytearray()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.set_write_buffer_limits(high=0)  # uvloop would otherwise hold a write back until its next turn

    def send(self, message: object) -> None:
        if not self.transport.is_closing():
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self.transport.write(_SIZE.pack(len(data)) + data)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _SIZE.size and len(buffer) >= (end := _SIZE.size + _SIZE.unpack_from(buffer)[0]):
            message = pickle.loads(buffer[_SIZE.size : end])
            del buffer[:end]
            self._on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_close()


class RemoteStream:
    """Stands for a stream that a client process reads."""

    def __init__(self, client: _Client, id: int) -> None:
        self._client, self._id = client, id

    @property
    def status(self) -> int:
        """Of the HTTP answer. Only whether its client has any that is being answered is known here."""
        return 200 if self._client.refused.is_answering else 0

    @property
    def complaint(self) -> str:
        """Only as its failed reply arrives."""
        return self._client.refused.complaint

    def abort(self, failure: Failure) -> None:
        self._client.cancel(self._id)


class _Client:
    def __init__(self, number: int, backend: LoopBackend, connect: Connect) -> None:
        self.number, self._backend = number, backend
        self.in_flight: dict[int, Callable[[Reply], None]] = {}  # whom to give each reply
        self.ready = asyncio.Event()
        self.refused = Refused("", is_answering=False)
        self._is_stopped = False
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            self.process = psutil.Popen([*_COMMAND, str(fd)], stdin=subprocess.DEVNULL, pass_fds=[fd])
        self.channel = Channel(self._on_message, self._on_close)
        backend.wait(backend.loop.create_unix_connection(lambda: self.channel, sock=ours))
        self.channel.send(connect)

    def _on_message(self, message: Reply | Ready | Refused | Fatal) -> None:
        if isinstance(message, Reply):
            self.in_flight.pop(message.id)(message)
        elif isinstance(message, Refused):
            self.refused = message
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


class _Sender:
    """Inside a client process. It sends what it is given, and stamps and parses the answers."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended = asyncio.Event()
        self.channel = Channel(self._obey, self.ended.set)
        self._streams: dict[int, ApiCall] = {}
        self._pools: list[Pool] = []
        self._redactor = Redactor({})
        self._stalls = Stalls(now())
        self._look()

    def _look(self) -> None:
        self._stalls.look(now())
        self._loop.call_later(LOOK_S, self._look)

    def _obey(self, order: Connect | Expect | Send | Cancel) -> None:
        match order:
            case Send(server, message, path, reply, request):
                stream = self._streams[reply.id] = exchange_for(reply, request, self._deliver, self._redactor, path)
                self._pools[server].send(message, stream)
            case Cancel(id):
                if id in self._streams:
                    self._streams[id].abort(CANCELLED)
            case Expect(streams):
                self._filling = self._loop.create_task(self._fill(streams))
            case Connect(servers, redactor):
                self._redactor = redactor
                self._pools = [Pool(server, self._loop) for server in servers]
                for pool in self._pools:
                    pool.on_limit = lambda error: self.channel.send(Fatal(str(error)))

    async def _fill(self, streams: int) -> None:
        await fill_evenly(self._pools, streams)
        self.channel.send(Ready())

    def _deliver(self, reply: Reply) -> None:
        complaint = self._streams.pop(reply.id).complaint
        self._stalls.look(now())
        reply.stall = self._stalls.touching(reply, due=reply.sent or reply.done)
        if reply.status == "error":
            self.channel.send(Refused(complaint, any(stream.status == 200 for stream in self._streams.values())))
        self.channel.send(reply)


async def serve(fd: int) -> None:
    """Until the socket `fd` closes."""
    sender = _Sender()
    await asyncio.get_running_loop().create_unix_connection(lambda: sender.channel, sock=socket.socket(fileno=fd))
    await sender.ended.wait()


if __name__ == "__main__":
    import uvloop

    from llm_bench.backends.http import client_process  # pickle must find the messages under that name

    raise_file_limit()
    gc.freeze()
    uvloop.run(client_process.serve(int(sys.argv[1])))
