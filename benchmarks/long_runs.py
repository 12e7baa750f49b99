"""Long runs: the wait for the first request, memory as a run grows, and how two clients share the work."""

from __future__ import annotations

import contextlib
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import LLM_BENCH, cost_of, figure, log_of, paced, scratch, serve


class Usage(NamedTuple):
    peak_mib: float  # of all its processes, for as long as the launch ran
    cpu_s: dict[str, list[float]]  # of the launch's own process and of its clients


def _watch(command: list[str]) -> Usage:
    peak = 0
    cpu_s: dict[tuple[str, int], float] = {}
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = {each: " ".join(each.cmdline()) for each in process.children(recursive=True)}
            if any("launch.child" in line for line in family.values()):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *family)))
                cpu_s |= {(line, each.pid): sum(each.cpu_times()[:2]) for each, line in family.items()}
        time.sleep(0.25)
    assert process.returncode == 0
    kinds = ("launch.child", "client_process")
    return Usage(peak / 2**20, {kind: [value for (line, _), value in cpu_s.items() if kind in line] for kind in kinds})


def first_request(folder: Path) -> None:
    keys = "scenario.rate=100", "scenario.duration_s=28800", "workload.input_len=1024"
    with paced(folder / "log") as url:
        began = time.monotonic()
        with subprocess.Popen(serve(url, folder / "out", *keys), stderr=subprocess.DEVNULL) as process:
            time.sleep(8)
            process.terminate()
        print(
            f"an eight-hour run sends its first request after {log_of(folder / 'log')['arrived'].min() - began:.1f} s"
        )


def memory(folder: Path) -> None:
    with paced(folder / "log", "--ttft-ms", 0, "--itl-ms", 0) as url:
        keys = "scenario.concurrency=64", "workload.input_len=1024", "workload.output_len=8"
        few, many = (
            _watch(serve(url, folder / str(count), *keys, f"scenario.num_requests={count}")).peak_mib
            for count in (10_000, 100_000)
        )
    print(f"10,000 requests take {few:.0f} MiB, and 100,000 take {many:.0f} MiB: {many / few:.2f} times as much")


def clients(folder: Path) -> None:
    for count in (1, 2):
        with paced(folder / "log") as url:
            keys = "scenario.concurrency=64", "workload.output_len=128", "scenario.num_requests=1024"
            cpu_s = _watch(serve(url, folder / str(count), *keys, f"scenario.clients={count}")).cpu_s
        shares = {kind: [round(value, 1) for value in values] for kind, values in cpu_s.items()}
        with paced(folder / "log") as url:
            keys = "scenario.rate=200", "scenario.duration_s=10", "workload.output_len=32"
            cost_of(*serve(url, folder / f"open-{count}", *keys, f"scenario.clients={count}"))
        closed_ms, open_ms = (figure(folder / name, "send_lag", "p50") * 1000 for name in (str(count), f"open-{count}"))
        print(
            f"clients={count}: seconds of CPU {shares}, median send_lag {closed_ms:.2f} ms, "
            f"and {open_ms:.2f} ms at 200 requests/s"
        )


def large_sweep(folder: Path) -> None:
    began = time.monotonic()
    command = [*LLM_BENCH, "-m", "backend=openai", "workload.seed=range(300)", f"output_dir={folder}/out"]
    with paced(folder / "log") as url:
        command.append(f"backend.base_url={url}")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            for _ in range(2):
                print(f"300 cases: {process.stderr.readline().strip()!r} after {time.monotonic() - began:.1f} s")
            process.kill()


if __name__ == "__main__":
    for benchmark in (first_request, memory, clients, large_sweep):
        with scratch() as own_folder:
            benchmark(own_folder)
