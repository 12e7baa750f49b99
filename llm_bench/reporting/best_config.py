"""best.yaml, and the command line that serves the same engine."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from llm_bench.config.choices import BACKEND, GROUPS
from llm_bench.config.masking import MASK
from llm_bench.config.options import defaults
from llm_bench.config.schema import Root
from llm_bench.reporting.plain_text import wrapped
from llm_bench.store.run_record import RunRecord
from llm_bench.store.tuning import TuningRecord


def as_yaml(record: RunRecord, search: TuningRecord, answer: Sequence[str]) -> str:
    """A config that needs no other file of the user's, and lists only what differs from the defaults."""
    config = record.config
    chosen: list[Any] = ["llm_bench_schema"]
    own: dict[str, Any] = {}
    hydra: dict[str, Any] = {"job": {"env_set": search.variables}} if search.variables else {}
    for group in GROUPS:
        if choice := group.with_target(config[group.name]["_target_"]):
            chosen.append({group.name: choice.name})
        else:  # a user's class is looked for where it was found
            hydra["searchpath"] = [f"file://{path}" for path in search.import_paths]
        own[group.name] = _unlike(config[group.name], group.default_node(choice) if choice else {})
    own |= {key: _unlike(config[key], defaults(Root)[key]) for key in ("meters", "limits")}
    content = _runnable({key: node for key, node in (own | {"hydra": hydra}).items() if node}, search.secrets)
    text = OmegaConf.to_yaml({"defaults": [*chosen, "_self_"], **content})
    remarks = [*answer, "Give each ??? its secret on the command line."] if "???" in text else answer
    return "".join(f"# {line}\n" for line in wrapped([" ".join(remarks)])) + text


def _unlike(node: Mapping[str, Any], default: Mapping[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in node.items() if key not in default or value != default[key]}
    return {
        key: _unlike(value, default[key]) if isinstance(value, dict) and isinstance(default.get(key), dict) else value
        for key, value in changed.items()
    }


def _runnable(value: Any, secrets: Mapping[str, str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _runnable(inner, secrets, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if MASK in str(value):
        return secrets.get(key, "???")
    if isinstance(value, list):
        return [_runnable(inner, secrets, key) for inner in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def serve_line(record: RunRecord, search: TuningRecord) -> str:
    """Nothing if the backend has no server of its own."""
    words = BACKEND.options_class(record.config["backend"]).serve_command(record.config["backend"])
    variables = [f"{name}={shlex.quote(value)}" for name, value in search.variables.items() if MASK not in value]
    return " ".join([*variables, shlex.join(words)]) if words else ""
