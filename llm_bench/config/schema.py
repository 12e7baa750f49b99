"""The top level of a config, and the validation of a whole one, with any JSON that was pasted into it."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from llm_bench.config import hints
from llm_bench.config.choices import GROUPS, Group
from llm_bench.config.limits import check_override, check_tokens_at_once, check_tree
from llm_bench.config.meters import Meters
from llm_bench.config.options import LABELS, Positive, Text, Whole, convert, flatten, instantiate
from llm_bench.config.secrets import printable
from llm_bench.config.times import without_units
from llm_bench.errors import UsageError
from llm_bench.records.metrics import PERCENTILES, Metric

# The keys whose values are mappings. The values in the first three may be mappings or lists in their turn.
_OF_ANY_VALUES = ("backend.engine_args", "backend.extra_body", "workload.params")
_MAPPINGS = (*_OF_ANY_VALUES, "backend.headers", "workload.columns", "scenario.slo")
# The ends of names whose value may look like JSON.
_TEXTS = ("template", "regex", "grammar", "structural_tag", "prompt")
Percentiles = Annotated[
    list[Annotated[int, msgspec.Meta(ge=1, le=99)] | Annotated[float, msgspec.Meta(ge=1, le=99.9999)]],
    msgspec.Meta(min_length=1, max_length=100),
]


@dataclass
class Limits:
    start_s: Positive = 1800.0
    stall_s: Positive | None = None  # by default twice scenario.timeout_s, and 30 s


@dataclass
class Root:
    """The keys of the three groups depend on the choice, so each is checked against its own dataclass."""

    backend: dict[str, Any] = field(default_factory=dict)
    scenario: dict[str, Any] = field(default_factory=dict)
    workload: dict[str, Any] = field(default_factory=dict)
    meters: Meters = field(default_factory=Meters)
    limits: Limits = field(default_factory=Limits)
    repeat: Whole = 0
    interleave: bool = False
    resume: bool = True
    output_dir: Text | None = None
    tags: dict[str, Any] = field(default_factory=dict)
    percentiles: Percentiles = field(default_factory=lambda: list(PERCENTILES))


def checked_percentiles(percentiles: Any) -> list[float]:
    listed = list(percentiles) if isinstance(percentiles, tuple) else percentiles
    return convert({"percentiles": listed}, Root).percentiles


def refuse_unknown_stat(metric: Metric, stat: str, config: Mapping[str, Any]) -> None:
    if stat not in ("", *(stats := metric.stats(config["percentiles"]))):
        more = " The key percentiles adds others." if stats[1:] else ""
        raise UsageError(f"{metric.name} has no statistic {stat}. It has: {', '.join(stats)}.{more}")


def _with_target(group: Group, node: dict[str, Any]) -> dict[str, Any]:
    if "_target_" in node:
        return node
    name = node.get("name", group.default)
    if not isinstance(name, str) or name not in group.choices:
        names = ", ".join(group.choices)
        raise UsageError(f"{group.name}.name={name} needs {group.name}._target_, or one of the names {names}")
    return {"_target_": group.choices[name].target, **node}


def _complete(group: Group, node: dict[str, Any]) -> dict[str, Any]:
    """A packaged target is checked here and gets its defaults. A user's is imported only in the launch's process."""
    node = _with_target(group, node)
    target = str(node["_target_"])
    choice = group.with_target(target)
    if choice is None:
        return {**node, "name": node.get("name") or target.rpartition(".")[2]}
    name = node.get("name", choice.name)
    if name != choice.name and name in group.choices:
        raise UsageError(f"to choose another {group.name}, write {group.name}={name}, not {group.name}.name")
    node = {**node, "_target_": choice.target}
    if getattr(choice.options, "replaces_any_load", False):
        of_others = {key for other in group.choices.values() for key in other.keys} - choice.keys
        node = {key: value for key, value in node.items() if key not in of_others}
    hints.refuse_misplaced(group, choice, (key for key in node if key not in LABELS))
    if node.get("rate") == math.inf or (isinstance(node.get("rate"), list) and math.inf in node["rate"]):
        raise UsageError(
            "bad value scenario.rate=inf: expected a finite number. To send as fast as the engine answers, leave it "
            "out and set scenario.concurrency=N. To send all requests at once, use scenario=batch or scenario=job."
        )
    labels = {key: node[key] for key in LABELS if key in node}
    return {"name": choice.name, **labels, **dataclasses.asdict(instantiate(node, group.name))}


def _tags(tree: Mapping[str, Any]) -> dict[str, str]:
    tags = {name: value for name, value in flatten(tree).items() if value is not None}
    for name, value in tags.items():
        if (text := f"{name}{value}") != text.encode(errors="replace").decode():
            raise UsageError(f"tags.{printable(name)} has a byte that is not UTF-8")
        if isinstance(value, list):
            raise UsageError(f"tags.{name} is a list, but a tag has one value. Quote it: \"tags.{name}='...'\"")
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in tags.items()}


def validate(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The whole config, with every default filled in. Imports no engine."""
    hints.refuse_misplaced_at_top(key for key in keys if key not in Root.__dataclass_fields__)
    keys = json_in_config(keys)
    check_tree(keys, "the config")
    config = dataclasses.asdict(convert(without_units(keys), Root))
    for group in GROUPS:
        config[group.name] = _complete(group, config[group.name])
    config["tags"] = _tags(config["tags"])
    check_tokens_at_once(config["scenario"], config["workload"])
    if (python := config["backend"].get("python")) and not shutil.which(Path(str(python)).expanduser()):
        raise UsageError(f"backend.python={python} is not a program. Give the bin/python of a virtual environment.")
    if (path := config["workload"].get("path")) and not Path(path).expanduser().is_file():
        raise UsageError(f"workload.path={path} is not a file")
    return config


def json_in_text(key: str, value: Any) -> Any:
    """What pasted JSON spells, if its key takes a mapping or a list. Any other value is returned as it is."""
    holder, _, name = key.rpartition(".")
    takes_json = key in _MAPPINGS or (holder in _OF_ANY_VALUES and not name.endswith(_TEXTS))
    if not (takes_json and isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    check_override(f"{key}={value}")
    try:
        parsed = json.loads(value)
    except ValueError as error:
        if name != "stop" and re.match(r"""\s*\[?\s*\{\s*["']""", value):
            raise UsageError(f"{key} is not valid JSON: {error}") from None
        return value
    if name == "stop" and not (isinstance(parsed, list) and parsed and all(isinstance(each, str) for each in parsed)):
        return value
    return parsed


def json_in_config(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """For a config file that has the JSON in quotes."""
    read = {key: json_in_text(f"{prefix}{key}", value) for key, value in tree.items()}
    return read | {key: json_in_config(each, f"{prefix}{key}.") for key, each in read.items() if isinstance(each, dict)}
