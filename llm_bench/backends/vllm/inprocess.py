"""An engine whose front end is in this process. The offline and online modes each hold one."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import Any, Literal

from llm_bench import plugin, records
from llm_bench.backends.base import JobError, Needs
from llm_bench.backends.vllm import arguments
from llm_bench.backends.vllm.backend import VllmBackend
from llm_bench.backends.vllm.gauges import GaugeLogger
from llm_bench.backends.vllm.importing import import_quickly_if_asked
from llm_bench.backends.vllm.renderer import CHAT_ARGS, Renderer
from llm_bench.backends.vllm.requests import Inputs
from llm_bench.backends.vllm.spec import IMPORTED_ENV, EngineSpec, WorkerCall, worker_call
from llm_bench.backends.vllm.worker.middleware import call_all_ranks
from llm_bench.host.download import export
from llm_bench.records import Cause, Command, Reading, Request, now
from llm_bench.records.phases import announce_phase


class InProcessEngine:
    """Imports vLLM, builds `llm`, and puts commands into its terms.

    `LLMEngine` and `AsyncLLMEngine` have the same methods for commands. Those of the second return something to await.
    """

    def __init__(self, spec: EngineSpec, needs: Needs, mode: Literal["offline", "online"], env: dict[str, str]) -> None:
        export(env)
        import_quickly_if_asked("vllm.v1.engine.llm_engine" if mode == "offline" else "vllm.v1.engine.async_llm")
        import vllm
        from vllm.lora.request import LoRARequest
        from vllm.usage.usage_lib import UsageContext

        keywords: dict[str, Any] = {}
        if mode == "offline":
            engine_class, args_class = vllm.LLMEngine, vllm.EngineArgs
            keywords["enable_multiprocessing"] = spec.options.core == "process"
        else:
            engine_class, args_class = vllm.AsyncLLMEngine, vllm.AsyncEngineArgs
        plugin.record_steps()  # for an inline core, since vLLM loads its plugins only once in a process
        os.environ[IMPORTED_ENV] = repr(now())
        announce_phase("starting the engine's processes")
        args = spec.engine_args(needs)
        chat_args = {name: args.pop(name) for name in CHAT_ARGS if name in args}

        self._spec = spec
        self._lora_class = LoRARequest
        self._adapters: dict[str, Any] = {}
        self._adapter_ids = itertools.count(1)
        self._gauges = None if args.get("disable_log_stats") else GaugeLogger(spec.data_parallel_size, spec.speculative)
        if self._gauges:
            keywords["stat_loggers"] = [lambda *_, **__: self._gauges]
        # vLLM's default scheduler limits depend on the entry point. Naming the server's gives all modes the same.
        self.llm = engine_class.from_engine_args(
            arguments.for_engine(args_class, args), usage_context=UsageContext.OPENAI_API_SERVER, **keywords
        )
        renderer = Renderer(self.llm.renderer, chat_args)
        self.inputs = Inputs(self.llm, renderer)
        if spec.model.has_tokenizer and renderer.tokenizer is not None:
            spec.model.tokenizer.move_in(renderer)

    def readings(self) -> list[Reading]:
        return self._gauges.drain() if self._gauges else []

    def lora(self, request: Request) -> Any:
        if not request.adapter:
            return None
        if request.adapter not in self._adapters:
            raise JobError(f"the adapter {request.adapter} is not loaded")
        return self._adapters[request.adapter]

    def call_workers(self, call: WorkerCall) -> Any:
        if self._spec.data_parallel_size > 1:
            return call_all_ranks(self.llm, call.method, call.args)
        return self.llm.collective_rpc(call.method, args=call.args)

    def invoke(self, command: Command) -> Any:
        """Call the engine. Pass what it answers to `interpret`."""
        if type(command) not in self._spec.commands:
            raise JobError(self._spec.why_not(type(command)))
        if call := worker_call(command):
            return self.call_workers(call)
        match command:
            case records.ResetCache(running):
                return self.llm.reset_prefix_cache(reset_running_requests=running)
            case records.LoadAdapter(name, path):
                # Loading an id that is known does nothing, so each load takes a new one.
                self._adapters[name] = self._lora_class(name, next(self._adapter_ids), path)
                return self.llm.add_lora(self._adapters[name])
            case records.UnloadAdapter(name):
                return self.llm.remove_lora(self._adapters.pop(name).lora_int_id)
            case records.ListAdapters():
                return self.llm.list_loras()
            case records.Sleep(level):
                return self.llm.sleep(level=level)
            case records.Wake(part):
                return self.llm.wake_up(tags=[part] if part else None)
            case records.Profile(start):
                return self.llm.start_profile() if start else self.llm.stop_profile()

    def image_cache_resets(self, command: Command) -> list[Callable[[], Any]]:
        """What to call besides. An image that vLLM has seen is neither processed nor encoded again."""
        is_due = isinstance(command, records.ResetCache) and self._spec.traffic.has_images
        return [self.llm.reset_mm_cache, self.llm.reset_encoder_cache] if is_due else []

    def interpret(self, command: Command, answer: Any) -> Any:
        """The command's result, from the engine's answer."""
        # After waking one part, False only says that another still sleeps.
        if answer is False and not isinstance(command, records.Wake):
            cause = Cause.BUSY if isinstance(command, records.ResetCache) else Cause.OTHER
            raise JobError(f"the engine refused the {command.kind} command", cause)
        if isinstance(command, records.ListAdapters):
            return sorted(name for name, adapter in self._adapters.items() if adapter.lora_int_id in answer)
        return answer


class InProcessMode(VllmBackend):
    engine: InProcessEngine
    is_running = False

    def readings(self) -> list[Reading]:
        return self.engine.readings()

    gathered_readings = readings
