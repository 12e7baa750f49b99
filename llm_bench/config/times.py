"""Times that are written with a unit, such as 500ms. A key's name gives the unit in which it is stored."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from llm_bench.errors import UsageError

SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_TIME = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([^\W\d_]+)\s*")
_OURS = ("backend", "scenario", "workload", "meters", "limits")  # what lies deeper is the engine's, but for the SLO


def in_unit(text: str, unit: str, name: str) -> float | None:
    """None unless it is a number and a word. It is exact, so that 9ms gives the same ids as 0.009."""
    if not (match := _TIME.fullmatch(text)):
        return None
    if match[2] not in SECONDS:
        raise UsageError(f"bad value {name}={text}: the units of time are us, ms, s, min, h and d")
    return float(Decimal(match[1]) * Decimal(str(SECONDS[match[2]])) / Decimal(str(SECONDS[unit])))


def _unit_of(key: str) -> str | None:
    holder, _, name = key.rpartition(".")
    if holder == "scenario.slo":
        return "s"
    ending = re.search(r"(?<!_per)_(s|ms)$", name)
    return ending[1] if ending and holder in _OURS else None


def without_units(value: Any, key: str = "") -> Any:
    """A config, or the value of one of its keys, with a plain number for each time."""
    if isinstance(value, Mapping):
        return {name: without_units(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_units(inner, key) for inner in value]
    if isinstance(value, str) and (unit := _unit_of(key)) and (number := in_unit(value, unit, key)) is not None:
        return number
    return value
