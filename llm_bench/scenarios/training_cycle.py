"""A trainer and the engine taking turns: train an adapter, save it, swap it in, and generate with it."""

from __future__ import annotations

import shutil

from llm_bench.analysis.metrics import catalog
from llm_bench.errors import RunError
from llm_bench.host.remote_object import RemoteObject
from llm_bench.load.plan import Plan
from llm_bench.records import Command, LoadAdapter, Point, TrialKind, UnloadAdapter
from llm_bench.records.findings import VERSIONS_ALIKE
from llm_bench.scenarios.adapter_trials import AdapterTrials, with_adapters
from llm_bench.scenarios.base import batch_of
from llm_bench.scenarios.canary import Output, in_sequence


class TrainingCycle:
    """Making one starts the trainer, in a process of its own."""

    def __init__(self, trials: AdapterTrials, rank: int, batch_size: int) -> None:
        bench = self._bench = trials.bench
        self._trials, self._rank, self._batch_size = trials, rank, batch_size
        shape = trials.background.shape
        self._sequence_len = shape.get("input_len", 96) + shape.get("output_len", 32)
        bench.loading("trainer")
        arguments = bench.model.folder, bench.model.trust_remote_code, bench.context.no_weights, rank, bench.settings
        self._trainer = RemoteObject("trainer", "llm_bench.weights.trainer.Trainer", *arguments)
        bench.cleanup.callback(self._trainer.close)
        self._step()  # warm-up
        self._checksum = self._trainer.call("checksum")
        self._loaded: str | None = None

    def run(self, cycles: int) -> None:
        outputs = [self._cycle(f"trained{number}") for number in range(cycles)]
        if self._loaded:
            self._bench.command(UnloadAdapter(self._loaded))
        if len(outputs) > 1 and all(output == outputs[0] for output in outputs):
            detail = "every trained version differs from the base model, but canary requests cannot tell them apart"
            self._bench.finding(*VERSIONS_ALIKE(detail))

    def _point(self, operation: str) -> Point:
        return Point(operation=operation, rank=self._rank)

    def _step(self) -> None:
        self._trainer.call("step", self._batch_size, self._sequence_len)

    def _cycle(self, name: str) -> Output:
        bench, background = self._bench, self._trials.background
        seconds = {
            "train": bench.span(TrialKind.MEASURE, self._point("train"), self._step).length_s,
            "save": self._save(name),
            "swap": self._swap(name),
        }
        tasks = batch_of(bench, background.shape, background.size, name, warm=True).tasks
        with bench.checked_trial(Plan(with_adapters(tasks, [name] * background.size)), self._point("cycle")) as trial:
            output = self._trials.proven_output(trial.window, name)
            seconds["generate"] = trial.window.length_s
            trial.facts.extend(catalog.CYCLE_TIME.fact(length_s, phase) for phase, length_s in seconds.items())
            trial.facts.append(catalog.CYCLE_TIME.fact(sum(seconds.values())))
        return output

    def _save(self, name: str) -> float:
        began = self._bench.clock.now()
        self._trainer.call("save", self._bench.scratch / name)
        length_s = self._bench.clock.now() - began
        before, self._checksum = self._checksum, self._trainer.call("checksum")
        if self._checksum == before:
            raise RunError("a training step left the adapter's weights as they were")
        return length_s

    def _swap(self, name: str) -> float:
        bench, old = self._bench, self._loaded
        commands: list[Command] = [LoadAdapter(name, str(bench.scratch / name))]
        if old:
            commands.append(UnloadAdapter(old))
        window = bench.trial(in_sequence(*commands), self._point("train_swap"))
        if old:
            shutil.rmtree(bench.scratch / old)
        self._loaded = name
        return window.length_s
