"""Imports vLLM more quickly where the load time says little anyway: in a forecast, or beside other engines.

The garbage collector takes a third of the import's time, and finds next to nothing.
"""

from __future__ import annotations

import gc
import importlib
import os

QUICK_IMPORT_ENV = "LLM_BENCH_QUICK_IMPORT"


def import_quickly_if_asked(*modules: str) -> None:
    """A process that vLLM spawns first imports its parent's main module, which therefore calls this too."""
    if os.environ.get(QUICK_IMPORT_ENV):
        gc.disable()
        try:
            for module in modules or ("vllm.v1.engine.core",):
                importlib.import_module(module)
        finally:
            gc.freeze()  # as every one of these processes does anyway, once the engine has started
            gc.enable()
