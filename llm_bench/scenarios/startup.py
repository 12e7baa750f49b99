"""Cold and warm start, split into phases. Each is a new process; the warm one finds the caches of the cold."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llm_bench.backends.base import Backend, Needs
from llm_bench.bench import Bench
from llm_bench.errors import RunError, Unsupported
from llm_bench.host.remote_object import RemoteObject
from llm_bench.load.driver import Plan, drive
from llm_bench.records import Fact, Request, Window, now
from llm_bench.scenarios.base import Scenario
from llm_bench.scenarios.canary import canary, chain

_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_PROBE_TOKENS = 4


class ColdStart:
    """Runs as a helper process, so that the run's own process has imported nothing when it starts warm."""

    def measure(self, backend: Backend, request: Request, timeout_s: float) -> tuple[Any, ...]:
        try:
            backend.open_model()
            load = Window(now())
            settings = dict(backend.start())
            load.end = now()
            asked = drive(backend, Plan([], side=[chain(request)]), itertools.count(-1, -1), timeout_s)
            return load, asked, dict(backend.start_phases()), settings
        finally:
            backend.stop()


@dataclass
class Startup(Scenario):
    def prepare(self, bench: Bench) -> Needs:
        if not bench.backend.local:
            raise Unsupported("the harness does not start this server, so it cannot time the start")
        os.environ.update({name: str(self.scratch / name.lower()) for name in _CACHES})
        if bench.model.folder and sys.platform == "linux":
            for path in [*bench.model.folder.glob("*.safetensors"), *bench.model.folder.glob("*.bin")]:
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return Needs()

    def start(self, bench: Bench) -> None:
        request = canary(bench, output_len=_PROBE_TOKENS)
        bench.emit("stage", stage="load", label="cold")
        helper = RemoteObject("cold start", "llm_bench.scenarios.startup.ColdStart")
        try:
            self._store(bench, "cold", *helper.call("measure", bench.backend, request, self.timeout_s))
        finally:
            helper.close()
        load = bench.start(store=False)
        asked = bench.run(Plan([], side=[chain(request)]))
        self._store(bench, "warm", load, asked, bench.backend.start_phases(), bench.settings)

    def measure(self, bench: Bench) -> None:
        """Both starts are stored by now."""

    def _store(
        self, bench: Bench, start: str, load: Window, asked: Window, phases: Mapping[str, float], settings: Mapping
    ) -> None:
        (done,) = asked.done
        if done.first is None or done.reply.status != "ok" or done.reply.output_tokens != _PROBE_TOKENS:
            cause = done.reply.error or f"it gave {done.reply.output_tokens} tokens, not {_PROBE_TOKENS}"
            raise RunError(f"the health probe failed after the {start} start: {cause}")
        load_s, first_s = load.end - load.start, done.first - done.due
        parts = {**phases, "other": load_s - sum(phases.values()), "first_token": first_s, "": load_s + first_s}
        limits = [settings[key] for key in ("max_model_len", "kv_cache_tokens") if settings.get(key)]
        facts = [
            *(Fact("startup_time", "s", seconds, phase) for phase, seconds in parts.items()),
            Fact("load_time", "s", load_s),
            Fact("kv_cache_blocks", "count", settings.get("kv_cache_blocks")),
            Fact("max_sequence_len", "tokens", min(limits, default=bench.model.max_len)),
            Fact("healthy", "count", 1),
        ]
        bench.files.add_trial("load", {"start": start}, Window(load.start, asked.end, done=asked.done), facts)
