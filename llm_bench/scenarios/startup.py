"""Cold and warm start, split into phases. Each is a new process; the warm one finds the caches of the cold."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llm_bench.analysis.metrics import catalog
from llm_bench.backends.base import Backend, Needs
from llm_bench.bench import Bench
from llm_bench.errors import RunError, Unsupported
from llm_bench.host.remote_object import RemoteObject
from llm_bench.load.driver import drive
from llm_bench.records import Point, Request, TrialKind, Window, now
from llm_bench.scenarios.base import Scenario
from llm_bench.scenarios.canary import canary, in_sequence

_CANARY_TOKENS = 4
# Where vLLM and its libraries keep what they have compiled or tuned.
_CACHES = (
    "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE", "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", "DG_JIT_CACHE_DIR", "CUTE_DSL_CACHE_DIR",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "TILELANG_CACHE_DIR", "TVM_FFI_CACHE_DIR", "QUACK_CACHE_DIR",
    "HUMMING_CACHE_DIR",
)  # fmt: skip


class Start(NamedTuple):
    load: Window
    first_request: Window
    phases: Mapping[str, float]  # the seconds of `load` that the backend can account for
    settings: Mapping[str, Any]


class ColdStart:
    """Runs in a process of its own, so that the launch's process has imported nothing when it starts warm."""

    def measure(self, backend: Backend, request: Request, timeout_s: float) -> Start:
        try:
            backend.open_model()
            load = Window(now())
            settings = dict(backend.start())
            load.end = now()
            ids = itertools.count(-1, -1)  # apart from those of the launch's own process
            first_request = drive(backend, in_sequence(request), ids, timeout_s)
            return Start(load, first_request, dict(backend.start_phases()), settings)
        finally:
            backend.stop()


def start_apart(bench: Bench, name: str, request: Request) -> Start:
    """Start the engine in another process, send it one request, and stop it."""
    bench.loading(name)
    apart = RemoteObject(f"{name} start", "llm_bench.scenarios.startup.ColdStart")
    try:
        start: Start = apart.call("measure", bench.backend, request, bench.timeout_s)
        return start
    finally:
        apart.close()


@dataclass
class Startup(Scenario):
    headline_metrics = ("startup_time", "load_time", "max_sequence_len")
    gated_metrics = ("startup_time",)
    needs_generation = True
    can_be_forecast = False

    def prepare(self, bench: Bench) -> Needs:
        if bench.backend.virtual:
            raise Unsupported("a virtual clock cannot time the start")
        if not bench.backend.local:
            raise Unsupported("the harness does not start this server, so it cannot time the start")
        empty_caches(bench)
        return Needs()

    def before_start(self, bench: Bench) -> None:
        self._request = request = canary(bench, output_len=_CANARY_TOKENS)
        _store(bench, "cold", start_apart(bench, "cold", request))

    def after_start(self, bench: Bench, load: Window) -> None:
        first_request = bench.run(in_sequence(self._request))
        _store(bench, "warm", Start(load, first_request, bench.backend.start_phases(), bench.settings))

    def measure(self, bench: Bench) -> None:
        """Both starts are stored by now."""


def _store(bench: Bench, name: str, start: Start) -> None:
    (done,) = start.first_request.done
    if done.first is None or done.reply.status != "ok" or done.reply.output_tokens != _CANARY_TOKENS:
        cause = done.reply.error or f"it gave {done.reply.output_tokens} tokens, not {_CANARY_TOKENS}"
        raise RunError(f"the first request failed after the {name} start: {cause}")
    load_s, first_token_s = start.load.length_s, done.first - done.due
    phases = {**start.phases, "other": load_s - sum(start.phases.values()), "first_token": first_token_s}
    one_cache = (start.settings.get("kv_cache_tokens") or 0) // start.settings.get("data_parallel_size", 1)
    limits = [limit for limit in (start.settings.get("max_model_len"), one_cache) if limit]
    facts = [
        *(catalog.STARTUP_TIME.fact(seconds, phase) for phase, seconds in phases.items()),
        catalog.STARTUP_TIME.fact(load_s + first_token_s),
        catalog.LOAD_TIME.fact(load_s),
        catalog.KV_CACHE_BLOCKS.fact(start.settings.get("kv_cache_blocks")),
        catalog.MAX_SEQUENCE_LEN.fact(min(limits, default=bench.model.max_len)),
        catalog.HEALTHY.fact(1),
    ]
    window = Window(start.load.start, start.first_request.end, done=[done])
    bench.files.add_trial(TrialKind.LOAD, Point(start=name), window, facts)


def empty_caches(bench: Bench) -> None:
    """The launch gets new compile caches, and its weights leave the page cache."""
    # FlashInfer downloads some kernels into its workspace, and a download is no part of a start.
    if not importlib.util.find_spec("flashinfer_cubin"):  # the variable would hide that package's
        workspace = os.environ.get("FLASHINFER_WORKSPACE_BASE", Path.home())
        os.environ.setdefault("FLASHINFER_CUBIN_DIR", f"{workspace}/.cache/flashinfer/cubins")
    os.environ.update({name: str(bench.scratch / name.lower()) for name in _CACHES})
    folder = bench.model.folder
    in_folder = [*folder.glob("*.safetensors"), *folder.glob("*.bin")] if folder else []
    if sys.platform == "linux":
        for path in (*in_folder, *bench.backend.other_weight_files()):
            with path.open("rb") as file:
                with contextlib.suppress(OSError):  # a read-only file system may refuse
                    os.fsync(file.fileno())  # a file that has just been downloaded stays cached until it is written
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
