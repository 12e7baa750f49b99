"""One of the processes of `scenario.clients`. It sends what it is given, and stamps and parses the answers.

Run as: python -m llm_bench.backends.http.client_process FD. It ends when the socket FD closes.
"""

from __future__ import annotations

import asyncio
import gc
import socket
import sys

import uvloop

from llm_bench.backends.http.channel import Answered, Cancel, Channel, Connect, Expect, Fatal, Ready, Send
from llm_bench.backends.http.connection import Pool, fill_evenly, raise_file_limit
from llm_bench.backends.http.embedding import Embedding
from llm_bench.backends.http.exchange import CANCELLED
from llm_bench.backends.http.stream import Stream, exchange_for
from llm_bench.config.secrets import Redactor
from llm_bench.host.stalls import LOOK_S, Stalls
from llm_bench.records import Reply, now


class _Client:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended = asyncio.Event()
        self.channel = Channel(self._obey, self.ended.set)
        self._streams: dict[int, Stream | Embedding] = {}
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
                self._pools = [Pool(url, headers, self._loop) for url, headers in servers]
                for pool in self._pools:
                    pool.on_limit = lambda error: self.channel.send(Fatal(str(error)))

    async def _fill(self, streams: int) -> None:
        await fill_evenly(self._pools, streams)
        self.channel.send(Ready())

    def _deliver(self, reply: Reply) -> None:
        del self._streams[reply.id]
        self._stalls.look(now())
        reply.stall = self._stalls.touching(reply, due=reply.sent or reply.done)
        if reply.status == "error":
            self.channel.send(Answered(any(stream.status == 200 for stream in self._streams.values())))
        self.channel.send(reply)


async def _serve(fd: int) -> None:
    client = _Client()
    await asyncio.get_running_loop().create_unix_connection(lambda: client.channel, sock=socket.socket(fileno=fd))
    await client.ended.wait()


if __name__ == "__main__":
    raise_file_limit()
    gc.freeze()
    uvloop.run(_serve(int(sys.argv[1])))
