"""What the meters cost. Targets: under 1% of a core, and under 1% of throughput.

One launch is measured while its parent process, which holds the meters, is paused and resumed in turn.
"""

from __future__ import annotations

import argparse
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil

from benchmarks.common import scratch
from llm_bench.analysis.comparison.ratio import ratio_of

# A launch waits while its parent is stopped. So the parent sleeps instead, and keeps the GIL from its other threads.
PAUSABLE = """
import ctypes, runpy, signal
signal.signal(signal.SIGUSR1, lambda *_: ctypes.PyDLL(None).usleep(1_000_000))
runpy.run_module("llm_bench", run_name="__main__", alter_sys=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=50)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    engine = "backend.no_weights=true backend.core=inline backend.engine_args={enforce_eager:true,dtype:float32}"
    load = f"workload.input_len=4 workload.output_len=2 scenario.duration_s={2 * args.pairs + 5}"
    with scratch() as folder:
        parent = psutil.Popen(
            [sys.executable, "-c", PAUSABLE, *engine.split(), *load.split(), f"output_dir={folder}", *args.overrides],
            stdout=subprocess.DEVNULL,
        )
        while not any("measure" in path.read_text() for path in folder.glob("runs/*/trials.csv")):
            assert parent.poll() is None
            time.sleep(0.5)
        cpu_s, edges = sum(parent.cpu_times()[:2]), [time.monotonic()]
        for _ in range(args.pairs):
            time.sleep(1)
            parent.send_signal(signal.SIGUSR1)
            edges.append(time.monotonic())
            time.sleep(1)
            edges.append(time.monotonic())
        cpu_s = sum(parent.cpu_times()[:2]) - cpu_s
        parent.wait()
        (run,) = folder.glob("runs/*")
        trials = pd.read_csv(run / "trials.csv").query("kind == 'measure'")
        bounds = np.array(edges) - json.loads((run / "run.json").read_text())["monotonic_origin_s"]
    turn = np.searchsorted(bounds, trials["start_s"])
    whole = turn == np.searchsorted(bounds, trials["end_s"])
    means = (trials["end_s"] - trials["start_s"])[whole].groupby(turn[whole]).mean()
    pairs = [(means[on], means[on + 1]) for on in range(1, len(edges) - 1, 2) if on in means and on + 1 in means]
    ratio = ratio_of([on for on, _ in pairs], [off for _, off in pairs], paired=True)
    print(f"the parent while sampling: {cpu_s / args.pairs:.2%} of a core")
    print(f"throughput with meters / without: {ratio.value:.3f} [%.3f, %.3f]" % ratio.interval())


if __name__ == "__main__":
    main()
