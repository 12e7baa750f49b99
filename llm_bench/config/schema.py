"""The config's schema, its validation, and the identity of the case that it describes."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import pkgutil
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from llm_bench.config.options import LABELS, Positive, Text, Whole, convert, flatten, instantiate
from llm_bench.config.secrets import Redactor, is_secret
from llm_bench.errors import UsageError
from llm_bench.meters.options import Meters
from llm_bench.moved import current_target

GROUPS = {
    "backend": {
        "vllm": "llm_bench.backends.vllm.Vllm",
        "transformers": "llm_bench.backends.transformers.Transformers",
        "openai": "llm_bench.backends.openai.OpenAI",
    },
    "scenario": {
        "batch": "llm_bench.scenarios.batch.Batch",
        "serve": "llm_bench.scenarios.serve.Serve",
        "capacity": "llm_bench.scenarios.capacity.Capacity",
        "lora": "llm_bench.scenarios.lora.Lora",
        "weight_sync": "llm_bench.scenarios.weight_sync.WeightSync",
        "sleep": "llm_bench.scenarios.sleep.SleepWake",
        "startup": "llm_bench.scenarios.startup.Startup",
    },
    "workload": {"synthetic": "llm_bench.workloads.synthetic.Synthetic", "file": "llm_bench.workloads.file.File"},
}
# Where a case runs, and how patiently it is watched, are no part of what it measures.
_PLACES = ("backend.python", "backend.base_url", "backend.api_key_env")
_PATIENCE = ("scenario.timeout_s", "scenario.max_failure_rate", "scenario.profile")
_WATCHING = (*_PATIENCE, "limits.")
_FILES = (
    "backend.model",
    "backend.tokenizer",
    "backend.engine_args.tokenizer",
    "workload.path",
    "scenario.adapters",
    "scenario.checkpoint",
)
_POINT_KEYS = (
    "workload.input_len",
    "workload.output_len",
    "scenario.batch_size",
    "scenario.concurrency",
    "scenario.rate",
)


@dataclass
class Limits:
    start_s: Positive = 1800.0
    stall_s: Positive | None = None  # by default twice scenario.timeout_s, and 30 s


@dataclass
class Root:
    backend: dict[str, Any] = field(default_factory=dict)
    scenario: dict[str, Any] = field(default_factory=dict)
    workload: dict[str, Any] = field(default_factory=dict)
    meters: Meters = field(default_factory=Meters)
    limits: Limits = field(default_factory=Limits)
    repeat: Whole = 0
    output_dir: Text | None = None


def defaults(kind: type) -> dict[str, Any]:
    found = {
        f.name: f.default_factory() if callable(f.default_factory) else f.default for f in dataclasses.fields(kind)
    }
    return dict(msgspec.to_builtins(found))


def group_defaults(group: str, name: str) -> dict[str, Any]:
    target = GROUPS[group][name]
    labels = {"_target_": target, "name": name} | ({"python": None} if group == "backend" else {})
    return labels | defaults(pkgutil.resolve_name(target))


def _complete(group: str, node: dict[str, Any]) -> dict[str, Any]:
    """A packaged target is checked here and gets its defaults. A user's is imported only in the run's process."""
    known = GROUPS[group]
    if "_target_" not in node:
        name = node.get("name", next(iter(known)))
        if name not in known:
            raise UsageError(f"{group}.name={name} needs {group}._target_, or one of the names {', '.join(known)}")
        node = {"_target_": known[name], **node}
    target = current_target(str(node["_target_"]))
    own_name = next((name for name, path in known.items() if path == target), None)
    if own_name is None:
        return {**node, "name": node.get("name") or target.rpartition(".")[2]}
    if node.get("name", own_name) != own_name and node["name"] in known:
        raise UsageError(f"to choose another {group}, write {group}={node['name']}, not {group}.name")
    labels = {key: node[key] for key in LABELS if key in node} | {"_target_": target}
    return {"name": own_name, **labels, **dataclasses.asdict(instantiate(node, group))}


def validate(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The whole config, with every default filled in. Imports no engine."""
    config = dataclasses.asdict(convert(keys, Root))
    for group in GROUPS:
        config[group] = _complete(group, config[group])
    if (python := config["backend"].get("python")) and not shutil.which(Path(str(python)).expanduser()):
        raise UsageError(f"backend.python={python} is not a program. Give the bin/python of a virtual environment.")
    if (path := config["workload"].get("path")) and not Path(path).expanduser().is_file():
        raise UsageError(f"workload.path={path} is not a file")
    return dict(config)


