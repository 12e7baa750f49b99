"""Runs inside each vLLM worker: reports what the engine really uses, and takes new weights."""

from __future__ import annotations

import functools
import json
import os
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from llm_bench.backends.vllm import compat
from llm_bench.backends.vllm.spec import IMPORTED_ENV, REPLICA_ENV, USER_EXTENSION_ENV
from llm_bench.host import process
from llm_bench.records import now
from llm_bench.weights.broadcast import Group
from llm_bench.weights.checkpoint import read_checkpoint
from llm_bench.weights.checksum import checksum

# The worker's methods that are timed, and the phase of the start that each one is.
_PHASES = {
    "init_device": "device",
    "load_model": "weights",
    "determine_available_memory": "kv_profile",
    "initialize_from_config": "kv_allocate",
    "compile_or_warm_up_model": "compile_warmup",
}
# The settings that are reported, by the part of vLLM's config that holds them.
_SETTINGS = {
    "model_config": (
        "dtype",
        "quantization",
        "max_model_len",
        "enforce_eager",
        "generation_config",
        "trust_remote_code",
    ),
    "scheduler_config": (
        "max_num_seqs",
        "max_num_batched_tokens",
        "enable_chunked_prefill",
        "async_scheduling",
        "policy",
    ),
    "cache_config": ("block_size", "cache_dtype", "enable_prefix_caching"),
    "parallel_config": (
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "data_parallel_size",
        "distributed_executor_backend",
    ),
    "compilation_config": ("cudagraph_mode",),
    "lora_config": ("max_loras", "max_lora_rank"),
    "speculative_config": ("num_speculative_tokens",),
}
# vLLM takes one extension, so ours includes the user's.
_user_extension = os.environ.get(USER_EXTENSION_ENV)
_Base: Any = pkgutil.resolve_name(_user_extension) if _user_extension else object


@dataclass
class _State:
    """All that the extension keeps. It is one attribute of the worker, so that no name clashes with vLLM's."""

    made: float
    phases_s: dict[str, float] = field(default_factory=dict)
    kv_cache_config: Any = None
    group: Any = None  # a `Group`, once the worker has joined one
    received_checksum: int | None = None


def _plain(value: Any) -> Any:
    """A value that any transport carries. The test is of the exact type, so that an enum becomes text."""
    if value is None or type(value) in (bool, int, float):
        return value
    return str(value).removeprefix("torch.")


def _settings(config: Any) -> dict[str, Any]:
    settings = {}
    for part_name, keys in _SETTINGS.items():
        part = getattr(config, part_name)  # None for a feature that is off
        for key in keys:
            settings[key] = _plain(getattr(part, key, None))
    return settings


def _is_packed(layer: Any) -> bool:
    """The CPU kernels keep only a packed copy of a linear layer's weight, and leave the parameter empty."""
    return hasattr(layer, "cpu_linear") and not layer.weight.numel()


def _live_tensors(model: Any) -> Iterator[Any]:
    seen = set()  # Tied weights count once.
    for layer in model.modules():
        for name, tensor in layer.named_parameters(recurse=False):
            if name == "weight" and _is_packed(layer):
                # Multiplying the identity by the packed copy reads it back exactly.
                identity = torch.eye(layer.input_size_per_partition, dtype=layer.params_dtype)
                yield layer.cpu_linear(identity, tensor, None)
                continue
            storage = (tensor.data_ptr(), tensor.numel())
            if storage not in seen:
                seen.add(storage)
                yield tensor


def _weights_bytes(model: Any) -> int:
    bytes_at_address = {tensor.data_ptr(): tensor.nbytes for tensor in model.parameters()}
    total_bytes = sum(bytes_at_address.values())
    for layer in model.modules():
        if _is_packed(layer):
            values = layer.input_size_per_partition * layer.output_size_per_partition
            total_bytes += values * layer.params_dtype.itemsize
    return total_bytes


def _kv_cache_bytes(kv_cache_config: Any) -> int | None:
    """Every entry describes the one allocation that they share."""
    return max((tensor.size for tensor in kv_cache_config.kv_cache_tensors), default=None)


class Extension(_Base):
    llm_bench_state: _State

    def __new__(cls, *_: Any, **__: Any) -> Any:
        """An extension cannot override the worker's methods, so the start-up steps are timed on the instance."""
        worker = super().__new__(cls)
        state = _State(made=now())
        worker.llm_bench_state = state

        def timed(phase: str, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            began = now()
            result = step(*args, **kwargs)
            state.phases_s[phase] = now() - began
            if phase == "kv_allocate":
                state.kv_cache_config = args[0]
            return result

        for method, phase in _PHASES.items():
            setattr(worker, method, functools.partial(timed, phase, getattr(worker, method)))
        return worker

    def llm_bench_describe(self) -> dict[str, Any]:
        state = self.llm_bench_state
        cache = state.kv_cache_config
        has_model = self.model_runner is not None  # The simulated worker has none.
        on_gpu = has_model and self.device.type == "cuda"
        settings = _settings(self.vllm_config)
        settings["threads"] = torch.get_num_threads() if has_model and not on_gpu else None
        # On a CPU, vLLM preloads tcmalloc and libgomp into the processes that it spawns. An inline core has neither.
        settings["preloaded"] = process.preloaded_libraries()
        settings["kv_cache_blocks"] = cache.num_blocks
        settings["kv_cache_tokens"] = compat.cache_tokens(self.vllm_config, cache)
        return {
            "settings": settings,
            "gpu": f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" if on_gpu else None,
            "weights_bytes": _weights_bytes(self.get_model()) if has_model else None,
            "kv_cache_bytes": _kv_cache_bytes(cache) if has_model else None,
            "imported": float(os.environ.get(IMPORTED_ENV, 0)),
            "made": state.made,
            "phases": state.phases_s,
        }

    def llm_bench_measure_memory(self, _: str) -> dict[str, int]:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        return {"bytes": total_bytes - free_bytes}

    def llm_bench_join_group(self, order: str) -> None:
        group = json.loads(order)
        replica = int(os.environ.get(REPLICA_ENV, 0))
        # The sender has rank 0, and the workers follow it replica by replica.
        rank = 1 + replica * self.parallel_config.world_size + self.rank
        self.llm_bench_state.group = Group(
            group["path"], rank=rank, size=group["size"], transport=group["transport"], device=self.device
        )

    def _llm_bench_whole(self) -> bool:
        """Whether the worker holds all the weights as they were sent, so that their checksum equals the sender's."""
        config = self.vllm_config.model_config
        return self.parallel_config.world_size == 1 and not config.quantization and not config.is_moe

    def llm_bench_sync_weights(self, order: str) -> None:
        state = self.llm_bench_state
        path = json.loads(order)["path"]
        source = read_checkpoint(Path(path)) if path else state.group.receive()
        whole = self._llm_bench_whole()
        dtype = self.vllm_config.model_config.dtype
        state.received_checksum = 0

        def weights() -> Iterator[tuple[str, Any]]:
            received = 0
            for name, tensor in source:
                if not whole:  # The live weights cannot prove what arrived, so it is summed on the way in.
                    received += checksum([tensor.to(dtype)])
                    state.received_checksum = received
                yield name, tensor

        self.reload_weights(weights_iterator=weights())
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def llm_bench_checksum(self, _: str) -> dict[str, Any]:
        with torch.inference_mode():
            live = checksum(_live_tensors(self.get_model()))
        received = self.llm_bench_state.received_checksum
        # The sums go as text, since one can outgrow the 64 bits that the transport carries.
        return {"live": str(live), "received": str(received), "whole": self._llm_bench_whole()}
