"""The engine that every mode builds: its device, model, environment and arguments, and the commands that it obeys."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from llm_bench import records
from llm_bench.backends.base import EngineError, Needs, Traffic
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.files import Files, cache_of, needs_hub
from llm_bench.backends.vllm.model_sizes import expert_count
from llm_bench.errors import Unsupported, UsageError
from llm_bench.forecast.step_model import StepModel
from llm_bench.host import machine, memory
from llm_bench.host.model import Model
from llm_bench.host.tokenizer import Loader, Tokenizer, has_tokenizer
from llm_bench.plugin import SIMULATED_ENV, STEP_LOG_ENV
from llm_bench.records import Command
from llm_bench.records.words import counted
from llm_bench.weights.shapes import Architecture

Device = Literal["cuda", "cpu", "simulated"]

USER_EXTENSION_ENV = "LLM_BENCH_WORKER_EXTENSION"
IMPORTED_ENV = "LLM_BENCH_IMPORTED_AT"
REPLICA_ENV = "LLM_BENCH_REPLICA"
SIMULATED_CACHE_TOKENS = 1 << 19
_EXTENSION = "llm_bench.backends.vllm.worker.extension.Extension"
_USUAL_CACHE = os.path.expanduser(os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "vllm"))
_CPU_CACHE_BYTES = 2 << 30  # left alone, vLLM takes nearly all of the machine's memory
_RELOAD_LAYERS = 5  # vLLM needs three times the largest layer, and a transport holds up to two more copies
_UNKNOWN_RELOAD_SHARE = 0.2
_READ_BOTH_FORMATS = ("MistralForCausalLM", "MixtralForCausalLM")
_MAMBA2_KEYS = ("n_groups", "mamba_n_groups", "mamba_ngroups")
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of max_lora_rank that vLLM accepts

_ADAPTER_COMMANDS = (records.LoadAdapter, records.UnloadAdapter, records.ListAdapters)
_WEIGHT_COMMANDS = (records.JoinGroup, records.SyncWeights, records.Checksum)
_SLEEP_COMMANDS = (records.Sleep, records.Wake, records.MeasureMemory)


class WorkerCall(NamedTuple):
    """A method of the worker extension. Its arguments are strings, the only type that HTTP passes on."""

    method: str
    args: tuple[str, ...] = ()


def worker_call(command: Command) -> WorkerCall | None:
    """The call for a command that the workers carry out. None for one that the engine has a method for."""
    if type(command) not in (*_WEIGHT_COMMANDS, records.MeasureMemory, records.Reseed):
        return None
    return WorkerCall(f"llm_bench_{command.kind}", (json.dumps(vars(command)),))


class EngineSpec:
    def __init__(self, options: Vllm) -> None:
        self.calibrated = None
        if options.step_model:
            from llm_bench.backends.vllm.calibrated import calibrated_for  # it brings pandas

            self.calibrated = calibrated_for(vars(options))
            self.step_model = self.calibrated.model
            options = replace(options, engine_args=self.calibrated.engine_args(options.engine_args), threads=None)
        else:
            self.step_model = StepModel.of_constants(options.step_ms, options.prefill_token_ms, options.sequence_ms)
        if options.clock == "virtual":  # whatever the mode, its cost is modelled, and its core is in this process
            alone = {"tensor_parallel_size": 1, "distributed_executor_backend": "uni"}
            args = options.engine_args | alone | {"disable_log_stats": True}
            options = replace(options, engine_args=args, serving_mode="offline", core="inline")
        self.options = options
        self.simulated = options.device == "simulated"
        self.speculative = any(map(options.engine_args.get, ("speculative_config", "spec_model", "spec_method")))
        self.traffic = Traffic()

    @cached_property
    def device(self) -> Device:
        version, wanted = machine.vllm_version(), self.options.device
        if version is None:
            raise EngineError(
                "vLLM is not installed. With an NVIDIA GPU run: pip install 'llm-bench[vllm]'. "
                "Without one, `make install` in a checkout sets up the CPU build."
            )
        if self.simulated:
            return "simulated"
        built = machine.device_of_build(version)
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
        """Whether workers may run on other machines."""
        args = self.options.engine_args
        on_ray = "ray" in (args.get("distributed_executor_backend"), args.get("data_parallel_backend"))
        has_remote_ranks = args.get("data_parallel_size_local") not in (None, self.data_parallel_size)
        return on_ray or has_remote_ranks or args.get("nnodes", 1) > 1

    @property
    def data_parallel_size(self) -> int:
        return int(self.options.engine_args.get("data_parallel_size", 1))

    @property
    def workers_per_core(self) -> int:
        args = self.options.engine_args
        return int(args.get("tensor_parallel_size", 1)) * int(args.get("pipeline_parallel_size", 1))

    @property
    def workers_per_replica(self) -> int:
        return self.data_parallel_size * self.workers_per_core

    @cached_property
    def commands(self) -> frozenset[type[Command]]:
        if self.calibrated:
            return frozenset({records.ResetCache})
        commands: set[type[Command]] = {records.ResetCache, *_WEIGHT_COMMANDS}
        if self.device != "simulated":
            commands |= {records.Profile, records.Reseed, *_ADAPTER_COMMANDS}
        if self.device != "cpu":
            commands |= set(_SLEEP_COMMANDS)
        if self.data_parallel_size > 1:
            commands.remove(records.JoinGroup)
        return frozenset(commands)

    def why_not(self, command: type[Command]) -> str:
        if self.calibrated:
            return f"a step model has no time for the {command.kind} command"
        if command is records.JoinGroup:
            return "a broadcast cannot reach data-parallel ranks. Set scenario.transport=checkpoint."
        if self.simulated:
            return f"the simulated device holds no model, so it has no {command.kind} command"
        if command in _SLEEP_COMMANDS:
            return "on CPU, vLLM accepts sleep levels 1 and 2 but frees nothing"
        return f"vLLM has no {command.kind} command"

    def check_mode(self) -> None:
        if self.options.serving_mode == "offline" and self.data_parallel_size > 1:
            raise Unsupported(
                f"offline, vLLM sends every request to the first of data_parallel_size={self.data_parallel_size} "
                "ranks. Set backend.serving_mode to online or server."
            )

    def check_needs(self, needs: Needs) -> None:
        """Refuse what vLLM would fail on only after it has loaded the model."""
        args = self.options.engine_args
        if needs.adapters and self.device == "cuda" and args.get("dtype") in ("float", "float32"):
            raise UsageError(
                "on a GPU, vLLM's LoRA kernels take only 16-bit types. Set backend.engine_args.dtype=auto."
            )
        if needs.adapters and (args.get("api_server_count") or 1) > 1:
            raise Unsupported("with api_server_count above 1, vLLM cannot load adapters while it runs")
        is_old_cpu_build = self.device == "cpu" and (machine.vllm_version() or "").startswith("0.32.")
        if needs.adapters and is_old_cpu_build and expert_count(self.model.config) > 1:
            raise Unsupported("with LoRA, a mixture of experts runs on Triton kernels, which vLLM 0.32 lacks on a CPU")
        if needs.reloads_weights and not self.simulated:
            self._check_reloading()

    def _check_reloading(self) -> None:
        name, config_format = Architecture.of(self.model).name, self.options.engine_args.get("config_format")
        if name == "GptOssForCausalLM":
            raise Unsupported(f"vLLM cannot give {name} new weights: it leaves the experts as they were")
        if self.files.model.is_mistral and config_format != "hf" and name not in _READ_BOTH_FORMATS:
            raise Unsupported(
                "new weights have transformers' names, which vLLM does not read for this model in Mistral's format. "
                "Set backend.engine_args.config_format=hf and load_format=hf."
            )

    def check_hardware(self) -> None:
        """Refuse more workers than the machine has GPUs or cores for."""
        replicas = self.options.replicas
        if self.device == "cuda" and not self.distributed:
            needed, found = replicas * self.workers_per_replica, len(machine.visible_gpus())
            if needed > found:
                raise EngineError(
                    f"{counted(replicas, 'replica')} of {counted(self.workers_per_replica, 'GPU')} would need {needed} "
                    f"GPUs, but {found} are visible. Lower backend.replicas or the parallel sizes in "
                    "backend.engine_args."
                )
        if self.device == "cpu" and replicas > len(machine.cores()):
            raise EngineError(f"backend.replicas={replicas} needs a core each, of {len(machine.cores())}")

    @cached_property
    def may_ask_hub(self) -> bool:
        options, has_random_weights = self.options, self.options.no_weights and not self.simulated
        return needs_hub(options.model, options.engine_args, self.distributed, has_random_weights)

    @cached_property
    def files(self) -> Files:
        options, has_weights = self.options, not (self.options.no_weights or self.simulated)
        return Files(options.model, options.engine_args, has_weights=has_weights, is_online=self.may_ask_hub)

    def _tokenizer(self) -> Tokenizer | None:
        files, args = self.files, self._default_args() | self.options.engine_args | self.files.args
        if not has_tokenizer(files.tokenizer, bool(args.get("trust_remote_code"))):
            return None
        # The tokenizer's process keeps the usual cache, or it would fill the empty one that a cold start gets later.
        variables = self.environment() | {"VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", _USUAL_CACHE)}
        variables["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"  # `llm-bench workload` prints its table on the other
        loader = Loader("vllm", "llm_bench.backends.vllm.renderer.without_engine", (args, variables))
        is_custom = self.options.engine_args.get("tokenizer_mode", "auto") not in ("auto", "hf")
        return Tokenizer(files.tokenizer, loader, is_custom=is_custom, is_apart=True)

    @cached_property
    def model(self) -> Model:
        args = self.options.engine_args
        trust = bool(args.get("trust_remote_code"))
        model = Model(self.files.model, tokenizer=self._tokenizer(), trust_remote_code=trust)
        model.overrides = _hf_overrides(args)
        model.is_as_declared = not (
            args.get("runner") == "generate" or "architectures" in str(args.get("hf_overrides"))
        )
        # hf_overrides may change the config's limit, and max_model_len may be "auto". Then only the engine knows.
        declared = None if args.get("hf_overrides") else model.declared_len
        limit = args.get("max_model_len") or declared
        model.max_len = limit if isinstance(limit, int) and limit > 0 else None
        return model

    def environment(self) -> dict[str, str]:
        """Variables for the engine's processes."""
        defaults = {name: os.environ.get(name, value) for name, value in self._default_variables().items()}
        return defaults | self._fixed_variables()

    def _default_variables(self) -> dict[str, str]:
        """Those for which a value that the user has set wins."""
        variables = {
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            # A forked worker shares pages with its parent, and the memory meter would count them twice.
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        }
        if not self.may_ask_hub:
            variables["HF_HUB_OFFLINE"] = "1"
        if self.distributed:
            variables["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"] = STEP_LOG_ENV  # for a core that Ray starts on this machine
        else:
            loopback = "lo" if sys.platform == "linux" else "lo0"
            variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        if self.device == "cpu":
            # vLLM binds threads in some modes only, which alone can make one look twice as slow.
            variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        return variables

    def _fixed_variables(self) -> dict[str, str]:
        options = self.options
        variables = {
            # Each mode places the core itself. With 1 here, the CPU platform would add a worker process to some modes.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            USER_EXTENSION_ENV: options.engine_args.get("worker_extension_cls", ""),
        }
        if cache := cache_of(options.engine_args):
            variables["HF_HUB_CACHE"] = cache
        if self.device == "cpu":
            threads = options.threads or machine.default_threads(options.replicas * self.workers_per_replica)
            variables["OMP_NUM_THREADS"] = str(threads)
        if self.simulated:
            variables[SIMULATED_ENV] = msgspec.json.encode(self.step_model).decode()
            variables["VLLM_PLUGINS"] = "llm_bench_simulated"
            variables["VLLM_TARGET_DEVICE"] = "cuda"  # with "cpu", vLLM skips its platform plugins
        return variables

    def engine_args(self, needs: Needs) -> dict[str, Any]:
        """Our defaults, then what the scenario needs, then the user's arguments, then those that must be ours."""
        args = self._default_args() | _args_for(needs) | self.options.engine_args
        if self.device == "cuda" and not args.get("gpu_memory_utilization"):
            args |= self._gpu_share(needs, is_sized=bool(args.get("kv_cache_memory_bytes")))
        if self.device == "cpu" and not _is_cpu_cache_sized(args):
            args["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
        if self.device == "cpu" and any(key in self.model.config for key in _MAMBA2_KEYS):
            args.setdefault("enable_prefix_caching", False)  # with it, a prompt of several blocks kills 0.32's engine
        return args | self.files.args | {"worker_extension_cls": _EXTENSION}

    def _default_args(self) -> dict[str, Any]:
        options = self.options
        args: dict[str, Any] = {"served_model_name": [Path(options.model).name], "generation_config": "vllm", "seed": 0}
        if options.no_weights or self.simulated:
            args["load_format"] = "dummy"
        if self.traffic.embeds:
            args["runner"] = "pooling"
        return args

    def _gpu_share(self, needs: Needs, is_sized: bool) -> dict[str, float]:
        if is_sized:
            # vLLM refuses to start unless this share of the GPU is free, even when the share sizes nothing.
            return {"gpu_memory_utilization": 0.01} if needs.interleaved else {}
        spare = max(needs.spare_gpu_share, self._share_for_reloading(needs) if needs.reloads_weights else 0.0)
        return {"gpu_memory_utilization": round(1 - spare, 2)} if spare else {}

    def _share_for_reloading(self, needs: Needs) -> float:
        """vLLM would give all free memory to the KV cache, and leave none to reload a layer in."""
        card = None if self.distributed else memory.first_gpu()
        if card is None or needs.largest_layer is None:
            return _UNKNOWN_RELOAD_SHARE
        layer_bytes = 2 * needs.largest_layer
        return min(0.5, max(0.1, _RELOAD_LAYERS * layer_bytes / card.total_bytes))


def _hf_overrides(args: dict[str, Any]) -> dict[str, Any]:
    overrides = args.get("hf_overrides") or {}
    with contextlib.suppress(TypeError, ValueError):
        return dict(json.loads(overrides) if isinstance(overrides, str) else overrides)
    raise UsageError(f"backend.engine_args.hf_overrides is {overrides!r}: expected a mapping")


def _is_cpu_cache_sized(args: dict[str, Any]) -> bool:
    by_argument = args.get("kv_cache_memory_bytes") or args.get("gpu_memory_utilization")
    return bool(by_argument) or "VLLM_CPU_KVCACHE_SPACE" in os.environ


def _args_for(needs: Needs) -> dict[str, Any]:
    args: dict[str, Any] = {}
    if needs.adapters:
        args["enable_lora"] = True
        args["max_loras"] = needs.adapters + 1  # a spare slot, so that a swap evicts no adapter that is in use
        args["max_lora_rank"] = next((rank for rank in _LORA_RANKS if rank >= needs.adapter_rank), _LORA_RANKS[-1])
    if needs.sleep:
        args["enable_sleep_mode"] = True
    if needs.profile_dir:
        args["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": needs.profile_dir}
    return args
