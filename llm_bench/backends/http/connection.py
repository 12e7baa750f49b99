"""HTTP/1.1 connections to one server: as many as there are requests, and kept alive."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import itertools
import math
import os
import re
import resource
import socket
from collections.abc import Callable, Sequence
from typing import Any

import httptools
import msgspec

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.access import Access, address
from llm_bench.backends.http.events import is_one_chunk
from llm_bench.backends.http.exchange import CANCELLED, Exchange, Failure
from llm_bench.records import Cause, now

# Servers close idle connections, vLLM after 5 s. A request that raced such a close would fail through our fault.
_IDLE_S = 2.0
_END_OF_BODY_S = 0.02  # how long after a stream's last event the end of its HTTP body is waited for
_WAITED_S = 0.1  # a connection that was opened this long ago may have been closed for being idle
_RACE_S = 0.5  # a later close is no race with the request, but the server's failure
_MOST_DROPS = 3  # of reused connections in a row, before none is reused any more
_MOST_HEADERS = 200
_BATCH = 128  # pieces of a stream that are parsed together
_LAST_PIECES = 3  # of a stream, which may hold the finish reason and the usage
_FEWEST_IN_A_MIDDLE = 4
_CONNECTS_AT_ONCE = 64  # more could overflow the server's accept queue
_LOCAL_LIMITS = {errno.EMFILE: "open files", errno.ENFILE: "open files", errno.EADDRNOTAVAIL: "local ports"}
_PIECES_TO_JUDGE = 4
_FEWEST_STREAMS = 16  # with fewer, the client is far from its limit
_LONGEST_GAP_S = 0.02  # after 40 ms the kernel acknowledges anyway
_HELD_BACK_S = 0.03
_ACK_TRIALS = 2


class Connection(asyncio.Protocol):
    """Stamps each piece as it arrives, and parses it afterwards. httptools calls the `on_` methods."""

    transport: asyncio.Transport

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.parser = httptools.HttpResponseParser(self)
        self.exchange: Exchange | None = None
        self.sent = self.received = 0.0
        self.last_body = b""
        self.pieces: list[bytes] = []  # that are not parsed yet
        self.times: list[float] = []  # when each arrived
        self.batch = _BATCH
        self.is_first_batch = False
        self.is_at_chunk_end = False  # of an answer whose chunks are whole events
        self.patience: asyncio.TimerHandle | None = None
        self.is_used = False
        self.unanswered: bytes | None = None  # a request that may be sent again, if no byte of its answer comes

    def send(self, message: bytes, exchange: Exchange, may_resend: bool = False) -> None:
        self.exchange, exchange.link = exchange, self
        self.unanswered = message if may_resend else None
        self.sent = now()
        self.batch, self.is_first_batch, self.is_at_chunk_end = _PIECES_TO_JUDGE, True, False
        exchange.on_sent(self.sent)
        self.transport.write(message)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.pool.open.add(self)
        if not self.pool.tls:
            # uvloop would otherwise hold a small write back until its next turn, after the stamp.
            transport.set_write_buffer_limits(high=0)

    def data_received(self, data: bytes) -> None:
        self.times.append(now())
        self.pieces.append(data)
        # Parsing many events together costs less, since the processor's caches stay warm.
        # Only a chunk that ends no answer may wait.
        if not data.endswith(b"}\n\n\r\n"):
            self.parse()
        elif len(self.pieces) >= self.batch:
            self.parse_batch()

    def parse_batch(self) -> None:
        exchange, times, pool = self.exchange, self.times, self.pool
        self.parse(last_pieces=0)
        if exchange is None or exchange is not self.exchange:
            return
        self.batch = _BATCH
        if self.is_first_batch:
            self.is_first_batch = False
            streams = len(pool.open) - len(pool.idle)
            is_on_trial = exchange.is_long and pool.acks.offer(self.transport, times, streams)
            # The second batch varies in size, so that streams that run in step do not all parse at the same moment.
            self.batch = _PIECES_TO_JUDGE if is_on_trial else _BATCH + next(pool.turns) % _BATCH

    def parse(self, last_pieces: int = _LAST_PIECES) -> None:
        times, pieces = self.times, self.pieces
        self.times, self.pieces = [], []
        self.pool.acks.judge(self.transport, times)
        if pieces and self.unanswered:
            self.unanswered = None
            if self.is_used:
                self.pool.drops = 0
        try:
            self.feed(times, pieces, len(pieces) - last_pieces)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if self.exchange:
                self.exchange.close(Failure(Cause.OTHER, f"not a valid HTTP answer: {error.__context__ or error}"))
            self.transport.abort()
        if self.exchange and self.exchange.is_whole and not self.patience:
            self.await_end_of_body(self.exchange)

    def feed(self, times: list[float], pieces: list[bytes], middle_ends: int) -> None:
        """Whole chunks leave the HTTP parser as it was, so it need not see those of a stream's middle."""
        place = 0
        while place < len(pieces):
            exchange = self.exchange
            if (
                self.is_at_chunk_end
                and middle_ends - place >= _FEWEST_IN_A_MIDDLE
                and exchange
                and exchange.takes_whole_chunks
            ):
                if exchange.on_whole_chunks(times[place:middle_ends], pieces[place:middle_ends]):
                    place = middle_ends
                middle_ends = 0
                continue
            self.received, self.last_body = times[place], b""
            self.parser.feed_data(pieces[place])
            self.is_at_chunk_end = self.exchange is exchange and is_one_chunk(pieces[place], self.last_body)
            place += 1

    def await_end_of_body(self, exchange: Exchange) -> None:
        """A closed loop sends its next request at once, and that would need a new connection while this one is busy."""

        def give_up() -> None:
            self.pool.ends_late = True
            exchange.close()

        self.patience = self.pool.loop.call_later(_END_OF_BODY_S, give_up)
        if self.pool.ends_late:
            exchange.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.exchange and len(self.exchange.headers) < _MOST_HEADERS:
            self.exchange.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if self.exchange:
            self.exchange.status = self.parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self.last_body = piece
        if self.exchange:
            self.exchange.on_body(piece, self.received)

    def on_message_complete(self) -> None:
        exchange = self.exchange
        if exchange is None or exchange.status < 200:
            return
        self.exchange = exchange.link = None
        if self.patience:
            self.pool.ends_late = self.pool.loop.time() > self.patience.when()
            self.patience.cancel()
            self.patience = None
        self.is_used = True
        if self.parser.should_keep_alive() and self.pool.drops < _MOST_DROPS:
            self.pool.idle[self] = self.received
        else:
            self.transport.close()
        exchange.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.parse()
        if self.patience:
            self.patience.cancel()
        self.pool.open.discard(self)
        self.pool.idle.pop(self, None)
        has_raced = now() - self.sent < _RACE_S and not self.pool.is_closed
        if self.exchange and self.unanswered and has_raced and not self.exchange.closed:
            # The server closed it as the request went out, as llama.cpp does after every stream.
            self.pool.drops += self.is_used
            self.exchange.link = None
            self.pool.send_afresh(self.unanswered, self.exchange)
        elif self.exchange:
            detail = f": {error}" if error else ""
            self.exchange.close(
                Failure(Cause.CONNECTION_LOST, f"the connection closed before the answer ended{detail}")
            )
        self.exchange = None
        del self.parser  # it points back here, and a frozen cycle is never collected


