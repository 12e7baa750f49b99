"""Prepares requests before the timed window, and parks on disk what would not fit in memory."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

from llm_bench.records import Reply, Request

MEMORY_TOKENS = 1_000_000
_CHARACTERS_PER_TOKEN = 4  # roughly, for a prompt that no tokenizer has counted


@dataclass(slots=True)
class Task:
    """A job, when it is due, and what follows it.

    `due_s` counts from the start of the window, or for a follow-up from the reply before it. None means as soon as
    a slot is free.
    """

    job: Any
    due_s: float | None = None
    then: Callable[[Reply], Task | None] | None = None
    # It is a canary, which checks an operation and stays out of the latencies. The field has its released name.
    probe: bool = False


class Backlog:
    """A plan's tasks in order. The first `ahead` are prepared now, and any others when they are taken."""

    def __init__(
        self, tasks: Iterable[Task], prepare: Callable[[Request], Request], ahead: int | None, beat: Callable[[], None]
    ) -> None:
        self._source, self._prepare = iter(tasks), prepare
        self._ready: deque[Task] = deque()
        self._spool: IO[bytes] | None = None
        tokens = 0
        for index, task in enumerate(itertools.islice(self._source, ahead)):
            job = task.job
            if isinstance(job, Request):
                tokens += job.input_len or len(str(job.prompt)) // _CHARACTERS_PER_TOKEN
                job = prepare(job)
            if tokens > MEMORY_TOKENS:
                self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115 - lives until close()
                pickle.dump(job, self._spool, pickle.HIGHEST_PROTOCOL)
                job = None
            self._ready.append(dataclasses.replace(task, job=job))
            if index % 256 == 255:
                beat()
        if self._spool:
            self._spool.seek(0)

    def __len__(self) -> int:
        return len(self._ready)

    def pop(self) -> Task | None:
        if not self._ready:
            task = next(self._source, None)
            if task is None:
                return None
            return dataclasses.replace(task, job=self._prepare(task.job))
        task = self._ready.popleft()
        if task.job is None and self._spool:
            task.job = pickle.load(self._spool)
        return task

    def close(self) -> None:
        if self._spool:
            self._spool.close()
