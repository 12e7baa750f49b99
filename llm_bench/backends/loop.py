"""A backend whose `poll` runs one private event loop, which lives as long as the engine."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Coroutine
from functools import cached_property
from typing import Any, TypeVar

from llm_bench.backends.base import Backend, EngineError, fail
from llm_bench.records import Reply, now

T = TypeVar("T")


class LoopBackend(Backend):
    """A subclass implements `start`, and a `submit` that hands each job to `spawn` or answers it with `deliver`."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._fatal: Exception | None = None
        self._polling = False

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        import uvloop

        return uvloop.new_event_loop()

    def wait(self, work: Awaitable[T]) -> T:
        """Run `work` on the loop, outside `poll`."""
        return self.loop.run_until_complete(work)

    def deliver(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._wake()

    def die(self, error: Exception) -> None:
        """Make `poll` raise `error`."""
        self._fatal = self._fatal or error
        self._wake()

    def raise_if_dead(self) -> None:
        if self._fatal:
            raise self._fatal

    def _wake(self) -> None:
        if self._polling:
            self._polling = False
            self.loop.stop()

    def spawn(self, reply: Reply, work: Coroutine[Any, Any, Any]) -> None:
        """Run `work` as a job: whichever way it ends, `reply` is delivered once."""

        async def job() -> None:
            reply.result = await work
            reply.finish()

        def ended(task: asyncio.Task[None]) -> None:
            del self._tasks[reply.id]
            work.close()  # a task that is cancelled before its first step never awaits it
            if task.cancelled():
                reply.finish("cancelled")
            elif isinstance(error := task.exception(), EngineError):
                self.die(error)
                return
            elif error:
                fail(reply, error)
            self.deliver(reply)

        self._tasks[reply.id] = self.loop.create_task(job())
        self._tasks[reply.id].add_done_callback(ended)

    def cancel(self, id: int) -> None:
        if task := self._tasks.get(id):
            task.cancel()

    def poll(self, until: float) -> list[Reply]:
        if not self._replies and not self._fatal:
            # The loop's timers count whole milliseconds. Waking early and polling again keeps arrivals on time.
            timer = self.loop.call_later(max(0.0, until - now() - 0.0005), self._wake)
            self._polling = True
            self.loop.run_forever()
            timer.cancel()
        self.raise_if_dead()
        replies, self._replies = self._replies, []
        return replies

    def stop(self) -> None:
        if "loop" not in vars(self) or self.loop.is_closed():
            return
        self._polling = False
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks:
            task.cancel()
        self.wait(asyncio.wait(tasks, timeout=2) if tasks else asyncio.sleep(0))
        self.loop.close()
