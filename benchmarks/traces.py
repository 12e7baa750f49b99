"""Parsing a trace of a million rows (target: 10 s and 500 MiB), and replaying a large one without holding it."""

from __future__ import annotations

import argparse
import json
import sys
from datetime import datetime, timedelta

from benchmarks.common import LLM_BENCH, cost_of, figure, log_of, paced, scratch, serve

_PARSE = "import sys; from llm_bench.workloads.formats import read_workload; read_workload(sys.argv[1])"


def azure(index: int) -> str:
    return f"{datetime(2024, 5, 10) + timedelta(milliseconds=37 * index)},{1 + index % 4000},{1 + index % 300}\n"


def mooncake(index: int) -> str:
    row = {
        "timestamp": 37 * index,
        "input_length": 1100,
        "output_length": 1 + index % 300,
        "hash_ids": [0, 1, index + 2],
    }
    return json.dumps(row) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replay", metavar="TRACE", help="such as Mooncake's synthetic_trace.jsonl")
    parser.add_argument("--speed", type=float, default=20)
    args = parser.parse_args()
    for row, header in ((azure, "TIMESTAMP,ContextTokens,GeneratedTokens\n"), (mooncake, "")):
        for count in (250_000, 1_000_000):
            with scratch() as folder:
                with (folder / "trace").open("w") as file:
                    file.write(header)
                    file.writelines(map(row, range(count)))
                cost = cost_of(sys.executable, "-c", _PARSE, folder / "trace")
                printed = cost_of(*LLM_BENCH, "workload", folder / "trace")
            print(f"{row.__name__}, {count:,} rows: {cost.wall_s:.1f} s, {cost.peak_mib:.0f} MiB")
            print(f"  and printed by `llm-bench workload`: {printed.wall_s:.1f} s, {printed.peak_mib:.0f} MiB")
    if args.replay:
        with scratch() as folder, paced(folder / "log", "--itl-ms", 1) as url:
            cost = cost_of(
                *serve(
                    url, folder / "out", "workload=file", f"workload.path={args.replay}", f"workload.speed={args.speed}"
                )
            )
            log, lags = (
                log_of(folder / "log"),
                [figure(folder / "out", "send_lag", stat) * 1000 for stat in ("p50", "p99")],
            )
        print(
            f"replayed {len(log):,} requests and {log['prompt_tokens'].sum():,} prompt tokens in "
            f"{cost.peak_mib:.0f} MiB, "
            f"after {log['arrived'].min() - cost.began:.0f} s of preparation; send_lag p50 {lags[0]:.2f}, "
            f"p99 {lags[1]:.2f} ms"
        )


if __name__ == "__main__":
    main()
