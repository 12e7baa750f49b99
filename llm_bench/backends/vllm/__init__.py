"""vLLM in three modes.

`spec` says which engine to build, `offline`, `online` and `server` are the ways to reach it, and `backend` joins the
two. `worker/` runs inside vLLM's own processes. vLLM itself is imported only when an engine starts.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llm_bench.backends.options import Ability, BackendOptions
from llm_bench.backends.vllm.compat import version_warning
from llm_bench.backends.vllm.options import Options
from llm_bench.backends.vllm.serve_command import serve_command
from llm_bench.host import machine

if TYPE_CHECKING:
    from llm_bench.backends.vllm.backend import VllmBackend


@dataclass
class Vllm(Options, BackendOptions):
    def create(self) -> VllmBackend:
        from llm_bench.backends.vllm.backend import VllmBackend  # checking a config needs none of the modes

        return VllmBackend(self)

    @classmethod
    def serve_command(cls, keys: Mapping[str, Any]) -> list[str]:
        return serve_command(keys)

    @classmethod
    def abilities(cls) -> Iterable[Ability]:
        version, gpus = machine.vllm_version(), len(machine.visible_gpus())
        if version is None:
            remedy = "pip install 'llm-bench[vllm]' for a GPU; `make install` in a checkout for a CPU"
            yield Ability("backend=vllm", False, remedy)
            return
        on_cpu = version.endswith("+cpu")
        where = "the CPU" if on_cpu else f"{gpus} visible GPU(s)"
        detail = f"vLLM {version} on {where}. {version_warning(version) or ''}"
        yield Ability("backend=vllm", on_cpu or gpus > 0, detail.strip())
        yield Ability("backend.device=simulated", True, "needs no GPU")
        if gpus and not on_cpu:
            yield Ability("scenario=sleep", True, "levels 1 and 2")
        else:
            yield Ability("scenario=sleep", False, "needs an NVIDIA GPU and the official vLLM")
