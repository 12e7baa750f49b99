"""The keys of `backend=vllm`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from llm_bench.backends.base import DEFAULT_MODEL
from llm_bench.backends.http.client import Endpoint, Routing
from llm_bench.config.limits import Processes
from llm_bench.config.options import Count, NonNegative, Text
from llm_bench.errors import UsageError


@dataclass
class Options:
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
        if self.device != "simulated" and (self.step_ms or self.prefill_token_ms or self.sequence_ms):
            raise UsageError("backend.step_ms, .prefill_token_ms and .sequence_ms need backend.device=simulated")
        # A key that a mode cannot use is reset, so that a sweep over both runs that mode once.
        if self.serving_mode != "offline":
            self.core = "process"
        if self.serving_mode != "server":
            self.routing = "round_robin"
