"""Typed options: a dataclass declares keys, defaults and limits once, and config nodes are checked against it."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from llm_bench.config.secret_names import is_secret
from llm_bench.errors import UsageError, describe

T = TypeVar("T")

# Keys of a node that are for the harness, and do not reach its target.
LABELS = ("_target_", "name", "python")

Count = Annotated[int, msgspec.Meta(ge=1)]
Whole = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Text = Annotated[str, msgspec.Meta(min_length=1)]


def each(value: Any) -> list[Any]:
    """The distinct values of a key that takes one value or a list."""
    return list(dict.fromkeys(value)) if isinstance(value, list) else [value]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def defaults(kind: type) -> dict[str, Any]:
    """The default of each key that the dataclass `kind` declares, as plain values."""
    found = {}
    for field in dataclasses.fields(kind):
        found[field.name] = field.default_factory() if callable(field.default_factory) else field.default
    return dict(msgspec.to_builtins(found))


def refuse_unknown(keys: Iterable[str], known: Iterable[str], prefix: str) -> None:
    names = sorted(known)
    for key in keys:
        if key not in names:
            close = difflib.get_close_matches(str(key), names, n=1)
            hint = f"Did you mean {prefix}{close[0]}?" if close else f"The keys here are: {', '.join(names)}."
            raise UsageError(f"unknown key {prefix}{key}. {hint}")


def convert(keys: Mapping[str, Any], kind: type[T], prefix: str = "") -> T:
    """Build the dataclass `kind`, or raise an error that names the key."""
    _check_keys(keys, kind, prefix)
    try:
        return msgspec.convert(keys, kind)
    except msgspec.ValidationError as error:
        # msgspec gives the key only in its text, as in: Expected `int` >= 1 - at `$.batch_size[0]`
        problem, _, place = str(error).partition(" - at `$.")
        key = re.sub(r"\[.*|`", "", place)
        if not key:
            raise UsageError(f"{prefix.rstrip('.') or 'config'}: {problem}") from None
        found = flatten(keys).get(key)
        may_be_secret = is_secret(key, found) or problem.startswith("Expected `object`")  # such as JSON in quotes
        shown = "" if found is None or may_be_secret else f"={found!r}"
        raise UsageError(f"bad value {prefix}{key}{shown}: {_expected(kind, key, problem)}") from None


def _check_keys(keys: Mapping[str, Any], kind: type, prefix: str) -> None:
    """Refuse what msgspec lets through: unknown keys, infinity and NaN."""
    fields = {field.name: field.type for field in _type_info(kind).fields}
    refuse_unknown(keys, fields, prefix)
    for name, value in keys.items():
        inner = fields[name]
        if isinstance(inner, msgspec.inspect.DataclassType) and isinstance(value, Mapping):
            _check_keys(value, inner.cls, f"{prefix}{name}.")
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, float) and not math.isfinite(item) for item in items):
            raise UsageError(f"bad value {prefix}{name}={value}: expected a finite number")


def _type_info(kind: type) -> Any:
    return msgspec.inspect.type_info(kind)


def allowed_values(kind: type, key: str) -> tuple[Any, ...]:
    """Empty unless the dotted key takes one of a few words."""
    info = _type_info(kind)
    for part in key.split("."):
        info = next((field.type for field in getattr(info, "fields", ()) if field.name == part), None)
    literals = (each for each in getattr(info, "types", [info]) if isinstance(each, msgspec.inspect.LiteralType))
    return next((each.values for each in literals), ())


def _expected(kind: type, key: str, problem: str) -> str:
    """What would work: the allowed values if the key has a list of them, and otherwise msgspec's own words."""
    if allowed := allowed_values(kind, key):
        return f"expected one of {', '.join(map(str, allowed))}"
    return problem[0].lower() + problem[1:].replace("`", "")


def instantiate(node: Mapping[str, Any], group: str) -> Any:
    """Call a node's `_target_` with its other keys."""
    path = node["_target_"]
    keys = {key: value for key, value in node.items() if key not in LABELS}
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"cannot import {group}._target_={path} ({describe(error)}). "
            "Install its module, or put it in the working folder or beside the config."
        ) from None
    if isinstance(target, type) and dataclasses.is_dataclass(target):
        return convert(keys, target, f"{group}.")
    try:
        inspect.signature(target).bind(**keys)
    except TypeError as error:
        raise UsageError(f"the keys under {group} do not fit {path}: {error}") from None
    return target(**keys)
