"""Whether taking turns changes what `serve` measures. Target: within 2% in throughput, and 10% in latency.

Two paced servers are measured in turns, and then each in one long uncut run of the same requests.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

import llm_bench
from benchmarks.common import paced, scratch

FIGURES = (("output_throughput", "value"), ("ttft", "p50"), ("ttft", "mean"), ("e2e_latency", "p90"))
VARIED = "workload.output_spread=0.6"


class Queue(NamedTuple):
    flags: str  # of both servers
    base: str
    candidate: str
    keys: tuple[str, ...]
    requests: int


FAST, SLOW = "--ttft-ms 20 --itl-ms 3", "--ttft-ms 100 --itl-ms 5"
QUEUES = {
    "closed, one slot short": Queue(SLOW, "--slots 32", "--slots 31", ("scenario.concurrency=32",), 2400),
    "closed, 20 slots for 32": Queue(FAST, "--slots 32", "--slots 20", ("scenario.concurrency=32",), 3200),
    "closed, varied lengths": Queue(FAST, "--slots 16", "--slots 12", ("scenario.concurrency=16", VARIED), 2400),
    "closed, a slow tail": Queue(FAST, "--slots 6", "--slots 6 --tail-ms 300", ("scenario.concurrency=8",), 4800),
    "open, a slow tail": Queue(SLOW, "", "--tail-ms 300", ("scenario.rate=40",), 1200),
    "open, varied lengths": Queue(FAST, "--slots 12", "--slots 9", ("scenario.rate=40", VARIED), 1200),
    "open, near saturation": Queue(FAST, "--slots 10", "--slots 8", ("scenario.rate=62",), 1800),
}


def figures(folder: Path, urls: str, queue: Queue, interleave: bool) -> np.ndarray:
    """A row for each server."""
    keys = ["backend=openai", f"backend.base_url={urls}", "scenario=serve", f"interleave={interleave}", *queue.keys]
    keys += [f"scenario.num_requests={queue.requests}", "meters.energy=false"]
    summary = llm_bench.run("default", keys, output_dir=folder / str(interleave), quiet=True).summary
    return np.array(
        [summary["value"][(summary["metric"] == name) & (summary["stat"] == stat)] for name, stat in FIGURES]
    ).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of a queue's name")
    only = parser.parse_args().only
    print("In turns over uncut, for", ", ".join(" ".join(figure) for figure in FIGURES))
    for name, queue in ((name, queue) for name, queue in QUEUES.items() if only in name):
        with (
            scratch() as folder,
            paced(folder / "base.log", *f"{queue.flags} {queue.base}".split()) as base,
            paced(folder / "candidate.log", *f"{queue.flags} {queue.candidate}".split()) as candidate,
        ):
            errors = np.divide(*(figures(folder, f"{base},{candidate}", queue, turns) for turns in (True, False)))
        of_base, of_candidate, of_ratio = np.round([*errors, errors[1] / errors[0]], 3)
        print(f"{name}: base {of_base}, candidate {of_candidate}, their ratio {of_ratio}", flush=True)


if __name__ == "__main__":
    main()
