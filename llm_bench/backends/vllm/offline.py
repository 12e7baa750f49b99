"""vLLM offline: the caller steps `LLMEngine`."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import InvalidStateError
from typing import Any

from llm_bench.backends.base import EngineError, JobError, fail, sleep_until
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.inprocess import InProcessEngine, InProcessMode
from llm_bench.backends.vllm.requests import Deltas, deltas_for
from llm_bench.backends.vllm.spec import WorkerCall
from llm_bench.errors import describe
from llm_bench.records import Cause, Command, Reply, Request, now


def _is_dead_core(error: Exception) -> bool:
    from vllm.v1.engine.exceptions import EngineDeadError

    return isinstance(error, EngineDeadError)


def _fail_waiters_when_dead(client: Any) -> None:
    """vLLM notes that its core was killed, but leaves `step` and any command waiting for an answer."""
    from vllm.v1.engine.exceptions import EngineDeadError

    while not client.resources.engine_dead:
        time.sleep(0.5)
    client.outputs_queue.put(EngineDeadError())
    for answer in list(client.utility_results.values()):
        with contextlib.suppress(InvalidStateError):
            answer.set_exception(EngineDeadError())


class OfflineMode(InProcessMode):
    blocking = True

    def __init__(self, options: Vllm) -> None:
        super().__init__(options)
        self._running: dict[str, Deltas] = {}
        self._replies: list[Reply] = []

    def start_engine(self) -> None:
        self.engine = InProcessEngine(self.spec, self.needs, "offline", self.engine_variables())
        self.is_running = True
        if self.spec.options.core == "process":
            threading.Thread(target=_fail_waiters_when_dead, args=(self.engine.llm.engine_core,), daemon=True).start()

    def call_workers(self, call: WorkerCall) -> list[Any]:
        return list(self.engine.call_workers(call))

    def submit(self, id: int, job: Request | Command) -> None:
        engine = self.engine
        try:
            if isinstance(job, Request):
                deltas = deltas_for(id, job)
                reply = deltas.reply
                prompt, params = engine.inputs.prompt(job, reply), engine.inputs.params(job)
                engine.llm.add_request(str(id), prompt, params, lora_request=engine.lora(job))
                self._running[str(id)] = deltas
            else:
                reply = Reply(id, sent=now())
                reply.result = engine.interpret(job, engine.invoke(job))
                for reset in engine.image_cache_resets(job):
                    reset()
                self._replies.append(reply.finish())
        except JobError as error:
            self._replies.append(fail(reply, error))
        except Exception as error:
            if _is_dead_core(error):
                raise EngineError("the engine core died") from error
            self._replies.append(reply.finish("error", describe(error), Cause.OTHER))

    def poll(self, until: float) -> list[Reply]:
        if self._replies:
            replies, self._replies = self._replies, []
            return replies
        if not self._running:
            sleep_until(until)  # a step with nothing to do would block for ever
            return []
        while not (replies := self._step()) and now() < until:
            pass
        return replies

    def _step(self) -> list[Reply]:
        try:
            outputs = self.engine.llm.step()
        except Exception as error:
            detail = "" if _is_dead_core(error) else f": {describe(error)}"
            raise EngineError(f"the engine core died{detail}") from error
        stamp = now()
        replies, running = [], self._running
        for output in outputs:
            deltas = running[output.request_id]
            deltas.add(output, stamp)
            if output.finished:
                del running[output.request_id]
                try:
                    deltas.conclude(output)
                    replies.append(deltas.reply.finish())
                except JobError as error:
                    replies.append(fail(deltas.reply, error))
                deltas.reply.done = stamp  # what follows the step is the harness's time
        return replies

    def cancel(self, id: int) -> None:
        if deltas := self._running.pop(str(id), None):
            self.engine.llm.abort_request([str(id)])
            self._replies.append(deltas.reply.finish("cancelled"))

    def stop(self) -> None:
        if not self.is_running:
            return
        self.is_running = False
        try:
            self.engine.llm.engine_core.shutdown(timeout=self.grace_s)
        except RuntimeError:
            # An inline core ends by emptying the accelerator's cache, and the simulated device has none.
            if not self.simulated:
                raise
