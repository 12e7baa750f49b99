"""Throughput through the harness over that of a bare loop on the same engine, in alternating trials. Target: 0.97."""

from __future__ import annotations

import argparse
import asyncio
import itertools
from typing import Any

from benchmarks.common import scratch
from llm_bench.analysis import stats
from llm_bench.backends.vllm import Vllm
from llm_bench.bench import Bench, Context
from llm_bench.records import now
from llm_bench.scenarios.base import batch_of
from llm_bench.store.writer import RunFiles
from llm_bench.workloads.synthetic import Synthetic

MODES: dict[str, Any] = {"offline": {}, "inline": {"core": "inline"}, "online": {"serving_mode": "online"}}
_ids = itertools.count()


def bare(backend: Any, prompts: list[list[int]], output_len: int) -> float:
    """Seconds for the least that a user's own loop could do: it only counts tokens."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, tokens = backend.mode.engine.llm, 0
    params = SamplingParams(max_tokens=output_len, temperature=0, ignore_eos=True, output_kind=RequestOutputKind.DELTA)

    async def consume(prompt: list[int]) -> None:
        nonlocal tokens
        async for output in engine.generate({"type": "token", "prompt_token_ids": prompt}, params, f"bare{next(_ids)}"):
            tokens += len(output.outputs[0].token_ids)

    async def consume_all() -> None:
        await asyncio.gather(*map(consume, prompts))

    began = now()
    if backend.options.serving_mode == "online":
        backend.mode.wait(consume_all())
    else:
        for prompt in prompts:
            engine.add_request(f"bare{next(_ids)}", {"type": "token", "prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            for output in engine.step():
                tokens += len(output.outputs[0].token_ids)
    seconds = now() - began
    assert tokens == len(prompts) * output_len
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--device", default="simulated")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--pairs", type=int, default=100)
    args = parser.parse_args()
    engine_args = {"max_model_len": 1024, "enforce_eager": True, "dtype": "float32"}
    backend = Vllm(no_weights=True, device=args.device, engine_args=engine_args, **MODES[args.mode]).create()
    shape = {"input_len": 16, "output_len": args.output_len}
    seconds: dict[str, list[float]] = {"harness": [], "bare": []}
    with scratch() as folder:
        bench = Bench(backend, Synthetic(), RunFiles(folder, now()), lambda *_, **__: None, Context())
        try:
            bench.open()
            bench.start()
            for pair in range(args.pairs + 2):
                for side in sorted(seconds, reverse=pair % 2 == 1):
                    plan = batch_of(bench, shape, args.sequences, pair, side)
                    if side == "harness":
                        window = bench.trial(plan, shape)
                        seconds[side].append(window.end - window.start)
                    else:
                        bench.reset_cache()
                        seconds[side].append(bare(backend, [task.job.prompt for task in plan.tasks], args.output_len))
        finally:
            backend.stop()
    ratio = stats.ratio(seconds["harness"][2:], seconds["bare"][2:], paired=True)
    print(f"{args.mode} on {args.device}: harness / bare = {ratio.value:.3f} [%.3f, %.3f]" % ratio.interval())


if __name__ == "__main__":
    main()
