"""Sleep and wake. Level 2 discards the weights, so its cycle is that of an RL step: sleep, wake, sync, generate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.options import Count, each
from llm_bench.errors import RunError, UsageError
from llm_bench.load.driver import Plan
from llm_bench.records import Checksum, Command, Fact, MeasureMemory, ResetCache, Sleep, SyncWeights, Wake, Window
from llm_bench.scenarios.base import Scenario
from llm_bench.scenarios.canary import canary, chain, greedy_output, require_canary
from llm_bench.scenarios.weight_versions import Weights

Level = Literal[1, 2]
_GENERATED = 16


def _total(workers: list[dict[str, int]]) -> int:
    return sum(worker["bytes"] for worker in workers)


@dataclass
class SleepWake(Scenario):
    level: Level | list[Level] = field(default_factory=lambda: [1, 2])
    iterations: Count = 3

    def __post_init__(self) -> None:
        if not self.level:
            raise UsageError("scenario.level is empty: expected 1, 2 or both")

    def commands(self) -> Iterable[type[Command]]:
        return Sleep, Wake, MeasureMemory, *[SyncWeights, Checksum, ResetCache] * (2 in each(self.level))

    def prepare(self, bench: Bench) -> Needs:
        if 2 in each(self.level):
            self._weights = Weights(bench, self.scratch)
            self.cleanup.callback(self._weights.sender.close)
        return Needs(sleep=True)

    def measure(self, bench: Bench) -> None:
        for level in sorted(each(self.level)):
            waking: list[Command] = [Wake()]
            if level == 2:
                # The output can only be as before if the engine already holds the weights that it will get back.
                sync = self._weights.next_version()
                bench.trial(Plan([], side=[chain(sync, ResetCache())]), {"level": level}, "warmup")
                waking = [Wake("weights"), sync, Wake("kv_cache")]
            for _ in range(self.iterations):
                self._cycle(bench, level, waking)

    def _cycle(self, bench: Bench, level: int, waking: list[Command]) -> None:
        output, awake = greedy_output(bench), _total(bench.command(MeasureMemory()))

        def conclude(window: Window) -> list[Fact]:
            require_canary(window)
            asleep = _total(window.commands[1].reply.result)
            if asleep > 0.99 * awake:
                raise RunError(f"sleep at level {level} freed no memory: {awake} bytes before, {asleep} asleep")
            if level == 2:
                self._weights.prove()
            if greedy_output(bench) != output:
                raise RunError(f"after sleep at level {level}, a greedy probe's output is not as before")
            names = ["sleep", *(["wake"] if level == 1 else ["wake_weights", "sync", "wake_cache"]), "generate"]
            steps = [done.end - done.due for done in window.done if not isinstance(done.command, MeasureMemory)]
            parts = [*zip(names, steps, strict=True), ("", sum(steps))]
            return [Fact("memory_freed", "bytes", awake - asleep), *(Fact("cycle_time", "s", s, n) for n, s in parts)]

        jobs = [Sleep(level), MeasureMemory(), *waking]
        bench.trial(
            Plan([], side=[chain(*jobs, canary(bench, output_len=_GENERATED))]), {"level": level}, conclude=conclude
        )
