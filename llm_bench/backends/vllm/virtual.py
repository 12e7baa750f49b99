"""The simulated device on a virtual clock: vLLM's own core decides every step, and nothing waits.

The core has a clock of its own, which runs ahead of the client's by the step in progress. What lies between the two
takes the times that the calibration measured for the mode.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from llm_bench.backends.base import JobError, fail
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.gauges import GaugeLogger
from llm_bench.backends.vllm.offline import OfflineMode
from llm_bench.backends.vllm.worker.steps import StepRecorder
from llm_bench.errors import describe
from llm_bench.forecast.step_model import StepModel
from llm_bench.records import Cause, Command, Footprint, Reading, Reply, Request, ResetCache
from llm_bench.records.clock import VirtualTime
from llm_bench.records.steps import EVENT_FIELDS, STEP_FIELDS, StepBatch

_RETRY_S = 0.001  # as a core waits when it can schedule none of its requests


class _Rows:
    """Takes the place of a ring, since the core is in this process and may run far ahead of the reader."""

    def __init__(self, width: int) -> None:
        self._width, self._unread = width, deque[Sequence[float]]()
        self.count, self.last = 0, (0.0,) * width

    def write(self, values: Sequence[float]) -> None:
        self._unread.append(values)
        self.count, self.last = self.count + len(values) // self._width, tuple(values)

    def read(self) -> Any:
        values = [value for _ in range(len(self._unread)) for value in self._unread.popleft()]
        return np.array(values, float).reshape(-1, self._width)


class _Sample(NamedTuple):
    reply: Reply
    number: int  # -1 if its request has only one
    siblings: list[str]  # the ids of its request's samples that are still running


class _Timed(NamedTuple):
    time: float
    content: Any


class VirtualMode(OfflineMode):
    virtual = True

    def __init__(self, options: Vllm) -> None:
        super().__init__(options)
        self.blocking = options.serving_mode == "offline"
        self._time, self._core_time = VirtualTime(), VirtualTime()
        self.clock = self._time.clock
        self._samples: dict[str, _Sample] = {}
        self._first_samples: dict[int, _Sample] = {}  # by the id of the request
        self._inbox: deque[_Timed] = deque()  # requests on their way to the core
        self._outbox: deque[_Timed] = deque()  # the outputs of steps on their way back
        self._front_end_free = 0.0
        self._gap_s = 0.0  # before the next step
        self._rows = _Rows(len(STEP_FIELDS)), _Rows(len(EVENT_FIELDS))
        self._gauges = GaugeLogger(now=self._core_time.now)

    @property
    def commands(self) -> frozenset[type[Command]]:  # type: ignore[override]
        return frozenset({ResetCache})

    def why_not(self, missing: type[Command] | str) -> str:
        return super().why_not(missing) if isinstance(missing, str) else f"a virtual clock cannot time {missing.kind}"

    def estimate_footprint(self) -> Footprint:
        return Footprint(obstacle="a virtual clock has no noise to share")

    def start_engine(self) -> None:
        super().start_engine()
        self._core = self.engine.llm.engine_core.engine_core
        self._tasks = self.engine.llm.get_supported_tasks()
        StepRecorder(self._core, 0, *self._rows, now=self._core_time.now)
        self._use(self.spec.step_model)

    def _use(self, model: StepModel) -> None:
        self._cost = model.mode
        self.engine.llm.collective_rpc("use", args=(model, self._core_time.clock))

    def err_on_one_side(self, is_slower: bool) -> None:
        assert self.forecast
        factors = ((1 + error) ** (1 if is_slower else -1) for error in self.forecast.errors)
        self._use(self.spec.step_model.scaled(*factors))

    def submit(self, id: int, job: Request | Command) -> None:
        reply = Reply(id, sent=self._time.now())
        try:
            if isinstance(job, Request):
                self._send(reply, job)
                return
            while not self._samples and self._has_work:  # the last steps of what has ended still hold its blocks
                self._step_core()
            self._time.advance_to(self._core_time.now())
            self.engine.interpret(job, self.engine.invoke(job))
        except JobError as error:
            fail(reply, error)
        except ValueError as error:
            reply.finish("error", describe(error), Cause.OTHER)
        self._end(reply)

    def _send(self, reply: Reply, job: Request) -> None:
        inputs, samples = self.engine.inputs, job.sampling.n
        prompt, params = inputs.prompt(job, reply), inputs.params(job)
        request = self.engine.llm.input_processor.process_inputs(
            str(reply.id), prompt, params, supported_tasks=self._tasks, arrival_time=reply.sent
        )
        request.external_req_id, request.sampling_params.n = request.request_id, 1
        inbound, tokens = self._cost.inbound, reply.prompt_tokens or 0
        began = max(self._front_end_free, self._time.now())
        reached = began + max(0.0, inbound.of(1, tokens))
        self._front_end_free = min(reached, began + inbound.of(1, tokens) - inbound.base_s)
        if self.blocking:
            self._time.advance_to(self._front_end_free)
        reply.token_ids = [] if job.keep_output else None
        ids = [f"{index}_{reply.id}" for index in range(samples)]
        for index, id in enumerate(ids):
            own = copy.copy(request)
            own.request_id = id
            self._samples[id] = sample = _Sample(reply, index if samples > 1 else -1, ids)
            self._first_samples.setdefault(reply.id, sample)
            self._inbox.append(_Timed(reached, own))

    @property
    def _has_work(self) -> bool:
        return bool(self._core.batch_queue or self._core.scheduler.has_requests())

    def _next_step(self) -> float:
        """When the core next looks at its requests."""
        free = self._core_time.now()
        if not self._has_work:
            return max(free, self._inbox[0].time) if self._inbox else math.inf
        if self.options.core == "inline" and self._outbox:  # its caller must first take the outputs, and call again
            return max(free, self._outbox[-1].time)
        return free

    def poll(self, until: float) -> list[Reply]:
        while not self._replies:
            step, arrival = self._next_step(), self._outbox[0].time if self._outbox else math.inf
            # A blocking call returns only with a step's outputs, and meanwhile nothing can be sent.
            is_blocked = self.blocking and self._samples and min(step, arrival) < math.inf
            if min(step, arrival) > until and not is_blocked:
                self._time.advance_to(until)
                break
            if step < arrival or (step == arrival and self.options.core == "process"):
                self._step_core()
                continue
            self._time.advance_to(arrival)
            self._deliver(self._outbox.popleft().content)
            if self._time.now() >= until:
                break
        replies, self._replies = self._replies, []
        return replies

    def _step_core(self) -> None:
        core, time, (steps, _) = self._core, self._core_time, self._rows
        is_inline, ended = self.options.core == "inline", time.now()
        latest = max(ended, self._time.now()) if is_inline else self._next_step()
        while self._inbox and (is_inline or self._inbox[0].time <= latest):
            reached, request = self._inbox.popleft()
            latest = max(latest, reached)
            if request.request_id in self._samples:
                received, wave = core.preprocess_add_request(request)
                received.llm_bench_reached = reached
                core.add_request(received, wave)
        time.advance_to(max(latest, ended + self._gap_s))
        before = steps.count
        outputs, has_scheduled = core.step_fn()
        self._gap_s = 0.0
        if steps.count > before:
            step = dict(zip(STEP_FIELDS, steps.last, strict=True))
            requests = int(step["prefill_requests"] + step["decode_requests"])
            self._gap_s = self._cost.gap.of(requests, int(step["prefill_tokens"]))
            arrival = time.now() + max(0.0, self._cost.outbound.of(requests))
            tokens = outputs[0].outputs if outputs else ()
            self._outbox.append(_Timed(max(arrival, self._outbox[-1].time) if self._outbox else arrival, tokens))
            self._note_gauges(step)
        elif not (has_scheduled or core.batch_queue) and core.scheduler.has_unfinished_requests():
            time.sleep(_RETRY_S)
            self._outbox.append(_Timed(time.now(), ()))

    def _note_gauges(self, step: Mapping[str, float]) -> None:
        stats = SimpleNamespace(
            kv_cache_usage=step["kv_cache_usage"],
            num_running_reqs=step["running"],
            num_waiting_reqs=step["waiting"],
            num_preempted_reqs=step["preempted"],
        )
        self._gauges.record(stats, None)

    def _deliver(self, outputs: Sequence[Any]) -> None:
        time, samples = self._time.now(), self._samples
        for output in outputs:
            if (sample := samples.get(output.request_id)) is None:
                continue
            reply, index, siblings = sample
            if reply.cached_tokens is None and output.prefill_stats:
                reply.cached_tokens = output.prefill_stats.num_cached_tokens
            if tokens := output.new_token_ids:
                reply.times.append(time)
                reply.counts.append(len(tokens))
                if index >= 0:
                    reply.choices.append(index)
                if reply.token_ids is not None and index <= 0:
                    reply.token_ids += tokens
            if output.finish_reason is not None:
                del samples[output.request_id]
                siblings.remove(output.request_id)
                if not siblings:
                    self._conclude(reply, str(output.finish_reason))

    def _conclude(self, reply: Reply, finish_reason: str) -> None:
        del self._first_samples[reply.id]
        reply.finish_reason = finish_reason
        if reply.token_ids is not None:
            reply.text = self.engine.llm.renderer.tokenizer.decode(reply.token_ids)
        if finish_reason in ("abort", "error"):
            fail(reply, JobError(f"the engine ended the request with finish reason {finish_reason}"))
        self._end(reply)

    def _end(self, reply: Reply) -> None:
        reply.done = self._time.now()
        self._replies.append(reply)

    def cancel(self, id: int) -> None:
        if sample := self._first_samples.pop(id, None):
            self._core.abort_requests(sample.siblings)
            for each in sample.siblings:
                del self._samples[each]
            self._end(sample.reply.finish("cancelled"))

    def steps(self) -> StepBatch:
        return StepBatch(*(rows.read() for rows in self._rows))

    def readings(self) -> list[Reading]:
        return self._gauges.drain()

    def gathered_readings(self) -> list[Reading]:
        return self.readings()
