"""What docs/backends.md says that a user's own backend, workload and scenario can do."""

import asyncio
import itertools
from dataclasses import dataclass

import pytest
import yaml

import llm_bench
from llm_bench import Command, Reply, Request
from llm_bench.backends.base import Needs
from llm_bench.backends.loop import LoopBackend
from llm_bench.load.backlog import Task
from llm_bench.load.plan import Plan
from llm_bench.records import Cause, Fact, Finding, ResetCache, now
from llm_bench.scenarios.base import Scenario, batch_of
from llm_bench.scenarios.batch import Batch
from llm_bench.workloads.base import Workload
from tests.helpers import error_of, figure, in_process, raw
from tests.manual import python_with
from tests.virtual import VirtualEngine


@dataclass(frozen=True)
class Compact(Command):
    kind = "compact"


class AsyncEngine(LoopBackend):
    """It is too busy for every other reset of its cache."""

    commands = frozenset({ResetCache, Compact})
    sampling_supported = frozenset({"logprobs"})

    def __init__(self, rejects=False):
        super().__init__()
        self.rejects, self.resets = rejects, 0

    def start(self):
        return {"flavour": "async"}

    def submit(self, id, job):
        reply = Reply(id, now())
        if isinstance(job, ResetCache):
            self.resets += 1
            self.deliver(reply.finish("error", "not now", Cause.BUSY) if self.resets % 2 else reply.finish())
        elif isinstance(job, Compact):
            self.spawn(reply, asyncio.sleep(0.002))
        elif self.rejects:
            self.deliver(reply.finish("error", "no such field", Cause.REJECTED))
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
    def points(self):
        return [{"input_len": 3}]

    def tasks(self, prompter, shape, seed, draw=0):
        for index in itertools.count():
            prompt = prompter.from_units(prompter.draw(seed, [index], shape["input_len"]))
            yield Task(Request(prompt, 2, shape["input_len"], self.sampling))

    def fit(self, target):
        target.report(Finding("counted", "info", "a note of the workload's"))
        return self


@dataclass
class Compaction(Scenario):
    def __post_init__(self):
        self.total = 0

    def commands(self):
        return [Compact]

    def prepare(self, bench):
        (bench.scratch / "notes").write_text("mine")
        bench.cleanup.callback(bench.finding, "cleaned", "info", "the scenario's clean-up ran")
        return Needs()

    def measure(self, bench):
        (shape,) = bench.workload.points()
        bench.trial(batch_of(bench, shape, 2, warm=True), shape, "settle")
        for index in range(2):
            plan = Plan(batch_of(bench, shape, 2, index).tasks, side=[Task(Compact())])
            with bench.checked_trial(plan, {"round": index, "unset": None}) as trial:
                trial.facts += [Fact("compaction_rate", "blocks/s", 40.0), Fact("blocks_left", "count", 3)]
                self.total += len(trial.window.requests)
        bench.result({}, [Fact("jobs_seen", "count", self.total)])


@dataclass
class TwiceOver(Batch):
    def measure(self, bench):
        self.iterations *= 2
        super().measure(bench)


def run(folder, scenario, backend=None, **workload):
    config = {
        "backend": {"_target_": f"{__name__}.AsyncEngine", **(backend or {})},
        "scenario": scenario,
        "workload": {"_target_": f"{__name__}.Counting", **workload},
    }
    folder.mkdir(exist_ok=True)
    (folder / "mine.yaml").write_text(yaml.safe_dump(config))
    quiet = "meters.energy=false", "meters.memory=false"
    return llm_bench.run("mine", quiet, config_dir=folder, output_dir=folder / "out", quiet=True)


def test_the_manuals_scenario_runs_as_it_is_printed(tmp_path):
    code = python_with("backends.md", "class Burst")
    (tmp_path / "manuals.py").write_text(code)
    (tmp_path / "mine.yaml").write_text("scenario: {_target_: manuals.Burst}\nworkload: {output_len: 7}\n")
    results = in_process(tmp_path / "out", config=tmp_path / "mine.yaml", backend=VirtualEngine(slots=1))
    assert figure(results, "finish_spread") == pytest.approx(0.7)  # eight requests of 0.1 s, one after the other


def test_a_scenario_with_state_commands_and_undeclared_figures(tmp_path):
    results, other = (run(tmp_path / name, {"_target_": f"{__name__}.Compaction"}, logprobs=1) for name in "ab")
    assert error_of(results) is None
    assert raw(results, "trials.csv")["kind"].tolist() == ["load", "settle", "measure", "measure", "result"]
    assert [figure(results, name, round=1) for name in ("compaction_rate", "output_tokens")] == [40, 4]
    assert figure(results, "compact_latency", "p50", round=1) > 0 and figure(results, "jobs_seen") == 4
    assert {"counted", "cleaned"} <= set(results.checks["check"])
    assert [record.settings for record in results.records.values()] == [{"flavour": "async"}]
    folders = results.output_dir, other.output_dir
    table = llm_bench.compare(*folders, metrics=["compaction_rate", "blocks_left"]).table
    assert dict(table[["metric", "better"]].values) == {"compaction_rate": "higher", "blocks_left": "lower"}
    assert set(llm_bench.compare(*folders).table["metric"]) == {"ttft", "tpot", "e2e_latency", "output_throughput"}


def test_a_scenario_derived_from_a_packaged_one(tmp_path):
    results = run(tmp_path, {"_target_": f"{__name__}.TwiceOver", "iterations": 3, "batch_size": 2})
    assert figure(results, "requests_ok") == 3 * 2 * 2


def test_a_backend_that_rejects_every_warm_up_request_ends_its_launch(tmp_path):
    results = run(tmp_path, {"name": "batch"}, {"rejects": True})
    assert "every warm-up request failed: no such field" in error_of(results)
