"""New weights into a live engine, from a checkpoint or by broadcast, while requests are running."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.options import Count, Text, each
from llm_bench.errors import RunError, UsageError
from llm_bench.records import Checksum, Command, JoinGroup, ResetCache, SyncWeights, Window
from llm_bench.scenarios.base import Scenario
from llm_bench.scenarios.canary import Background, canary, greedy_output, require_canary
from llm_bench.scenarios.weight_versions import Weights

Transport = Literal["checkpoint", "broadcast"]


@dataclass
class WeightSync(Scenario):
    transport: Transport | list[Transport] = field(default_factory=lambda: ["checkpoint", "broadcast"])
    checkpoint: Text | None = None
    iterations: Count = 3
    concurrency: Count = 4

    def __post_init__(self) -> None:
        if not self.transport:
            raise UsageError("scenario.transport is empty: expected checkpoint, broadcast or both")
        if self.checkpoint and self.iterations < 2:
            raise UsageError("scenario.checkpoint takes turns with random weights, so it needs 2 iterations or more")

    def commands(self) -> Iterable[type[Command]]:
        return SyncWeights, Checksum, ResetCache, *[JoinGroup] * ("broadcast" in each(self.transport))

    def prepare(self, bench: Bench) -> Needs:
        self._weights = Weights(bench, self.scratch, self.checkpoint)
        self.cleanup.callback(self._weights.sender.close)
        return Needs()

    def measure(self, bench: Bench) -> None:
        background, self._output = Background(bench, self.concurrency), greedy_output(bench)
        for transport in each(self.transport):
            name = self._weights.join() if transport == "broadcast" else transport
            if name == "gloo" and bench.backend.gpus():
                bench.finding(
                    "no_spare_gpu", "warning", "NCCL needs a GPU that the engine leaves free, so gloo is used"
                )
            for _ in range(self.iterations):
                self._sync(bench, background, name)

    def _sync(self, bench: Bench, background: Background, transport: str) -> None:
        weights, broadcast = self._weights, transport != "checkpoint"
        command = weights.next_version(broadcast)

        def conclude(window: Window) -> None:
            if broadcast:
                weights.sender.result()
            require_canary(window)
            weights.prove()
            before, self._output = self._output, greedy_output(bench)
            if self._output == before:
                raise RunError(f"version {command.version} of the weights left a greedy probe's output as it was")

        # The prefix cache outlives a sync, and would serve blocks that the old weights computed.
        plan = background.around([command, ResetCache(running=True), canary(bench)], command.version)
        bench.trial(plan, {"transport": transport}, conclude=conclude)
