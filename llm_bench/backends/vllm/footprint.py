"""Estimates the memory that a vLLM engine will take, before it is loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import psutil

from llm_bench.backends.base import Needs
from llm_bench.backends.vllm.spec import EngineSpec
from llm_bench.host import memory
from llm_bench.records import Footprint

_GIB = 1 << 30
_PROCESS_BYTES = 0.9 * _GIB  # of a process that has imported vLLM and torch
_GPU_WORKING_BYTES = 2 * _GIB  # the CUDA context, activations and graphs
_UNSIZED = (
    "on a GPU, vLLM gives nearly all the memory to its KV cache. To share the GPU, set the cache's size, as in "
    "backend.engine_args.kv_cache_memory_bytes=4000000000, or give each engine a share with "
    "backend.engine_args.gpu_memory_utilization"
)


def parameter_count(config: Mapping[str, Any]) -> int | None:
    """Of a decoder with gated feed-forward layers, as most are. None if the config does not describe one."""
    try:
        width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        head_width = config.get("head_dim") or width // heads
        attention = 2 * width * head_width * (heads + (config.get("num_key_value_heads") or heads))
        experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 1
        feed_forward = 3 * width * (config.get("moe_intermediate_size") or config["intermediate_size"]) * experts
        embeddings = config["vocab_size"] * width * (1 if config.get("tie_word_embeddings") else 2)
        return int(layers * (attention + feed_forward) + embeddings)
    except (KeyError, TypeError):
        return None


def _weights_bytes(spec: EngineSpec, args: Mapping[str, Any]) -> int | None:
    config = spec.model.config
    if isinstance(args.get("hf_overrides"), dict):
        config = config | args["hf_overrides"]
    count = parameter_count(config)
    if count is None or "quantization_config" in config or args.get("quantization") or args.get("speculative_config"):
        return None
    return count * (4 if args.get("dtype") in ("float", "float32") else 2)


def _cpu_cache_bytes(args: Mapping[str, Any]) -> float:
    if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        return float(gibibytes) * _GIB
    return args.get("kv_cache_memory_bytes") or args["gpu_memory_utilization"] * psutil.virtual_memory().total


def _gpu_bytes(spec: EngineSpec, args: Mapping[str, Any]) -> int | None:
    """On each GPU of a replica."""
    if cache_bytes := args.get("kv_cache_memory_bytes"):
        weights = _weights_bytes(spec, args)
        shards = spec.workers_per_replica // args.get("data_parallel_size", 1)
        return None if weights is None else int(weights / shards + cache_bytes + _GPU_WORKING_BYTES)
    card = memory.first_gpu()
    return int(args["gpu_memory_utilization"] * card.total_bytes) if card else None


def estimate(spec: EngineSpec) -> Footprint:
    options, args = spec.options, spec.engine_args(Needs())
    if spec.distributed:
        return Footprint(obstacle="an engine that spans several machines cannot be checked to fit beside another")
    if spec.device == "cuda" and not (args.get("kv_cache_memory_bytes") or args.get("gpu_memory_utilization")):
        return Footprint(obstacle=_UNSIZED)
    workers = spec.workers_per_replica
    processes = (1 if options.core == "inline" else 2) + (workers if workers > 1 else 0)
    host_bytes = options.replicas * processes * _PROCESS_BYTES
    if spec.device == "cuda":
        return Footprint(host_bytes=int(host_bytes), gpu_bytes=_gpu_bytes(spec, args))
    if spec.device == "cpu":
        weights = _weights_bytes(spec, args)
        if weights is None:
            return Footprint(host_bytes=None, gpu_bytes=0)
        host_bytes += options.replicas * (weights + workers * _cpu_cache_bytes(args))
    return Footprint(host_bytes=int(host_bytes), gpu_bytes=0)
