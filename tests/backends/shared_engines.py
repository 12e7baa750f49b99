"""Starting vLLM takes most of a minute, so tests share each engine."""

import os
from unittest import mock

from llm_bench.backends.base import Needs, Traffic
from llm_bench.backends.vllm import Vllm
from tests.helpers import need_module

MODES = {
    "offline": {},
    "inline": {"core": "inline"},
    "online": {"serving_mode": "online"},
    "server": {"serving_mode": "server", "routing": "sticky"},
}


def engine(model, mode, needs=None, engine_args=None, traffic=None, **keys):
    need_module("vllm")
    args = {
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 1024,
        "kv_cache_memory_bytes": 64 << 20,
        **(engine_args or {}),
    }
    backend = Vllm(model=str(model), no_weights=True, engine_args=args, **MODES[mode], **keys).create()
    backend.needs = needs or Needs()
    backend.plan_for(traffic or Traffic())
    # Even an eager engine compiles its log-probability kernel, which takes a minute on a CPU.
    with mock.patch.dict(os.environ, TORCH_COMPILE_DISABLE="1"):
        try:
            settings = backend.start()
            backend.settings, backend.start = settings, lambda: settings
            yield backend
        finally:
            backend.stop()
            backend.stop()
