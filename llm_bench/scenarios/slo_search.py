"""What `capacity` and `fleet` share: the keys of a search within the SLOs, and what its answer serves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import msgspec

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.slo import Slo
from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import Duration, Processes, Rate, Total, Warmups
from llm_bench.config.options import Positive
from llm_bench.errors import UsageError
from llm_bench.load.arrivals import Arrival
from llm_bench.records import Fact, unused_key
from llm_bench.scenarios.base import Scenario, check_waits, needs_clients

PILOT_SLOTS = 4, 256  # the fewest and the most, for the pace of one replica


class Served(NamedTuple):
    """Each second, on average. The costs of a search's answer come from it."""

    requests: float
    prompt_tokens: float
    output_tokens: float

    def facts(self) -> Iterator[Fact]:
        metrics = catalog.REQUEST_THROUGHPUT, catalog.PROMPT_THROUGHPUT, catalog.OUTPUT_THROUGHPUT
        return (metric.fact(value) for metric, value in zip(metrics, self, strict=True) if 0 < value < math.inf)


@dataclass
class SloSearch(Scenario):
    slo: Slo = field(default_factory=Slo)
    attainment: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.99
    arrival: Arrival | Literal["trace"] | None = None  # by default a file's own times, or else poisson
    burstiness: Positive = 1.0
    rate: Rate | None = None
    duration_s: Duration = 10.0
    num_requests: Total | None = None
    warmup: Warmups = 4
    clients: Processes = 1
    time_limit_s: Duration | None = None

    def __post_init__(self) -> None:
        if not self.slo:
            raise UsageError(
                f"scenario={type(self).__name__.lower()} needs scenario.slo.ttft, .tpot or .e2e_latency, in seconds"
            )
        if self.arrival == "trace" and self.rate:
            raise UsageError("scenario.arrival=trace keeps the file's own times, so it takes no scenario.rate")

    @property
    def replays(self) -> bool:
        return self.arrival == "trace"

    def prepare(self, bench: Bench) -> Needs:
        self.arrival = self.arrival or "poisson"
        if self.replays and not bench.workload.outline.is_timed:
            raise UsageError("scenario.arrival=trace needs a workload file with times")
        if self.burstiness != 1 and self.arrival != "gamma":
            bench.finding(*unused_key("scenario.burstiness", "scenario.arrival is not gamma"))
        if self.max_failure_rate:
            bench.finding(*unused_key("scenario.max_failure_rate", "the search counts a failed request as a miss"))
        if self.replays and self.num_requests:
            bench.finding(*unused_key("scenario.num_requests", "the trace decides how long a probe is"))
        check_waits(bench)
        return needs_clients(bench, self.clients)

    def judge(self, bench: Bench) -> None:
        """Failures under overload are what the search looks for, and each has already counted as a miss."""
