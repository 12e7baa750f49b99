"""Builds requests beside the driver: a plan's next ones, in fixed memory, and a conversation's next turn."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm_bench.load import background
from llm_bench.records import SYSTEM_CLOCK, Clock, Reply, Request, now

# The backlog is full when it holds this many prompt tokens, or this many tasks.
MEMORY_TOKENS = 250_000
_MOST_TASKS = 1024
_FEWEST_TASKS = 32  # unless they would have more tokens than this:
_MOST_TOKENS = 8_000_000
_BUSIEST_BUILDER = 0.5  # of a core, which it shares with the driver
_HEAD_START_S = 0.3
# Encoding an image takes milliseconds, so up to this many are encoded before the window.
_IMAGE_REQUESTS_AHEAD = 2000
_IMAGE_BYTES_AHEAD = 512 << 20
_CHARACTERS_PER_TOKEN = 4  # roughly, for a prompt that no tokenizer has counted

CHECK_S = 0.001  # how often the driver looks for a turn that is being built
_PATIENCE_S = 0.0005  # most turns are built sooner, and then need not wait for the driver's next look


@dataclass(slots=True)
class Task:
    """A job, when it is due, and what follows it.

    `due_s` counts from the start of the window, or for a follow-up from the reply before it. None means as soon as
    a slot is free.
    """

    job: Any
    due_s: float | None = None
    then: Callable[[Reply], Task | None] | None = None
    is_canary: bool = False  # it checks an operation, and stays out of the latencies
    beside: Sequence[Task] = ()  # they share its slot, and each falls due its `due_s` after this one
    is_lead: bool = False  # it and its later turns only keep the load on


class Pace(NamedTuple):
    """How quickly a plan is likely to take its tasks, and how many at most."""

    tasks_per_s: float
    tasks: float


def _prompt_tokens(job: Any) -> int:
    if not isinstance(job, Request):
        return 0
    if job.image_bytes:
        return (job.input_len or 0) + job.image_bytes // _CHARACTERS_PER_TOKEN
    return job.input_len or len(str(job.prompt)) // _CHARACTERS_PER_TOKEN


class Backlog:
    """A plan's tasks in order. The first `ahead` are prepared now, or all if that is None.

    It then fills up for a moment more, to `most` tasks. Whenever it is half empty, a thread fills it again.
    """

    def __init__(
        self,
        tasks: Iterable[Task],
        prepare: Callable[[Request], Request],
        ahead: int | None,
        beat: Callable[[], None],
        pace: Pace | None = None,
        most: int = _MOST_TASKS,
    ) -> None:
        self._most = most
        self._source, self._prepare = iter(tasks), prepare
        self._ready: deque[Task] = deque()
        self._fewest = 2 * (ahead or 1)
        self._tokens = self._tasks = self._image_bytes = 0  # of all that have been prepared
        self.has_all = False  # the source has no more
        self._error: Exception | None = None
        self._is_closed = False
        self._wanted, self._added = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        began = now()
        self._build_up_to(math.inf if ahead is None else ahead, beat)
        until = now() + _HEAD_START_S
        while not self.has_all and len(self) < self._size() and now() < until:
            self._add()
        if self._image_bytes and most == _MOST_TASKS:
            self._build_up_to(min(_IMAGE_REQUESTS_AHEAD, _IMAGE_BYTES_AHEAD * len(self) / self._image_bytes), beat)
        if pace and (now() - began) * pace.tasks_per_s > _BUSIEST_BUILDER * len(self):
            self._build_up_to(pace.tasks, beat)
        self._low_mark = self._size() // 2
        if not self.has_all:
            self._thread = threading.Thread(target=self._keep_filled, name="backlog", daemon=True)
            self._thread.start()

    def __len__(self) -> int:
        return len(self._ready)

    def _build_up_to(self, count: float, beat: Callable[[], None]) -> None:
        next_beat = now() + 1
        while not self.has_all and len(self) < count:
            self._add()
            if now() > next_beat:
                beat()
                next_beat = now() + 1

    def _size(self) -> int:
        """How many tasks it holds when it is full."""
        tasks_per_token = self._tasks / max(1, self._tokens)
        fewest = max(self._fewest, min(_FEWEST_TASKS, int(_MOST_TOKENS * tasks_per_token)))
        return max(fewest, min(self._most, int(MEMORY_TOKENS * tasks_per_token)))

    def _add(self) -> None:
        task = next(self._source, None)
        if task is None:
            self.has_all = True
            return
        self._tasks += 1
        self._tokens += _prompt_tokens(task.job)
        is_request = isinstance(task.job, Request)
        self._image_bytes += task.job.image_bytes if is_request else 0
        self._ready.append(dataclasses.replace(task, job=self._prepare(task.job)) if is_request else task)

    def _keep_filled(self) -> None:
        try:
            while not (self.has_all or self._is_closed):
                self._wanted.wait()
                self._wanted.clear()
                with background.interruptible():
                    self._fill()
        except Exception as error:
            self._error, self.has_all = error, True
        finally:
            self._added.set()

    def _fill(self) -> None:
        slices = background.Slices()
        while not (self.has_all or self._is_closed) and len(self) < self._size():
            self._add()
            self._added.set()
            if len(self) > self._low_mark // 2:  # any fewer, and it is about to run dry
                slices.rest_if_due()
        self._low_mark = self._size() // 2

    @property
    def is_behind(self) -> bool:
        """Whether `pop` would have to wait."""
        return not self._ready and not self.has_all

    def pop(self) -> Task | None:
        """A driver on the real clock asks `is_behind` first, and so never waits here."""
        while self.is_behind:
            self._added.clear()
            self._wanted.set()
            if self.is_behind:
                self._added.wait()
        if not self._ready:
            if self._error:
                raise self._error
            return None
        task = self._ready.popleft()
        if len(self._ready) <= self._low_mark and not self.has_all:
            self._wanted.set()
        return task

    def close(self) -> None:
        self._is_closed = True
        self._wanted.set()
        if self._thread:
            self._thread.join()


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

    def add(self, then: Callable[[Reply], Task | None], reply: Reply) -> None:
        is_next = not self._pending
        self._pending.append(self._thread.submit(self._build, then, reply))
        if self._clock is not SYSTEM_CLOCK:  # no time passes on another clock while the driver waits
            wait(self._pending)
        elif is_next:
            wait(self._pending, _PATIENCE_S)

    def _build(self, then: Callable[[Reply], Task | None], reply: Reply) -> Built:
        with background.interruptible():
            task = then(reply)
        reply.text = reply.token_ids = None  # the next turn has taken what it needs
        return Built(reply, task, self._clock.now())

    def take(self) -> Iterator[Built]:
        while self._pending and self._pending[0].done():
            yield self._pending.popleft().result()

    def close(self) -> None:
        self._pending.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)
