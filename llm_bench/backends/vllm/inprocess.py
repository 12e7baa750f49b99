"""What the offline and online modes share: arguments, requests, outputs, commands and gauges."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable
from typing import Any

from llm_bench import records
from llm_bench.backends.vllm.compat import preempted
from llm_bench.backends.vllm.spec import IMPORTED_ENV, VllmBackend, worker_call
from llm_bench.config.options import refuse_unknown
from llm_bench.errors import RunError
from llm_bench.records import Command, Reading, Reply, Request, now

_GAUGES = ("kv_cache_usage", "requests_running", "requests_waiting")


class Gauges:
    """A vLLM stat logger. It keeps each new peak and ten readings a second, so no peak falls between samples."""

    def __init__(self) -> None:
        self._preemptions = 0
        self._reset()

    def _reset(self) -> None:
        self._rows: list[tuple[float, float, int, int]] = []
        self._peak = (-1.0, -1, -1)
        self._next = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        self._preemptions += preempted(scheduler_stats, iteration_stats)
        if (stats := scheduler_stats) is not None:
            usage, running, waiting = stats.kv_cache_usage, stats.num_running_reqs, stats.num_waiting_reqs
            time, peak = now(), self._peak
            if time >= self._next or usage > peak[0] or running > peak[1] or waiting > peak[2]:
                self._rows.append((time, usage, running, waiting))
                self._peak = max(usage, peak[0]), max(running, peak[1]), max(waiting, peak[2])
                self._next = time + 0.1

    def drain(self) -> list[Reading]:
        rows = self._rows
        self._reset()
        gauges = [Reading(row[0], name, row[i], "engine") for row in rows for i, name in enumerate(_GAUGES, 1)]
        return [*gauges, Reading(now(), "preemptions", self._preemptions, "engine")]

    def log(self) -> None: ...

    def log_engine_initialized(self) -> None: ...

    def record_sleep_state(self, *_: Any, **__: Any) -> None: ...


def record(reply: Reply, output: Any, time: float, samples: int) -> None:
    """Add one of the engine's deltas to a reply. A delta may hold several steps' tokens."""
    for sample in output.outputs:
        if tokens := sample.token_ids:
            reply.times.append(time)
            reply.counts.append(len(tokens))
            if samples > 1:
                reply.choices.append(sample.index)
            if reply.token_ids is not None and sample.index == 0:
                reply.token_ids += tokens


def conclude(reply: Reply, output: Any) -> None:
    reply.cached_tokens = output.num_cached_tokens
    reply.finish_reason = output.outputs[-1].finish_reason if output.outputs else None
    if reply.finish_reason in ("abort", "error"):
        raise RunError(f"the engine ended the request with finish reason {reply.finish_reason}")


class InProcessBackend(VllmBackend):
    engine: Any = None
    _gauges: Gauges | None = None

    def construct(self, args_class: str, build: Callable[..., Any], **extra: Any) -> None:
        """Import vLLM and build the engine. `build` takes the `vllm` module and gives the engine's class."""
        os.environ.update(self.environment())
        import vllm
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import RequestOutputKind, SamplingParams
        from vllm.usage.usage_lib import UsageContext

        engine_class, kind, args = build(vllm), getattr(vllm, args_class), self.engine_args()
        os.environ[IMPORTED_ENV] = repr(now())
        refuse_unknown(args, (field.name for field in dataclasses.fields(kind)), "backend.engine_args.")
        self._params, self._delta, self._lora_request = SamplingParams, RequestOutputKind.DELTA, LoRARequest
        self._adapters: dict[str, Any] = {}
        self._adapter_ids = itertools.count(1)
        if not args.get("disable_log_stats"):
            self._gauges = Gauges()
            extra["stat_loggers"] = [lambda *_, **__: self._gauges]
        # vLLM's default scheduler limits depend on the entry point. Naming the server's gives all modes the same.
        self.engine = engine_class.from_engine_args(kind(**args), usage_context=UsageContext.OPENAI_API_SERVER, **extra)

    def readings(self) -> list[Reading]:
        return self._gauges.drain() if self._gauges else []

    def open_reply(self, id: int, request: Request) -> Reply:
        return Reply(id, now(), prompt_tokens=len(request.prompt), token_ids=[] if request.keep_output else None)

    def arguments(self, id: int, request: Request) -> dict[str, Any]:
        """A request in the words that `add_request` and `generate` share."""
        if request.adapter and request.adapter not in self._adapters:
            raise RunError(f"the adapter {request.adapter} is not loaded")
        sampling = request.sampling
        params = self._params(
            max_tokens=request.output_len,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            n=sampling.n,
            logprobs=sampling.logprobs,
            prompt_logprobs=sampling.prompt_logprobs,
            ignore_eos=sampling.ignore_eos,
            output_kind=self._delta,
        )
        return {
            "request_id": str(id),
            "prompt": {"type": "token", "prompt_token_ids": request.prompt},
            "params": params,
            "lora_request": self._adapters.get(request.adapter or ""),
        }

    def invoke(self, command: Command) -> Any:
        """Call the engine. Both engines have these methods; the online one returns something to await."""
        engine = self.engine
        if type(command) not in self.commands:
            raise RunError(self.why_not(type(command)))
        if call := worker_call(command):
            return engine.collective_rpc(call[0], args=tuple(call[1]))
        match command:
            case records.ResetCache(running):
                return engine.reset_prefix_cache(reset_running_requests=running)
            case records.LoadAdapter(name, path):
                # Loading an id that is known does nothing, so each load takes a new one.
                self._adapters[name] = self._lora_request(name, next(self._adapter_ids), path)
                return engine.add_lora(self._adapters[name])
            case records.UnloadAdapter(name):
                return engine.remove_lora(self._adapters.pop(name).lora_int_id)
            case records.ListAdapters():
                return engine.list_loras()
            case records.Sleep(level):
                return engine.sleep(level=level)
            case records.Wake(part):
                return engine.wake_up(tags=part and [part])
            case records.Profile(start):
                return engine.start_profile() if start else engine.stop_profile()

    def interpret(self, command: Command, result: Any) -> Any:
        # After waking one part, False only says that another still sleeps.
        if result is False and not isinstance(command, records.Wake):
            raise RunError(f"the engine refused the {command.kind} command")
        if isinstance(command, records.ListAdapters):
            return sorted(name for name, adapter in self._adapters.items() if adapter.lora_int_id in result)
        return result
