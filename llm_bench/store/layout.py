"""The names and columns of the raw files. docs/results.md describes them for users."""

from __future__ import annotations

from pathlib import Path

from llm_bench.records.steps import EVENT_FIELDS, STEP_FIELDS

SCHEMA_VERSION = 3

MANIFEST = "experiment.json"
BASELINE = "baseline.json"
# A search adds these to the experiment that holds its launches.
TUNING = "tuning.json"
TUNING_TABLE = "tuning.csv"
BEST = "best.yaml"
SERVE_SCRIPT = "serve.sh"
CONFIRMATION = "confirmation"  # an experiment of its own
OF_A_SEARCH = (TUNING, TUNING_TABLE, BEST, SERVE_SCRIPT, CONFIRMATION)
# The folder of a bisection holds these, and an experiment for each of its gates.
BISECTION = "bisect.json"
BISECTION_TABLE = "bisect.csv"
# Those of each launch.
RECORD = "run.json"
LOG = "engine.log"
TRIALS = "trials.csv"
REQUESTS = "requests.csv"
CHUNKS = "chunks.csv.gz"
STEPS = "steps.csv.gz"
EVENTS = "events.csv.gz"
OF_STEPS = (STEPS, EVENTS)  # only a launch whose engine records its steps has them
COMMANDS = "commands.csv"
FACTS = "facts.csv"
FINDINGS = "findings.csv"
SAMPLES = "samples.csv"
OUTPUTS = "outputs.jsonl"  # only with workload.save_outputs
UNFINISHED = "unfinished_trial.csv"  # the row that trials.csv would get if the trial in progress ended now
ERROR_PASSES = ("slower", "faster")  # folders with the raw tables that a forecast's interval comes from
STALLS = "client_stall"  # the meter in samples.csv that has the end of each stall, and its length

COLUMNS = {
    TRIALS: (
        "trial", "kind", "point", "load", "slots", "start_s", "end_s", "stopped", "client_cpu_s",
        "requests", "chunks", "commands", "round", "partial", "unfinished", "complete_until_s",
        "paused_s", "paused_from_s", "paused_until_s", "steady", "has_room", "client_wait_s", "steps", "events",
    ),
    REQUESTS: (
        "trial", "request", "due_s", "sent_s", "first_s", "end_s", "status", "error",
        "prompt_tokens", "output_tokens", "cached_tokens", "tpot_s", "held_s", "chunks", "counted_by", "finish_reason",
        "planned_prompt_tokens", "planned_output_tokens", "planned_cached_tokens", "samples",
        "probe", "replica", "adapter", "conversation", "weight_version",
        "max_output_tokens", "reasoned", "answer_s", "unseen_tokens", "resent", "clash", "client", "source_line",
        "request_hash", "output_hash", "output_form", "valid_outputs", "lead", "stalled", "turns",
    ),
    CHUNKS: ("request", "choice", "time_us", "tokens"),
    STEPS: ("trial", *(f"{name}_us" if name == "start" else name for name in STEP_FIELDS)),
    EVENTS: ("trial", *(f"{name}_us" if name == "time" else name for name in EVENT_FIELDS)),
    COMMANDS: ("trial", "command", "due_s", "sent_s", "end_s", "status", "error", "adapter", "phase", "bytes"),
    FACTS: ("trial", "metric", "unit", "value", "phase", "note"),
    FINDINGS: ("trial", "check", "severity", "detail"),
    SAMPLES: ("time_s", "meter", "value", "method", "device", "note"),
}  # fmt: skip
# The files of earlier schema versions may lack these.
ADDED_COLUMNS = {
    "round", "partial", "unfinished", "complete_until_s", "paused_s", "paused_from_s", "paused_until_s",
    "max_output_tokens", "reasoned", "answer_s", "unseen_tokens", "resent", "clash", "client", "source_line",
    "request_hash", "output_hash", "output_form", "valid_outputs", "steady", "has_room", "lead", "stalled",
    "client_wait_s", "turns", "steps", "events",
}  # fmt: skip


def run_folder(experiment: Path, run_id: str) -> Path:
    return experiment / "runs" / run_id


def is_experiment(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or any(folder.glob(f"runs/*/{RECORD}"))


def is_tuning(folder: Path) -> bool:
    return (folder / TUNING).is_file()


def stored_run_ids(experiment: Path) -> list[str]:
    return sorted(path.name for path in experiment.glob("runs/*") if path.is_dir())
