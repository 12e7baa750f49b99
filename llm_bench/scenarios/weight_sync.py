"""New weights into a live engine, from a checkpoint or by broadcast, while requests are running."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import AtOnce, Total
from llm_bench.config.options import Text, each
from llm_bench.errors import RunError, UsageError
from llm_bench.records import Checksum, Command, JoinGroup, Point, ResetCache, SyncWeights
from llm_bench.records.findings import NO_SPARE_GPU
from llm_bench.scenarios.background import Background, only_shape
from llm_bench.scenarios.base import ENGINE_HEADLINE, REQUEST_HEADLINE, Scenario
from llm_bench.scenarios.canary import Output, canary, greedy_output, require_canary
from llm_bench.scenarios.weight_versions import Weights

Transport = Literal["checkpoint", "broadcast"]


@dataclass
class WeightSync(Scenario):
    headline_metrics = (
        *ENGINE_HEADLINE, *REQUEST_HEADLINE, "sync_weights_latency", "sync_bandwidth", "sync_ttft", "stall",
    )  # fmt: skip
    brief_metrics = ("sync_weights_latency", "sync_ttft", "stall", "sync_bandwidth")
    gated_metrics = ("sync_weights_latency", "sync_ttft")
    needs_generation = True

    transport: Transport | list[Transport] = field(default_factory=lambda: ["checkpoint", "broadcast"])
    checkpoint: Text | None = None
    iterations: Total = 3
    concurrency: AtOnce = 4

    def __post_init__(self) -> None:
        if not self.transport:
            raise UsageError("scenario.transport is empty: expected checkpoint, broadcast or both")
        if self.checkpoint and self.iterations < 2:
            raise UsageError("scenario.checkpoint takes turns with random weights, so it needs 2 iterations or more")

    def commands(self) -> Iterable[type[Command]]:
        commands: list[type[Command]] = [SyncWeights, Checksum, ResetCache]
        if "broadcast" in each(self.transport):
            commands.append(JoinGroup)
        return commands

    def prepare(self, bench: Bench) -> Needs:
        only_shape(bench)
        weights = Weights(bench, bench.scratch, self.checkpoint)
        bench.cleanup.callback(weights.sender.close)
        bench.keep(weights)
        return Needs(reloads_weights=True)

    def measure(self, bench: Bench) -> None:
        background = Background(bench, self.concurrency)
        output = greedy_output(bench)
        for transport in each(self.transport):
            name = bench.kept(Weights).join() if transport == "broadcast" else transport
            if name == "gloo" and bench.backend.gpus():
                detail = "NCCL needs a GPU that the engine leaves free, so gloo is used"
                bench.finding(*NO_SPARE_GPU(detail))
            for _ in range(self.iterations):
                output = _sync(bench, background, name, output)


def _sync(bench: Bench, background: Background, transport: str, old_output: Output) -> Output:
    """Send one new version, and return the canaries' output with it."""
    weights, is_broadcast = bench.kept(Weights), transport != "checkpoint"
    command = weights.next_version(is_broadcast)
    # The prefix cache outlives a sync, and would serve blocks that the old weights computed.
    plan = background.around([command, ResetCache(running=True), canary(bench)], command.version)
    with bench.checked_trial(plan, Point(transport=transport)) as trial:
        if is_broadcast:
            weights.sender.result()
        require_canary(trial.window)
        weights.prove()
        output = greedy_output(bench)
        if output == old_output:
            raise RunError(f"version {command.version} of the weights left a canary request's output as it was")
    return output
