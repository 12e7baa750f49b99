"""Plants a slowdown of each kind in real vLLM on the simulated device, and counts how often its cause is named.

Every real slowdown of 10% or more counts, in any of four figures at any of four loads. The targets are the right cause
in 95% of them, and a wrong one in at most 2%.
"""

from __future__ import annotations

import argparse
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

import llm_bench
from benchmarks.common import scratch
from llm_bench.analysis.comparison.causes import diagnose
from llm_bench.analysis.comparison.difference import Standing, compare
from llm_bench.backends.vllm import Vllm
from llm_bench.bench import Bench
from llm_bench.load.plan import Plan
from llm_bench.records import Load, TrialKind
from llm_bench.scenarios.base import Scenario, batch_of, first_turns
from llm_bench.scenarios.loops import at_times

_SCHEDULERS = "benchmarks.slow_schedulers"
# Each has its true cause, its keys of the backend, and its engine's arguments.
PLANTS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "none": ("", {}, {}),
    "slow_steps": ("model", {"step_ms": 12}, {}),
    "slow_prefill": ("model", {"prefill_token_ms": 0.1}, {}),
    "slow_input": ("front_end", {}, {}),
    "few_seats": ("queueing", {}, {"max_num_seqs": 8}),
    "small_steps": ("batching", {}, {"max_num_batched_tokens": 64, "max_num_seqs": 64}),
    "slow_scheduler": (
        "between_steps",
        {},
        {"scheduler_cls": f"{_SCHEDULERS}.InTurn", "async_scheduling": False},
    ),
    "slow_async_scheduler": ("between_steps", {}, {"scheduler_cls": f"{_SCHEDULERS}.Overlapping"}),
    "small_cache": ("preemption", {}, {"num_gpu_blocks_override": 100}),
    "no_prefix_cache": ("cache", {}, {"enable_prefix_caching": False}),
}
_INPUT_DELAY_S = 0.015
_FIGURES = ("output_throughput", "ttft", "tpot", "e2e_latency")
_LEAST_SLOWDOWN = 1.1
_ROUNDS = 2


@dataclass
class Planted(Vllm):
    plant: str = "none"

    def create(self) -> Any:
        _, keys, engine_args = PLANTS[self.plant]
        vars(self).update(keys, engine_args=self.engine_args | engine_args)
        backend = super().create()
        if self.plant == "slow_input":
            start = backend.start_engine

            def start_slowly() -> None:
                start()
                _delay_inputs()

            backend.start_engine = start_slowly  # type: ignore[method-assign]
        return backend


def _delay_inputs() -> None:
    from vllm.v1.engine.input_processor import InputProcessor

    assign = InputProcessor.assign_request_id

    def slowly(request: Any) -> None:
        time.sleep(_INPUT_DELAY_S)
        assign(request)

    InputProcessor.assign_request_id = staticmethod(slowly)


@dataclass
class FourLoads(Scenario):
    """In one launch, since starting the engines takes longer than measuring them."""

    measures_in_rounds = True

    def measure(self, bench: Bench) -> None:
        (shape,) = bench.workload.points()
        bench.trial(batch_of(bench, shape, 12, "warm", warm=True), shape, TrialKind.WARMUP)
        for round in range(_ROUNDS):
            bench.trial(batch_of(bench, shape, 12, round), {"batch_size": 12})
            tasks = first_turns(bench.tasks(shape, "closed", round), 36)
            bench.trial(Plan(tasks, Load.CLOSED, slots=12), {"concurrency": 12})
            for rate in (12, 24):
                times = np.random.default_rng(bench.arrival_seed(round)).exponential(1 / rate, 3 * rate // 2).cumsum()
                tasks = at_times(bench.tasks(shape, "open", rate, round), times.tolist())
                bench.trial(Plan(list(tasks), Load.OPEN), {"rate": rate})


def measure(folder: Path, mode: str, launches: int) -> None:
    backend: dict[str, Any] = {"_target_": "benchmarks.causes.Planted", "plant": "none"}
    backend |= {"device": "simulated", "serving_mode": mode}
    backend |= {"step_ms": 10, "prefill_token_ms": 0.05, "sequence_ms": 0.1, "engine_args": {"max_model_len": 512}}
    config = {
        "backend": backend,
        "scenario": {"_target_": "benchmarks.causes.FourLoads"},
        "workload": {"input_len": 256, "output_len": 32, "prefix_hit_rate": 0.5},
        "meters": {"energy": False},
        "interleave": True,
    }
    with scratch() as home:
        (home / "causes.yaml").write_text(yaml.safe_dump(config))
        sweep = [f"backend.plant={','.join(PLANTS)}", f"repeat=range({launches})"]
        llm_bench.run("causes", sweep, config_dir=home, output_dir=folder, quiet=True)


def score(folder: Path) -> None:
    """It leaves out the allowance for so many figures at once, which a user with one candidate would not need."""
    rows = []
    for line in llm_bench.compare(folder, by="backend.plant", metrics=_FIGURES).lines:
        assert line.key
        base, candidate = (case.cell(line.key) for case in line.pair.cases)
        assert base and candidate
        difference = compare(base, candidate, line.pair)
        if -difference.gain >= math.log(_LEAST_SLOWDOWN):
            plant = line.pair.cases[1].record.swept_value("backend.plant")
            found = diagnose(difference, *line.pair.cases) if difference.standing() == Standing.WORSE else None
            named = found.culprit or "(mixed)" if found else "(not real)"
            rows.append({"plant": plant, "truth": PLANTS[plant][0], "named": str(named)})
    table = pd.DataFrame(rows)
    print(pd.crosstab(table["plant"], table["named"]).to_string())
    real = table[table["named"] != "(not real)"]
    is_right = real["named"] == real["truth"]
    is_wrong = ~is_right & (real["named"] != "(mixed)")
    print(f"Of {len(real)} slowdowns, the cause was right in {is_right.mean():.1%}, wrong in {is_wrong.mean():.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=("offline", "online"), default="online")
    parser.add_argument("--launches", type=int, default=4)
    parser.add_argument("--folder", type=Path, help="keeps the experiment, and scores one that is there")
    args = parser.parse_args()
    with scratch() as temporary:
        folder = args.folder or temporary / "causes"
        if not folder.exists():
            measure(folder, args.mode, args.launches)
        score(folder)


if __name__ == "__main__":
    main()
