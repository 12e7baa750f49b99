"""vLLM in three modes.

`spec` says which engine to build. `offline`, `online` and `server` are the ways to reach it, and `backend` is what they
share. `worker/` runs inside vLLM's own processes. vLLM itself is imported only when an engine starts.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from llm_bench.backends.base import DEFAULT_MODEL
from llm_bench.backends.http.client import Endpoint, Routing
from llm_bench.backends.options import Ability, BackendOptions
from llm_bench.backends.vllm import idle_keys
from llm_bench.backends.vllm.arguments import serve_command
from llm_bench.backends.vllm.compat import untested
from llm_bench.config.limits import Processes
from llm_bench.config.options import Count, NonNegative, Text
from llm_bench.errors import UsageError
from llm_bench.host import machine
from llm_bench.records.words import counted

if TYPE_CHECKING:
    from llm_bench.backends.vllm.backend import VllmBackend


@dataclass
class Vllm(BackendOptions):
    model: Text = DEFAULT_MODEL
    no_weights: bool = False
    serving_mode: Literal["offline", "online", "server"] = "offline"
    device: Literal["auto", "cuda", "cpu", "simulated"] = "auto"
    engine_args: dict[str, Any] = field(default_factory=dict)
    threads: Count | None = None
    core: Literal["process", "inline"] = "process"
    replicas: Processes = 1
    routing: Routing = "round_robin"
    endpoint: Endpoint = "completions"
    step_ms: NonNegative = 0.0
    prefill_token_ms: NonNegative = 0.0
    sequence_ms: NonNegative = 0.0
    step_model: Text | None = None
    clock: Literal["real", "virtual"] = "real"

    def __post_init__(self) -> None:
        for key in self.engine_args:
            if "-" in key:
                raise UsageError(f"write backend.engine_args.{key} as {key.lstrip('-').replace('-', '_')}")
        if "model" in self.engine_args:
            raise UsageError("backend.engine_args.model is not allowed. Set backend.model.")
        if "load_format" in self.engine_args and (self.no_weights or self.engine_args["load_format"] == "dummy"):
            raise UsageError("for random weights set backend.no_weights=true, and no backend.engine_args.load_format")
        if taken := {"host", "port", "uds", "api_key"} & set(self.engine_args):
            raise UsageError(
                f"backend.engine_args.{min(taken)} is not allowed: the harness runs its servers on loopback"
            )
        if without_http := [key for key in ("headless", "grpc") if self.engine_args.get(key)]:
            raise UsageError(f"backend.engine_args.{without_http[0]} is not allowed: the harness needs an HTTP server")
        if self.replicas > 1 and self.serving_mode != "server":
            raise UsageError(f"backend.replicas={self.replicas} needs backend.serving_mode=server")
        self._check_simulation()
        if self.engine_args.get("enforce_eager") is None:  # the choice is left to vLLM, which refuses a null
            self.engine_args.pop("enforce_eager", None)
        # A key that a mode cannot use is reset, so that a sweep over both runs that mode once.
        if self.serving_mode != "offline":
            self.core = "process"
        if self.serving_mode != "server":
            self.routing = "round_robin"

    def _check_simulation(self) -> None:
        has_constants = self.step_ms or self.prefill_token_ms or self.sequence_ms
        if self.step_model:
            if self.device not in ("auto", "simulated"):
                raise UsageError("backend.step_model needs backend.device=simulated or auto")
            if not Path(self.step_model).expanduser().exists():
                raise UsageError(f"backend.step_model={self.step_model} is neither an experiment's folder nor a file")
            self.device = "simulated"
        if self.device != "simulated" and has_constants:
            raise UsageError("backend.step_ms, .prefill_token_ms and .sequence_ms need backend.device=simulated")
        if self.clock == "virtual" and not (self.step_model or self.step_ms or self.sequence_ms):
            raise UsageError("backend.clock=virtual needs backend.step_model, or a simulated device with a step_ms")
        sizes = (self.engine_args.get(f"{kind}_parallel_size", 1) for kind in ("data", "pipeline"))
        if self.clock == "virtual" and max(self.replicas, *sizes) > 1:
            raise UsageError("a virtual clock runs one core, so it takes no replicas, data or pipeline parallelism")

    def create(self) -> VllmBackend:
        if self.clock == "virtual":
            from llm_bench.backends.vllm.virtual import VirtualMode

            return VirtualMode(self)
        from llm_bench.backends.vllm import offline, online, server  # checking a config needs none of the modes

        if self.serving_mode == "server":
            return server.ServerMode(self)
        return online.OnlineMode(self) if self.serving_mode == "online" else offline.OfflineMode(self)

    @classmethod
    def serve_command(cls, keys: Mapping[str, Any]) -> list[str]:
        return serve_command(keys)

    @classmethod
    def why_idle(cls, key: str, keys: Mapping[str, Any], vllm: str | None, settings: Mapping[str, Any]) -> str:
        if keys.get("step_model"):
            from llm_bench.backends.vllm.calibrated import why_fixed

            return "" if settings else why_fixed(key, keys)
        return idle_keys.why_idle(key, keys, vllm, settings)

    @classmethod
    def real_keys(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        if not keys.get("step_model"):
            return {}
        from llm_bench.backends.vllm.calibrated import calibrated_for

        inherited = calibrated_for(keys).real_keys()
        given = {f"engine_args.{key}" for key in keys["engine_args"]}
        return {key: inherited[key] for key in inherited if key not in given} | {"step_model": None, "clock": "real"}

    @classmethod
    def abilities(cls) -> Iterable[Ability]:
        version, gpus = machine.vllm_version(), len(machine.visible_gpus())
        if version is None:
            remedy = "pip install 'llm-bench[vllm]' for a GPU; `make install` in a checkout for a CPU"
            yield Ability("backend=vllm", False, remedy)
            return
        on_cpu = machine.device_of_build(version) == "cpu"
        where = "the CPU" if on_cpu else counted(gpus, "visible GPU")
        detail = f"vLLM {version} on {where}. {finding.detail if (finding := untested(version)) else ''}"
        yield Ability("backend=vllm", on_cpu or gpus > 0, detail.strip())
        yield Ability("backend.device=simulated", True, "needs no GPU")
        if gpus and not on_cpu:
            yield Ability("scenario=sleep", True, "levels 1 and 2")
        else:
            yield Ability("scenario=sleep", False, "needs an NVIDIA GPU and the official vLLM")
