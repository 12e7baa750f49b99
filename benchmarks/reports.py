"""Summarising 1,000 runs (target: 30 s and 1 GiB), and the report's size for a million requests (target: 10 MB)."""

from __future__ import annotations

import json
import shutil
from array import array
from pathlib import Path

import numpy as np

from benchmarks.common import LLM_BENCH, ROOT, cost_of, scratch
from llm_bench.records import Done, Reply, Window
from llm_bench.store.writer import RunFiles


def many_runs(source: Path, folder: Path) -> None:
    info = json.loads((source / "run.json").read_text())
    for index in range(1000):
        case, info["config"]["repeat"] = divmod(index, 5)
        info["config"]["backend"]["step_ms"] = case
        run = shutil.copytree(source, folder / "runs" / str(index))
        own = {"variant_id": str(case), "label": str(case), "swept": ["backend.step_ms"], "ended_at": None}
        (run / "run.json").write_text(json.dumps(info | own))


def many_requests(source: Path, folder: Path) -> None:
    run = shutil.copytree(source, folder / "runs" / "0")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"trials": 1}))
    files, window = RunFiles(run, 0.0), Window(0.0, 10_010.0, "open")
    files.create()
    for id, wait_s in enumerate(np.random.default_rng(0).lognormal(-3, 0.5, 1_000_000).tolist()):
        due = id / 100
        window.done.append(
            Done(Reply(id, due, times=array("d", [due + wait_s, due + 2 * wait_s]), counts=array("I", [1, 1])), due)
        )
    files.add_trial("measure", {"rate": 100}, window)


def main() -> None:
    with scratch() as folder:
        cost_of(
            *LLM_BENCH, "--config-dir", ROOT / "examples", "--config-name", "own_backend", f"output_dir={folder}/one"
        )
        (source,) = folder.glob("one/runs/*")
        for make in (many_runs, many_requests):
            make(source, folder / make.__name__)
            cost = cost_of(*LLM_BENCH, "report", folder / make.__name__)
            size = (folder / make.__name__ / "report.html").stat().st_size
            print(f"{make.__name__}: {cost.wall_s:.1f} s, {cost.peak_mib:.0f} MiB, report.html {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
