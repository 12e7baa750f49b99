"""How close forecasts come to real runs.

`cpu` calibrates real vLLM on this CPU, runs loads and settings that the calibration did not see, and repeats both, so
that each forecast is held against the runs that came straight after its calibration.
`gpu FOLDER` forecasts someone else's run from steps.csv alone. The folder also has trace.csv, with `start_s`,
`input_len` and `output_len`, and measured.csv, with each request's real `start_s`, `first_s` and `end_s`.
`tune` runs the search of docs/guides/which-settings.md by launches and by forecasts.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import llm_bench
from benchmarks.common import figure, scratch
from tests import tiny_model

_ARGS = "backend.engine_args."
_CPU_ENGINE = [
    "backend.no_weights=true", "backend.serving_mode=online", "meters.energy=false", f"{_ARGS}dtype=float32",
    f"{_ARGS}max_model_len=2048", f"{_ARGS}kv_cache_memory_bytes={128 << 20}",
    f"{_ARGS}hf_overrides={{num_hidden_layers:6}}",
]  # fmt: skip
_VARIED = "workload.input_spread=0.4 workload.output_spread=0.4"
_LOADS = {
    "closed": f"scenario=serve scenario.concurrency=[3,12,40] scenario.num_requests=120 workload.input_len=60 "
    f"workload.output_len=14 {_VARIED}",
    "open": f"scenario=serve scenario.rate=[4,9] scenario.num_requests=80 workload.input_len=100 "
    f"workload.output_len=12 {_VARIED}",
    "batch": "scenario=batch scenario.batch_size=[1,10] scenario.iterations=4 workload.input_len=500 "
    "workload.output_len=20",
    "small steps": f"scenario=serve scenario.concurrency=12 scenario.num_requests=100 workload.input_len=200 "
    f"workload.output_len=10 {_VARIED} {_ARGS}max_num_seqs=6 {_ARGS}max_num_batched_tokens=128",
    "small cache": f"scenario=serve scenario.concurrency=16 scenario.num_requests=100 workload.input_len=200 "
    f"workload.output_len=24 {_VARIED} {_ARGS}num_gpu_blocks_override=20 {_ARGS}max_model_len=1024",
    "capacity": "scenario=capacity scenario.slo.ttft=0.25 scenario.attainment=0.9 scenario.num_requests=120 "
    "scenario.duration_s=4 workload.input_len=40 workload.output_len=6",
}
_TARGETS = ("output_throughput value", "tpot p50", "ttft p50")
_FIGURES = (*_TARGETS, "ttft p99", "max_rate value")
_NINETY = 1.645 / 1.96  # of a 95% interval's reach, in logarithms
_SIMULATED = [
    "backend.device=simulated", "backend.core=inline", "backend.step_ms=10", "backend.sequence_ms=0.1",
    "backend.prefill_token_ms=0.02", "workload.input_len=512", "workload.output_len=32",
]  # fmt: skip


def _run(folder: Path, *overrides: str) -> pd.DataFrame:
    return llm_bench.run("default", list(overrides), output_dir=folder, quiet=True).summary


def _figures(summary: pd.DataFrame) -> pd.DataFrame:
    if "probe" in summary:
        summary = summary[summary["metric"] == "max_rate"]
    load = summary.reindex(columns=["concurrency", "rate", "batch_size"]).astype(float).max(axis=1).fillna(0)
    named = summary.assign(figure=summary["metric"] + " " + summary["stat"], load=load)
    return named[named["figure"].isin(_FIGURES) & named["phase"].isna()].set_index(["figure", "load"])


def _round(folder: Path, budget_s: float) -> Iterator[pd.DataFrame]:
    _run(folder / "steps", *_CPU_ENGINE, "scenario=calibrate", f"scenario.budget_s={budget_s}")
    real = {name: _figures(_run(folder / name, *_CPU_ENGINE, *load.split())) for name, load in _LOADS.items()}
    forecast = f"backend.step_model={folder / 'steps'}", "backend.clock=virtual"
    for name, load in _LOADS.items():
        own = _figures(_run(folder / f"{name} forecast", *_CPU_ENGINE, *load.split(), *forecast))
        yield own[["value", "ci_low", "ci_high"]].assign(real=real[name]["value"], name=name).reset_index()


def on_cpu(folder: Path, rounds: int, budget_s: float) -> None:
    table = pd.concat(part for number in range(rounds) for part in _round(folder / str(number), budget_s))
    table = table.dropna(subset="real")
    table["error"] = table["value"] / table["real"] - 1
    low, high = (table["value"] * (table[end] / table["value"]) ** _NINETY for end in ("ci_low", "ci_high"))
    table["covered"] = table["real"].between(low, high)
    print(table.sort_values(["figure", "name", "load"]).round(4).to_string(index=False))
    for name in _FIGURES:
        own = table[table["figure"] == name]
        spreads = own.groupby(["name", "load"])["real"].agg(lambda real: real.max() / real.min() - 1)
        print(
            f"{name}: {len(own)} results, {own['value'].isna().sum()} with no forecast. The median error is "
            f"{own['error'].abs().median():.1%}, and the worst {own['error'].abs().max():.1%}. Reruns span "
            f"{spreads.median():.1%} in the median. 90% intervals cover {own['covered'].mean():.0%}."
        )
    print(f"Over the first three, they cover {table[table['figure'].isin(_TARGETS)]['covered'].mean():.0%}.")


def on_gpu(folder: Path, data: Path, engine: dict[str, Any]) -> None:
    trace, real = pd.read_csv(data / "trace.csv"), pd.read_csv(data / "measured.csv")
    longest = int((trace["input_len"] + trace["output_len"]).max())
    engine |= {"max_model_len": longest, "hf_overrides": f"{{max_position_embeddings:{longest}}}"}
    overrides = [
        f"backend.model={tiny_model.build(folder / 'model')}", f"backend.step_model={data / 'steps.csv'}",
        "backend.clock=virtual", "backend.serving_mode=online", "scenario=serve", "scenario.timeout_s=3600",
        "workload=file", f"workload.path={data / 'trace.csv'}", *(f"{_ARGS}{key}={engine[key]}" for key in engine),
    ]  # fmt: skip
    began = time.time()
    results = llm_bench.run("default", overrides, output_dir=folder / "run", quiet=True)
    ended, length_s = time.time(), real["end_s"].max() - real["start_s"].min()
    if failures := [row.detail for row in results.check_rows if row.is_failure]:
        raise SystemExit(failures[0])
    truths = {
        ("output_throughput", "value"): trace["output_len"].sum() / length_s,
        ("tpot", "mean"): np.mean((real["end_s"] - real["first_s"]) / (trace["output_len"] - 1)),
        ("ttft", "mean"): np.mean(real["first_s"] - real["start_s"]),
    }
    for key, truth in truths.items():
        value = figure(folder / "run", *key)
        print(f"{' '.join(key)}: {value:.4g} against {truth:.4g} ({value / truth - 1:+.1%})")
    ((run_id, record),) = results.records.items()
    replay_s = (record.ended_at or 0) - (folder / "run/runs" / run_id / "slower/facts.csv").stat().st_mtime
    print(
        f"{length_s:.0f} s and both passes for the interval replayed in {replay_s:.1f} s, {length_s / replay_s:.0f} "
        f"times as fast. With the start and the report, it took {ended - began:.0f} s."
    )


def of_tune(folder: Path) -> None:
    load = [*_SIMULATED, "scenario=serve", "scenario.concurrency=128", "scenario.num_requests=256"]
    for name, launches in ("launches", 20), ("forecasts", None):
        began, own = time.time(), []
        if launches is None:
            _run(folder / "steps", *_SIMULATED, "scenario=calibrate", "scenario.budget_s=60")
            own = [f"backend.step_model={folder / 'steps'}"]
        tuning = llm_bench.tune(
            "default", [*load, *own, "space=vllm_scheduler"], maximize="output_throughput", limits=["itl:p99<=65ms"],
            launches=launches, output_dir=folder / name, quiet=True,
        )  # fmt: skip
        real = len(list((folder / name).glob("confirmation*/runs/*"))) + (len(tuning.entries) if launches else 1)
        fresh = tuning.confirmation
        assert fresh
        print(
            f"By {name}: {tuning.best} is {tuning.verdict}, with {fresh.winner.value:,.0f} tokens/s. It took "
            f"{len(tuning.entries)} settings, {real} real launches and {time.time() - began:.0f} s.",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a folder for the experiments, from which the benchmark resumes")
    kinds = parser.add_subparsers(dest="kind", required=True)
    cpu, gpu = kinds.add_parser("cpu"), kinds.add_parser("gpu", epilog="The defaults are those of the RTX 4090 run.")
    kinds.add_parser("tune")
    cpu.add_argument("--rounds", type=int, default=3)
    cpu.add_argument("--budget-s", type=float, default=60)
    gpu.add_argument("folder", type=Path)
    engine = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "num_gpu_blocks_override": 2588, "block_size": 16}
    for key, default in engine.items():
        gpu.add_argument(f"--{key.replace('_', '-')}", type=int, default=default)
    args = parser.parse_args()
    with scratch() as temporary:
        folder = args.keep or temporary
        if args.kind == "cpu":
            on_cpu(folder, args.rounds, args.budget_s)
        elif args.kind == "gpu":
            on_gpu(folder, args.folder.absolute(), {key: getattr(args, key) for key in engine})
        else:
            of_tune(folder)


if __name__ == "__main__":
    main()
