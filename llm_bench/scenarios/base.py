"""What every scenario has: its common keys, the metrics that it names, and the hooks that a launch calls."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from llm_bench.analysis.metrics import catalog
from llm_bench.backends.base import Needs
from llm_bench.backends.client_hooks import ClientHooks
from llm_bench.bench import Bench
from llm_bench.config.options import Positive, Share
from llm_bench.errors import RunError, UsageError
from llm_bench.load.backlog import Task
from llm_bench.load.plan import Plan
from llm_bench.records import Command, Metric, Point, TrialKind, Window
from llm_bench.scenarios.cache_room import Demand
from llm_bench.workloads.base import Shape
from llm_bench.workloads.file import File

# Headline metrics that several scenarios share.
ENGINE_HEADLINE = ("load_time", "gpu_memory", "host_memory")
OUTPUT_HEADLINE = ("output_agreement", "valid_output_rate", "acceptance_rate", "mean_accepted_length")
REQUEST_HEADLINE = (
    "ttft", "answer_ttft", "tpot", "e2e_latency", "output_throughput", "request_throughput", "requests_failed",
    "energy_per_token", "planned_cache_hit_rate", "cache_hit_rate", "conversation_time", "conversation_busy_time",
    *catalog.UNIT_COSTS, *OUTPUT_HEADLINE,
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
    can_be_forecast: ClassVar[bool] = True
    replaces_any_load: ClassVar[bool] = False  # a config that was written for another scenario may keep that one's keys

    timeout_s: Positive = 300.0
    max_failure_rate: Share = 0.0
    profile: bool = False

    def commands(self) -> Iterable[type[Command]]:
        """The commands that it cannot do without."""
        return ()

    def cache_demands(self, bench: Bench) -> Iterable[Demand]:
        """What its points need of the KV cache, where that is known beforehand."""
        return ()

    def prepare(self, bench: Bench) -> Needs:
        """Check inputs before the engine loads, and say what the engine must have switched on."""
        return Needs()

    def before_start(self, bench: Bench) -> None:  # noqa: B027 - optional
        """The backend now has what `prepare` asked for."""

    def after_start(self, bench: Bench, load: Window) -> None:
        """`load` is the time that the engine took to start."""
        store_load(bench, load)
        bench.idle()

    @abstractmethod
    def measure(self, bench: Bench) -> None:
        """Run trials on the started engine."""

    @property
    def profile_size(self) -> int:
        """Requests in the profiled batch."""
        return 4

    def judge(self, bench: Bench) -> None:
        """Raise if the launch has failed, though all its trials ran."""
        if bench.failed > self.max_failure_rate * bench.measured:
            raise RunError(
                f"{bench.failed} of {bench.measured} requests failed, more than scenario.max_failure_rate="
                f"{self.max_failure_rate:g} allows. The first: {bench.first_error}"
            )


def store_load(bench: Bench, load: Window) -> None:
    if bench.has_real_start:
        bench.files.add_trial(TrialKind.LOAD, Point(), load, [catalog.LOAD_TIME.fact(load.length_s)])


def check_waits(bench: Bench, last_due_s: float | None = None) -> None:
    if isinstance(bench.workload, File):
        bench.workload.check_waits(last_due_s)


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
