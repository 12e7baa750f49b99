"""The worker of the simulated device: it takes a step model's times, and gives each running request one token."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from llm_bench.backends.vllm.compat import KvCacheHooks, is_sized_after_warm_up, step_output
from llm_bench.backends.vllm.model_sizes import parameter_count
from llm_bench.backends.vllm.spec import SIMULATED_CACHE_TOKENS
from llm_bench.backends.vllm.worker.device import SimulatedDevice
from llm_bench.forecast.step_model import StepModel, StepShape
from llm_bench.plugin import SIMULATED_ENV
from llm_bench.records import SYSTEM_CLOCK, Clock
from llm_bench.weights.shapes import Architecture

_IDS_SEARCHED_FOR_WORDS = 4096
_WORDS_USED = 256
_RESERVED_OVER_FINAL = 2  # of a cache that is cut to size after the warm-up


class _RunningStep(AsyncModelRunnerOutput):
    """As on a GPU, the host is free until it asks for the step's tokens."""

    def __init__(self, output: Any, end: float, clock: Clock) -> None:
        self._output, self._end, self._clock = output, end, clock

    def get_output(self) -> Any:
        if (left_s := self._end - self._clock.now()) > 0:  # even a sleep of no length costs time
            self._clock.sleep(left_s)
        return self._output

    def get_kv_connector_output(self) -> None:
        return None


class SimulatedWorker(KvCacheHooks, WorkerBase):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.use(msgspec.json.decode(os.environ[SIMULATED_ENV], type=StepModel), SYSTEM_CLOCK)
        self._prompt_lengths: dict[str, int] = {}
        self._busy_until = 0.0
        self._step_ends: deque[float] = deque(maxlen=100_000)

    def use(self, model: StepModel, clock: Clock) -> None:
        self._step_model, self._clock = model, clock

    def load_model(self, **_: Any) -> None:
        from vllm.tokenizers import cached_tokenizer_from_config

        # The output is whole words, so that the detokeniser has ordinary work and holds back no broken character.
        tokenizer = cached_tokenizer_from_config(self.model_config)
        ids = range(min(len(tokenizer), self.model_config.get_vocab_size(), _IDS_SEARCHED_FOR_WORDS))
        word_ids = [id for id in ids if tokenizer.decode([id]).strip().isalnum()]
        self._word_ids = word_ids[-_WORDS_USED:]
        architecture = Architecture(self.model_config.hf_config.to_dict())
        count = None if self.model_config.quantization else parameter_count(architecture, here=True)
        own_share = count and count * self.model_config.dtype.itemsize // self.parallel_config.world_size
        self.simulated_device = SimulatedDevice(own_share)

    def attention_layers(self) -> dict[str, dict[str, Any]]:
        model = self.model_config
        layer = {
            "block_size": self.cache_config.block_size,
            "num_kv_heads": model.get_num_kv_heads(self.parallel_config),
            "head_size": model.get_head_size(),
            "dtype": model.dtype,
        }
        own_layers = range(*model.get_layers_start_end_indices(self.parallel_config))
        return {f"layers.{index}.attn": layer for index in own_layers}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        bytes_per_token = 0
        for layer in self.attention_layers().values():
            key_bytes = layer["num_kv_heads"] * layer["head_size"] * layer["dtype"].itemsize
            bytes_per_token += 2 * key_bytes  # a key and a value
        tokens = max(SIMULATED_CACHE_TOKENS, 2 * self.model_config.max_model_len)
        if is_sized_after_warm_up(self.cache_config):
            tokens *= _RESERVED_OVER_FINAL
        return int(bytes_per_token * tokens)

    def extensible_kv_cache_unsupported_reason(self) -> None:
        return None

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._blocks = kv_cache_config.num_blocks
        self.simulated_device.kv_cache_bytes = max(tensor.size for tensor in kv_cache_config.kv_cache_tensors)

    def compile_or_warm_up_model(self) -> Any:
        if is_sized_after_warm_up(self.cache_config):
            return CompilationTimes(0.0, 0.0, num_kv_blocks=self._blocks // _RESERVED_OVER_FINAL)
        return CompilationTimes(0.0, 0.0)

    def extend_kv_cache(self, num_blocks: int) -> None:
        device = self.simulated_device
        device.kv_cache_bytes = device.kv_cache_bytes * num_blocks // self._blocks

    def sleep(self, level: int = 1) -> None:
        self.simulated_device.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self.simulated_device.wake(tags)

    def reload_weights(self, weights_iterator: Iterable[tuple[str, Any]]) -> None:
        self.simulated_device.load(tensor for _, tensor in weights_iterator)

    def execute_dummy_batch(self) -> None: ...

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def update_max_model_len(self, max_model_len: int) -> None: ...

    def reset_encoder_cache(self) -> None: ...

    def reset_mm_cache(self) -> None: ...

    def execute_model(self, step: Any) -> Any:
        """A step begins once the device has finished the one before, which asynchronous scheduling does not await."""
        began = max(self._clock.now(), self._busy_until)
        scheduled = step.num_scheduled_tokens
        tokens, shape = self._sample(step)
        output = step_output(ModelRunnerOutput, list(scheduled), tokens)
        if not scheduled:
            return output
        if self.simulated_device.asleep:
            raise RuntimeError("a step was scheduled while the device's memory was asleep")
        self._busy_until = max(self._clock.now(), began + self._step_model.step_s(shape))
        self._step_ends.append(self._busy_until)
        self._running = _RunningStep(output, self._busy_until, self._clock)
        return None

    def sample_tokens(self, grammar_output: Any) -> _RunningStep:
        return self._running

    def _sample(self, step: Any) -> tuple[list[list[int]], StepShape]:
        """The step's shape, and each request's new tokens: one, or none while its prefill is unfinished.

        The lengths are the scheduler's, since it may drop a token that was on its way when it preempted the request.
        """
        prompts, cached = self._prompt_lengths, step.scheduled_cached_reqs
        for id in step.finished_req_ids:
            prompts.pop(id, None)
        states = zip(cached.req_ids, cached.num_computed_tokens, cached.num_output_tokens, strict=True)
        progress = {id: (computed, prompts[id] + outputs) for id, computed, outputs in states}
        for new in step.scheduled_new_reqs:  # a preempted request may come back as a new one, with its reply so far
            prompts[new.req_id] = len(new.prompt_token_ids)
            progress[new.req_id] = new.num_computed_tokens, len(new.prefill_token_ids or new.prompt_token_ids)
        word_ids, weights = self._word_ids, self.simulated_device.weights_checksum()
        sampled, prefilling, tokens, pairs, context = [], 0, 0, 0.0, 0
        for id, count in step.num_scheduled_tokens.items():
            computed, length = progress[id]
            if count > 1:
                prefilling, tokens, pairs = prefilling + 1, tokens + count, pairs + count * (computed + count / 2)
            else:
                context += computed
            # As with a real model, the same prompt gets the same reply until the weights change.
            sampled.append([word_ids[hash((weights, length)) % len(word_ids)]] if computed + count >= length else [])
        return sampled, StepShape(prefilling, tokens, pairs, len(sampled) - prefilling, context)

    def step_ends(self) -> list[float]:
        """When each step since the last call ended: ground truth for the harness's own stamps."""
        ends = list(self._step_ends)
        self._step_ends.clear()
        return ends
