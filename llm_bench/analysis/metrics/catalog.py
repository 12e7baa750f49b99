"""Every metric that llm-bench reports: its name, unit, direction, definition and the way that its trials are pooled.

The tables, the console, the report, the gate and docs/metric-reference.md all read this file. To add a metric, declare
it here, yield a `Figure` of it from one function, and run `make docs`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from llm_bench.records import Better, Follows, Metric, Pooling

HIGHER, LOWER = Better.HIGHER, Better.LOWER
DISTRIBUTION, MEAN, PEAK, SUM = Pooling.DISTRIBUTION, Pooling.MEAN, Pooling.PEAK, Pooling.SUM
PROMPTS, REPLIES, LOAD, NOTHING = Follows.PROMPTS, Follows.REPLIES, Follows.LOAD, Follows.NOTHING


@dataclass(frozen=True)
class Topic:
    """A section of the metric reference. Its metrics have its traits, unless they name their own."""

    title: str
    follows: Follows = Follows.WHOLE_REQUESTS
    of_machine: bool = False
    metrics: list[Metric] = field(default_factory=list)

    @property
    def names(self) -> set[str]:
        return {metric.name for metric in self.metrics}

    def add(
        self, name: str, unit: str, better: Better, definition: str, pooling: Pooling = Pooling.VALUE, **traits: Any
    ) -> Metric:
        traits = {"follows": self.follows, "of_machine": self.of_machine, **traits}
        self.metrics.append(Metric(name, unit, better, definition, pooling, **traits))
        return self.metrics[-1]


# fmt: off
_latency = Topic("Latency of a request")
TTFT = _latency.add("ttft", "s", LOWER,
    "Time to first token: from when the request was due until its first chunk with a token arrived.", DISTRIBUTION)
ANSWER_TTFT = _latency.add("answer_ttft", "s", LOWER,
    "For a model that reasons: from when the request was due until the first token of its answer arrived.",
    DISTRIBUTION)
TPOT = _latency.add("tpot", "s", LOWER,
    "Time per output token: the time from a request's first chunk to its last, divided by the number of tokens after "
    "the first chunk. Reasoning tokens that the server never sent are left out.", DISTRIBUTION, follows=LOAD)
ITL = _latency.add("itl", "s", LOWER,
    "Inter-token latency: the gap between two consecutive chunks of one output.", DISTRIBUTION, follows=LOAD)
E2E_LATENCY = _latency.add("e2e_latency", "s", LOWER,
    "End-to-end latency: from when the request was due until its last chunk with a token arrived, or its embedding.",
    DISTRIBUTION)
CONVERSATION_TIME = _latency.add("conversation_time", "s", LOWER,
    "For a conversation or an agent's task: from when its first request was due until its last one ended, with the "
    "waits between them.", DISTRIBUTION)
CONVERSATION_BUSY_TIME = _latency.add("conversation_busy_time", "s", LOWER,
    "The part of `conversation_time` in which one of its requests was due and not finished.", DISTRIBUTION)
SEND_LAG = _latency.add("send_lag", "s", LOWER,
    "How long after its due time the client sent the request. It is part of `ttft` and `e2e_latency`.", DISTRIBUTION,
    follows=LOAD)
TOKENS_PER_CHUNK = _latency.add("tokens_per_chunk", "tokens", LOWER,
    "The mean number of tokens in a chunk. If it is above 1, a gap of `itl` covers several tokens.", MEAN, follows=LOAD)

OF_STEPS = Topic("Where a request's time goes")
FRONT_END_TIME = OF_STEPS.add("front_end_time", "s", LOWER,
    "The part of a request's latency that lies outside the engine core: its way there, and its last token's way back.",
    DISTRIBUTION)
QUEUE_TIME = OF_STEPS.add("queue_time", "s", LOWER,
    "A request's wait for its first step, in the core or for one of the client's own slots.", DISTRIBUTION)
PREFILL_TIME = OF_STEPS.add("prefill_time", "s", LOWER, "The model's time for a request's own prefill.", MEAN,
    follows=PROMPTS)
DECODE_TIME = OF_STEPS.add("decode_time", "s", LOWER, "The model's time for a request's further tokens.", MEAN,
    follows=REPLIES)
BEHIND_PREFILL_TIME = OF_STEPS.add("behind_prefill_time", "s", LOWER,
    "By how much the prefill of other requests lengthened a request's steps.", MEAN)
PREEMPTED_TIME = OF_STEPS.add("preempted_time", "s", LOWER,
    "From each preemption of a request until its KV cache was computed again.", MEAN)
BETWEEN_STEPS_TIME = OF_STEPS.add("between_steps_time", "s", LOWER,
    "The gaps between the steps of a running request.", MEAN)
LATENCY_PARTS = tuple(OF_STEPS.metrics)  # their means add up to that of `e2e_latency`
STEP_GAP = OF_STEPS.add("step_gap", "s", LOWER,
    "The time from one step's end to the next one's start, while work waits.", DISTRIBUTION, follows=LOAD)
TTFT_OVERHEAD = OF_STEPS.add("ttft_overhead", "s", LOWER,
    "What the engine adds to the first token: the time in the front end, and that in the core while the model did "
    "not run.", MEAN, follows=PROMPTS)
TPOT_OVERHEAD = OF_STEPS.add("tpot_overhead", "s", LOWER,
    "The same for each further token. It is never below 0.", MEAN, follows=LOAD)
OVERHEAD_SHARE = OF_STEPS.add("overhead_share", "share", LOWER,
    "What the engine adds to all of a request's tokens, as a share of `e2e_latency`.")

_totals = Topic("Throughput and counts")
OUTPUT_THROUGHPUT = _totals.add("output_throughput", "tokens/s", HIGHER,
    "The output tokens of successful requests, divided by `measured_time` or the length of a batch.", follows=PROMPTS)
STEADY_OUTPUT_THROUGHPUT = _totals.add("steady_output_throughput", "tokens/s", HIGHER,
    "Output throughput while the load was fully built up: from the first completed request until the last was sent. "
    "After a lead-in, it is `output_throughput`.",
    follows=PROMPTS)
REQUEST_THROUGHPUT = _totals.add("request_throughput", "requests/s", HIGHER,
    "Successful requests, divided by the same time.")
GOODPUT = _totals.add("goodput", "requests/s", HIGHER,
    "Requests that met every SLO, divided by the same time.")
SLO_ATTAINMENT = _totals.add("slo_attainment", "share", HIGHER,
    "The share of requests that met every SLO. A failed request misses them.")
REQUESTS_OK = _totals.add("requests_ok", "count", HIGHER, "The number of successful requests.", SUM, follows=NOTHING)
REQUESTS_FAILED = _totals.add("requests_failed", "count", LOWER,
    "The number of requests that ended in an error or timed out.", SUM, hide_zero=True, follows=NOTHING)
REQUESTS_RESENT = _totals.add("requests_resent", "count", LOWER,
    "The number of requests that were sent again, because a reused connection dropped them unanswered.", SUM,
    follows=NOTHING)
OUTPUT_TOKENS = _totals.add("output_tokens", "count", HIGHER, "The output tokens of all successful requests.", SUM,
    follows=NOTHING)
PROMPT_TOKENS = _totals.add("prompt_tokens", "count", HIGHER,
    "For a job, for embeddings and with `workload.images`: the prompt tokens of all successful requests.", SUM,
    follows=NOTHING)
PROMPT_THROUGHPUT = _totals.add("prompt_throughput", "tokens/s", HIGHER,
    "`prompt_tokens`, divided by the time that `output_throughput` covers.")
MEASURED_TIME = _totals.add("measured_time", "s", LOWER,
    "The length of an open or closed loop, until its last request ended. It leaves out a lead-in and a lead-out.", SUM)
OFFERED_RATE = _totals.add("offered_rate", "requests/s", HIGHER,
    "The rate at which the requests of an open loop or a trace fell due, from the first to the last.", follows=NOTHING)
CACHE_HIT_RATE = _totals.add("cache_hit_rate", "share", HIGHER,
    "The share of prompt tokens that the engine says it found in its prefix cache.", hide_zero=True)
PLANNED_CACHE_HIT_RATE = _totals.add("planned_cache_hit_rate", "share", LOWER,
    "The share of prompt tokens that the workload repeats from earlier requests on purpose.", hide_zero=True,
    follows=NOTHING)

_outputs = Topic("Outputs", LOAD)
OUTPUT_AGREEMENT = _outputs.add("output_agreement", "share", HIGHER,
    "The share of greedy requests whose output equals that of the first case which got the same requests.")
VALID_OUTPUT_RATE = _outputs.add("valid_output_rate", "share", HIGHER,
    "Of the outputs that were asked to meet a JSON schema, the share that do. One that was cut off does not.")
ACCEPTANCE_RATE = _outputs.add("acceptance_rate", "share", HIGHER,
    "In speculative decoding, the accepted tokens divided by the drafted ones, as the engine counts them.")
MEAN_ACCEPTED_LENGTH = _outputs.add("mean_accepted_length", "tokens", HIGHER,
    "The mean number of tokens from a step that had a draft: the accepted ones, and the model's own next token.")

_batch = Topic("Phases of a batch")
PREFILL_LATENCY = _batch.add("prefill_latency", "s", LOWER,
    "From the start of a batch until every request in it has its first token, or its embedding.", follows=PROMPTS)
DECODE_LATENCY = _batch.add("decode_latency", "s", LOWER, "From the end of the prefill until the batch's last token.",
    follows=REPLIES)
PREFILL_THROUGHPUT = _batch.add("prefill_throughput", "tokens/s", HIGHER,
    "The batch's prompt tokens, divided by `prefill_latency`.", follows=PROMPTS)
DECODE_THROUGHPUT = _batch.add("decode_throughput", "tokens/s", HIGHER,
    "The output tokens that arrived after the prefill, divided by `decode_latency`.", follows=LOAD)
COLD_LATENCY = _batch.add("cold_latency", "s", LOWER,
    "The length of a launch's first batch, which is a warm-up. With a workload file its prompts are short and made "
    "up, and `phase` says so.", show_phases=True, follows=Follows.START)
COLD_PREFILL_LATENCY = _batch.add("cold_prefill_latency", "s", LOWER, "The `prefill_latency` of that first batch.",
    follows=Follows.START)
STEP_TIME = _batch.add("step_time", "s", LOWER,
    "On the simulated device, the length of a batch divided by its longest output. This is the time of one engine "
    "step, as long as the batch fits in `max_num_seqs`.", follows=LOAD)
TIME_PER_TOKEN = _batch.add("time_per_token", "s", LOWER,
    "On the simulated device, the length of a batch divided by all of its output tokens.", follows=LOAD)

_capacity = Topic("Capacity")
MAX_RATE = _capacity.add("max_rate", "requests/s", HIGHER,
    "The highest arrival rate that passed two probes. The capacity lies between this and `min_missed_rate`.",
    bounded_by="min_missed_rate")
MIN_MISSED_RATE = _capacity.add("min_missed_rate", "requests/s", HIGHER,
    "The lowest arrival rate that missed in two probes. It is usually within `scenario.precision` of `max_rate`.")
MAX_SPEED = _capacity.add("max_speed", "times", HIGHER,
    "How many times as fast as it was recorded a trace can be replayed within the SLOs.", bounded_by="min_missed_speed")
MIN_MISSED_SPEED = _capacity.add("min_missed_speed", "times", HIGHER, "The lowest such speed that missed.")
REPLICAS_NEEDED = _capacity.add("replicas_needed", "count", LOWER,
    "The fewest replicas that serve a trace or a rate within the SLOs, behind round robin.")
PROBES = _capacity.add("probes", "count", LOWER, "The number of probes that the search ran.")
PROBE_PASSED = _capacity.add("probe_passed", "count", HIGHER,
    "1 if enough of a probe's requests met the SLOs and the queue did not grow, and otherwise 0.")

_calibration = Topic("Calibration", NOTHING)
STEP_ERROR = _calibration.add("step_error", "share", LOWER,
    "The median error in the time of a step that the step model was not fitted to.")
DECODE_ERROR = _calibration.add("decode_error", "share", LOWER,
    "For steps that only decode: the error within which 95% of whole trials lie, by a model that has not seen them.")
PREFILL_ERROR = _calibration.add("prefill_error", "share", LOWER, "The same for the steps that prefill.")
CALIBRATED_REQUESTS = _calibration.add("calibrated_requests", "count", HIGHER, "The most requests in a step.")
CALIBRATED_TOKENS = _calibration.add("calibrated_tokens", "tokens", HIGHER, "The most tokens in a step.")
CALIBRATED_CONTEXT = _calibration.add("calibrated_context", "tokens", HIGHER, "The largest `decode_context` of a step.")
CALIBRATED_LENGTH = _calibration.add("calibrated_length", "tokens", HIGHER,
    "The longest mean context of the decoding requests in a step.")

_start = Topic("Starting the engine", NOTHING)
LOAD_TIME = _start.add("load_time", "s", LOWER, "The time to import and start the engine. Downloads are not included.",
    follows=Follows.START)
STARTUP_TIME = _start.add("startup_time", "s", LOWER,
    "`load_time` plus the time to the first token of a first request. `phase` splits it up.", show_phases=True)
JOB_TIME = _start.add("job_time", "s", LOWER,
    "`load_time` plus the time to serve a whole workload once. `phase` splits it into `load` and `work`.",
    show_phases=True, follows=Follows.WHOLE_REQUESTS)
MAX_SEQUENCE_LEN = _start.add("max_sequence_len", "tokens", HIGHER,
    "The longest sequence that the engine can hold: the smaller of `max_model_len` and one rank's KV cache.")
HEALTHY = _start.add("healthy", "count", HIGHER, "1 once the started engine has answered a request in full.")

_live = Topic("Changing a running engine", LOAD)
LOAD_ADAPTER_LATENCY = _live.add("load_adapter_latency", "s", LOWER, "The time to load a LoRA adapter.", DISTRIBUTION)
UNLOAD_ADAPTER_LATENCY = _live.add("unload_adapter_latency", "s", LOWER,
    "The time to unload one. vLLM's server only forgets its name.", DISTRIBUTION)
LIST_ADAPTERS_LATENCY = _live.add("list_adapters_latency", "s", LOWER, "The time to list the adapters.", DISTRIBUTION)
SYNC_WEIGHTS_LATENCY = _live.add("sync_weights_latency", "s", LOWER,
    "The time to load new weights, by llm-bench's own transport.", DISTRIBUTION)
RESET_CACHE_LATENCY = _live.add("reset_cache_latency", "s", LOWER, "The time to empty the prefix cache.", DISTRIBUTION)
SLEEP_LATENCY = _live.add("sleep_latency", "s", LOWER, "The time to put the engine to sleep.", DISTRIBUTION)
WAKE_LATENCY = _live.add("wake_latency", "s", LOWER,
    "The time to wake the engine. At level 2, `phase` says which part was woken.", DISTRIBUTION, show_phases=True)
SWAP_TTFT = _live.add("swap_ttft", "s", LOWER,
    "From sending the command to load an adapter until the first token of a request that uses it.", DISTRIBUTION)
SYNC_TTFT = _live.add("sync_ttft", "s", LOWER,
    "From sending the command to load new weights until the first token of the request that follows.", DISTRIBUTION)
WAKE_TTFT = _live.add("wake_ttft", "s", LOWER,
    "From sending the command to wake until the first token of the request that follows.", DISTRIBUTION)
STALL = _live.add("stall", "s", LOWER,
    "The longest gap between two chunks of a running request during a command, minus the median gap outside "
    "the command. It is never below 0.", DISTRIBUTION)
SYNC_BANDWIDTH = _live.add("sync_bandwidth", "bytes/s", HIGHER,
    "The size of the new weights, divided by `sync_weights_latency`.")
MEMORY_FREED = _live.add("memory_freed", "bytes", HIGHER, "The device memory that the engine gives up while it sleeps.")
CYCLE_TIME = _live.add("cycle_time", "s", LOWER,
    "One cycle of training and generating, or of sleeping and waking. `phase` splits it up.", show_phases=True)

ENERGY = Topic("Energy", of_machine=True)
GPU_ENERGY = ENERGY.add("gpu_energy", "J", LOWER, "The energy that the engine's GPUs used during a trial.")
GPU_ENERGY_FROM_POWER = ENERGY.add("gpu_energy_from_power", "J", LOWER,
    "The same from NVML's power readings, integrated over time. It is a check on the energy counter.")
CPU_ENERGY = ENERGY.add("cpu_energy", "J", LOWER, "The energy that all of the machine's CPUs used during a trial.")
RAM_ENERGY = ENERGY.add("ram_energy", "J", LOWER, "An estimate of that for all of the machine's memory.")
TOTAL_ENERGY = ENERGY.add("total_energy", "J", LOWER, "The sum of GPU, CPU and RAM energy, as far as each has a meter.")
GPU_POWER = ENERGY.add("gpu_power", "W", LOWER, "`gpu_energy` divided by the time that it covers.")
CPU_POWER = ENERGY.add("cpu_power", "W", LOWER, "`cpu_energy` divided by the time that it covers.")
ENERGY_PER_TOKEN = ENERGY.add("energy_per_token", "J/token", LOWER,
    "The energy that sensors measured, divided by the output tokens, or for embeddings by the prompt tokens. With no "
    "sensor, `total_energy` is used.", follows=PROMPTS)
TOKENS_PER_JOULE = ENERGY.add("tokens_per_joule", "tokens/J", HIGHER, "The inverse of `energy_per_token`.",
    follows=PROMPTS)
CO2_PER_MILLION_TOKENS = ENERGY.add("co2_per_million_tokens", "g", LOWER,
    "The CO2e of the `total_energy` for a million output tokens. It needs `meters.country` or `meters.grid_intensity`.",
    follows=PROMPTS)
JOB_ENERGY = ENERGY.add("job_energy", "J", LOWER, "The `total_energy` over `job_time`, with the same phases.")

COST = Topic("Cost", PROMPTS, of_machine=True)
COST_PER_MILLION_TOKENS = COST.add("cost_per_million_tokens", "currency", LOWER,
    "What a million output tokens cost: the replicas' time at `meters.price_per_hour`, and the `total_energy` at "
    "`meters.price_per_kwh`, as far as each is set.")
COST_PER_MILLION_TOTAL_TOKENS = COST.add("cost_per_million_total_tokens", "currency", LOWER,
    "The same for prompt and output tokens together. It needs `meters.price_per_hour`.",
    follows=Follows.WHOLE_REQUESTS)
COST_PER_THOUSAND_REQUESTS = COST.add("cost_per_thousand_requests", "currency", LOWER,
    "The same for a thousand successful requests.", follows=Follows.WHOLE_REQUESTS)
UNIT_COSTS = tuple(metric.name for metric in COST.metrics)
JOB_COST = COST.add("job_cost", "currency", LOWER, "What `job_time` and `job_energy` cost, at those two prices.",
    follows=Follows.WHOLE_REQUESTS)
COST_PER_MONTH = COST.add("cost_per_month", "currency", LOWER,
    "`replicas_needed` for 730 hours at `meters.price_per_hour`.", follows=Follows.WHOLE_REQUESTS)

_memory = Topic("Memory and the engine's state", LOAD)
GPU_MEMORY = _memory.add("gpu_memory", "bytes", LOWER, "The memory in use on the engine's GPUs, by any process.", PEAK,
    of_machine=True)
GPU_PROCESS_MEMORY = _memory.add("gpu_process_memory", "bytes", LOWER,
    "The GPU memory that the launch's own processes use.", PEAK)
HOST_MEMORY = _memory.add("host_memory", "bytes", LOWER,
    "The resident memory of the launch's processes, with each page counted once.", PEAK)
WEIGHTS_BYTES = _memory.add("weights_bytes", "bytes", LOWER, "The size of the weights, over all replicas.",
    follows=NOTHING)
KV_CACHE_BYTES = _memory.add("kv_cache_bytes", "bytes", LOWER, "The size of the KV cache, over all replicas.",
    follows=NOTHING)
KV_CACHE_BLOCKS = _memory.add("kv_cache_blocks", "count", HIGHER,
    "The number of blocks in one replica's KV cache, over all its data-parallel ranks.", follows=NOTHING)
KV_CACHE_TOKENS = _memory.add("kv_cache_tokens", "tokens", HIGHER,
    "How many tokens those blocks hold. It is empty if that depends on the requests' lengths, as with sliding windows "
    "or Mamba layers.", follows=NOTHING)
KV_CACHE_USAGE = _memory.add("kv_cache_usage", "share", LOWER, "The share in use of the fullest KV cache.", PEAK)
REQUESTS_RUNNING = _memory.add("requests_running", "count", LOWER, "The requests that the engine is running.", PEAK)
REQUESTS_WAITING = _memory.add("requests_waiting", "count", LOWER, "The requests in the engine's queue.", PEAK)
PREEMPTIONS = _memory.add("preemptions", "count", LOWER, "How often the engine preempted a request.", SUM)
GPU_CLOCK = _memory.add("gpu_clock", "MHz", HIGHER, "The mean clock of a GPU's multiprocessors during a trial.", MEAN)
# fmt: on

TOPICS = (_latency, OF_STEPS, _totals, _outputs, _batch, _capacity, _calibration, _start, _live, ENERGY, COST, _memory)
BY_NAME = {metric.name: metric for topic in TOPICS for metric in topic.metrics}


def find(name: str, own: Iterable[Metric] = ()) -> Metric | None:
    """`own` are the metrics that a user's scenario declares."""
    return next((metric for metric in own if metric.name == name), BY_NAME.get(name))


def as_mean(metric: Metric) -> Metric:
    """For a distribution of which only the total is known."""
    return replace(metric, pooling=MEAN)


def undeclared(name: str, unit: str, pooling: Pooling = Pooling.VALUE) -> Metric:
    """A user's scenario need not declare its metrics. Higher is then taken to be better only for a rate."""
    return Metric(name, unit, HIGHER if unit.endswith(("/s", "/J")) else LOWER, "", pooling)
