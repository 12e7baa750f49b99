"""Compare vLLM's engine modes, and catch performance regressions.

Names are imported on first use, because vLLM's plugin loader and every run's process import this package.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llm_bench.analysis.results.results import Results, read
    from llm_bench.api import bisect, gate, run, tune
    from llm_bench.backends.base import Backend, EngineError
    from llm_bench.errors import RunError, UsageError
    from llm_bench.records import Command, Reply, Request
    from llm_bench.workflows.gate.comparison import Comparison, compare
    from llm_bench.workflows.history.report import History, history
    from llm_bench.workflows.report import report
    from llm_bench.workflows.tune.result import Tuning

__version__ = "0.1.0"
__all__ = [
    "Backend", "Command", "Comparison", "EngineError", "History", "Reply", "Request", "Results", "RunError",
    "Tuning", "UsageError", "bisect", "compare", "gate", "history", "read", "report", "run", "tune",
]  # fmt: skip
_HOMES = {
    "Backend": "backends.base",
    "Command": "records",
    "Comparison": "workflows.gate.comparison",
    "EngineError": "backends.base",
    "History": "workflows.history.report",
    "Reply": "records",
    "Request": "records",
    "Results": "analysis.results.results",
    "RunError": "errors",
    "Tuning": "workflows.tune.result",
    "UsageError": "errors",
    "bisect": "api",
    "compare": "workflows.gate.comparison",
    "gate": "api",
    "history": "workflows.history.report",
    "read": "analysis.results.results",
    "report": "workflows.report",
    "run": "api",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llm_bench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"llm_bench.{_HOMES[name]}"), name)
