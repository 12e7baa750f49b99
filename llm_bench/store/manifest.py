"""experiment.json: the identity of an experiment's folder, and its planned launches in order."""

from __future__ import annotations

from pathlib import Path

import msgspec

from llm_bench.errors import UsageError
from llm_bench.store.layout import MANIFEST, SCHEMA_VERSION
from llm_bench.store.text_files import write_json


class _Versioned(msgspec.Struct):
    schema_version: int


class Manifest(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    id: str
    runs: list[str]

    def write(self, experiment: Path) -> None:
        write_json(experiment / MANIFEST, msgspec.to_builtins(self))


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
