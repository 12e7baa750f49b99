"""The client at scale: 2,000 open streams, an open loop at 200 requests/s, and one against ten million tokens."""

from __future__ import annotations

import numpy as np

from benchmarks.common import cost_of, figure, log_of, paced, scratch, serve


def streams() -> None:
    with scratch() as folder, paced(folder / "log", "--itl-ms", 200) as url:
        cost_of(*serve(url, folder / "out", "scenario.concurrency=2000", "scenario.num_requests=4000"))
        log = log_of(folder / "log")
        most = (np.arange(1, len(log) + 1) - np.searchsorted(np.sort(log["last"]), np.sort(log["arrived"]))).max()
        error = figure(folder / "out", "tpot", "p50") / ((log["last"] - log["first"]) / 31).median() - 1
        print(
            f"{most} streams at once, {figure(folder / 'out', 'requests_failed'):.0f} failed, TPOT off by {error:.3%}"
        )


def open_loop() -> None:
    with scratch() as folder, paced(folder / "log") as url:
        cost_of(*serve(url, folder / "out", "scenario.rate=200", "scenario.duration_s=15"))
        print(f"open loop at 200 requests/s: p99 send_lag {figure(folder / 'out', 'send_lag', 'p99') * 1000:.2f} ms")


def tokens() -> None:
    for millions in (1, 10):
        with scratch() as folder, paced(folder / "log", "--ttft-ms", 0, "--itl-ms", 0) as url:
            keys = "scenario.concurrency=64", "workload.output_len=250", f"scenario.num_requests={millions * 4000}"
            cost = cost_of(*serve(url, folder / "out", *keys))
            print(
                f"{figure(folder / 'out', 'output_tokens'):,.0f} tokens: {cost.wall_s:.0f} s, {cost.peak_mib:.0f} MiB"
            )


if __name__ == "__main__":
    streams()
    open_loop()
    tokens()
