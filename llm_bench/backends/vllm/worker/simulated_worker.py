"""The worker of the simulated device: it takes a set time a step, and gives one token to each running request."""

from __future__ import annotations

import json
import os
import time
from collections import deque
from typing import Any

import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from llm_bench.backends.vllm.compat import KvCacheHooks, step_output
from llm_bench.plugin import SIMULATED_ENV
from llm_bench.records import now

_CACHE_TOKENS = 1 << 19


class SimulatedWorker(KvCacheHooks, WorkerBase):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self._step_s, self._token_s, self._sequence_s = (ms / 1000 for ms in json.loads(os.environ[SIMULATED_ENV]))
        self._lengths: dict[str, int] = {}  # tokens that a request must have computed before it samples
        self._ends: deque[float] = deque(maxlen=100_000)

    def load_model(self, **_: Any) -> None:
        from vllm.tokenizers import cached_tokenizer_from_config

        # Whole words, so that the detokeniser has ordinary work and holds back no broken character.
        tokenizer = cached_tokenizer_from_config(self.model_config)
        ids = range(min(len(tokenizer), self.model_config.get_vocab_size(), 4096))
        self._words = [id for id in ids if tokenizer.decode([id]).strip().isalnum()][-256:]
        self._turn = 0

    def attention_layers(self) -> dict[str, dict[str, Any]]:
        model = self.model_config
        shape = {
            "block_size": self.cache_config.block_size,
            "num_kv_heads": model.get_num_kv_heads(self.parallel_config),
            "head_size": model.get_head_size(),
            "dtype": model.dtype,
        }
        return {f"layers.{index}.attn": shape for index in range(model.get_num_layers(self.parallel_config))}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        layers = self.attention_layers().values()
        token_bytes = sum(2 * s["num_kv_heads"] * s["head_size"] * s["dtype"].itemsize for s in layers)
        tokens = max(_CACHE_TOKENS, 2 * self.model_config.max_model_len)
        return int(self.cache_config.kv_cache_memory_bytes or token_bytes * tokens)

    def initialize_from_config(self, kv_cache_config: Any) -> None: ...

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def update_max_model_len(self, max_model_len: int) -> None: ...

    def reset_encoder_cache(self) -> None: ...

    def reset_mm_cache(self) -> None: ...

    def execute_model(self, step: Any) -> Any:
        began, lengths, scheduled = now(), self._lengths, step.num_scheduled_tokens
        for id in step.finished_req_ids:
            lengths.pop(id, None)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            lengths[new.req_id] = max(len(new.prompt_token_ids), lengths.get(new.req_id, 0))
            computed[new.req_id] = new.num_computed_tokens
        self._turn += 1
        word = self._words[self._turn % len(self._words)]
        sampled, prefill_tokens = [], 0
        for id, count in scheduled.items():
            samples = computed[id] + count >= lengths[id]
            sampled.append([word] if samples else [])
            lengths[id] += samples
            prefill_tokens += count if count > 1 else 0
        if scheduled:
            cost_s = self._step_s + prefill_tokens * self._token_s + len(scheduled) * self._sequence_s
            if (left_s := began + cost_s - now()) > 0:
                time.sleep(left_s)
            self._ends.append(now())
        return step_output(ModelRunnerOutput, list(scheduled), sampled)

    def step_ends(self) -> list[float]:
        """When each step since the last call ended: ground truth for the harness's own stamps."""
        ends = list(self._ends)
        self._ends.clear()
        return ends
