"""Experiments on the virtual engine, in which a request of 7 tokens takes exactly 0.1 s."""

import llm_bench
from llm_bench.config.overrides import key_of
from llm_bench.store.layout import stored_run_ids
from llm_bench.store.manifest import Manifest
from tests.helpers import in_process
from tests.virtual import VirtualEngine

STEADY = "scenario=serve", "scenario.arrival=constant", "scenario.num_requests=20", "scenario.warmup=0"


def swept(folder, cases, *keys, repeats=1, slots=lambda case: 1):
    order = []
    for repeat in range(repeats):
        for case in cases:
            overrides = "workload.output_len=7", *keys, *case, f"repeat={repeat}"
            in_process(folder, *overrides, backend=VirtualEngine(slots=slots(case)), swept=list(map(key_of, case)))
            order += set(stored_run_ids(folder)) - set(order)
    Manifest(id="x", runs=order).write(folder)
    return llm_bench.read(folder)


def lossy_sweep(folder):
    cases = [("scenario.timeout_s=30",), ("scenario.timeout_s=0.35",)]
    return swept(folder, cases, *STEADY, "scenario.rate=[5,100]", "scenario.max_failure_rate=1", repeats=2)


def rate_curve(folder):
    return swept(
        folder, [()], *STEADY, "scenario.num_requests=100", "scenario.rate=[2,5,8,20]", "scenario.slo.ttft=0.3"
    )


def capacity_sweep(folder):
    """Each case has as many slots as its seed says."""
    keys = (
        "scenario=capacity",
        "scenario.arrival=constant",
        "scenario.slo.ttft=0.3",
        "scenario.duration_s=5",
        "workload.input_len=4",
    )
    return swept(folder, [(f"workload.seed={seed}",) for seed in (1, 4, 2)], *keys, slots=lambda case: int(case[0][-1]))
