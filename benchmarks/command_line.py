"""Seconds to print the help, and to refuse a bad config. Target: under 1.5 s each."""

from __future__ import annotations

import statistics
import subprocess
import time

from benchmarks.common import LLM_BENCH


def main() -> None:
    for argument in ("--help", "backend.modle=x"):
        seconds = []
        for _ in range(7):
            began = time.monotonic()
            subprocess.run([*LLM_BENCH, argument], capture_output=True, check=False)
            seconds.append(time.monotonic() - began)
        print(f"{argument}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
