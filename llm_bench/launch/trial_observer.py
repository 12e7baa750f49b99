"""Follows a trial for the bench: it hands finished jobs to the scribe, and tells the parent how the point stands."""

from __future__ import annotations

import itertools

from llm_bench.backends.base import Backend
from llm_bench.launch.link import Link
from llm_bench.launch.messages import Lately
from llm_bench.load.driver import Observer
from llm_bench.load.scribe import Scribe
from llm_bench.records import Done, Window

_TICKS_BETWEEN_REPORTS = 4


class TrialObserver(Observer):
    def __init__(self, scribe: Scribe, backend: Backend, link: Link) -> None:
        self._scribe, self._backend, self._link = scribe, backend, link
        self._ticks = itertools.count(1)

    def began(self, window: Window) -> None:
        self._scribe.began(window)

    def finished(self, done: Done) -> None:
        self._scribe.jobs.append(done)

    def tick(self) -> None:
        self._scribe.raise_if_failed()
        if next(self._ticks) % _TICKS_BETWEEN_REPORTS == 0:
            self._scribe.readings.extend(self._backend.gathered_readings())
            if standing := self._scribe.standing:
                self._link.send(Lately(standing))

    def wants_pause(self) -> bool:
        return self._link.parent_is_suspended()