def _api_prefixes(path: str) -> list[str]:
    """What may stand between a URL's path and a route such as /completions, the likeliest first."""
    if not path or path.endswith("/v1"):
        return ["/v1"]
    looks_like_a_root = re.search(r"/v\d+\w*(/openai)?$|/deployments/[^/]+$", path)
    return ["", "/v1"] if looks_like_a_root else ["/v1", ""]


class Pool:
    """The connections to one server."""

    def __init__(self, access: Access, loop: asyncio.AbstractEventLoop) -> None:
        self.access, self.name, self.loop = access, access.name, loop
        self.host, self.port = address(access.proxy or access.url)
        self.tls = access.tls()
        path = access.url.path.rstrip("/")
        self.root = path.removesuffix("/v1")
        self.api_prefixes = _api_prefixes(path)
        self._origin, self._fields = access.around_path()
        self.acks = DelayedAcks()
        self.turns = itertools.count()
        self.ends_late = False  # the server's last body ended so long after its last event that waiting does not pay
        self.drops = 0  # how many requests in a row a reused connection has dropped unanswered
        self.is_closed = False
        self.open: set[Connection] = set()
        self.idle: dict[Connection, float] = {}  # and since when
        self._connecting: set[asyncio.Task[None]] = set()
        self.on_limit: Callable[[EngineError], None] = lambda error: None

    def head(self, method: str, route: str) -> bytes:
        """A request up to the headers that change from one to the next."""
        target = self._origin + self.root + route
        if query := self.access.url.query:
            target += ("&" if "?" in route else "?") + query
        return f"{method} {target} HTTP/1.1\r\n{self._fields}".encode()

    def send(self, message: bytes, exchange: Exchange) -> None:
        while self.idle:
            link, since = self.idle.popitem()
            if now() - since < _IDLE_S and not link.transport.is_closing():
                may_be_closing = link.is_used or now() - since > _WAITED_S
                return link.send(message, exchange, may_resend=may_be_closing and exchange.may_repeat)
            link.transport.abort()
        self.send_afresh(message, exchange)

    def send_afresh(self, message: bytes, exchange: Exchange) -> None:
        """On a new connection. If that one drops the request, it has failed."""
        task = self.loop.create_task(self._connect_and_send(message, exchange))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _connect(self) -> Connection:
        try:
            place: dict[str, Any] = {"host": self.host, "port": self.port}
            if self.tls and self.access.proxy:
                place = {"sock": await self.access.tunnel(), "server_hostname": self.access.url.hostname}
            return (await self.loop.create_connection(lambda: Connection(self), ssl=self.tls, **place))[1]
        except OSError as error:
            if what := _LOCAL_LIMITS.get(error.errno or 0):
                message = f"the client ran out of {what} at {len(self.open)} connections"
                if error.errno != errno.EADDRNOTAVAIL:
                    message += f" (ulimit -n is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]})"
                self.on_limit(EngineError(f"{message}. Raise that limit, or lower the load."))
            raise

    async def _connect_and_send(self, message: bytes, exchange: Exchange) -> None:
        try:
            link = await self._connect()
        except OSError as error:
            why = os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else error
            exchange.close(Failure(Cause.UNREACHABLE, f"cannot connect to {self.name}: {why}", error))
            return
        if exchange.closed:
            self.idle[link] = now()
        else:
            link.send(message, exchange)

    async def fill(self, count: int) -> None:
        """Have `count` fresh idle connections, so that handshakes stay out of the timed window."""
        for link, since in list(self.idle.items()):
            if now() - since > _IDLE_S / 2:
                del self.idle[link]
                link.transport.abort()
        # A failure here is ignored, since the requests will report it.
        for missing in range(count - len(self.idle), 0, -_CONNECTS_AT_ONCE):
            attempts = (asyncio.wait_for(self._connect(), 5) for _ in range(min(missing, _CONNECTS_AT_ONCE)))
            results = await asyncio.gather(*attempts, return_exceptions=True)
            self.idle |= {link: now() for link in results if isinstance(link, Connection)}
            if any(isinstance(result, BaseException) for result in results):
                break

    async def call(self, method: str, route: str, body: Any = None) -> tuple[int, bytes]:
        """The status and the body of `ask`."""
        answer = await self.ask(method, route, body)
        return answer.status, answer.content

    async def ask(self, method: str, route: str, body: Any = None) -> Exchange:
        """One plain request. Raises ConnectionError if no answer comes."""
        data = b"" if body is None else msgspec.json.encode(body)
        ended: asyncio.Future[Failure | None] = self.loop.create_future()

        def on_end(failure: Failure | None) -> None:
            if not ended.done():
                ended.set_result(failure)

        exchange = Exchange(on_end)
        exchange.may_repeat = method == "GET"
        self.send(b"%bcontent-length: %d\r\n\r\n%b" % (self.head(method, route), len(data), data), exchange)
        try:
            if failure := await ended:
                raise ConnectionError(failure.text) from failure.error
        finally:
            exchange.abort(CANCELLED)
        return exchange

    def close(self) -> None:
        self.is_closed = True
        for link in list(self.open):
            link.transport.abort()


