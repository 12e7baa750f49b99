"""What every scenario has: its common keys, the metrics that it names, and the order of a launch."""

from __future__ import annotations

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from llm_bench.analysis.metrics.slo import Slo
from llm_bench.backends.base import Needs
from llm_bench.backends.client_hooks import ClientHooks, StartOver
from llm_bench.bench import Bench
from llm_bench.config.options import Positive, Share
from llm_bench.errors import RunError, Unsupported, UsageError
from llm_bench.load.backlog import Task
from llm_bench.load.plan import Plan
from llm_bench.records import Command, Finding, Metric, Profile, TrialKind
from llm_bench.scenarios.cache_room import Demand, checked_around_start
from llm_bench.workloads.base import Shape

# Headline metrics that several scenarios share.
ENGINE_HEADLINE = ("load_time", "gpu_memory", "host_memory")
OUTPUT_HEADLINE = ("output_agreement", "valid_output_rate", "acceptance_rate", "mean_accepted_length")
REQUEST_HEADLINE = (
    "ttft", "answer_ttft", "tpot", "e2e_latency", "output_throughput", "request_throughput", "requests_failed",
    "energy_per_token", "planned_cache_hit_rate", "cache_hit_rate", *OUTPUT_HEADLINE,
)  # fmt: skip
BATCH_HEADLINE = (
    "prefill_latency", "decode_latency", "prefill_throughput", "decode_throughput", "step_time", "time_per_token",
)  # fmt: skip


@dataclass
class Scenario(ABC):
    """Its fields are the keys under `scenario`. Metrics are named as for `--metric`: NAME or NAME:STAT."""

    headline_metrics: ClassVar[tuple[str, ...]] = ()  # shown in the report
    brief_metrics: ClassVar[tuple[str, ...]] = ()  # the console's columns. By default it tries all of the headline.
    gated_metrics: ClassVar[tuple[str, ...]] = ("ttft", "tpot", "e2e_latency", "output_throughput")
    main_metric: ClassVar[str] = ""  # the one by which cases are called faster or slower; by default the first gated
    own_metrics: ClassVar[tuple[Metric, ...]] = ()  # those of a user's scenario that the catalog lacks
    point_keys: ClassVar[tuple[str, ...]] = ()  # keys that its points show, so that a case's label need not
    measures_in_rounds: ClassVar[bool] = False  # it asks `bench.turns.another_round`, so it can be interleaved
    needs_generation: ClassVar[bool] = False  # it cannot measure embeddings

    timeout_s: Positive = 300.0
    max_failure_rate: Share = 0.0
    profile: bool = False

    _frozen = False

    def freeze(self) -> None:
        """Refuse every later assignment. A launch does this to a packaged scenario, whose state belongs on the bench.

        `dataclass(frozen=True)` would force the same on users' scenarios, which may keep state.
        """
        self._frozen = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen:
            raise dataclasses.FrozenInstanceError(f"cannot assign to {name}: keep a launch's state with bench.keep")
        super().__setattr__(name, value)

    def commands(self) -> Iterable[type[Command]]:
        """The commands that it cannot do without."""
        return ()

    def unused_keys(self) -> Iterable[Finding]:
        """A finding for each key that is set, and that the other keys leave without effect."""
        return ()

    def cache_demands(self, bench: Bench) -> Iterable[Demand]:
        """What its points need of the KV cache, where that is known beforehand."""
        return ()

    def prepare(self, bench: Bench) -> Needs:
        """Check inputs before the engine loads, and say what the engine must have switched on."""
        return Needs()

    def start(self, bench: Bench) -> None:
        bench.start()
        bench.idle()

    @abstractmethod
    def measure(self, bench: Bench) -> None:
        """Run trials on the started engine."""

    @property
    def profile_size(self) -> int:
        """Requests in the profiled batch."""
        return 4

    def run(self, bench: Bench) -> None:
        self._require_commands(bench)
        if bench.workload.extras.embeds:
            self._check_for_embeddings()
        bench.timeout_s = self.timeout_s
        if isinstance(slo := getattr(self, "slo", None), Slo):
            for finding in slo.doubts():
                bench.warn(finding.detail)
                bench.finding(*finding)
        bench.open()
        for finding in (*self.unused_keys(), *bench.workload.unused_keys()):
            bench.finding(*finding)
        with bench.workspace():
            bench.cleanup.callback(bench.record_workload)
            bench.cleanup.callback(bench.record_what_was_learned)
            trace = bench.files.folder / "profile"
            needs = dataclasses.replace(self.prepare(bench), interleaved=bench.turns.interleaved)
            bench.backend.needs = dataclasses.replace(needs, profile_dir=str(trace) if self.profile else None)
            with checked_around_start(bench, list(self.cache_demands(bench))):
                self.start(bench)
            self._measure_until_accepted(bench)
            for finding in bench.workload.unmeasured(bench.measured):
                bench.finding(*finding)
            if self.profile:
                self._profile(bench, trace)
        self.judge(bench)

    def _measure_until_accepted(self, bench: Bench) -> None:
        """A backend starts over only while it has an untried form of request, so this ends."""
        while True:
            try:
                return self.measure(bench)
            except StartOver:
                bench.start_over()

    def judge(self, bench: Bench) -> None:
        """Raise if the launch has failed, though all its trials ran."""
        if bench.failed > self.max_failure_rate * bench.measured:
            raise RunError(
                f"{bench.failed} of {bench.measured} requests failed, more than scenario.max_failure_rate="
                f"{self.max_failure_rate:g} allows. The first: {bench.first_error}"
            )

    def _check_for_embeddings(self) -> None:
        if self.needs_generation:
            raise UsageError("workload.task=embed needs scenario=batch, serve, capacity or job")
        slo = getattr(self, "slo", None)
        if isinstance(slo, Slo) and (slo.ttft or slo.tpot):
            raise UsageError("an embedding has no TTFT or TPOT. Set scenario.slo.e2e_latency instead.")

    def _require_commands(self, bench: Bench) -> None:
        commands = list(self.commands())
        if self.profile:
            commands.append(Profile)
        for command in commands:
            if command not in bench.backend.commands:
                raise Unsupported(bench.backend.why_not(command))

    def _profile(self, bench: Bench, trace: Path) -> None:
        shape = bench.workload.points()[0]
        bench.command(Profile(start=True))
        bench.trial(batch_of(bench, shape, self.profile_size, "profile", warm=True), shape, TrialKind.PROFILE)
        bench.command(Profile(start=False))
        if not any(trace.rglob("*.json*")):
            raise RunError(f"the profiler ran, but wrote no trace to {trace}")


def needs_clients(bench: Bench, clients: int) -> Needs:
    if clients > 1 and not isinstance(bench.backend, ClientHooks):
        raise UsageError(
            f"scenario.clients={clients} is unsupported by this backend or mode. It needs one that is reached over "
            "HTTP: backend=openai, backend=command or backend.serving_mode=server."
        )
    return Needs(clients=clients)


def first_turns(tasks: Iterable[Task], count: int) -> Iterator[Task]:
    """The first `count` tasks, without their due times and without the later turns of their conversations."""
    return (Task(task.job) for task in itertools.islice(tasks, count))


def single_turns(tasks: Iterable[Task], count: int) -> list[Task]:
    return list(first_turns(tasks, count))


def batch_of(bench: Bench, shape: Shape, size: int, *key: object, warm: bool = False) -> Plan:
    """`size` requests, all due at once."""
    return Plan(single_turns(bench.tasks(shape, size, *key, warm=warm), size))
