"""The ids of a config: `case_id` for what is measured, and `variant_id` for that and where it runs.

Stored results are joined and resumed by these ids, so a config must get the same ones in every release.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from llm_bench.config import command_lines
from llm_bench.config.choices import BACKEND, GROUPS, Group
from llm_bench.config.options import flatten
from llm_bench.config.secrets import without_credentials
from llm_bench.store.layout import STEPS

# A key with one of these names means the same under any backend, scenario or workload, a user's own included.
# Where a case runs is no part of what it measures, and nor is how its load is prepared and sent.
_PLACES = ("backend.python", "backend.base_url", "backend.api_key_env", "scenario.clients", "scenario.prebuild")
# Nor is how it is watched.
_WATCHING = (
    "scenario.time_limit_s",
    "scenario.timeout_s",
    "scenario.max_failure_rate",
    "scenario.profile",
    "workload.save_outputs",
)
# Files and model folders count by their contents.
_FILES = (
    "backend.model",
    "backend.step_model",
    "backend.tokenizer",
    "backend.engine_args.tokenizer",
    "workload.path",
    "scenario.adapters",
    "scenario.checkpoint",
)
_COMMAND = "llm_bench.backends.command.Command"
_SERVE, _CAPACITY = "llm_bench.scenarios.serve.Serve", "llm_bench.scenarios.capacity.Capacity"
_TAIL_BYTES = 1 << 20
# The first release's rule for a secret. It must never change, or ids would change with it.
_LEFT_OUT = re.compile(
    r"(^|[._-])(api[_-]?key|key|token|secret|password|passwd|credentials?|authorization|auth|cookie)$", re.IGNORECASE
)


@dataclass(frozen=True)
class Identity:
    case: dict[str, Any] = field(repr=False)  # the keys that `case_id` is the hash of. They are not masked.
    weights: str | None  # a fingerprint of the weights in local folders
    variant_id: str

    @property
    def case_id(self) -> str:
        return digest(self.case)


def digest(value: Any, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]


@functools.cache
def _frozen_defaults() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(Path(__file__).with_name("frozen_defaults.yaml").read_text(encoding="utf-8"))


def _unlike(keys: Mapping[str, Any], frozen: Mapping[str, Any]) -> dict[str, Any]:
    """A null leaves the choice to llm-bench, and is no part of an id either."""
    return {key: value for key, value in keys.items() if value is not None and value != frozen.get(key)}


def _is_left_out(key: str, value: Any) -> bool:
    if value in (None, "") or isinstance(value, bool):
        return False
    return ".headers." in key or bool(_LEFT_OUT.search(key) and not re.search(r"[._](bos|eos|pad|unk)_token$", key))


def _chosen_keys(group: Group, node: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of one group that differ from their frozen defaults. Its name always counts."""
    frozen = {"clock": "real"} if group is BACKEND else {}  # a user's own class inherits the default backend's keys
    if choice := group.with_target(node["_target_"]):
        frozen = {"_target_": choice.target, **_frozen_defaults()[group.name].get(choice.name, {})}
        if node.get("params"):  # as one value, since a null or an empty object in it counts
            node = {**node, "params": json.dumps(node["params"], sort_keys=True, default=str)}
    chosen = flatten(_unlike(flatten(node), frozen), prefix=f"{group.name}.")
    return {key: value for key, value in chosen.items() if key not in _WATCHING and not _is_left_out(key, value)}


def contents(value: Any) -> Any:
    """Stands for a file or model folder wherever it lies. A hub id stands for itself."""
    if isinstance(value, list):
        return [contents(item) for item in value]
    path = Path(str(value)).expanduser()
    with contextlib.suppress(OSError):  # the launch names the cause
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:12]
        if steps := sorted(path.glob(f"runs/*/{STEPS}")):  # an experiment
            return digest([contents(file) for file in steps])
        if path.is_dir():
            return [contents(file) for file in (path / "config.json", path / "adapter_config.json") if file.exists()]
    return value


def size_and_tail(path: Path) -> tuple[int, str]:
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size - _TAIL_BYTES))
        return size, hashlib.sha256(file.read()).hexdigest()


def _weights(flat: Mapping[str, Any]) -> str | None:
    """Whole files would take minutes to hash, so each counts by its size and its last mebibyte."""
    names = [flat.get("scenario.checkpoint"), *(flat.get("scenario.adapters") or [])]
    if not flat.get("backend.no_weights"):
        names.append(flat.get("backend.model"))
    marks = []
    for name in filter(None, names):
        folder = Path(str(name)).expanduser()
        with contextlib.suppress(OSError):
            for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
                marks.append(size_and_tail(path))
    for path in _files_of_a_command(flat.get("backend.command")) if flat["backend._target_"] == _COMMAND else ():
        with contextlib.suppress(OSError):
            marks.append(size_and_tail(path))
    return digest(marks) if marks else None


def _files_of_a_command(command: Any) -> list[Path]:
    """Its program and its GGUF files. Other files that it names may change by themselves, so inputs.py sees to them."""
    program = shutil.which(command_lines.program(command) or "")
    return ([Path(program)] if program else []) + command_lines.model_files(command)


def _watching(flat: Mapping[str, Any], swept: Sequence[str]) -> dict[str, Any]:
    """Keys that are no part of the case, but must tell two launches of one experiment apart."""
    keys = {
        key: flat[key] for key in swept if key in flat and (key in _WATCHING or key.startswith(("limits.", "tags.")))
    }
    if left_out := sorted(key for key in flat if key.startswith("backend.extra_body.") and flat[key] is None):
        keys["left_out"] = left_out
    if flat.get("scenario.profile"):
        keys["profile"] = True
    if flat.get("workload.save_outputs"):
        keys["save_outputs"] = True
    if flat.get("interleave"):  # start-up times and energy then include the other engines
        keys["interleave"] = True
    if limit_s := flat.get("scenario.time_limit_s"):  # the figures are the same but for their precision
        keys["scenario.time_limit_s"] = limit_s
    if _is_led(flat):
        keys["lead_in"] = True
    return keys


def _sizes_itself(flat: Mapping[str, Any]) -> bool:
    """That is other work than the 100 requests which the same keys once meant."""
    has_size = any(flat.get(key) for key in ("scenario.num_requests", "scenario.duration_s", "workload.path"))
    return flat["scenario._target_"] == _SERVE and not has_size


def _is_led(flat: Mapping[str, Any]) -> bool:
    """Such launches once had no lead-in. They are the same case, but must not be pooled with those."""
    has_turns = flat.get("scenario.rate") and (flat.get("workload.turns") or 1) != 1
    target = flat["scenario._target_"]
    return target == _CAPACITY or (target == _SERVE and bool(flat.get("interleave") or has_turns))


def identify(config: Mapping[str, Any], swept: Sequence[str]) -> Identity:
    """`config` is validated. It is not masked, since what is masked depends on the environment."""
    config = without_credentials(config)
    flat = flatten(config)
    chosen: dict[str, Any] = {}
    for group in GROUPS:
        chosen |= _chosen_keys(group, config[group.name])
    if _sizes_itself(flat):
        chosen["scenario.num_requests"] = "until the tail is known"
    case = {key: contents(value) if key in _FILES else value for key, value in chosen.items() if key not in _PLACES}
    meters = _unlike(config["meters"], _frozen_defaults()["meters"])
    weights = _weights(flat)
    return Identity(case, weights, variant_id=digest([chosen, case, meters, _watching(flat, swept), weights]))
