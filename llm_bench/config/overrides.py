"""Overrides as text: reading the key of one, writing one from a Python value, and masking one."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from llm_bench.config.choices import GROUPS
from llm_bench.config.schema import Root
from llm_bench.config.secret_names import is_secret, spans
from llm_bench.config.secrets import MASK, Redactor, only_names

_PLAIN_TOP_KEYS = {field.name for field in dataclasses.fields(Root)} - {group.name for group in GROUPS}
_ITEM = r"""\s*'(?:\\.|[^'\\])*'\s*|\s*"(?:\\.|[^"\\])*"\s*|[^,'"\\(\[{$]*"""


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def value_of(override: str) -> str:
    return override.partition("=")[2]


def _unquoted(value: str) -> str:
    """An override's value without its outer quotes, and without the backslashes that protect those within."""
    quoted = re.fullmatch(r"""(?s)(['"])(.*)\1""", value)
    return quoted[2].replace(f"\\{quoted[1]}", quoted[1]) if quoted else value.strip("'\"")


def in_full(key: str) -> str:
    """`gate` and `compare --by` take `mode` and `engine_args.NAME` for short."""
    if key == "mode":
        return "backend.serving_mode"
    return f"backend.{key}" if key.startswith("engine_args.") else key


def is_for_hydra(override: str) -> bool:
    """Whether it sets one of Hydra's own keys or groups, such as its launcher."""
    key = override.partition("=")[0].lstrip("+~")
    return key == "hydra" or key.startswith(("hydra.", "hydra/"))


def lenient(override: str) -> str:
    """Lets a key be set whether or not the config file lists it. `validate` knows which keys exist."""
    key = key_of(override)
    deletes = key.startswith("~") or "=" not in override
    if key.startswith("hydra.job.env_set.") and "=" in override:
        return f"++{override.lstrip('+')}"
    if key == "space":  # no config lists this group among its defaults
        return f"+{override.lstrip('+')}"
    chooses_group = "/" in key or "@" in key or ("." not in key and key not in _PLAIN_TOP_KEYS)
    if deletes or chooses_group or is_for_hydra(override):
        return override
    if key.startswith("tags."):
        return f"++{key}={_as_text(value_of(override))}"
    return "++" + override.lstrip("+")


def _as_text(value: str) -> str:
    """Hydra would read the commit 0123456 as 123456, and 12e3456 as infinity."""
    if value == "null" or not (items := items_of(value)):
        return value
    return ",".join(item if is_quoted(item) else spelled(item) for item in items)


def items_of(value: str) -> list[str]:
    """A sweep's values as they were typed. It is empty unless each is a bare word or is quoted."""
    is_plain = re.fullmatch(rf"(?:{_ITEM})(?:,(?:{_ITEM}))*", value)
    return re.findall(rf"(?:\A|,)({_ITEM})(?=,|\Z)", value) if is_plain else []


def is_quoted(item: str) -> bool:
    return item.lstrip().startswith(("'", '"'))


def spelled(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_escaped(str(key))}:{spelled(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(spelled, value)) + "]"
    if isinstance(value, str | Path):
        text = re.sub(r"(\\+)(?='|\Z)", r"\1\1", str(value))  # only before a quote does a backslash escape
        return "'" + text.replace("'", "\\'") + "'"
    return "null" if value is None else str(value)


def _escaped(name: str) -> str:
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", name)


def has_written_secret(key: str, value: Any) -> bool:
    """For a value as the user wrote it, with its interpolations unresolved."""
    value = _unquoted(value) if isinstance(value, str) else value
    return not re.fullmatch(r"\$\{[\w.]+\}", str(value)) and MASK in str(Redactor({}).config({key: value})[key])


def masked_override(override: str, masked_keys: Iterable[str]) -> str:
    """Without its value, if that has a secret. `masked_keys` are those that have one in the composed config."""
    key, value = key_of(override).lstrip("~"), value_of(override)
    if not value or only_names(value) or (key in {group.name for group in GROUPS} and value.isidentifier()):
        return override
    has_secret = has_written_secret(key, value) or bool(spans(_unquoted(value)))
    has_secret |= any(f"{masked}.".startswith(f"{key}.") for masked in masked_keys)
    if is_for_hydra(override):  # a list or a script may spell it in any way
        has_secret |= any(is_secret(name, value) for name in re.findall(r"[\w-]+", value))
    return f"{override.partition('=')[0]}={MASK}" if has_secret else override
