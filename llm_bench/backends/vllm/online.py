"""vLLM online: `AsyncLLMEngine.generate`, with one consumer for each request."""

from __future__ import annotations

from typing import Any

from llm_bench.backends.base import EngineError, JobError
from llm_bench.backends.loop import LoopBackend
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.inprocess import InProcessEngine, InProcessMode
from llm_bench.backends.vllm.requests import Deltas, deltas_for, is_chat
from llm_bench.backends.vllm.spec import WorkerCall
from llm_bench.errors import RunError, describe
from llm_bench.records import Command, Reply, Request, now


class OnlineMode(InProcessMode, LoopBackend):
    def __init__(self, options: Vllm) -> None:
        LoopBackend.__init__(self)
        InProcessMode.__init__(self, options)

    def start_engine(self) -> None:
        async def build() -> InProcessEngine:  # inside the loop, since the engine binds to the first that it meets
            return InProcessEngine(self.spec, self.needs, "online", self.engine_variables())

        self.engine = self.wait(build())
        self.is_running = True

    def call_workers(self, call: WorkerCall) -> list[Any]:
        return list(self.wait(self.engine.call_workers(call)))

    def submit(self, id: int, job: Request | Command) -> None:
        if isinstance(job, Request):
            deltas = deltas_for(id, job)
            self.spawn(deltas.reply, self._serve(deltas, job))
        else:
            self.spawn(Reply(id, sent=now()), self._command(job))

    async def _serve(self, deltas: Deltas, request: Request) -> None:
        engine, inputs, reply = self.engine, self.engine.inputs, deltas.reply
        prompt = await inputs.chat_prompt(request, reply) if is_chat(request) else inputs.prompt(request, reply)
        serve = engine.llm.encode if request.embeds else engine.llm.generate
        outputs = serve(prompt, inputs.params(request), str(reply.id), lora_request=engine.lora(request))
        add = deltas.add
        try:
            async for output in outputs:
                add(output, now())
        except Exception as error:
            raise self._classify(error.__cause__ or error) from error
        deltas.conclude(output)

    async def _command(self, command: Command) -> Any:
        try:
            result = self.engine.interpret(command, await self.engine.invoke(command))
            for reset in self.engine.image_cache_resets(command):
                await reset()
            return result
        except Exception as error:
            raise self._classify(error) from None

    def _classify(self, error: BaseException) -> RunError:
        """Tell a dead engine from a failed job."""
        if self.engine.llm.errored:
            return EngineError("the engine core died")
        return error if isinstance(error, JobError) else JobError(describe(error))

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            self.engine.llm.shutdown(timeout=self.grace_s)
        super().stop()
