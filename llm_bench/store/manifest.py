"""experiment.json: the identity of an experiment's folder, its planned launches in order, and the gate that ran it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import msgspec

from llm_bench.errors import UsageError
from llm_bench.store.layout import MANIFEST, SCHEMA_VERSION
from llm_bench.store.text_files import write_json

Chance = Annotated[float, msgspec.Meta(ge=0, lt=0.5)]


class Criteria(msgspec.Struct, frozen=True):
    """What a comparison judges. With no `metrics`, the scenario's gated ones are judged."""

    tolerance: float = 0.05
    tolerances: dict[str, float] = {}  # by NAME or NAME:STAT
    metrics: tuple[str, ...] = ()
    across: tuple[str, ...] = ()  # what the user means the sides to differ in
    point: str | None = None  # as JSON: in a bisection, the only one at which the figures are judged

    def __post_init__(self) -> None:
        if not all(0 <= share < 1 for share in (self.tolerance, *self.tolerances.values())):
            raise UsageError("a tolerance must be from 0 to below 100%, written as 5% or 0.05")

    def tolerance_of(self, metric: str, stat: str) -> float:
        return self.tolerances.get(f"{metric}:{stat}", self.tolerances.get(metric, self.tolerance))


class GateRecord(msgspec.Struct, frozen=True):
    """A gate stops when it likes what it sees, so whoever reads its launches must be as strict as its last look was."""

    key: str
    criteria: Criteria
    tail: Chance
    false_alarms: Chance


class _Versioned(msgspec.Struct):
    schema_version: int


class Manifest(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    id: str
    runs: list[str]
    gate: GateRecord | None = None

    def write(self, experiment: Path) -> None:
        content = msgspec.to_builtins(self)
        write_json(experiment / MANIFEST, {key: value for key, value in content.items() if value is not None})


def read_manifest(experiment: Path) -> Manifest | None:
    """None if it is missing or unreadable. The launches' folders can be read without it."""
    try:
        data = (experiment / MANIFEST).read_bytes()
        version = msgspec.json.decode(data, type=_Versioned).schema_version
        if version > SCHEMA_VERSION:
            raise UsageError(f"{experiment} was written by a newer llm-bench (schema {version}). Upgrade to use it.")
        return msgspec.json.decode(data, type=Manifest)
    except (OSError, ValueError):
        return None


def are_repeats(run_id: str, other: str) -> bool:
    """Whether two launches are of one case. Of a launch that has no record, the manifest keeps only the id."""
    stem = run_id.rpartition("-r")[0]
    return bool(stem) and stem == other.rpartition("-r")[0]
