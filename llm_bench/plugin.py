"""vLLM's platform plugin entry point. vLLM imports it in every process, so it imports nothing and is inert."""

import os

SIMULATED_ENV = "LLM_BENCH_SIMULATED"


def platform() -> str | None:
    if not os.environ.get(SIMULATED_ENV):
        return None
    return "llm_bench.backends.vllm.worker.simulated_platform.SimulatedPlatform"
