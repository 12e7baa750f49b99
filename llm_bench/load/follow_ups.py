"""Builds the next turn of a conversation beside the driver, since a chat template and a tokenizer can take long."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from llm_bench.load import chores
from llm_bench.load.backlog import Task
from llm_bench.records import SYSTEM_CLOCK, Clock, Reply

Then = Callable[[Reply], Task | None]

CHECK_S = 0.001  # how often the driver looks for a turn that is being built
_PATIENCE_S = 0.0005  # most turns are built sooner, and then need not wait for the driver's next look


class Built(NamedTuple):
    reply: Reply
    task: Task | None
    ready: float  # a turn is not due before it exists, so the time to build it is not the engine's latency


class FollowUps:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[Built]] = deque()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, then: Then, reply: Reply) -> None:
        is_next = not self._pending
        self._pending.append(self._thread.submit(self._build, then, reply))
        if self._clock is not SYSTEM_CLOCK:  # no time passes on another clock while the driver waits
            wait(self._pending)
        elif is_next:
            wait(self._pending, _PATIENCE_S)

    def _build(self, then: Then, reply: Reply) -> Built:
        with chores.interruptible():
            task = then(reply)
        reply.text = reply.token_ids = None  # the next turn has taken what it needs
        return Built(reply, task, self._clock.now())

    def take(self) -> Iterator[Built]:
        while self._pending and self._pending[0].done():
            yield self._pending.popleft().result()

    def close(self) -> None:
        self._pending.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)
