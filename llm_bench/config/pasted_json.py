"""JSON that a user has pasted where a config takes a mapping or a list, with or without quotes around it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from llm_bench.config.limits import check_override
from llm_bench.errors import UsageError

# The keys whose values are mappings. The values in the first three may be mappings or lists in their turn.
_OF_ANY_VALUES = ("backend.engine_args", "backend.extra_body", "workload.params")
_MAPPINGS = (*_OF_ANY_VALUES, "backend.headers", "workload.columns", "scenario.slo")
_TEXTS = (
    "template",
    "regex",
    "grammar",
    "structural_tag",
    "prompt",
)  # the ends of names whose value may look like JSON


def in_text(key: str, value: Any) -> Any:
    """What a text spells in JSON, if that is what its key needs. Any other value is returned as it is."""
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


def in_config(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """For a config file that has the JSON in quotes."""
    read = {key: in_text(f"{prefix}{key}", value) for key, value in tree.items()}
    return {
        key: in_config(value, f"{prefix}{key}.") if isinstance(value, dict) else value for key, value in read.items()
    }
