"""What the benchmarks share: the paced server, and the cost of a command over its whole process tree."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
LLM_BENCH = [sys.executable, "-m", "llm_bench"]


@dataclass
class Cost:
    began: float
    wall_s: float
    cpu_s: float
    peak_mib: float


def cost_of(*command: object) -> Cost:
    """Memory is the larger of one process's exact peak and the tree's sampled sum."""
    began, summed = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output)
        while True:
            pid, status, usage = os.wait4(process.pid, os.WNOHANG)
            if pid:
                break
            with contextlib.suppress(psutil.Error):
                summed = max(summed, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
            time.sleep(0.25)
        if status:
            output.seek(max(0, output.tell() - 2000))
            raise RuntimeError(f"{command} failed:\n{output.read().decode()}")
    peak_mib = max(summed, usage.ru_maxrss << 10) / 2**20
    return Cost(began, time.monotonic() - began, usage.ru_utime + usage.ru_stime, peak_mib)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def paced(log: Path, *flags: object) -> Iterator[str]:
    command = [sys.executable, ROOT / "tests/paced_server.py", "--log", log, "--lifetime-s", 3600, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def log_of(path: Path) -> Any:
    import pandas as pd

    return pd.DataFrame(map(json.loads, path.read_text().splitlines()))


def serve(url: str, folder: Path, *overrides: str) -> list[str]:
    return [
        *LLM_BENCH,
        "backend=openai",
        f"backend.base_url={url}",
        "scenario=serve",
        "scenario.warmup=0",
        f"output_dir={folder}",
        *overrides,
    ]


def figure(folder: Path, metric: str, stat: str = "value") -> float:
    import pandas as pd

    table = pd.read_csv(folder / "summary.csv")
    return float(table["value"][(table["metric"] == metric) & (table["stat"] == stat)].item())
