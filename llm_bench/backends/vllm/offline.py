"""vLLM offline: the caller steps `LLMEngine`."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import InvalidStateError
from typing import Any

from llm_bench.backends.base import EngineError, sleep_until
from llm_bench.backends.vllm.inprocess import InProcessBackend, conclude, record
from llm_bench.backends.vllm.options import Options
from llm_bench.errors import RunError, describe
from llm_bench.records import Command, Reply, Request, now


class OfflineBackend(InProcessBackend):
    blocking = True

    def __init__(self, options: Options) -> None:
        self.configure(options)
        self._live: dict[str, tuple[Reply, int]] = {}
        self._replies: list[Reply] = []

    def launch(self) -> None:
        self.construct("EngineArgs", lambda vllm: vllm.LLMEngine, enable_multiprocessing=self.options.core == "process")
        if self.options.core == "process":
            threading.Thread(target=self._watch, args=(self.engine.engine_core,), daemon=True).start()

    def _watch(self, client: Any) -> None:
        """vLLM notes that its core was killed, but leaves `step` and any command waiting for an answer."""
        from vllm.v1.engine.exceptions import EngineDeadError

        while not client.resources.engine_dead:
            time.sleep(0.5)
        client.outputs_queue.put(EngineDeadError())
        for answer in list(client.utility_results.values()):
            with contextlib.suppress(InvalidStateError):
                answer.set_exception(EngineDeadError())

    def call_workers(self, method: str) -> list[Any]:
        return list(self.engine.collective_rpc(method))

    def submit(self, id: int, job: Request | Command) -> None:
        reply = self.open_reply(id, job) if isinstance(job, Request) else Reply(id, now())
        try:
            if isinstance(job, Request):
                self.engine.add_request(**self.arguments(id, job))
                self._live[str(id)] = reply, job.sampling.n
            else:
                reply.result = self.interpret(job, self.invoke(job))
                self._replies.append(reply.finish())
        except Exception as error:
            from vllm.v1.engine.exceptions import EngineDeadError

            if isinstance(error, EngineDeadError):
                raise EngineError("the engine core died") from error
            self._replies.append(reply.finish("error", describe(error)))

    def poll(self, until: float) -> list[Reply]:
        if self._replies:
            replies, self._replies = self._replies, []
            return replies
        live = self._live
        if not live:
            sleep_until(until)  # a step with nothing to do would block for ever
            return []
        try:
            outputs = self.engine.step()
        except Exception as error:
            cause = "" if type(error).__name__ == "EngineDeadError" else f": {describe(error)}"
            raise EngineError(f"the engine core died{cause}") from error
        stamp, replies = now(), []
        for output in outputs:
            reply, samples = live[output.request_id]
            record(reply, output, stamp, samples)
            if output.finished:
                del live[output.request_id]
                try:
                    conclude(reply, output)
                    replies.append(reply.finish())
                except RunError as error:
                    replies.append(reply.finish("error", str(error)))
        return replies

    def cancel(self, id: int) -> None:
        if entry := self._live.pop(str(id), None):
            self.engine.abort_request([str(id)])
            self._replies.append(entry[0].finish("cancelled"))

    def stop(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            # An inline core ends by emptying the accelerator's cache, and the simulated device has none.
            with contextlib.suppress(*[RuntimeError] * self.simulated):
                engine.engine_core.shutdown()
