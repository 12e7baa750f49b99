"""Throughput through the harness over that of a bare loop on the same engine, in turns. Target: 0.97.

The bare loop runs both with the step recorder and without. With `--step-ms 5 --sync` no device hides the recorder's
work, and the target for the recorder alone is 0.99.

Each launch is a new process, and gives one ratio from its rounds. The interval comes from the launches.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import gc
import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.common import scratch
from llm_bench.analysis.comparison.ratio import paired_ratio
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.spec import WorkerCall
from llm_bench.bench import Bench, Context
from llm_bench.experiment.interleaving import turn_orders
from llm_bench.launch.link import Link
from llm_bench.launch.session import Session
from llm_bench.load.driver import Plan
from llm_bench.records import now
from llm_bench.scenarios.base import batch_of
from llm_bench.store.writer import RunFiles
from llm_bench.workloads.synthetic import Synthetic

MODES: dict[str, Any] = {"offline": {}, "inline": {"core": "inline"}, "online": {"serving_mode": "online"}}
_RATIOS = {"harness / bare": (0, 1), "recorder / none": (1, 2), "both / neither": (0, 2)}  # the places of their sides
_WARM_UP_ROUNDS = 2
_SETTLE_S = 0.005
_ids = itertools.count()


class RecorderSwitch:
    """A worker extension. The one worker lives in the core's process, beside the recorder."""

    def switch_recorder(self, state: str) -> None:
        from llm_bench.backends.vllm.worker.steps import StepRecorder

        if not hasattr(self, "recorder"):
            gc.unfreeze()
            (self.recorder,) = (each for each in gc.get_objects() if type(each) is StepRecorder)
            gc.freeze()
        for owner, name, wrapper in self.recorder.wrappers:
            vars(owner).pop(name, None)
            if state == "on":
                setattr(owner, name, wrapper)


def bare(backend: Any, prompts: list[list[int]], output_len: int) -> float:
    """Seconds for the least that a user's own loop could do: it only counts tokens."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, tokens = backend.engine.llm, 0
    params = SamplingParams(max_tokens=output_len, temperature=0, ignore_eos=True, output_kind=RequestOutputKind.DELTA)

    async def consume(prompt: list[int]) -> None:
        nonlocal tokens
        async for output in engine.generate({"type": "token", "prompt_token_ids": prompt}, params, f"bare{next(_ids)}"):
            tokens += len(output.outputs[0].token_ids)

    async def consume_all() -> None:
        await asyncio.gather(*map(consume, prompts))

    began = now()
    if backend.options.serving_mode == "online":
        backend.wait(consume_all())
    else:
        for prompt in prompts:
            engine.add_request(f"bare{next(_ids)}", {"type": "token", "prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            for output in engine.step():
                tokens += len(output.outputs[0].token_ids)
    seconds = now() - began
    assert tokens == len(prompts) * output_len
    return seconds


def launch(args: argparse.Namespace, number: int) -> list[float]:
    """The mean logarithm of each of `_RATIOS`, over the rounds of one engine."""
    engine_args = {"max_model_len": 1024, "enforce_eager": True, "dtype": "float32"}
    engine_args["worker_extension_cls"] = "benchmarks.harness.RecorderSwitch"
    if args.sync:
        engine_args["async_scheduling"] = False
    keys = {"device": args.device, "step_ms": args.step_ms, **MODES[args.mode]}
    backend = Vllm(no_weights=True, engine_args=engine_args, **keys).create()
    shape = {"input_len": 16, "output_len": args.output_len}
    logs: list[list[float]] = []
    with scratch() as folder:
        bench = Bench(backend, Synthetic(), RunFiles(folder, now()), Link(), Context())

        def switch_recorder(state: str) -> None:
            """Not while a step is in flight, which would have only one of its two stamps."""
            time.sleep(_SETTLE_S)
            backend.call_workers(WorkerCall("switch_recorder", (state,)))

        def through_harness(plan: Plan) -> float:
            switch_recorder("on")
            return bench.trial(plan, shape).length_s

        def through_bare_loop(plan: Plan, recorder: str = "on") -> float:
            switch_recorder(recorder)
            bench.reset_cache()
            return bare(backend, [task.job.prompt for task in plan.tasks], args.output_len)

        try:
            session = Session(bench)
            session.open()
            session.start()
            sides: list[Callable[[Plan], float]] = [through_harness, through_bare_loop]
            sides.append(functools.partial(through_bare_loop, recorder="off"))
            orders, until = turn_orders(len(sides), number), now() + args.seconds
            while now() < until:
                plan = batch_of(bench, shape, args.sequences, len(logs))
                seconds = {side: sides[side](plan) for side in next(orders)}
                logs.append([math.log(seconds[other] / seconds[own]) for own, other in _RATIOS.values()])
        finally:
            backend.stop()
    return [statistics.fmean(own) for own in zip(*logs[_WARM_UP_ROUNDS:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--device", default="simulated")
    parser.add_argument("--step-ms", type=float, default=0.0)
    parser.add_argument("--sync", action="store_true", help="without asynchronous scheduling")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--launches", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=30, help="of rounds in each launch")
    args = parser.parse_args()
    logs = []
    for number in range(args.launches):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            logs.append(process.submit(launch, args, number).result())
    for name, own in zip(_RATIOS, zip(*logs, strict=True), strict=True):
        ratio = paired_ratio(own)
        print(f"{args.mode} on {args.device}: {name} = {ratio.value:.3f} [%.3f, %.3f]" % ratio.interval())


if __name__ == "__main__":
    main()
