"""The `vllm serve` command line that has the engine arguments of a config."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from llm_bench.config.masking import MASK
from llm_bench.config.secret_names import is_secret

# vLLM's other switches can be turned off with `--no-`.
_ONLY_ON = ("disable_log_stats", "aggregate_engine_logging", "data_parallel_multi_port_external_lb", "headless", "grpc")


def serve_command(keys: Mapping[str, Any]) -> list[str]:
    """It loads the real weights on a real device, and leaves secrets to the environment."""
    args = keys.get("engine_args") or {}
    public = {name: value for name, value in args.items() if MASK not in str(value) and not is_secret(name, value)}
    flags = [word for name, value in public.items() for word in _flag(name, value)]
    return ["vllm", "serve", str(keys.get("model")), *flags]


def _flag(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    if value is False and name not in _ONLY_ON:
        yield f"--no-{flag}"
    elif value is True:
        yield f"--{flag}"
    elif value is not False and value is not None and value != []:
        yield f"--{flag}"
        items = value if isinstance(value, list) else [value]
        yield from (json.dumps(item) if isinstance(item, dict) else str(item) for item in items)
