"""What a launch's process and one of its client processes say to each other, and the socket that carries it."""

from __future__ import annotations

import asyncio
import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from llm_bench.config.secrets import Redactor
from llm_bench.records import Reply, Request

_SIZE = struct.Struct("!Q")


class Connect(NamedTuple):
    servers: Sequence[tuple[str, Mapping[str, str]]]  # each one's URL and headers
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


class Answered(NamedTuple):
    """It goes ahead of a failed reply: whether the server is answering any other request of this client."""

    any_stream: bool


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
