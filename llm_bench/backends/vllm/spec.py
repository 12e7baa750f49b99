"""What all three modes share: the device, the environment, the engine's arguments, and its settings."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_bench import records
from llm_bench.backends.base import ALL_SHAPES, Backend, EngineError
from llm_bench.backends.vllm.options import Options
from llm_bench.host import machine
from llm_bench.host.model import Model, fetch
from llm_bench.plugin import SIMULATED_ENV
from llm_bench.records import Command

USER_EXTENSION_ENV = "LLM_BENCH_WORKER_EXTENSION"
IMPORTED_ENV = "LLM_BENCH_IMPORTED_AT"
REPLICA_ENV = "LLM_BENCH_REPLICA"
_CPU_CACHE_BYTES = 2 << 30  # left alone, vLLM takes nearly all of the machine's memory
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_ADAPTERS = {records.LoadAdapter, records.UnloadAdapter, records.ListAdapters}
_WEIGHTS = {records.JoinGroup, records.SyncWeights, records.Checksum}
_SLEEP = {records.Sleep, records.Wake, records.MeasureMemory}


def worker_call(command: Command) -> tuple[str, list[str]] | None:
    """The worker extension's method for a command. Arguments are strings, the only type that HTTP passes on."""
    if type(command) not in _WEIGHTS | {records.MeasureMemory}:
        return None
    return f"llm_bench_{command.kind}", [json.dumps(vars(command))]


