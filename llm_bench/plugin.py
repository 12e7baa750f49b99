"""The entry points of our vLLM plugins. vLLM imports them in every process, so they are inert outside a launch."""

import importlib
import os

SIMULATED_ENV = "LLM_BENCH_SIMULATED"
STEP_LOG_ENV = "LLM_BENCH_STEP_LOG"
PLUGIN = "llm_bench_steps"


def platform() -> str | None:
    if not os.environ.get(SIMULATED_ENV):
        return None
    return "llm_bench.backends.vllm.worker.simulated_platform.SimulatedPlatform"


def record_steps() -> None:
    if os.environ.get(STEP_LOG_ENV):
        importlib.import_module("llm_bench.backends.vllm.worker.steps").record_every_core()
