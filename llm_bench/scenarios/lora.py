"""LoRA adapters on a live engine: loading, mixing, swapping under load, and taking turns with a trainer."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.options import Count, Counts, Positive, Text, Whole
from llm_bench.errors import RunError, UsageError
from llm_bench.host import machine
from llm_bench.host.remote_object import RemoteObject
from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan
from llm_bench.records import Command, Fact, ListAdapters, LoadAdapter, Request, UnloadAdapter, Window, now
from llm_bench.scenarios.base import Scenario, batch_of, single_turns
from llm_bench.scenarios.canary import Background, canary, chain, greedy_output, require_canary
from llm_bench.weights import adapters
from llm_bench.weights.adapters import Adapter


def weighted_turns(weights: list[float], count: int) -> list[int]:
    """`count` indices in proportion to `weights`, evenly interleaved."""
    given, turns = [0] * len(weights), []
    for _ in range(count):
        turns.append(min(range(len(weights)), key=lambda index: (given[index] + 0.5) / weights[index]))
        given[turns[-1]] += 1
    return turns


def _using(tasks: Iterable[Task], names: Iterable[str | None]) -> list[Task]:
    return [Task(dataclasses.replace(task.job, adapter=name)) for task, name in zip(tasks, names, strict=False)]


@dataclass
class Lora(Scenario):
    adapters: list[Text] = field(default_factory=list)
    num_adapters: Count = 2
    rank: Counts = 8
    weights: list[Positive] = field(default_factory=list)
    num_requests: Count = 16
    concurrency: Count = 4
    swaps: Whole = 5
    trainer: bool = False
    train_steps: Count = 3
    train_batch_size: Count = 2

    def __post_init__(self) -> None:
        count = len(self.adapters) or self.num_adapters
        if self.weights and len(self.weights) != count:
            raise UsageError(f"scenario.weights has {len(self.weights)} entries, but there are {count} adapters")

    def commands(self) -> Iterable[type[Command]]:
        return LoadAdapter, UnloadAdapter, ListAdapters

    def prepare(self, bench: Bench) -> Needs:
        if self.trainer and not machine.version("peft"):
            raise RunError("scenario.trainer needs PEFT. Run: pip install 'llm-bench[train]'")
        config, ranks = bench.model.config, self.rank if isinstance(self.rank, list) else [self.rank]
        self._adapters = [
            adapters.inspect(config, path, f"adapter{index}-{Path(path).name}")
            for index, path in enumerate(self.adapters)
        ] or [
            adapters.generate(config, self.scratch / f"adapter{index}", ranks[index % len(ranks)], index)
            for index in range(self.num_adapters)
        ]
        bench.emit("describe", adapters={adapter.name: adapter.rank for adapter in self._adapters})
        return Needs(adapters=len(self._adapters), adapter_rank=max(adapter.rank for adapter in self._adapters))

    def measure(self, bench: Bench) -> None:
        for adapter in self._adapters:
            if adapter.rank > (limit := bench.settings.get("max_lora_rank") or adapter.rank):
                raise UsageError(f"the adapter {adapter.name} has rank {adapter.rank}, over max_lora_rank={limit}")
        background = Background(bench, self.concurrency)
        self._base = greedy_output(bench)
        self._mix(bench, [])
        outputs = [self._load(bench, adapter) for adapter in self._adapters]
        names = sorted(adapter.name for adapter in self._adapters)
        self._command(bench, ListAdapters(), {"operation": "list"}, names)
        for count in sorted({1, len(self._adapters)}):
            self._mix(bench, self._adapters[:count])
        for adapter in self._adapters:
            names.remove(adapter.name)
            self._command(bench, UnloadAdapter(adapter.name), {"operation": "unload", "rank": adapter.rank}, names)
        self._swaps(bench, background, outputs)
        if self.trainer:
            self._train(bench, background)

    def _prove(self, bench: Bench, window: Window, name: str) -> list[Any]:
        require_canary(window)
        output = greedy_output(bench, name)
        if output == self._base:
            raise RunError(f"the adapter {name} had no effect: a greedy probe gives the base model's output")
        return output

    def _load(self, bench: Bench, adapter: Adapter) -> list[Any]:
        output: list[Any] = []
        plan = Plan([], side=[chain(LoadAdapter(adapter.name, str(adapter.path)), canary(bench, adapter.name))])
        point = {"operation": "load", "rank": adapter.rank}
        bench.trial(plan, point, conclude=lambda window: output.extend(self._prove(bench, window, adapter.name)))
        return output

    def _command(self, bench: Bench, command: Command, point: dict[str, Any], loaded: list[str]) -> None:
        def conclude(window: Window) -> None:
            if (found := bench.command(ListAdapters())) != loaded:
                raise RunError(f"after {command.kind} the engine lists the adapters {found}, not {loaded}")

        bench.trial(Plan([], side=[chain(command)]), point, conclude=conclude)

    def _mix(self, bench: Bench, mixed: list[Adapter]) -> None:
        shape, count = bench.workload.points()[0], self.num_requests
        weights = (self.weights or [1.0] * len(mixed))[: len(mixed)]
        names = [mixed[index].name for index in weighted_turns(weights, count)] if mixed else [None] * count
        point = {"operation": "mix", "adapters": len(mixed), **shape}
        for kind, size in (("warmup", self.concurrency), ("measure", count)):
            tasks = single_turns(bench.tasks(shape, "mix", len(mixed), warm=kind == "warmup"), size)
            bench.trial(Plan(_using(tasks, names), "closed", slots=self.concurrency), point, kind, total=size)

    def _swaps(self, bench: Bench, background: Background, outputs: list[Any]) -> None:
        previous: tuple[str, int] | None = None
        for swap in range(self.swaps):
            index = swap % len(self._adapters)
            # The engine's caches key on the name and the path, so every version gets its own.
            name, adapter = f"swap{swap}", self._adapters[index]
            (self.scratch / name).symlink_to(adapter.path)
            jobs: list[Request | Command] = [LoadAdapter(name, str(self.scratch / name)), canary(bench, name)]
            jobs += [UnloadAdapter(previous[0])] if previous else []
            stale = outputs[previous[1]] if previous and outputs[previous[1]] != outputs[index] else None

            def conclude(window: Window, name: str = name, stale: Any = stale) -> None:
                if self._prove(bench, window, name) == stale:
                    raise RunError(
                        f"after the swap to {name}, a greedy probe still gives the previous adapter's output"
                    )

            bench.trial(background.around(jobs, swap), {"operation": "swap", "rank": adapter.rank}, conclude=conclude)
            previous = name, index
        if previous:
            bench.command(UnloadAdapter(previous[0]))

    def _train(self, bench: Bench, background: Background) -> None:
        model, rank, shape = bench.model, self._adapters[0].rank, background.shape
        bench.emit("stage", stage="load", label="trainer")
        arguments = model.folder, model.trust_remote_code, bench.context.no_weights, rank, bench.settings
        trainer = RemoteObject("trainer", "llm_bench.weights.trainer.Trainer", *arguments)
        self.cleanup.callback(trainer.close)
        length = shape.get("input_len", 96) + shape.get("output_len", 32)
        trainer.call("step", self.train_batch_size, length)  # warm-up
        sums, outputs = [trainer.call("checksum")], []
        for step in range(self.train_steps):
            name, point = f"trained{step}", {"operation": "train", "rank": rank}
            train = bench.span("measure", point, lambda: trainer.call("step", self.train_batch_size, length))
            began = now()
            trainer.call("save", self.scratch / name)
            seconds = {"train": train.end - train.start, "save": now() - began}
            sums.append(trainer.call("checksum"))
            if sums[-1] == sums[-2]:
                raise RunError("a training step left the adapter's weights as they were")
            outputs.append(self._sample(bench, background, name, step and f"trained{step - 1}", seconds))
        bench.command(UnloadAdapter(name))
        if len(outputs) > 1 and all(output == outputs[0] for output in outputs):
            detail = "every trained version differs from the base model, but a greedy probe cannot tell them apart"
            bench.finding("versions_alike", "warning", detail)

    def _sample(
        self, bench: Bench, background: Background, name: str, old: Any, seconds: dict[str, float]
    ) -> list[Any]:
        """Swap a trained adapter in and generate with it: the second half of a cycle."""
        rank, output = self._adapters[0].rank, []
        jobs = [LoadAdapter(name, str(self.scratch / name)), *([UnloadAdapter(old)] if old else [])]
        swap = bench.trial(Plan([], side=[chain(*jobs)]), {"operation": "train_swap", "rank": rank})

        def conclude(window: Window) -> list[Fact]:
            output.extend(self._prove(bench, window, name))
            parts = seconds | {"swap": swap.end - swap.start, "generate": window.end - window.start}
            return [
                Fact("cycle_time", "s", value, phase) for phase, value in (parts | {"": sum(parts.values())}).items()
            ]

        tasks = batch_of(bench, background.shape, self.concurrency, name, warm=True).tasks
        plan = Plan(_using(tasks, [name] * self.concurrency))
        bench.trial(plan, {"operation": "cycle", "rank": rank}, conclude=conclude)
        if old:
            shutil.rmtree(self.scratch / old)
        return output
