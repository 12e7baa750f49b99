"""Writes into a config what its workload's file makes of a default, so that its ids follow the work."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_bench.config.choices import SCENARIO, WORKLOAD
from llm_bench.config.options import instantiate
from llm_bench.errors import UsageError
from llm_bench.workloads.file import File

_ROWS_LOOKED_AT = 1000  # a large file would take many seconds, and the launch reads it again


def settled(config: dict[str, Any]) -> dict[str, Any]:
    return _with_arrival(_with_ignore_eos(config))


def _is_file(workload: dict[str, Any]) -> bool:
    choice = WORKLOAD.with_target(workload["_target_"])
    return bool(choice and choice.name == "file")


def _which_file(workload: dict[str, Any]) -> tuple[str, Path, int]:
    return json.dumps(workload), Path.cwd(), Path(workload["path"]).expanduser().stat().st_mtime_ns


def _with_arrival(config: dict[str, Any]) -> dict[str, Any]:
    """A search keeps a trace's own times, unless it is given a rate or an arrival process."""
    scenario, workload = config["scenario"], config["workload"]
    if not SCENARIO.with_target(scenario["_target_"]) or scenario.get("arrival", "") is not None:
        return config
    replays = not scenario["rate"] and _is_file(workload) and _has_times(*_which_file(workload))
    return config | {"scenario": scenario | {"arrival": "trace" if replays else "poisson"}}


@functools.lru_cache(maxsize=16)
def _has_times(keys: str, *of_the_file: object) -> bool:
    try:
        return instantiate(json.loads(keys), "workload").first_rows(_ROWS_LOOKED_AT).start_s is not None
    except UsageError:  # the launch reads the whole file, and names what is wrong
        return False


def _with_ignore_eos(config: dict[str, Any]) -> dict[str, Any]:
    """A null `workload.ignore_eos` has the ids of true, which is right only if every reply's length is forced."""
    backend, workload = config["backend"], config["workload"]
    is_open = _is_file(workload) and workload["ignore_eos"] is None
    if not is_open or backend.get("no_weights") or backend.get("device") == "simulated":
        return config
    if _forces_all(*_which_file(workload)):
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