class VllmBackend(Backend):
    options: Options

    def configure(self, options: Options) -> None:
        self.options = options
        self.simulated = options.device == "simulated"
        self.shapes = (self.shapes or ALL_SHAPES) & ({"n"} if self.simulated else ALL_SHAPES)
        self._workers: list[dict[str, Any]] = []
        self._began = 0.0

    @cached_property
    def device(self) -> str:
        version, wanted = machine.vllm_version(), self.options.device
        if version is None:
            raise EngineError(
                "vLLM is not installed. With an NVIDIA GPU run: pip install 'llm-bench[vllm]'. "
                "Without one, `make install` in a checkout sets up the CPU build."
            )
        built = "cpu" if version.endswith("+cpu") else "cuda"
        if wanted == "simulated":
            return wanted
        if wanted not in ("auto", built):
            raise EngineError(f"backend.device={wanted}, but vLLM {version} is a {built} build. See docs/install.md.")
        if built == "cuda" and not self.distributed and not machine.visible_gpus():
            raise EngineError(
                f"vLLM {version} needs an NVIDIA GPU, and none is visible. "
                "Use backend.device=simulated, or the CPU build (docs/install.md)."
            )
        return built

    @property
    def distributed(self) -> bool:
        args = self.options.engine_args
        return args.get("distributed_executor_backend") == "ray" or args.get("nnodes", 1) > 1

    @property
    def workers_each(self) -> int:
        sizes = [self.options.engine_args.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline", "data")]
        return int(sizes[0] * sizes[1] * sizes[2])

    @cached_property
    def commands(self) -> frozenset[type[Command]]:  # type: ignore[override]
        real = {records.Profile, *_ADAPTERS, *_WEIGHTS}
        extra = {"simulated": set(), "cpu": real, "cuda": real | _SLEEP}[self.device]
        return frozenset({records.ResetCache, *extra})

    def why_not(self, command: type[Command]) -> str:
        if self.simulated:
            return f"the simulated device holds no model, so it has no {command.kind} command"
        return "on CPU, vLLM accepts sleep levels 1 and 2 but frees nothing"

    @cached_property
    def _model(self) -> Model:
        options, args = self.options, self.options.engine_args
        if self.device == "cuda" and not self.distributed:
            needed, found = options.replicas * self.workers_each, len(machine.visible_gpus())
            if needed > found:
                raise EngineError(
                    f"{options.replicas} replica(s) of {self.workers_each} GPU(s) need {needed} GPUs, but {found} "
                    "are visible. Lower backend.replicas or the parallel sizes in backend.engine_args."
                )
        if self.device == "cpu" and options.replicas > len(machine.cores()):
            raise EngineError(f"backend.replicas={options.replicas} needs a core each, of {len(machine.cores())}")
        weights = not (options.no_weights or self.simulated)
        folder = fetch(options.model, weights=weights, revision=args.get("revision"), token=args.get("hf_token"))
        tokenizer = fetch(args["tokenizer"], token=args.get("hf_token")) if args.get("tokenizer") else None
        model = Model(folder, tokenizer=tokenizer, trust_remote_code=bool(args.get("trust_remote_code")))
        limit = args.get("max_model_len", None if args.get("hf_overrides") else model.declared_len)
        model.max_len = limit if isinstance(limit, int) and limit > 0 else None
        return model

    def open_model(self) -> Model:
        return self._model

    def environment(self) -> dict[str, str]:
        """Variables for the engine's processes. Where the user has set a default, theirs stands."""
        options = self.options
        defaults = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        # A forked worker shares pages with its parent, and the memory meter would count them twice.
        defaults["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        if not self.distributed:
            loopback = "lo" if sys.platform == "linux" else "lo0"
            defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        # Each mode places the core itself. With 1 here, the CPU platform would add a worker process to some modes.
        fixed = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        fixed[USER_EXTENSION_ENV] = options.engine_args.get("worker_extension_cls", "")
        if self.device == "cpu":
            # vLLM binds threads in some modes only, which alone can make one look twice as slow.
            defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
            threads = options.threads or machine.default_threads(options.replicas * self.workers_each)
            fixed["OMP_NUM_THREADS"] = str(threads)
        if self.simulated:
            fixed[SIMULATED_ENV] = json.dumps([options.step_ms, options.prefill_token_ms, options.sequence_ms])
            fixed |= {"VLLM_PLUGINS": "llm_bench_simulated", "VLLM_TARGET_DEVICE": "cuda"}  # "cpu" skips plugins
        return {name: os.environ.get(name, value) for name, value in defaults.items()} | fixed

    def engine_args(self) -> dict[str, Any]:
        options, needs = self.options, self.needs
        args: dict[str, Any] = {"served_model_name": [Path(options.model).name], "generation_config": "vllm", "seed": 0}
        if options.no_weights or self.simulated:
            args["load_format"] = "dummy"
        if self.device == "cpu" and not (
            "VLLM_CPU_KVCACHE_SPACE" in os.environ or "gpu_memory_utilization" in options.engine_args
        ):
            args["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
        if needs.adapters:
            rank = next((rank for rank in _LORA_RANKS if rank >= needs.adapter_rank), _LORA_RANKS[-1])
            # One spare slot, so that a swap evicts no adapter that is in use.
            args |= {"enable_lora": True, "max_loras": needs.adapters + 1, "max_lora_rank": rank}
        if needs.sleep:
            args["enable_sleep_mode"] = True
        if needs.profile_dir:
            args["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": needs.profile_dir}
        args |= options.engine_args
        if "tokenizer" in args:
            args["tokenizer"] = str(self._model.tokenizer_folder)
        extension = "llm_bench.backends.vllm.worker.extension.Extension"
        return args | {"model": str(self._model.folder), "worker_extension_cls": extension}

    def call_workers(self, method: str) -> list[Any]:
        """Run a method on every worker of every replica, outside any timed window."""
        raise NotImplementedError

    def launch(self) -> None:
        raise NotImplementedError

    def start(self) -> Mapping[str, object]:
        self.open_model()
        self._began = records.now()
        self.launch()
        self._workers = self.call_workers("llm_bench_describe")
        settings = dict(self._workers[0]["settings"], device=self.device, replicas=self.options.replicas)
        for key in ("weights_bytes", "kv_cache_bytes"):
            sizes = [worker[key] for worker in self._workers]
            settings[key] = None if None in sizes else sum(sizes)
        return settings | {
            "core": self.options.core,
            "thread_binding": self.environment().get("VLLM_CPU_OMP_THREADS_BIND"),
        }

    def gpus(self) -> Sequence[str]:
        return sorted({worker["gpu"] for worker in self._workers if worker["gpu"]})

    def start_phases(self) -> Mapping[str, float]:
        worker = self._workers[0]
        phases = dict(worker["phases"])
        if not self.distributed:  # another machine has another clock
            phases = {"import": worker["imported"] - self._began, "spawn": worker["made"] - worker["imported"]} | phases
        return phases
