"""Holds `scenario=fleet` on one paced server against really running that many of them behind round robin.

The servers are quick and the trace is sped up to match, which leaves the queues as they would be.
"""

from __future__ import annotations

import argparse
import contextlib
import time
from pathlib import Path

import llm_bench
from benchmarks.common import paced, scratch

_ATTAINMENT = 0.99


def _run(folder: Path, servers: int, args: argparse.Namespace, scenario: str) -> llm_bench.Results:
    flags = "--slots", args.slots, "--ttft-ms", 10, "--itl-ms", 1, "--prompt-token-ms", args.prompt_token_ms
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(paced(folder / f"{scenario}-{number}.log", *flags)) for number in range(servers)]
        overrides = [
            "backend=openai", f"backend.base_url=[{','.join(map(repr, urls))}]", f"scenario={scenario}",
            f"scenario.slo.ttft={args.ttft_s}", "workload=file", f"workload.path={args.trace.absolute()}",
            f"workload.speed={args.speed}",
        ]  # fmt: skip
        return llm_bench.run("default", overrides, output_dir=folder / f"{scenario}-{servers}", quiet=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--speed", type=float, default=20)
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--prompt-token-ms", type=float, default=0.004)
    parser.add_argument("--ttft-s", type=float, default=1.0)
    args = parser.parse_args()
    with scratch() as folder:
        began = time.monotonic()
        summary = _run(folder, 1, args, "fleet").summary
        (row,) = summary[summary["metric"] == "replicas_needed"].to_dict("records")
        answer = int(row["value"])
        print(f"fleet says {answer} after {time.monotonic() - began:.0f} s: {row['note']}", flush=True)

        def passes(servers: int) -> bool:
            if not servers:
                return False
            whole = _run(folder, servers, args, "serve").summary
            met = whole["value"][(whole["metric"] == "slo_attainment") & whole["replica"].isna()].item()
            print(f"{servers} servers: {met:.2%} of all requests met the SLO", flush=True)
            return bool(met >= _ATTAINMENT)

        if passes(answer - 1):
            print("The answer is too high by two or more." if passes(answer - 2) else "The answer is one more.")
        else:
            print("The answer is right." if passes(answer) else "The answer is too low.")


if __name__ == "__main__":
    main()
