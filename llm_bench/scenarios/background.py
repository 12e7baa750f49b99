"""A batch that is in mid-decode when a command is sent, so that the command's stall shows in it."""

from __future__ import annotations

import dataclasses

from llm_bench.bench import Bench
from llm_bench.errors import UsageError
from llm_bench.load.plan import Plan
from llm_bench.records import Command, Load, Request, TrialKind
from llm_bench.scenarios.base import batch_of
from llm_bench.scenarios.canary import chain
from llm_bench.workloads.base import Shape


def only_shape(bench: Bench) -> Shape:
    shape, *others = bench.workload.points()
    if others:
        raise UsageError("this scenario takes one input_len and one output_len. Sweep them with -m.")
    return shape


class Background:
    """Making one runs the batch twice: once to warm up, and once to learn when a third of its decode is over."""

    def __init__(self, bench: Bench, size: int) -> None:
        self.bench, self.size = bench, size
        self.shape = only_shape(bench)
        for index in range(2):
            plan = batch_of(bench, self.shape, size, index, warm=True)
            window = bench.trial(plan, self.shape, TrialKind.WARMUP, total=size)
        prefill_end = max(done.first or done.end for done in window.done)
        self._delay_s = prefill_end - window.start + (window.end - prefill_end) / 3

    def around(self, jobs: list[Request | Command], *key: object) -> Plan:
        plan = batch_of(self.bench, self.shape, self.size, *key, warm=True)
        return dataclasses.replace(plan, load=Load.BACKGROUND, side=[chain(*jobs, due_s=self._delay_s)])
