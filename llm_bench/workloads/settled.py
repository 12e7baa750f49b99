"""Writes into a config what its workload's file makes of a default, so that its ids follow the work."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_bench.config.choices import WORKLOAD
from llm_bench.config.options import instantiate
from llm_bench.errors import UsageError
from llm_bench.workloads.file import File

_ROWS_LOOKED_AT = 1000  # a large file would take many seconds, and the launch reads it again


def settled(config: dict[str, Any]) -> dict[str, Any]:
    """A null `workload.ignore_eos` has the ids of true, which is right only if every reply's length is forced."""
    backend, workload = config["backend"], config["workload"]
    choice = WORKLOAD.with_target(workload["_target_"])
    is_open = choice and choice.name == "file" and workload["ignore_eos"] is None
    if not is_open or backend.get("no_weights") or backend.get("device") == "simulated":
        return config
    changed_ns = Path(workload["path"]).expanduser().stat().st_mtime_ns
    if _forces_all(json.dumps(workload), Path.cwd(), changed_ns):
        return config
    return config | {"workload": workload | {"ignore_eos": "recorded"}}


@functools.lru_cache(maxsize=16)
def _forces_all(keys: str, *of_the_file: object) -> bool:
    try:
        return all(_forced(instantiate(json.loads(keys), "workload")))
    except UsageError:  # the launch reads the whole file, and names what is wrong
        return True


def _forced(file: File) -> Iterator[bool]:
    rows = file.first_rows(_ROWS_LOOKED_AT)
    turns = (turn for index in range(len(rows)) for turn in rows[index])
    return (file.planner.forces(turn, has_length=bool(turn.output_len or turn.reference)) for turn in turns)
