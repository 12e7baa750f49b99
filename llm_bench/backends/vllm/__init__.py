"""vLLM in three modes. The engine itself is imported only when one starts."""

from __future__ import annotations

from dataclasses import dataclass

from llm_bench.backends.base import Backend
from llm_bench.backends.vllm.offline import OfflineBackend
from llm_bench.backends.vllm.online import OnlineBackend
from llm_bench.backends.vllm.options import Options
from llm_bench.backends.vllm.server import ServerBackend


@dataclass
class Vllm(Options):
    def create(self) -> Backend:
        if self.serving_mode == "server":
            return ServerBackend(self)
        return OnlineBackend(self) if self.serving_mode == "online" else OfflineBackend(self)
