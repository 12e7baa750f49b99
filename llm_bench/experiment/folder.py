"""An experiment's folder: claiming it, telling what is left to run, and never overwriting a result."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm_bench.errors import UsageError
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec
from llm_bench.store.writer import COMPLETE, SCHEMA_VERSION, write_json

MANIFEST = "experiment.json"
_OURS = ("runs", "summary.csv", "metrics.csv", "runs.csv", "checks.csv", "report.html")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


@contextlib.contextmanager
def claim(folder: Path, jobs: Sequence[LaunchSpec]) -> Iterator[list[LaunchSpec]]:
    """Lock the folder, and give the jobs that are not complete in it."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / MANIFEST).exists() and (foreign := [name for name in _OURS if (folder / name).exists()]):
                raise UsageError(
                    f"output_dir {folder} already holds {foreign[0]}, of no known experiment. Choose another."
                )
            # The system lets go of the lock when the command dies, so none is ever stale.
            fcntl.flock(stack.enter_context((folder / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            waiting = _adopt(folder, jobs)
        except BlockingIOError:
            raise UsageError(
                f"another llm-bench command is writing to {folder}. Wait, or set another output_dir."
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write to output_dir {folder}: {error.strerror}") from None
        yield waiting


def _adopt(folder: Path, jobs: Sequence[LaunchSpec]) -> list[LaunchSpec]:
    """A sweep may add cases or repeats to the folder's experiment, or run a part of it, but not replace it."""
    stored = {path.name: read_json(path / "run.json") for path in folder.glob("runs/*") if path.is_dir()}
    manifest = read_json(folder / MANIFEST)
    if manifest.get("schema_version", 0) > SCHEMA_VERSION:
        raise UsageError(f"{folder} was written by a newer llm-bench. Upgrade, or set another output_dir.")
    planned = {job.variant_id: job for job in jobs}
    # A case that never got as far as a started engine, such as one with a mistyped model, has no claim.
    held = {info["variant_id"]: info for info in stored.values() if "settings" in info and "variant_id" in info}
    if not (held.keys() <= planned.keys() or planned.keys() <= held.keys()):
        theirs = held[min(held.keys() - planned.keys())]
        raise UsageError(
            f"output_dir {folder} holds another experiment ({theirs.get('run_id')} is not in this one). "
            "Nothing was changed. Set another output_dir."
        )
    for variant in held.keys() & planned.keys():
        then, current = held[variant].get("versions", {}), versions_in(planned[variant].config["backend"].get("python"))
        for name in ("vllm", "torch", "transformers"):
            if held[variant].get("local") and then.get(name) != current[name]:
                raise UsageError(
                    f"output_dir {folder} holds another experiment, measured with {name} {then.get(name)}, not "
                    f"{current[name]}. Set another output_dir, and compare the two."
                )
    for id, info in stored.items():
        if "variant_id" in info and info["variant_id"] not in planned.keys() | held.keys():
            set_aside(folder, id)
    earlier = [id for id in manifest.get("runs", []) if any(variant in id for variant in held)]
    runs = list(
        dict.fromkeys(
            [*earlier, *(job.run_id for job in jobs)]
            if planned.keys() < held.keys()
            else [*(job.run_id for job in jobs), *earlier]
        )
    )
    write_json(
        folder / MANIFEST,
        {"schema_version": SCHEMA_VERSION, "id": manifest.get("id") or uuid.uuid4().hex, "runs": runs},
    )
    return [job for job in jobs if not is_complete(folder, job)]


def is_complete(folder: Path, job: LaunchSpec) -> bool:
    """Whether the run finished, and its files are still as it left them."""
    run = folder / "runs" / job.run_id
    info = read_json(run / "run.json")
    intact = (
        (run / name).is_file() and (run / name).stat().st_size == size for name, size in info.get("sizes", {}).items()
    )
    return info.get("status") in COMPLETE and all(intact)


def set_aside(folder: Path, run_id: str) -> None:
    """Move an unfinished attempt out of the tables' sight, and keep it."""
    if (attempt := folder / "runs" / run_id).exists():
        (folder / "attempts").mkdir(exist_ok=True)
        names = (folder / "attempts" / f"{run_id}.{number}" for number in itertools.count(1))
        attempt.rename(next(name for name in names if not name.exists()))
