"""Summarising 1,000 runs (target: 30 s and 1 GiB), and ten million requests (target: 2 GiB, and a page of 10 MB)."""

from __future__ import annotations

import json
import math
import shutil
from array import array
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import LLM_BENCH, ROOT, cost_of, scratch
from llm_bench.records import Done, Reply, Window
from llm_bench.store.writer import RunFiles

_REQUESTS, _AT_ONCE = 10_000_000, 10_000


def many_runs(source: Path, folder: Path) -> None:
    info = json.loads((source / "run.json").read_text())
    for index in range(1000):
        case, info["config"]["repeat"] = divmod(index, 5)
        info["config"]["backend"]["step_ms"] = case
        run = shutil.copytree(source, folder / "runs" / str(index))
        own = {"variant_id": str(case), "label": str(case), "swept": ["backend.step_ms"], "ended_at": None}
        (run / "run.json").write_text(json.dumps(info | own))


def many_requests(source: Path, folder: Path) -> None:
    """Ten million, of uneven lengths, on two replicas, with one in a thousand failed."""
    run = shutil.copytree(source, folder / "runs" / "0")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"trials": 1}))
    files, rng = RunFiles(run, 0.0), np.random.default_rng(0)
    files.create()
    trial = files.open_trial({"rate": 100})
    for first in range(0, _REQUESTS, _AT_ONCE):
        draws = zip(rng.lognormal(-3, 0.5, _AT_ONCE).tolist(), rng.integers(2, 2000, _AT_ONCE).tolist(), strict=True)
        trial.add([_request(id, wait_s, input_len) for id, (wait_s, input_len) in enumerate(draws, first)])
    trial.close("measure", Window(0.0, _REQUESTS / 100 + math.pi, "open"))  # round times would count as damage


def _request(id: int, wait_s: float, input_len: int) -> Done:
    due, tokens = id / 100 + wait_s / 1000, 2 + input_len % 13
    times = array("d", [due + wait_s * (1 + place / 5) for place in range(tokens)])
    reply = Reply(id, due + wait_s / 100, times[-1], times=times, counts=array("I", [1]) * tokens, replica=id % 2)
    reply.prompt_tokens = input_len
    if id % 1000 == 0:
        reply.status, reply.error = "error", "HTTP 500"
    return Done(reply, due, input_len=input_len, output_len=tokens, max_output_len=tokens)


def main() -> None:
    with scratch() as folder:
        cost_of(
            *LLM_BENCH, "--config-dir", ROOT / "examples", "--config-name", "own_backend", f"output_dir={folder}/one"
        )
        (source,) = folder.glob("one/runs/*")
        for make in (many_runs, many_requests):
            make(source, folder / make.__name__)
            cost = cost_of(*LLM_BENCH, "report", folder / make.__name__)
            assert set(pd.read_csv(folder / make.__name__ / "runs.csv")["status"]) == {"ok"}
            size = (folder / make.__name__ / "report.html").stat().st_size
            print(f"{make.__name__}: {cost.wall_s:.1f} s, {cost.peak_mib:.0f} MiB, report.html {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
