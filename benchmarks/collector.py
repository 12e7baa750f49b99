"""The share of an in-process engine's time that goes to the garbage collector, as it is treated and if it were spared.

Only a process that holds no engine is spared: see llm_bench/load/background.py.
"""

from __future__ import annotations

import argparse
import gc
from typing import Any

from benchmarks.common import scratch
from llm_bench.backends.vllm import Vllm
from llm_bench.bench import Bench, Context
from llm_bench.launch.link import Link
from llm_bench.launch.session import Session
from llm_bench.records import now
from llm_bench.scenarios.base import batch_of
from llm_bench.store.writer import RunFiles
from llm_bench.workloads.synthetic import Synthetic

_SHAPE = {"input_len": 16, "output_len": 256}


def collector_share(bench: Bench, sequences: int, seconds: float) -> float:
    edges: list[float] = []

    def note(phase: str, info: Any) -> None:
        edges.append(now())

    gc.callbacks.append(note)
    windows: list[tuple[float, float]] = []
    until = now() + seconds
    while now() < until:
        window = bench.run(batch_of(bench, _SHAPE, sequences, len(windows)))
        windows.append((window.start, window.end))
    gc.callbacks.remove(note)
    passes = zip(edges[::2], edges[1::2], strict=True)
    inside_s = sum(end - start for start, end in passes if any(low <= start <= high for low, high in windows))
    return inside_s / sum(high - low for low, high in windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=15)
    args = parser.parse_args()
    backend = Vllm(device="simulated", serving_mode="online", engine_args={"max_model_len": 1024}).create()
    with scratch() as folder:
        bench = Bench(backend, Synthetic(), RunFiles(folder, now()), Link(), Context())
        try:
            session = Session(bench)
            session.open()
            session.start()
            print(f"as treated: {collector_share(bench, args.sequences, args.seconds):.1%}")
            backend.client_apart = True
            print(f"if spared: {collector_share(bench, args.sequences, args.seconds):.1%}")
        finally:
            backend.stop()


if __name__ == "__main__":
    main()
