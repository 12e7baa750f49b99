"""Runs inside each engine core: stamps its steps and its requests' events, and changes none of its decisions.

It wraps methods of the scheduler that vLLM has built. A `scheduler_cls` would displace the user's own, and could turn
asynchronous scheduling off.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from llm_bench.backends.vllm.step_log import rings_of
from llm_bench.plugin import STEP_LOG_ENV
from llm_bench.records import now
from llm_bench.records.steps import EVENT_FIELDS, Event

# A sample's number, what a server makes of our x-request-id, and then the request's own number.
_ID = re.compile(r"(?:(\d+)_)?(?:\w+-llm-bench-\d+-)?(\d+)(?:-|$)")
# Fetching a result that is ready takes less than this, or less than this share of the core's own work on a step.
_READY_S, _READY_SHARE = 1e-4, 0.05
_REACHED, _SCHEDULED, _PREFILLED, _PREEMPTED, _FINISHED = map(float, Event)
_KIND = EVENT_FIELDS.index("event")  # its time comes next
_FOREIGN = 2**53  # stands for the number of a request that the launch has not sent


class Rows(Protocol):
    count: int

    def write(self, values: Sequence[float]) -> None: ...


class StepRecorder:
    """A step ends when the core has its result. It starts once it is scheduled and the one before has ended."""

    def __init__(self, core: Any, number: int, steps: Rows, events: Rows, now: Callable[[], float] = now) -> None:
        self._now = now
        self._scheduler, self._number, self._steps, self._events = core.scheduler, number, steps, events
        self._schedule, self._update = core.scheduler.schedule, core.scheduler.update_from_output
        self._preprocess = core.preprocess_add_request
        self._overlaps = core.vllm_config.scheduler_config.async_scheduling or (
            core.vllm_config.parallel_config.pipeline_parallel_size > 1
        )
        self._known: dict[str, tuple[int, int, int]] = {}  # the core, number and sample of each that was scheduled
        self._prefilling: dict[str, int] = {}  # the length at which each one's prefill is complete
        self._preempted: set[str] = set()
        self._in_flight: deque[tuple[Any, ...]] = deque()
        self._last_end = self._idle_since = -math.inf
        self._executor_s = 0.0  # since the last step ended
        self.wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (core, "preprocess_add_request", self._receive),
            (core.scheduler, "schedule", self._begin_step),
            (core.scheduler, "update_from_output", self._end_step),
        ]
        for name in ("execute_model", "sample_tokens") if self._overlaps else ():
            self.wrappers.append((core.model_executor, name, self._timed(getattr(core.model_executor, name))))
        for owner, name, wrapper in self.wrappers:
            setattr(owner, name, wrapper)

    def _stamp(self) -> float:
        """In whole microseconds, so that the stored steps meet exactly."""
        return int(self._now() * 1e6) / 1e6

    def _receive(self, sent: Any) -> Any:
        """On the core's input thread. The scheduler itself hears of a request only between two steps."""
        reached = self._now()
        received = self._preprocess(sent)
        received[0].llm_bench_reached = reached
        return received

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **keys: Any) -> Any:
            began = self._now()
            result = method(*args, **keys)
            self._idle_since = self._now()
            self._executor_s += self._idle_since - began
            return result

        return timed

    def _begin_step(self, *args: Any, **keys: Any) -> Any:
        output = self._schedule(*args, **keys)
        scheduler, cached, scheduled = self._scheduler, output.scheduled_cached_reqs, output.num_scheduled_tokens
        if output.finished_req_ids:  # those that were aborted are still known
            self._finish(output.finished_req_ids, self._now())
        events: list[float] = []
        # Since when the step could have been wanted. A request that has run before has waited all along.
        wanted = -math.inf if cached.req_ids else math.inf
        if output.scheduled_new_reqs or output.preempted_req_ids or self._preempted:
            wanted = min(wanted, self._follow_admissions(output, events))
        context = sum(cached.num_computed_tokens)
        for new in output.scheduled_new_reqs:
            context += new.num_computed_tokens
        requests, tokens, pairs = 0, 0, 0.0
        for id in self._prefilling.keys() & scheduled.keys() if self._prefilling else ():
            count = scheduled[id]
            computed = scheduler.requests[id].num_computed_tokens - count
            requests, tokens, pairs = requests + 1, tokens + count, pairs + count * (computed + count / 2)
            context -= computed
            if computed + count >= self._prefilling[id]:
                del self._prefilling[id]
                events += (*self._known[id], _PREFILLED, 0.0, 0.0)
        shape = requests, tokens, pairs, len(scheduled) - requests, output.total_num_scheduled_tokens - tokens, context
        state = *scheduler.get_request_counts(), len(output.preempted_req_ids or ()), scheduler.get_kv_cache_usage()
        self._in_flight.append((output, self._stamp(), wanted, shape, state, events))
        return output

    def _follow_admissions(self, output: Any, events: list[float]) -> float:
        """Notes who loses a place and who gains one. Returns when the first of the latter reached the core."""
        known, scheduled, earliest = self._known, output.num_scheduled_tokens, math.inf
        for id in known.keys() & (output.preempted_req_ids or ()):
            self._prefilling.pop(id, None)
            self._preempted.add(id)
            events += (*known[id], _PREEMPTED, 0.0, 0.0)
        resumed = self._preempted & scheduled.keys()
        self._preempted -= resumed
        for id in (*resumed, *(new.req_id for new in output.scheduled_new_reqs if new.req_id not in resumed)):
            request = self._scheduler.requests[id]
            earliest = min(earliest, request.llm_bench_reached)
            if id not in known:
                ours = _ID.match(id)
                known[id] = (self._number, int(ours[2]), int(ours[1] or 0)) if ours else (self._number, _FOREIGN, 0)
                events += (*known[id], _REACHED, request.llm_bench_reached, request.num_prompt_tokens)
            self._prefilling[id] = length = request.num_tokens
            events += (*known[id], _SCHEDULED, 0.0, length - request.num_computed_tokens + scheduled[id])
        return earliest

    def _end_step(self, output: Any, *args: Any, **keys: Any) -> Any:
        end = self._stamp()
        while self._in_flight and self._in_flight[0][0] is not output:  # a step that failed gets no result
            self._in_flight.popleft()
        if not self._in_flight:
            return self._update(output, *args, **keys)
        _, scheduled_at, wanted, shape, state, events = self._in_flight.popleft()
        start = max(scheduled_at, self._last_end)
        if events:
            for place in range(_KIND, len(events), len(EVENT_FIELDS)):  # only now are their times known
                if events[place] != _REACHED:
                    events[place + 1] = end if events[place] == _PREFILLED else start
            self._events.write(events)
        if output.total_num_scheduled_tokens:
            gap_s = start - self._last_end if wanted <= self._last_end else math.nan
            core_s = self._core_s(start, end) if self._overlaps else 0.0
            self._steps.write((self._number, self._steps.count, start, *shape, end - start, gap_s, core_s, *state))
            self._last_end, self._executor_s = end, 0.0
        result = self._update(output, *args, **keys)
        if self._scheduler.finished_req_ids:
            self._finish(self._scheduler.finished_req_ids, end)
        self._idle_since = self._now()
        return result

    def _core_s(self, start: float, end: float) -> float:
        """If the result was ready before the core came for it: the part of the step that the core's own work took."""
        waited_s = end - self._idle_since
        own_s = max(0.0, end - start - self._executor_s)
        return own_s if waited_s < max(_READY_S, _READY_SHARE * own_s) else 0.0

    def _finish(self, ids: set[str], time: float) -> None:
        events: list[float] = []
        for id in self._known.keys() & ids:
            self._prefilling.pop(id, None)
            self._preempted.discard(id)
            events += (*self._known.pop(id), _FINISHED, time, 0.0)
        self._events.write(events)


def _record(core: Any) -> None:
    """A core on another machine finds no rings, and a user's scheduler may lack what vLLM's own have."""
    first, _, folder = os.environ.get(STEP_LOG_ENV, "").partition(":")
    if folder and all(hasattr(core.scheduler, name) for name in ("requests", "finished_req_ids")):
        number = int(first) + getattr(core, "engine_index", 0)
        with contextlib.suppress(FileNotFoundError):
            steps, events = rings_of(Path(folder), number)
            StepRecorder(core, number, steps, events)


def record_every_core() -> None:
    """vLLM loads its plugins inside a core's constructor, so the hook is the moment at which it sets its scheduler."""
    from vllm.v1.engine.core import EngineCore

    def get(core: Any) -> Any:
        return core.llm_bench_scheduler

    def set(core: Any, scheduler: Any) -> None:
        core.llm_bench_scheduler = scheduler
        _record(core)

    EngineCore.scheduler = property(get, set)
