"""Runs inside each vLLM worker: reports what the engine really uses, and takes new weights."""

from __future__ import annotations

import functools
import json
import os
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from llm_bench.backends.vllm import compat
from llm_bench.backends.vllm.spec import IMPORTED_ENV, REPLICA_ENV, USER_EXTENSION_ENV
from llm_bench.records import now
from llm_bench.weights.tensors import Group, checksum, read_checkpoint

_PHASES = {
    "init_device": "device",
    "load_model": "weights",
    "determine_available_memory": "kv_profile",
    "initialize_from_config": "kv_allocate",
    "compile_or_warm_up_model": "compile_warmup",
}
_SETTINGS = {
    "model_config": "dtype quantization max_model_len enforce_eager generation_config trust_remote_code",
    "scheduler_config": "max_num_seqs max_num_batched_tokens enable_chunked_prefill async_scheduling policy",
    "cache_config": "block_size cache_dtype enable_prefix_caching",
    "parallel_config": "tensor_parallel_size pipeline_parallel_size data_parallel_size distributed_executor_backend",
    "compilation_config": "cudagraph_mode",
    "lora_config": "max_loras max_lora_rank",
    "speculative_config": "num_speculative_tokens",
}
_user = os.environ.get(USER_EXTENSION_ENV)
_Base: Any = pkgutil.resolve_name(_user) if _user else object  # vLLM takes one extension, so ours includes the user's


def _plain(value: Any) -> Any:
    return value if value is None or type(value) in (bool, int, float) else str(value).removeprefix("torch.")


def _live_tensors(model: Any) -> Iterator[Any]:
    seen = set()
    for layer in model.modules():
        for name, tensor in layer.named_parameters(recurse=False):
            if name == "weight" and not tensor.numel() and hasattr(layer, "cpu_linear"):
                # The CPU kernels keep only a packed copy. Multiplying the identity by it reads it back exactly.
                identity = torch.eye(layer.input_size_per_partition, dtype=layer.params_dtype)
                yield layer.cpu_linear(identity, tensor, None)
            elif (key := (tensor.data_ptr(), tensor.numel())) not in seen:
                seen.add(key)
                yield tensor


class Extension(_Base):
    def __new__(cls, *_: Any, **__: Any) -> Any:
        """An extension cannot override the worker's methods, so the start-up steps are timed on the instance."""
        worker = super().__new__(cls)
        state = worker.llm_bench_state = {"made": now(), "phases": {}}

        def timed(phase: str, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            began = now()
            result = step(*args, **kwargs)
            state["phases"][phase] = now() - began
            if phase == "kv_allocate":
                state["cache"] = args[0]
            return result

        for method, phase in _PHASES.items():
            setattr(worker, method, functools.partial(timed, phase, getattr(worker, method)))
        return worker

    def llm_bench_describe(self) -> dict[str, Any]:
        config, state = self.vllm_config, self.llm_bench_state
        real, cache = self.model_runner is not None, state["cache"]
        on_gpu = real and self.device.type == "cuda"
        settings = {
            key: _plain(getattr(getattr(config, part), key, None))
            for part, keys in _SETTINGS.items()
            for key in keys.split()
        }
        settings |= {
            "threads": torch.get_num_threads() if real and not on_gpu else None,
            "kv_cache_blocks": cache.num_blocks,
            "kv_cache_tokens": compat.cache_tokens(config, cache),
        }
        return {
            "settings": settings,
            "gpu": f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" if on_gpu else None,
            "weights_bytes": self._llm_bench_weight_bytes() if real else None,
            # Every entry describes the one allocation that they share.
            "kv_cache_bytes": max((tensor.size for tensor in cache.kv_cache_tensors), default=None) if real else None,
            "imported": float(os.environ.get(IMPORTED_ENV, 0)),
            "made": state["made"],
            "phases": state["phases"],
        }

    def _llm_bench_weight_bytes(self) -> int:
        model = self.get_model()
        packed = (m for m in model.modules() if hasattr(m, "cpu_linear") and not m.weight.numel())
        return sum({p.data_ptr(): p.nbytes for p in model.parameters()}.values()) + sum(
            m.input_size_per_partition * m.output_size_per_partition * m.params_dtype.itemsize for m in packed
        )

    def llm_bench_measure_memory(self, _: str) -> dict[str, int]:
        free, total = torch.cuda.mem_get_info(self.device)
        return {"bytes": total - free}

    def llm_bench_join_group(self, order: str) -> None:
        group = json.loads(order)
        rank = 1 + int(os.environ.get(REPLICA_ENV, 0)) * self.parallel_config.world_size + self.rank
        self.llm_bench_state["group"] = Group(group["path"], rank, group["size"], group["transport"], self.device)

    def _llm_bench_whole(self) -> bool:
        config = self.vllm_config.model_config
        return self.parallel_config.world_size == 1 and not config.quantization and not config.is_moe

    def llm_bench_sync_weights(self, order: str) -> None:
        path, state = json.loads(order)["path"], self.llm_bench_state
        source = read_checkpoint(Path(path)) if path else state["group"].receive()
        whole, dtype, state["received"] = self._llm_bench_whole(), self.vllm_config.model_config.dtype, 0

        def weights() -> Iterator[tuple[str, Any]]:
            for name, tensor in source:
                if not whole:
                    state["received"] += checksum([tensor.to(dtype)])
                yield name, tensor

        self.reload_weights(weights_iterator=weights())
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def llm_bench_checksum(self, _: str) -> dict[str, Any]:
        with torch.inference_mode():
            live = checksum(_live_tensors(self.get_model()))
        received = self.llm_bench_state.get("received")
        # As text, since a sum can outgrow the 64 bits that the transport carries.
        return {"live": str(live), "received": str(received), "whole": self._llm_bench_whole()}