def digest(value: Any, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]


def _contents(value: Any) -> Any:
    """Stands for a file or model folder wherever it lies. A hub id stands for itself."""
    if isinstance(value, list):
        return [_contents(item) for item in value]
    path = Path(str(value)).expanduser()
    try:
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:12]
        if path.is_dir():
            return [_contents(file) for file in (path / "config.json", path / "adapter_config.json") if file.exists()]
    except OSError:
        pass  # the run names the cause
    return value


def _weights(flat: Mapping[str, Any]) -> str | None:
    """A fingerprint of the weights in local folders, from each file's size and its last mebibyte."""
    folders = [flat.get("scenario.checkpoint"), *(flat.get("scenario.adapters") or [])]
    folders += [] if flat.get("backend.no_weights") else [flat.get("backend.model")]
    marks = []
    for folder in (Path(str(folder)).expanduser() for folder in folders if folder):
        with contextlib.suppress(OSError):
            for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
                with path.open("rb") as file:
                    file.seek(max(0, (size := path.stat().st_size) - (1 << 20)))
                    marks.append([size, hashlib.sha256(file.read()).hexdigest()])
    return digest(marks) if marks else None


def _chosen(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that differ from their defaults, so that a key added in a later release leaves ids as they were."""
    chosen = {}
    for group, known in GROUPS.items():
        node = config[group]
        name = next((name for name, target in known.items() if target == node["_target_"]), None)
        usual = flatten(group_defaults(group, name), f"{group}.") if name else {}
        for key, value in flatten(node, f"{group}.").items():
            if (
                (key == f"{group}.name" or value != usual.get(key))
                and key not in _PATIENCE
                and not is_secret(key, value)
            ):
                chosen[key] = value
    return chosen


def _label(config: Mapping[str, Any], swept: Sequence[str]) -> str:
    backend, flat = config["backend"], flatten(config)
    words = [backend.get("serving_mode") or backend["name"]]
    words += ["inline"] if backend.get("core") == "inline" else []
    words += ["(simulated)"] if backend.get("device") == "simulated" else []
    in_points = (
        _POINT_KEYS
        if config["scenario"]["name"] in ("batch", "serve") and config["workload"]["name"] == "synthetic"
        else ()
    )
    for key in swept:
        if key not in ("backend", "backend.serving_mode", "backend.core", *in_points):
            inner = {name: value for name, value in flat.items() if name.startswith(f"{key}.")}
            value = flat.get(f"{key}.name") or flat.get(key, digest(inner, 6) if inner else None)
            words.append(f"{key.rpartition('.')[2]}={value}")
    return " ".join(words)


@dataclass(frozen=True)
class Job:
    """One launch. `config` may hold secrets, and `public` does not."""

    config: dict[str, Any] = field(repr=False)
    public: dict[str, Any]
    case: dict[str, Any]
    weights: str | None
    variant_id: str  # the case, and the place where it runs
    swept: tuple[str, ...]
    import_paths: tuple[str, ...]

    @classmethod
    def of(cls, keys: Mapping[str, Any], swept: Sequence[str] = (), import_paths: Sequence[str] = ()) -> Job:
        config = validate(keys)
        public = Redactor(config).tree(config)
        chosen = _chosen(public)
        case = {
            key: _contents(value) if key in _FILES else value for key, value in chosen.items() if key not in _PLACES
        }
        flat = flatten(public)
        also = {key: flat[key] for key in swept if key in flat and key not in chosen and key.startswith(_WATCHING)}
        also |= {"profile": True} if flat.get("scenario.profile") else {}
        weights = _weights(flat)
        usual = flatten(defaults(Meters))
        meters = {key: value for key, value in public["meters"].items() if value != usual[key]}
        variant_id = digest([chosen, case, meters, also, weights])
        return cls(config, public, case, weights, variant_id, tuple(swept), tuple(import_paths))

    @property
    def case_id(self) -> str:
        return digest(self.case)

    @property
    def label(self) -> str:
        return _label(self.public, self.swept)

    @property
    def run_id(self) -> str:
        """A folder's name: short and safe, whatever the overrides hold."""
        backend = self.public["backend"]
        words = "-".join(
            str(word)
            for word in (backend["name"], backend.get("serving_mode"), self.public["scenario"]["name"])
            if word
        )
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', words)[:60].lstrip('-')}-{self.variant_id}-r{self.public['repeat']}"
