"""The memory that a vLLM engine is expected to take."""

import pytest

from llm_bench.backends.base import Needs
from llm_bench.backends.vllm import Vllm, footprint
from llm_bench.backends.vllm.spec import EngineSpec
from llm_bench.host import memory

GIB = 1 << 30
LLAMA_3_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip


def spec_on(device, model, **engine_args):
    spec = EngineSpec(Vllm(model=str(model), no_weights=True, engine_args=engine_args))
    spec.device = device
    return spec


def test_parameters_are_counted_as_published():
    assert footprint.parameter_count(LLAMA_3_8B) == pytest.approx(8.03e9, rel=1e-3)
    mixtral = LLAMA_3_8B | {"vocab_size": 32000, "num_local_experts": 8}
    assert footprint.parameter_count(mixtral) == pytest.approx(46.7e9, rel=1e-3)
    assert footprint.parameter_count({"n_embd": 768}) is None


def test_on_a_cpu_it_is_the_weights_the_cache_and_two_processes(model):
    spec = spec_on("cpu", model, hf_overrides=LLAMA_3_8B | {"head_dim": 128}, kv_cache_memory_bytes=GIB)
    assert footprint.estimate(spec).host_bytes == pytest.approx(2 * 8.03e9 + GIB + 1.8 * GIB, rel=1e-3)


def test_on_a_gpu_the_cache_must_be_sized_and_the_message_says_how(model, monkeypatch):
    assert "kv_cache_memory_bytes=" in footprint.estimate(spec_on("cuda", model)).obstacle
    sized = spec_on("cuda", model, kv_cache_memory_bytes=4 * GIB)
    assert footprint.estimate(sized).gpu_bytes == pytest.approx(6 * GIB, rel=1e-3)
    assert sized.engine_args(Needs(interleaved=True))["gpu_memory_utilization"] < 0.1
    assert "gpu_memory_utilization" not in sized.engine_args(Needs())
    monkeypatch.setattr(memory, "first_gpu", lambda: memory.GpuMemory(70 * GIB, 80 * GIB))
    assert footprint.estimate(spec_on("cuda", model, gpu_memory_utilization=0.25)).gpu_bytes == 20 * GIB
