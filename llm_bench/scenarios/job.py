"""A whole workload once, from a cold start, as a batch job would run it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from llm_bench.backends.base import Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import AtOnce, Processes, Total
from llm_bench.config.options import Positive
from llm_bench.errors import UsageError
from llm_bench.load.backlog import Pace
from llm_bench.load.plan import Attempt, Plan
from llm_bench.records import Load, Window, unused_key
from llm_bench.records.findings import CLIENT_LIMITED
from llm_bench.scenarios.base import OUTPUT_HEADLINE, Scenario, check_waits, needs_clients, store_load
from llm_bench.scenarios.canary import canary
from llm_bench.scenarios.loops import at_times
from llm_bench.scenarios.shared_cache import avoid_shared_cache
from llm_bench.scenarios.startup import empty_caches, start_apart

_MADE_UP_REQUESTS = 100
_FEWEST_SLOTS = 256
_MOST_PREBUILT = 10_000


@dataclass
class Job(Scenario):
    headline_metrics = (
        "job_time", "prompt_tokens", "output_tokens", "output_throughput", "request_throughput", "requests_failed",
        "job_energy", "job_cost", "conversation_time", *OUTPUT_HEADLINE, "gpu_memory", "host_memory",
    )  # fmt: skip
    brief_metrics = (
        "job_time", "output_agreement", "valid_output_rate", "output_tokens", "job_energy", "job_cost",
        "acceptance_rate",
    )  # fmt: skip
    gated_metrics = ("job_time",)

    timeout_s: Positive = 3600.0  # a request waits in the engine's queue for most of its time
    num_requests: Total | None = None
    concurrency: AtOnce | None = None
    cold_caches: bool = True
    clients: Processes = 1

    def prepare(self, bench: Bench) -> Needs:
        if len(bench.workload.points()) > 1:
            raise UsageError("a launch runs one job, so it takes one input_len and one output_len. Sweep them with -m.")
        check_waits(bench)
        if self.num_requests and self.num_requests > (bench.workload.outline.requests or math.inf):
            bench.finding(*unused_key("scenario.num_requests", "a job sends each row once, and the file has fewer"))
        if self.cold_caches and bench.has_real_start:
            empty_caches(bench)
        return needs_clients(bench, self.clients)

    def before_start(self, bench: Bench) -> None:
        """An untimed start fills the caches. Without it, whichever case runs first would pay for compiling."""
        if bench.backend.compiles and bench.has_real_start and not self.cold_caches:
            embeds = bench.workload.extras.embeds
            start_apart(bench, "untimed", replace(canary(bench), embeds=embeds, output_len=0 if embeds else 2))

    def after_start(self, bench: Bench, load: Window) -> None:
        """With no pause for the idle power, and no warm-up."""
        store_load(bench, load)

    def measure(self, bench: Bench) -> None:
        workload = bench.workload
        (shape,) = workload.points()
        requests = most_tasks = self.num_requests
        if not workload.outline.size:  # made-up conversations stay whole
            most_tasks = math.ceil((requests or _MADE_UP_REQUESTS) / workload.outline.turns_each)
            requests = requests or round(most_tasks * workload.outline.turns_each)
        total = int(min(workload.outline.requests or math.inf, requests or math.inf))

        def plan_for(attempt: Attempt) -> Plan:
            tasks = itertools.islice(bench.tasks(shape, *([attempt.number] if attempt.number else [])), most_tasks)
            return Plan(
                at_times(tasks, itertools.repeat(None)),
                Load.CLOSED,
                slots=self.concurrency or _slots_that_fill(bench),
                max_requests=requests,
                keeps_done=False,
                pace=attempt.pace or Pace(math.inf, _MOST_PREBUILT),
            )

        if not bench.backend.local:  # an engine that the launch has started would not be cold a second time
            avoid_shared_cache(bench)
            bench.undisturbed_trial(plan_for, shape, total)
            return
        window = bench.trial(plan_for(Attempt()), shape, total=total)
        if window.was_starved:
            detail = (
                f"{window.late_prompts:,} of {window.finished:,} requests had to wait for their prompt to be built, "
                "so job_time includes tokenising"
            )
            bench.finding(*CLIENT_LIMITED(detail))


def _slots_that_fill(bench: Bench) -> int:
    """Twice what the engine runs at once, so that its queue is never empty."""
    at_once = math.prod(bench.settings.get(key) or 1 for key in ("max_num_seqs", "replicas", "data_parallel_size"))
    return max(_FEWEST_SLOTS, 2 * at_once)
