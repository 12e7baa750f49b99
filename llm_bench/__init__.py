"""Compare vLLM's engine modes, and catch performance regressions.

Names are imported on first use, because vLLM's plugin loader and every run's process import this package.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llm_bench.analysis.gate import Comparison, compare
    from llm_bench.analysis.report import report
    from llm_bench.analysis.tables import Results, read
    from llm_bench.api import run
    from llm_bench.backends.base import Backend, EngineError
    from llm_bench.errors import RunError, UsageError
    from llm_bench.records import Command, Reply, Request

__version__ = "0.1.0"
__all__ = [
    "Backend", "Command", "Comparison", "EngineError", "Reply", "Request", "Results", "RunError", "UsageError",
    "compare", "read", "report", "run",
]  # fmt: skip
_HOMES = {
    "api": "run",
    "analysis.gate": "Comparison compare",
    "analysis.report": "report",
    "analysis.tables": "Results read",
    "backends.base": "Backend EngineError",
    "errors": "RunError UsageError",
    "records": "Command Reply Request",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"llm_bench.{module}"), name)
    raise AttributeError(f"module 'llm_bench' has no attribute {name!r}")
