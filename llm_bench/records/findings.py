"""Every finding that llm-bench raises: its name, severity, meaning and remedy. docs/findings.md is written from this.

A finding is for what neither a default nor an empty figure can mend. To add one, declare it here, call it with the
message, and run `make docs`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from llm_bench.records.observations import Finding, Severity


@dataclass(frozen=True)
class Check:
    name: str
    severity: Severity
    meaning: str
    remedy: str

    def __call__(self, detail: str, severity: Severity | None = None) -> Finding:
        """Its `meaning` tells when it has another `severity` than its usual one."""
        return Finding(self.name, severity or self.severity, detail)


@dataclass(frozen=True)
class Section:
    title: str
    checks: list[Check] = field(default_factory=list)

    def add(self, name: str, severity: Severity, meaning: str, remedy: str = "") -> Check:
        self.checks.append(Check(name, severity, meaning, remedy))
        return self.checks[-1]


# fmt: off
_launch = Section("The launch")
RUN_FAILED = _launch.add("run_failed", "error", "The launch ended with an error.",
    "Read the message and the launch's `engine.log`, fix the cause, and rerun the command.")
RUN_INTERRUPTED = _launch.add("run_interrupted", "error", "The launch was stopped before it finished.",
    "Rerun the command to resume.")
RUN_MISSING = _launch.add("run_missing", "error", "The launch was planned, but has not run.",
    "Rerun the command to resume.")
RUN_DAMAGED = _launch.add("run_damaged", "error",
    "The launch's raw files cannot be read or disagree, as after a spreadsheet has rounded them. It is left out.",
    "Restore the files, or delete the launch's folder and rerun the command.")
RUN_UNSUPPORTED = _launch.add("run_unsupported", "warning",
    "The backend or device cannot run this scenario. The gate does not pass such a launch.", "Use one that can.")
PARTIAL = _launch.add("partial", "error",
    "A trial was [cut off](long-runs.md#interruptions), and its figures are of the requests that had finished.",
    "Rerun the command to measure the launch again.")
CIRCUMSTANCES_DIFFER = _launch.add("circumstances_differ", "error",
    "Launches of one case ran in different [circumstances](results.md#circumstances). They are shown as separate "
    "cases, with a number after the label.", "Measure them on like machines, or with `resume=false`.")
SETTINGS_DIFFER = _launch.add("settings_differ", "warning",
    "An engine setting that does not follow from a swept key differs between two launches of the same model.",
    "If that is unintended, set the value in `backend.engine_args`.")
NOT_COMPARABLE = _launch.add("not_comparable", "warning",
    "The experiment mixes a simulated with a real device, random with real weights, or cases that ran in different "
    "[circumstances](results.md#circumstances).", "Do not read the ratios between those cases as speed-ups.")
VLLM_VERSION = _launch.add("vllm_version", "info",
    "The installed vLLM is not one of the [tested versions](install.md#versions-of-vllm), but it has every hook that "
    "the launch relies on. It is a warning for an older one.", "Upgrade the older of llm-bench and vLLM.")
UNUSED_KEY = _launch.add("unused_key", "warning", "A key is set, but the other keys leave it without effect.",
    "Remove it, or change the key that the message names.")
SLO_IN_SECONDS = _launch.add("slo_in_seconds", "warning", "An SLO is so long that it may be meant in milliseconds.",
    "Give it in seconds.")
COLD_DISK = _launch.add("cold_disk", "info",
    "The engine's start read over 64 MiB from the disk, which lengthens `load_time`. It is a warning if a job read "
    "that much more than another launch.", "Rerun for a warm start, or use `scenario=startup`.")
NO_WEIGHTS = _launch.add("no_weights", "info",
    "The weights are random, so load time is not the real model's. It is a warning with "
    "speculative decoding, whose acceptance rate is not either.", "If those matter, set `backend.no_weights=false`.")
UNEVEN_EXPERTS = _launch.add("uneven_experts", "warning",
    "Random weights choose the experts, which leaves most of them idle. The figures of requests are not compared.",
    "Set `backend.no_weights=false`.")
SIMULATED = _launch.add("simulated", "info",
    "The figures come from the [simulated device](devices.md#the-simulated-device).",
    "Read them as vLLM's overhead, not as a model's speed.")
FORECAST = _launch.add("forecast", "info",
    "The figures are a [forecast](forecasts.md), and were not measured. It is a warning if the KV cache's size is "
    "assumed.")
OUTSIDE_CALIBRATION = _launch.add("outside_calibration", "error",
    "A forecast needs steps of sizes that were not calibrated, so that point has no figures.",
    "Calibrate with the same settings and a larger `scenario.budget_s`.")
SAME_DRAWS = _launch.add("same_draws", "warning",
    "These [older results](results.md#older-results) have the same random traffic in every repeat, so the intervals "
    "are too narrow.",
    "Measure again with `resume=false`.")
FEW_REQUESTS = _launch.add("few_requests", "warning",
    "These [older results](results.md#older-results) hold a p99 from too short a run.",
    "Measure again with `resume=false`.")

_load = Section("The load")
REQUESTS_FAILED = _load.add("requests_failed", "warning", "Some requests failed. The message gives the common causes.",
    "See the `error` column of `requests.csv`. For timeouts, lower the load or raise `scenario.timeout_s`.")
CLIENT_LIMITED = _load.add("client_limited", "warning",
    "The load was lighter than asked for. Requests waited for a `scenario.concurrency` slot, prompts were not "
    "[built](long-runs.md#building-prompts) in time, or the sending process ran out of CPU or got none.",
    "Raise or unset `scenario.concurrency`, or send from a machine with more cores.")
CLIENT_STALLED = _load.add("client_stalled", "info",
    "The sending process [stood still](long-runs.md#stalls-of-the-client), and that time is left out of the figures.")
SUSPENDED = _load.add("suspended", "warning",
    "The command was suspended during a trial, as by Ctrl-Z, so the load had a gap.",
    "Measure again if queueing or energy matters.")
NOT_STEADY = _load.add("not_steady", "warning",
    "Waiting grew for as long as requests arrived, so the latencies depend on the length of the run. Or the load was "
    "not held for the length of one request.", "Lower the rate, or send more requests.")
DRIFT = _load.add("drift", "warning",
    "Latency or throughput changed [in the course of a point](long-runs.md#figures-over-time). It is info if the "
    "traffic changed too.", "Look at `over_time.csv` or its chart before you quote the overall figures.")
BATCH_SPLIT = _load.add("batch_split", "info",
    "Some requests of a batch were decoding before all had their first token, so `prefill_latency` includes decode "
    "work. It is a warning if that was over 10% of the tokens.", "If it is a warning, compare `output_throughput`.")
PREEMPTED = _load.add("preempted", "info", "The engine preempted requests.",
    "If that is not what you want to measure, enlarge the KV cache or lower the load.")
KV_CACHE_TOO_SMALL = _load.add("kv_cache_too_small", "warning",
    "The requests of a point cannot all be in the [KV cache](devices.md#the-kv-cache) at once, so some will wait or be "
    "preempted.", "Lower the batch size, the concurrency or the lengths, or enlarge the cache.")

_replies = Section("The replies")
WRONG_LENGTH = _replies.add("wrong_length", "error",
    "An output did not have the requested length, or ran past its limit. It is a warning if a prompt was shorter than "
    "planned.", "Check that the server does not truncate, and uses the same tokenizer as llm-bench.")
UNPLANNED_CACHE_HITS = _replies.add("unplanned_cache_hits", "error",
    "The prefix cache held more of the prompts than the workload planned, so prefill looks too fast.",
    "Restart the server, and check that no other client sends it the same prompts.")
ONE_PIECE = _replies.add("one_piece", "warning",
    "Replies [came in one piece](servers.md#how-a-stream-is-read). Their TPOT is unknown, and their TTFT is the time "
    "to the whole reply.", "Turn off buffering in the proxy, or measure the server directly.")
HIDDEN_REASONING = _replies.add("hidden_reasoning", "warning",
    "The server counted reasoning tokens that it never sent. A batch then has no prefill and decode figures.",
    "Read TTFT as the time to the answer.")
ONLY_REASONING = _replies.add("only_reasoning", "warning",
    "Replies in a conversation ended before their answer, so their reasoning stands in the history.",
    "Allow longer replies.")
NOT_FORCED = _replies.add("not_forced", "warning",
    "The server does not honour `ignore_eos`, `temperature` or `top_p`, so the work may not be what you asked for.",
    "Compare the `output_tokens` of the cases before their latencies.")
COUNTS_CLASH = _replies.add("counts_clash", "warning",
    "The token ids, the chunks and the usage of a reply disagree. The message says which was used.",
    "Treat the token counts with care.")
CHUNKS_COUNTED = _replies.add("chunks_counted", "warning",
    "The server gave neither token ids nor usage, and replies ended before their limit. The figures that need their "
    "tokens are empty.", "Make the server report usage.")
CHUNK_SIZES_UNKNOWN = _replies.add("chunk_sizes_unknown", "info",
    "Chunks held several tokens, and only their total is known. For TPOT, the first chunk is judged by its text.")
REQUESTS_RESENT = _replies.add("requests_resent", "info",
    "A reused connection dropped requests unanswered, and they were sent again.")
MODEL_RENAMED = _replies.add("model_renamed", "info",
    "The server of `backend.command` lists one model, under another name than `backend.model`.",
    "Check that they are the same model.")
OUTPUTS_DIFFER = _replies.add("outputs_differ", "warning",
    "Some greedy outputs are not those of the [first case](comparing.md#outputs). It is info if the models differ.",
    "Set `workload.save_outputs=true`, and read both texts.")
OUTPUTS_NOT_COMPARED = _replies.add("outputs_not_compared", "info",
    "The outputs are sampled, or come from different random weights.",
    "To compare them, use real weights and a temperature of 0.")

_workload = Section("The workload")
APPROXIMATE_PROMPTS = _workload.add("approximate_prompts", "warning",
    "No tokenizer was found, so the lengths of made-up prompts are in words.", "Set `backend.tokenizer`.")
WORKLOAD_FILE = _workload.add("workload_file", "info",
    "How the file was read: what is not used, and any order, encoding, block size or time unit that was worked out. "
    "It is a warning if rows, fields, audio or video were left out, or the reading is in doubt.",
    "Check the file with `llm-bench workload FILE`.")
ROWS_SKIPPED = _workload.add("rows_skipped", "warning",
    "Requests were too long for the model, held token ids or images that it cannot take, or were rejected by its chat "
    "template.", "Raise `max_model_len`, or fix the rows. The message gives the line of the first.")
ROWS_UNUSED = _workload.add("rows_unused", "info", "Only a part of the file was measured.",
    "To send every row, use `scenario=job`, or `scenario=serve` without a size.")
TOO_FEW_ROWS = _workload.add("too_few_rows", "warning",
    "`serve` reached the end of the file before the size that you gave.", "Use a longer file.")
FIRST_TURNS_ONLY = _workload.add("first_turns_only", "warning",
    "The `batch` scenario sent only the first turn of each conversation.", "To send every turn, use `scenario=serve`.")
FIELDS_NOT_SENT = _workload.add("fields_not_sent", "warning",
    "The backend cannot [honour](requests.md#what-each-backend-honours) one of the file's fields, or the chat template "
    "ignores the tools.", "Use another backend or endpoint, or a model whose template takes tools.")
FIELDS_UNCONFIRMED = _workload.add("fields_unconfirmed", "warning",
    "A server of an unknown kind gets fields that are not OpenAI's, and may ignore them.", "Set `backend.dialect`.")
IDS_SENT_AS_TEXT = _workload.add("ids_sent_as_text", "warning",
    "The backend takes no token ids, so the file's were decoded. The text may have other tokens.",
    "Use a backend or an endpoint that takes ids.")
MADE_UP_DRAFTS = _workload.add("made_up_drafts", "warning", "Speculative decoding ran on made-up prompts.",
    "Use a file of real texts.")

_scenarios = Section("Particular scenarios")
NO_MAX_RATE = _scenarios.add("no_max_rate", "error",
    "The capacity search found no rate or speed that meets the SLOs, or did not settle.", "The message says which.")
NO_FLEET = _scenarios.add("no_fleet", "error", "No number of replicas meets the SLOs.",
    "Loosen the SLOs or `scenario.attainment`, or make one replica faster.")
NO_SPARE_GPU = _scenarios.add("no_spare_gpu", "warning",
    "The weights were broadcast over gloo, because NCCL needs a GPU that the engine does not use.",
    "To measure NCCL, make one more GPU visible.")
OWN_TRANSPORT = _scenarios.add("own_transport", "info",
    "New weights travelled by llm-bench's own transport, and not through vLLM's `weight_transfer_config`.")
UNLOAD_ONLY_FORGETS = _scenarios.add("unload_only_forgets", "info",
    "vLLM's server unloads an adapter by forgetting its name, so that time is not compared with the other modes'.")
VERSIONS_ALIKE = _scenarios.add("versions_alike", "warning",
    "Canary requests cannot tell the trained LoRA adapters from each other, so the swaps between them are unverified.",
    "More `scenario.train_steps` may separate them.")

_machine = Section("The machine")
NOT_INTERLEAVED = _machine.add("not_interleaved", "warning",
    "The cases could not [take turns](comparing.md#interleaving), so whole launches alternated. "
    "The message gives the reason.",
    "For lack of memory, make the KV cache smaller or sweep fewer cases.")
IDLE_NEIGHBOURS = _machine.add("idle_neighbours", "info",
    "Energy and `gpu_memory` include the other cases' idle engines.", "For one engine's own, set `interleave=false`.")
BUSY_WHILE_WAITING = _machine.add("busy_while_waiting", "warning",
    "An engine used the CPU during the other cases' turns. The gate does not pass such a candidate.",
    "Set `interleave=false`.")
SHARED_DEVICE = _machine.add("shared_device", "error",
    "Two launches ran at the same time, without taking turns, on the same GPU, cores or server.",
    "Give each [cluster job](devices.md#clusters) its own device, or run the launches one at a time.")
BUSY_HOST = _machine.add("busy_host", "warning",
    "Other processes used more than half a core and more than 10% of the machine's cores.",
    "Measure on a quieter machine, or set `interleave=true`.")
OUTSIDE_LAUNCH = _machine.add("outside_launch", "warning",
    "The server of `backend.command` is not among the launch's processes, as with `docker run`.",
    "Name its GPUs in `meters.gpus`.")
GPU_SHARED = _machine.add("gpu_shared", "warning",
    "Another process was on the GPU, and its energy and memory are in the figures.", "Stop it, or choose a free GPU.")
GPU_THROTTLED = _machine.add("gpu_throttled", "warning",
    "The GPU lowered its clocks, as for a power cap or its temperature.", "Check the cooling and the power limit.")
ENERGY_DISAGREES = _machine.add("energy_disagrees", "warning",
    "A GPU's energy counter and its integrated power differ by over 10%, beyond what the sensors' lag explains.",
    "Treat the energy figures, which use the counter, with care.")
METER_FAULT = _machine.add("meter_fault", "warning", "A meter could not be read, so its figures are empty.",
    "Read the cause in the message, and run `llm-bench doctor`.")
# fmt: on

SECTIONS = (_launch, _load, _replies, _workload, _scenarios, _machine)
BY_NAME = {check.name: check for section in SECTIONS for check in section.checks}


def unused_key(key: str, why: str) -> Finding:
    return UNUSED_KEY(f"{key} does nothing, since {why}")
