"""A user's backend, workload and scenarios, written against the first release. A later release may not change them."""

import asyncio
import itertools
from dataclasses import dataclass

from llm_bench.load.workload import Shape, Workload
from llm_bench.scenarios.probes import chain, greedy_output, probe, require_probe
from llm_bench.schema import Count

from llm_bench import Command, Reply, Request
from llm_bench.backends.base import Needs
from llm_bench.backends.loop import LoopBackend
from llm_bench.bench import Bench, Point
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Fact, ResetCache, Window, now
from llm_bench.scenarios.base import Scenario, batch_of, single_turns
from llm_bench.scenarios.batch import Batch
from llm_bench.scenarios.serve import at_times, warm_up


@dataclass(frozen=True)
class Compact(Command):
    kind = "compact"


class AsyncEngine(LoopBackend):
    """It refuses every other reset of its cache, and says so in words."""

    commands = frozenset({ResetCache, Compact})
    shapes = frozenset({"logprobs"})

    def __init__(self, fails_with=None):
        super().__init__()
        self.fails_with, self.resets = fails_with, 0

    def start(self):
        return {"flavour": "async"}

    def submit(self, id, job):
        reply = Reply(id, now())
        if isinstance(job, ResetCache):
            self.resets += 1
            self.deliver(reply.finish("error", "the reset was refused") if self.resets % 2 else reply.finish())
        elif isinstance(job, Compact):
            self.spawn(reply, asyncio.sleep(0.002))
        elif self.fails_with:
            self.deliver(reply.finish("error", self.fails_with))
        else:
            self.spawn(reply, self._generate(reply, job))

    async def _generate(self, reply, request):
        reply.prompt_tokens, reply.token_ids = len(request.prompt), [7] * request.output_len
        for _ in range(request.output_len):
            await asyncio.sleep(0.001)
            reply.times.append(now())
            reply.counts.append(1)


@dataclass
class Counting(Workload):
    length: Count = 3

    def points(self):
        return [{"input_len": self.length}]

    def tasks(self, prompter, shape, seed, draw=0):
        for index in itertools.count():
            prompt = prompter.from_units(prompter.draw(seed, [index], shape["input_len"]))
            yield Task(job=Request(prompt, 2, shape["input_len"], self.sampling))

    def notes(self):
        return [("counted", "info", "a note of the workload's")]


@dataclass
class Compaction(Scenario):
    rounds: Count = 2

    def __post_init__(self):
        self.total = 0

    def commands(self):
        return [Compact]

    def prepare(self, bench: Bench):
        (self.scratch / "notes").write_text("mine")
        self.cleanup.callback(bench.finding, "cleaned", "info", "the scenario's clean-up ran")
        bench.emit("describe", strategy="eager")
        return Needs()

    def measure(self, bench: Bench):
        shape: Shape = bench.workload.points()[0]
        warm_up(bench, shape, 2, 2)
        bench.emit("stage", stage="load", label="something slow")
        bench.emit("progress")
        bench.trial(batch_of(bench, shape=shape, size=2, warm=True), shape, "settle")
        assert greedy_output(bench) == [[7] * 8] * 3

        def conclude(window):
            require_probe(window)
            assert [done.probe for done in window.requests] == [False, False, True]
            assert window.requests[0].tpot > 0
            return [Fact("compaction_rate", "blocks/s", 40.0), Fact("blocks_left", "count", 3)]

        for index in range(self.rounds):
            point: Point = {"round": index, "unset": None}
            tasks = at_times(single_turns(bench.tasks(shape, index), 2), [0, 0.001])
            plan = Plan(tasks, "open", side=[chain(Compact(), probe(bench), due_s=0.2)])
            self.total += len(bench.trial(plan, point, conclude=conclude, total=2).requests)
        bench.span("measure", {"round": -1}, lambda: None)
        bench.files.add_trial("result", {}, Window(now(), now()), [Fact("jobs_seen", "count", self.total)])


@dataclass
class TwiceOver(Batch):
    passes: Count = 2

    def measure(self, bench):
        self.iterations *= self.passes
        super().measure(bench)


@dataclass
class Borrowing(Scenario):
    """It drives a packaged scenario, and describes itself with words that the harness uses too."""

    def measure(self, bench):
        bench.emit("describe", sizes=[1, 2], trials=20)
        batch = Batch(iterations=1, warmup=0)
        for size in (1, 2):
            batch.batch_size = size
            batch.measure(bench)


class Particular(AsyncEngine):
    shapes = frozenset()

    def __init__(self):
        super().__init__()
        self.sampling_options = {"top_k": 5}

    def deliver(self, reply):
        reply.error = reply.error and f"HTTP 409: {reply.error}"
        super().deliver(reply)
