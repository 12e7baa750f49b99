"""The engine that `backend.step_model` has measured: whether a config asks about that one, and how to simulate it."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_bench.backends.base import Traffic
from llm_bench.config.identity import contents
from llm_bench.config.secrets import MASK
from llm_bench.errors import UsageError
from llm_bench.forecast import coverage, fitting, table
from llm_bench.forecast.step_model import ModeCost, StepModel
from llm_bench.store.experiment import StoredExperiment
from llm_bench.store.layout import run_folder
from llm_bench.store.reader import read_run
from llm_bench.store.run_record import Damaged, Forecast, RunRecord, RunStatus

# These decide which steps run, or nothing at all. Any other argument may change how long a step takes.
_FREE_ARGS = frozenset((
    "max_num_seqs", "max_num_active_seqs", "max_num_batched_tokens", "max_num_scheduled_tokens", "max_model_len",
    "long_prefill_token_threshold", "long_prefill_token_threshold_adaptive", "enable_chunked_prefill",
    "enable_prefix_caching", "scheduling_policy", "scheduler_reserve_full_isl", "watermark",
    "cache_aware_admission_window", "cache_aware_admission_threshold", "num_gpu_blocks_override",
    "kv_cache_memory_bytes", "seed", "disable_log_stats", "served_model_name", "trust_remote_code", "download_dir",
    "tokenizer", "tokenizer_mode", "tokenizer_revision", "chat_template", "hf_token",
))  # fmt: skip
_OF_THE_MODEL = ("hf_overrides", "revision", "config_format")  # the simulated device needs them as they were
_NOT_IN_A_TABLE = ("block_size", "async_scheduling", *_OF_THE_MODEL)
_INHERITED = (
    "max_num_seqs", "max_num_batched_tokens", "max_model_len", "enable_chunked_prefill", "enable_prefix_caching",
    "block_size", "async_scheduling",
)  # fmt: skip
_OF_THE_MODE = ("serving_mode", "core", "endpoint")
_LOGPROBS = ("logprobs", "prompt_logprobs")
_OF_SAMPLING = ("_penalty", "top_k", "min_p", "logit_bias")
_CONSTANTS = ("step_ms", "prefill_token_ms", "sequence_ms")


@dataclass(frozen=True)
class Calibrated:
    model: StepModel
    forecast: Forecast
    record: RunRecord | None  # of a launch of the engine. A table has none.

    def engine_args(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """For one simulated worker, whatever the measured engine had."""
        if self.record is None:
            return ({"max_model_len": -1} if given.get("num_gpu_blocks_override") else {}) | dict(given)
        record, measured = self.record, _args_of(self.record)
        chosen = {key: value for key, value in {**measured, **given}.items() if key in (*_FREE_ARGS, *_OF_THE_MODEL)}
        args = {key: record.setting(key) for key in _INHERITED} | chosen
        if "max_num_seqs" not in chosen and isinstance(args["max_num_batched_tokens"], int):  # as vLLM's default is
            args["max_num_seqs"] = min(args["max_num_seqs"], args["max_num_batched_tokens"])
        blocks, size = record.setting("kv_cache_blocks"), args.pop("kv_cache_memory_bytes", None)
        if size != measured.get("kv_cache_memory_bytes"):
            if not isinstance(size, int):
                raise UsageError("for a forecast, give backend.engine_args.kv_cache_memory_bytes as a whole number")
            blocks = size * blocks * record.setting("workers") // record.setting("kv_cache_bytes")
        args.pop("hf_token", None)  # a stored one is masked
        own = {key: given[key] for key in ("hf_token", "num_gpu_blocks_override") if given.get(key)}
        return args | {"num_gpu_blocks_override": blocks} | own

    def check_sampling(self, traffic: Traffic) -> None:
        """Drawing a token, and above all cutting off the unlikely ones, is part of each step."""
        if self.record is None:
            return
        workload = self.record.config["workload"]
        temperature, top_p = workload.get("temperature") or 0, workload.get("top_p") or 1
        if bool(temperature) != bool(traffic.temperature) or (temperature and (top_p < 1) != (traffic.top_p < 1)):
            raise UsageError(
                f"the steps were measured with workload.temperature={temperature:g} and top_p={top_p:g}, and other "
                "sampling changes their times. Run scenario=calibrate with this workload's."
            )
        unshared = set(traffic.params) ^ set(workload.get("params") or ())
        if name := min((name for name in unshared if name.endswith(_OF_SAMPLING)), default=""):
            raise UsageError(
                f"{name} changes the steps' times, and only one of the calibration and this workload has it. "
                "Run scenario=calibrate with this workload's params."
            )

    def real_keys(self) -> dict[str, Any]:
        """Those under `backend` that start the measured engine."""
        if self.record is None:
            return {}
        measured = self.record.config["backend"]
        keys = {key: measured[key] for key in ("no_weights", "threads", *_CONSTANTS)}
        args = {f"engine_args.{key}": value for key, value in _args_of(self.record).items() if MASK not in str(value)}
        return keys | args | {"device": self.record.setting("device")}


def _args_of(record: RunRecord) -> dict[str, Any]:
    return dict(record.config["backend"]["engine_args"])


def _engine_of(record: RunRecord) -> str:
    """Launches with the same one are pooled."""
    keys = {key: value for key, value in record.config["backend"].items() if key not in ("replicas", "routing")}
    keys["engine_args"] = {key: value for key, value in _args_of(record).items() if key not in _FREE_ARGS}
    sampling = [record.config["workload"].get(key) for key in ("temperature", "top_p", "params")]
    return json.dumps([keys, sampling, _hardware(record), record.versions.get("vllm")], sort_keys=True)


def _hardware(record: RunRecord) -> str:
    if record.simulated:
        return "the simulated device"
    if record.setting("device") == "cpu":
        return record.hardware.cpu
    return ", ".join(sorted({gpu.name for gpu in record.gpus} or set(record.hardware.gpu_models or ()))) or "a GPU"


def _why_unusable(record: RunRecord) -> str:
    if record.status != RunStatus.OK:
        return f"its launch is {record.status}"
    if record.forecast:
        return "it is a forecast itself"
    if "engine_args" not in record.config["backend"] or record.setting("kv_cache_blocks") is None:
        return "only backend=vllm records steps"
    lacking = {
        "speculative decoding": record.setting("num_speculative_tokens"),
        "pipeline parallelism": (record.setting("pipeline_parallel_size") or 1) > 1,
        "data parallelism": (record.setting("data_parallel_size") or 1) > 1,
        "LoRA": record.setting("max_loras"),
        "embeddings or images": record.embeds or record.config["workload"].get("images"),
        "log-probabilities": any(record.config["workload"].get(key) is not None for key in _LOGPROBS),
        "the KV cache of sliding windows or Mamba layers": record.setting("kv_cache_tokens") is None,
    }
    return next((f"the simulated device cannot stand for {what}" for what, has in lacking.items() if has), "")


def _differences(keys: Mapping[str, Any], record: RunRecord) -> Iterator[tuple[str, Any, Any]]:
    """Each key that asks about another engine, with its value there and here. One that is not given is inherited."""
    measured, args = record.config["backend"], _args_of(record)
    if keys["model"] != measured["model"] and contents(keys["model"]) != record.case.get("backend.model"):
        yield "model", measured["model"], keys["model"]
    for key in (*_OF_THE_MODE, *(key for key in ("threads", *_CONSTANTS) if keys[key])):
        if keys[key] != measured[key] and (key != "threads" or keys[key] != record.setting(key)):
            yield key, measured[key], keys[key]
    for key, value in keys["engine_args"].items():
        is_overruled = key == "async_scheduling" and record.setting("device") == "cpu"
        if key not in _FREE_ARGS and value not in (args.get(key), record.setting(key)) and not is_overruled:
            yield f"engine_args.{key}", args.get(key, record.setting(key)), value


def _usable_records(folder: Path) -> dict[str, RunRecord]:
    records = StoredExperiment(folder).records
    usable = {run_id: record for run_id, record in records.items() if not _why_unusable(record)}
    if not usable:
        why = next(map(_why_unusable, records.values()), "none of its launches can be read")
        raise UsageError(f"backend.step_model={folder} gives no forecast, since {why}")
    return usable


def _launches_for(keys: Mapping[str, Any], folder: Path) -> tuple[str, ...]:
    records = _usable_records(folder)
    differences = {run_id: list(_differences(keys, record)) for run_id, record in records.items()}
    if nearest := min(differences.values(), key=len):
        key, measured, asked = nearest[0]
        had = f"without backend.{key}" if measured is None else f"with backend.{key}={measured}"
        raise UsageError(
            f"there is no forecast for backend.{key}={asked}, since the steps in {folder} were measured {had}. "
            f"Use the same, or run scenario=calibrate with {key.rpartition('.')[2]}={asked}."
        )
    matching = {run_id: record for run_id, record in records.items() if not differences[run_id]}
    inherited = {run_id: _args_of(record).keys() - keys["engine_args"].keys() for run_id, record in matching.items()}
    exact = {run_id: record for run_id, record in matching.items() if inherited[run_id] <= _FREE_ARGS} or matching
    if len({_engine_of(record) for record in exact.values()}) > 1:
        labels = "; ".join(dict.fromkeys(record.label for record in exact.values()))
        raise UsageError(
            f"{folder} has the steps of several engines ({labels}). Set the keys that choose one, "
            "or calibrate each into a folder of its own."
        )
    given = keys["engine_args"]
    swept = {key for record in exact.values() for key in _args_of(record)} - given.keys()
    if key := min(
        (key for key in swept if len({str(_args_of(each).get(key)) for each in exact.values()}) > 1), default=""
    ):
        raise UsageError(f"the launches in {folder} differ in backend.engine_args.{key}. Set it for the forecast.")

    def unlike(run_id: str) -> int:
        return sum(value != exact[run_id].setting(key) for key, value in given.items())

    return tuple(sorted(exact, key=unlike))  # all give their steps, and the first its KV capacity


def _fitted(path: Path, steps: fitting.Steps, mode: ModeCost, record: RunRecord | None) -> Calibrated:
    ranges = coverage.ranges_of(steps)
    if not any(ranges):
        raise UsageError(f"backend.step_model={path} has {len(steps.seconds)} steps, too few to fit their times")
    fit = fitting.fit(steps, mode)
    source = f"the table {path.name}"
    if record:
        source = f"{record.model} on {_hardware(record)}, with vLLM {record.versions.get('vllm')}"
    return Calibrated(fit.model, Forecast(source, fit.errors, ranges, record is None), record)


@functools.cache
def _of_table(path: Path) -> Calibrated:
    return _fitted(path, table.read_steps(path), ModeCost(), None)


@functools.cache
def _of_launches(folder: Path, run_ids: tuple[str, ...]) -> Calibrated:
    records = StoredExperiment(folder).records
    record, overlaps = records[run_ids[0]], bool(records[run_ids[0]].setting("async_scheduling"))
    try:
        trials = fitting.usable_trials([read_run(run_folder(folder, each), records[each]) for each in run_ids])
    except Damaged as damage:
        raise UsageError(f"a launch in backend.step_model={folder} is damaged: {damage}") from None
    if not trials:
        raise UsageError(f"backend.step_model={folder} has no recorded steps. Run scenario=calibrate.")
    return _fitted(folder, fitting.steps_of(trials, overlaps), fitting.mode_cost(trials, overlaps), record)


def calibrated_for(keys: Mapping[str, Any]) -> Calibrated:
    """`keys` are those under `backend`. Raises UsageError if they ask about an engine that was not measured."""
    path = Path(keys["step_model"]).expanduser()
    if path.is_dir():
        return _of_launches(path, _launches_for(keys, path))
    args = (f"engine_args.{key}" for key in keys["engine_args"] if key not in (*_FREE_ARGS, *_NOT_IN_A_TABLE))
    if key := next(args, None) or next((key for key in ("threads", *_CONSTANTS) if keys[key]), None):
        raise UsageError(
            f"backend.{key} may change the steps' times, and a table does not say what it was measured with. "
            "Leave it out, or run scenario=calibrate with it."
        )
    return _of_table(path)


def measured_device(path: Path) -> str:
    """A config that chooses values by the device must get the calibrated one's, on whatever machine it is read."""
    with contextlib.suppress(UsageError, OSError):  # the launch names the cause
        return str(next(iter(_usable_records(path).values())).setting("device"))
    return "simulated"


def why_fixed(key: str, keys: Mapping[str, Any]) -> str:
    """Why a search cannot vary this key under `backend` with these steps. Empty if it can."""
    name, path = key.removeprefix("engine_args."), Path(keys["step_model"]).expanduser()
    if name in _FREE_ARGS or not path.exists():
        return ""
    records = _usable_records(path).values() if path.is_dir() else ()
    values = {str(record.swept_value(f"backend.{key}")) for record in records}
    return "" if len(values) > 1 else "it changes the steps' times, and only one value of it was calibrated"
