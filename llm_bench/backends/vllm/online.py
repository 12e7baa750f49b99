"""vLLM online: `AsyncLLMEngine.generate`, one consumer for each request."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from llm_bench.backends.base import EngineError
from llm_bench.backends.loop import LoopBackend
from llm_bench.backends.vllm.inprocess import InProcessBackend, conclude, record
from llm_bench.backends.vllm.options import Options
from llm_bench.records import Command, Reply, Request, now


class OnlineBackend(LoopBackend, InProcessBackend):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.configure(options)

    def launch(self) -> None:
        async def inside_loop() -> None:  # the engine binds to the first loop that it meets
            self.construct("AsyncEngineArgs", lambda vllm: vllm.AsyncLLMEngine)

        self.wait(inside_loop())

    def call_workers(self, method: str) -> list[Any]:
        return list(self.wait(self.engine.collective_rpc(method)))

    def submit(self, id: int, job: Request | Command) -> None:
        if isinstance(job, Request):
            reply = self.open_reply(id, job)
            self.spawn(reply, self._generate(reply, job))
        else:
            self.spawn(Reply(id, now()), self._command(job))

    async def _generate(self, reply: Reply, request: Request) -> None:
        arguments, samples = self.arguments(reply.id, request), request.sampling.n
        arguments["sampling_params"] = arguments.pop("params")
        try:
            async for output in self.engine.generate(**arguments):
                record(reply, output, now(), samples)
        except Exception as error:
            raise self._classify(error.__cause__ or error) from error
        conclude(reply, output)

    async def _command(self, command: Command) -> Any:
        try:
            pending: Awaitable[Any] = self.invoke(command)
            return self.interpret(command, await pending)
        except Exception as error:
            raise self._classify(error) from None

    def _classify(self, error: BaseException) -> BaseException:
        return EngineError("the engine core died") if self.engine.errored else error

    def stop(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.shutdown()
        super().stop()
