"""Stores a trial's jobs while it runs, on a thread, so that neither formatting nor a slow disk delays the driver."""

from __future__ import annotations

import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Iterable

from llm_bench.load import background
from llm_bench.load.driver import Observer
from llm_bench.load.tally import LiveStats, Tally
from llm_bench.records import Done, Fact, Point, Reading, TrialKind, Unfinished, Window, now
from llm_bench.records.steps import StepBatch
from llm_bench.store import layout
from llm_bench.store.writer import RunFiles

_STEP_S = 0.8
_SETTLE_S = 0.1  # a batch's requests end together, and this keeps their storing out of its window
_HURRY_AFTER_S = 0.2


class TrialWriter(Observer):
    """If the trial never ends, it counts as a partial one of the kind `kind`."""

    def __init__(
        self,
        files: RunFiles,
        kind: TrialKind | str,
        point: Point,
        tally: Tally,
        round: int | None,
        steps: Callable[[], StepBatch | None] = lambda: None,
    ) -> None:
        self._round, self._steps = round, steps
        if steps() is not None:  # those so far belong to no trial
            files.keep_steps()
        self._files, self._kind, self._tally = files, kind, tally
        self._trial = files.open_trial(point, kind)
        self.window: Window | None = None
        self.jobs: deque[Done] = deque()  # that have finished, and are not stored yet
        self.readings: deque[Reading] = deque()
        self.stats: LiveStats | None = None
        self._stored_until = 0.0
        self._stalls_stored = 0
        self._unfinished: Unfinished | None = None
        self._error: Exception | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, name="writer", daemon=True)
        self._thread.start()

    def began(self, window: Window) -> None:
        window.round = self._round
        self.window = window

    def finished(self, done: Done) -> None:
        self.jobs.append(done)

    def _work(self) -> None:
        try:
            while not self._stop.wait(_STEP_S):
                unfinished = self.window.unfinished if self.window else None  # before the jobs are counted
                count, counted_at = len(self.jobs), now()
                if self._stop.wait(_SETTLE_S):
                    return
                self._unfinished = unfinished
                with background.interruptible():
                    self._store(count, is_beside_driver=True)
                    if self.window and counted_at > self.window.start:
                        open_s = counted_at - self.window.start - (self.window.paused_s or 0)
                        self.stats = self._tally.recent(open_s, quiet_s=counted_at - self._stored_until)
        except Exception as error:
            self._error = error

    def _store(self, count: int, is_beside_driver: bool) -> None:
        slices, hurry_at = background.Slices(), now() + _HURRY_AFTER_S

        def after_each(done: Done) -> None:
            self._tally.add(done, self.window)
            if is_beside_driver and now() < hurry_at and not self._stop.is_set():
                slices.rest_if_due()

        self._files.add_samples(self.readings.popleft() for _ in range(len(self.readings)))
        if self.window:
            stalls = self.window.stalls[self._stalls_stored :]
            self._files.add_samples(Reading(ended, layout.STALLS, ended - began) for began, ended in stalls)
            self._stalls_stored += len(stalls)
        if batch := self._steps():
            self._trial.add_steps(batch)
        if jobs := [self.jobs.popleft() for _ in range(count)]:
            self._trial.add(jobs, after_each)
            self._stored_until = max(self._stored_until, *(done.reply.done for done in jobs))
            if is_beside_driver:
                self._trial.save(self._kind, self._so_far())

    def _so_far(self) -> Window:
        assert self.window
        return dataclasses.replace(self.window, end=self._stored_until, unfinished=self._unfinished)

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _join(self) -> None:
        self._stop.set()
        self._thread.join()

    def finish(self) -> None:
        """Once the window has ended: store the rest of its jobs."""
        self._join()
        self.raise_if_failed()
        self._store(len(self.jobs), is_beside_driver=False)

    def close(self, kind: TrialKind | str, facts: Iterable[Fact] = ()) -> None:
        assert self.window
        self._tally.close(self.window)
        if self._trial.is_open:
            self._trial.close(kind, self.window, facts)
        else:  # the scenario has stored another trial meanwhile
            self._files.add_trial(kind, self._trial.point, self.window, facts)

    def salvage(self) -> None:
        """The trial cannot go on. Keep what has finished."""
        self._join()
        if self._error or not self._trial.is_open:  # what was saved last still holds
            return
        self._unfinished = self.window.unfinished if self.window else None
        self._store(len(self.jobs), is_beside_driver=False)
        if self._trial.requests:
            self._trial.close(self._kind, self._so_far(), is_partial=True)
        else:
            self._trial.drop()

    def drop(self) -> None:
        self._join()
        self._trial.drop()
