"""The vLLM backend: an engine's specification, joined to one of the modes that reach it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import msgspec

from llm_bench.backends.base import SAMPLING_OPTIONS, Backend, EngineError, Traffic
from llm_bench.backends.vllm import Vllm, footprint
from llm_bench.backends.vllm.compat import refused_with_drafts, version_warning
from llm_bench.backends.vllm.offline import OfflineMode
from llm_bench.backends.vllm.online import OnlineMode
from llm_bench.backends.vllm.server import ServerMode
from llm_bench.backends.vllm.spec import EngineSpec, WorkerCall
from llm_bench.backends.vllm.workers import Worker, totals
from llm_bench.host import machine
from llm_bench.host.model import Model
from llm_bench.records import Command, Finding, Footprint, Reading, Reply, Request, now, unused_key
from llm_bench.records.findings import VLLM_VERSION
from llm_bench.records.params import ALL_FIELDS, CHAT_ROUTE_FIELDS, CONSTRAINT_FIELDS, TOOL_CHOICE_FIELDS

# A mode builds the engine from the specification, carries jobs to it, and can call its workers.
Mode = OfflineMode | OnlineMode | ServerMode
_MODES: dict[str, type[Mode]] = {"offline": OfflineMode, "online": OnlineMode, "server": ServerMode}
_NO_MODEL = "the simulated device has no model"


class VllmBackend(Backend):
    def __init__(self, options: Vllm) -> None:
        self.options = options
        self.spec = EngineSpec(options)
        self.mode = _MODES[options.serving_mode](self.spec)
        self.blocking = self.mode.blocking
        self.client_apart = self.mode.client_apart
        self.takes_clients = self.mode.takes_clients
        self.takes_cache_salt = self.mode.takes_cache_salt = True
        self.prompt_form = "messages" if options.endpoint == "chat" else "ids"
        self.simulated = self.spec.simulated
        self.speculative = self.spec.speculative
        # The simulated device has no model to give log-probabilities.
        self.sampling_supported = self.mode.sampling_supported & ({"n"} if self.simulated else SAMPLING_OPTIONS)
        self._workers: list[Worker] = []
        self._began = 0.0

    @property
    def commands(self) -> frozenset[type[Command]]:  # type: ignore[override]
        return self.spec.commands

    def why_not(self, command: type[Command]) -> str:
        return self.spec.why_not(command)

    @property
    def params_supported(self) -> frozenset[str]:  # type: ignore[override]
        params = self.mode.params_supported if isinstance(self.mode, ServerMode) else ALL_FIELDS - CHAT_ROUTE_FIELDS
        if self.speculative:
            params -= refused_with_drafts(machine.vllm_version())
        return params - CONSTRAINT_FIELDS - TOOL_CHOICE_FIELDS if self.simulated else params

    def why_not_param(self, name: str) -> str:
        if name not in CHAT_ROUTE_FIELDS:
            return _NO_MODEL if self.simulated else "this vLLM refuses it with speculative decoding"
        if name == "reasoning_effort":
            return "only vLLM's chat route takes it. Set backend.serving_mode=server and backend.endpoint=chat."
        return "vLLM ignores it. Use tools and tool_choice."

    def why_no_embeddings(self) -> str:
        return _NO_MODEL if self.simulated else ""

    def why_no_images(self) -> str:
        return _NO_MODEL if self.simulated else ""

    def plan_for(self, traffic: Traffic) -> None:
        self.spec.traffic = traffic
        self.mode.plan_for(traffic)
        self.prompt_form = "messages" if traffic.is_chat or self.options.endpoint == "chat" else "ids"
        if traffic.is_chat and isinstance(self.mode, ServerMode):
            self.sampling_supported -= {"prompt_logprobs"}

    def caveats(self) -> Sequence[Finding]:
        options, version, found = self.options, machine.vllm_version(), []
        if version and (warning := version_warning(version)):
            found.append(VLLM_VERSION(warning))
        if options.threads and self.spec.device != "cpu":
            found.append(unused_key("backend.threads", f"the device is {self.spec.device}, and not cpu"))
        if options.routing != "round_robin" and options.replicas == 1:
            found.append(unused_key("backend.routing", "there is only one replica"))
        return found

    def open_model(self) -> Model:
        self.spec.check_mode()
        self.spec.check_hardware()
        return self.spec.model

    def estimate_footprint(self) -> Footprint:
        return footprint.estimate(self.spec)

    def estimate_cache_tokens(self) -> int | None:
        return footprint.cache_tokens(self.spec, self.needs)

    def start(self) -> Mapping[str, object]:
        self.open_model()
        self.spec.check_needs(self.needs)
        self._began = now()
        self.mode.needs = self.needs
        self.mode.start()
        self._workers = msgspec.convert(self.mode.call_workers(WorkerCall("llm_bench_describe")), list[Worker])
        if len(self._workers) < (expected := self.options.replicas * self.spec.workers_per_replica):
            raise EngineError(
                f"only {len(self._workers)} of the engine's {expected} workers answer, so no total would be whole. "
                "Data parallelism needs vLLM's Python front end and its internal load balancer."
            )
        return {
            **self._workers[0].settings,
            **totals(self._workers, self.options.replicas),
            "device": self.spec.device,
            "replicas": self.options.replicas,
            "core": self.options.core,
            "thread_binding": self.spec.environment().get("VLLM_CPU_OMP_THREADS_BIND"),
        }

    def worker_pids(self) -> Sequence[int]:
        return [worker.pid for worker in self._workers if worker.is_on_this_machine]

    def gpus(self) -> Sequence[str]:
        return sorted({worker.gpu for worker in self._workers if worker.gpu})

    def start_phases(self) -> Mapping[str, float]:
        worker = self._workers[0]
        if self.spec.distributed:  # another machine has another clock, so only the worker's own spans can be used
            return worker.phases
        return {"import": worker.imported - self._began, "spawn": worker.made - worker.imported} | worker.phases

    def prepare(self, request: Request) -> Request:
        return self.mode.prepare(request)

    def hand_over_to(self, take: Callable[[Reply], bool] | None) -> None:
        self.mode.hand_over_to(take)

    def expect(self, streams: int) -> None:
        self.mode.expect(streams)

    def submit(self, id: int, job: Request | Command) -> None:
        self.mode.submit(id, job)

    def poll(self, until: float) -> list[Reply]:
        return self.mode.poll(until)

    def cancel(self, id: int) -> None:
        self.mode.cancel(id)

    def readings(self) -> list[Reading]:
        return self.mode.readings()

    def gathered_readings(self) -> list[Reading]:
        return self.mode.gathered_readings()

    def clients_cpu_s(self) -> Sequence[float]:
        return self.mode.clients_cpu_s()

    def stop(self) -> None:
        self.mode.stop()
