"""The vLLM platform of the simulated device, which puts a worker with no model under the real scheduler."""

from __future__ import annotations

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum


class SimulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "simulated"
    device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls) -> None: ...

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None: ...

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 80 << 30  # vLLM picks its default scheduler limits from this: those of an 80 GiB card

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def manual_seed_all(cls, seed: int) -> None: ...

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        if vllm_config.parallel_config.world_size > 1 or vllm_config.speculative_config:
            raise ValueError("the simulated device has one worker, and no speculative decoding")
        vllm_config.parallel_config.worker_cls = "llm_bench.backends.vllm.worker.simulated_worker.SimulatedWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        # The worker waits in the core's own thread, so nothing could overlap with it.
        vllm_config.scheduler_config.async_scheduling = False