async def fill_evenly(pools: Sequence[Pool], streams: int) -> None:
    await asyncio.gather(*(pool.fill(math.ceil(streams / len(pools))) for pool in pools))


def raise_file_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 20 if hard == resource.RLIM_INFINITY else hard, hard))


def _longest_gap_s(times: Sequence[float]) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(times))


class DelayedAcks:
    """Lets the kernel acknowledge every second token of a stream instead of each, which saves a tenth of our CPU.

    Linux does that by itself unless a stream begins with a long silence, as most do. But a server that leaves Nagle's
    algorithm on would hold a token back for 40 ms while it waits. So one stream of each server tries it first.
    """

    def __init__(self) -> None:
        self.is_harmless = False
        self._trials_left = _ACK_TRIALS if hasattr(socket, "TCP_QUICKACK") else 0
        self._on_trial: asyncio.Transport | None = None
        self._since = 0.0

    def offer(self, transport: asyncio.Transport, times: Sequence[float], streams: int) -> bool:
        """For a long stream whose first pieces came at `times`. Returns whether `judge` must see its next ones."""
        if streams < _FEWEST_STREAMS or len(times) < _PIECES_TO_JUDGE or _longest_gap_s(times[-2:]) > _LONGEST_GAP_S:
            return False
        if not self.is_harmless:
            if self._on_trial or not self._trials_left:
                return False
            self._on_trial, self._since = transport, times[-1]
            self._trials_left -= 1
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
        return not self.is_harmless

    def judge(self, transport: asyncio.Transport, times: Sequence[float]) -> None:
        if transport is self._on_trial:
            self._on_trial = None
            self.is_harmless = len(times) >= _PIECES_TO_JUDGE and _longest_gap_s([self._since, *times]) < _HELD_BACK_S
