"""What the three modes of vLLM share. Each adds how the engine is built, and how jobs and calls reach it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from llm_bench.backends.base import SAMPLING_OPTIONS, Backend, EngineError, Traffic
from llm_bench.backends.vllm import Vllm, footprint, hooks
from llm_bench.backends.vllm.compat import is_newer, refused_with_drafts, untested
from llm_bench.backends.vllm.idle_keys import overruled
from llm_bench.backends.vllm.importing import QUICK_IMPORT_ENV
from llm_bench.backends.vllm.spec import SIMULATED_CACHE_TOKENS, EngineSpec, WorkerCall
from llm_bench.backends.vllm.step_log import StepLog
from llm_bench.backends.vllm.workers import Worker, cache_room, totals
from llm_bench.host import machine
from llm_bench.host.download import HF_WEIGHTS
from llm_bench.host.model import Model
from llm_bench.records import Command, Footprint, now, unused_key
from llm_bench.records.findings import FORECAST
from llm_bench.records.params import ALL_FIELDS, CHAT_ROUTE_FIELDS, CONSTRAINT_FIELDS, TOOL_CHOICE_FIELDS
from llm_bench.records.phases import announce_phase
from llm_bench.records.steps import StepBatch

_CACHE_SIZES = {"num_gpu_blocks_override", "kv_cache_memory_bytes"}
_NO_MODEL = "the simulated device has no model"


class VllmBackend(Backend):
    takes_cache_salt = True
    compiles = True

    def __init__(self, options: Vllm) -> None:
        self.options = options
        self.spec = EngineSpec(options)
        self.prompt_form = "messages" if options.endpoint == "chat" else "ids"
        self.simulated = self.spec.simulated
        self.forecast = self.spec.calibrated.forecast if self.spec.calibrated else None
        self.speculative = self.spec.speculative
        self.features = frozenset(() if self.simulated else ("embeddings", "images"))
        # The simulated device has no model to give log-probabilities.
        self.sampling_supported = frozenset({"n"}) if self.simulated else SAMPLING_OPTIONS
        self._workers: list[Worker] = []
        self._missing_hooks: dict[str, list[str]] | None = None
        self._began = 0.0
        self._step_log: StepLog | None = None

    @abstractmethod
    def start_engine(self) -> None: ...

    @abstractmethod
    def call_workers(self, call: WorkerCall) -> list[Any]:
        """The result of each worker, replica by replica."""

    @property
    def commands(self) -> frozenset[type[Command]]:  # type: ignore[override]
        return self.spec.commands

    def _params_of_mode(self) -> frozenset[str]:
        return ALL_FIELDS - CHAT_ROUTE_FIELDS

    @property
    def params_supported(self) -> frozenset[str]:  # type: ignore[override]
        params = self._params_of_mode()
        if self.speculative:
            params -= refused_with_drafts(machine.vllm_version())
        return params - CONSTRAINT_FIELDS - TOOL_CHOICE_FIELDS if self.simulated else params

    def why_not(self, missing: type[Command] | str) -> str:
        if not isinstance(missing, str):
            return self.spec.why_not(missing)
        if missing not in CHAT_ROUTE_FIELDS:
            return _NO_MODEL if self.simulated else "this vLLM refuses it with speculative decoding"
        if missing == "reasoning_effort":
            return "only vLLM's chat route takes it. Set backend.serving_mode=server and backend.endpoint=chat."
        return "vLLM ignores it. Use tools and tool_choice."

    def plan_for(self, traffic: Traffic) -> None:
        if self.spec.calibrated:
            self.spec.calibrated.check_sampling(traffic)
        self.spec.traffic = traffic
        self.prompt_form = "messages" if traffic.is_chat or self.options.endpoint == "chat" else "ids"

    def open_model(self) -> Model:
        options, version = self.options, machine.vllm_version()
        if self.spec.options.threads and self.spec.device != "cpu":
            self.report(unused_key("backend.threads", f"the device is {self.spec.device}, and not cpu"))
        if options.routing != "round_robin" and options.replicas == 1:
            self.report(unused_key("backend.routing", "there is only one replica"))
        if self.forecast and self.forecast.is_of_table and not options.engine_args.keys() & _CACHE_SIZES:
            detail = f"a table does not give the KV cache's size, so {SIMULATED_CACHE_TOKENS:,} tokens are assumed"
            self.report(FORECAST(f"{detail}. Set backend.engine_args.num_gpu_blocks_override.", "warning"))
        self.spec.check_mode()
        self.spec.check_hardware()
        model = self.spec.model
        if version and (finding := untested(version)):
            self._require_hooks(version)
            self.report(finding)
        return model

    def _require_hooks(self, version: str) -> None:
        """Only those that this launch uses, so that a change to LoRA does not stop the gate of a batch."""
        spec, needs, mode = self.spec, self.needs, self.spec.options.serving_mode
        uses = {
            "always": True,
            "newer": is_newer(version),
            mode: True,
            "in_process": mode != "server",
            "simulated": spec.simulated,
            "virtual": self.virtual,
            "steps": self.virtual or bool(self.forecast),
            "speculative": spec.speculative,
            "data_parallel": spec.data_parallel_size > 1,
            "images": spec.traffic.has_images,
            "adapters": needs.adapters,
            "sleep": needs.sleep,
            "profile": needs.profile_dir,
            "reloads_weights": needs.reloads_weights and not spec.simulated,
        }
        if self._missing_hooks is None:
            announce_phase(f"checking vLLM {version}")
            self._missing_hooks = hooks.survey(spec.environment())
        hooks.require(self._missing_hooks, (use for use, is_used in uses.items() if is_used), version)

    def estimate_footprint(self) -> Footprint:
        return footprint.estimate(self.spec)

    def estimate_cache_tokens(self) -> int | None:
        return footprint.cache_tokens(self.spec, self.needs)

    def other_weight_files(self) -> Sequence[Path]:
        drafts = self.spec.files.drafts
        return [file for draft in drafts for form in HF_WEIGHTS for file in draft.folder.glob(form)]

    def start(self) -> Mapping[str, object]:
        self.open_model()
        self.spec.check_needs(self.needs)
        if self.spec.model.has_tokenizer:
            self.spec.model.tokenizer.move_in()
        self._began = now()
        announce_phase("importing vLLM")
        if not (self.virtual or (self._missing_hooks and self._missing_hooks["steps"])):
            self._step_log = StepLog(self.options.replicas, self.spec.data_parallel_size)
        try:
            self.start_engine()
        finally:
            if self._step_log:
                self._step_log.unlink()
        self._workers = msgspec.convert(self.call_workers(WorkerCall("llm_bench_describe")), list[Worker])
        if len(self._workers) < (expected := self.options.replicas * self.spec.workers_per_replica):
            raise EngineError(
                f"only {len(self._workers)} of the engine's {expected} workers answer, so no total would be whole. "
                "Data parallelism needs vLLM's Python front end and its internal load balancer."
            )
        self._report_overruled(self._workers[0].settings)
        return {
            **self._workers[0].settings,
            **totals(self._workers, self.options.replicas),
            "device": self.spec.device,
            "replicas": self.options.replicas,
            "core": self.options.core,
            "thread_binding": self.spec.environment().get("VLLM_CPU_OMP_THREADS_BIND"),
        }

    def engine_variables(self, replica: int = 0) -> dict[str, str]:
        is_untimed = self.needs.interleaved or self.forecast or self.virtual
        variables = self.spec.environment() | {QUICK_IMPORT_ENV: "1" if is_untimed else ""}
        return self._step_log.variables(variables, replica) if self._step_log else variables

    @property
    def grace_s(self) -> float:
        """How long a core gets to end by itself, which takes it seconds. Only one with workers has anything to tidy."""
        return 0.5 if self.spec.workers_per_replica == 1 and not self.spec.distributed else 5.0

    def steps(self) -> StepBatch | None:
        return self._step_log.read() if self._step_log else None

    def _report_overruled(self, settings: Mapping[str, Any]) -> None:
        for name in overruled(self.spec.options.engine_args, settings):
            why = f"vLLM turns it {'on' if settings[name] else 'off'} for this device and model"
            self.report(unused_key(f"backend.engine_args.{name}", why))

    def cache_room(self, length: int) -> int | None:
        return cache_room(self._workers, length)

    def worker_pids(self) -> Sequence[int]:
        return [worker.pid for worker in self._workers if worker.is_on_this_machine]

    def gpus(self) -> Sequence[str]:
        return sorted({worker.gpu for worker in self._workers if worker.gpu})

    def start_phases(self) -> Mapping[str, float]:
        worker = self._workers[0]
        if self.spec.distributed:  # another machine has another clock, so only the worker's own spans can be used
            return worker.phases
        return {"import": worker.imported - self._began, "spawn": worker.made - worker.imported} | worker.phases
