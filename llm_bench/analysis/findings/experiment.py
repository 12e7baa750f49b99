"""The findings that take several launches to see: unlike circumstances or settings, and shared devices."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.names import names_of
from llm_bench.analysis.setup import changed_circumstances, differing
from llm_bench.records import Sized
from llm_bench.records.findings import (
    BY_NAME,
    CIRCUMSTANCES_DIFFER,
    COLD_DISK,
    NOT_COMPARABLE,
    SETTINGS_DIFFER,
    SHARED_DEVICE,
)
from llm_bench.store.experiment import StoredExperiment
from llm_bench.store.run_record import RunRecord, RunStatus

_UNLIKE_BYTES, _UNLIKE_SHARE = 64 << 20, 0.1
_REQUEST = "dialect prompt_form request_fields not_forced"
_SERVER = "server server_version dialect prompt_form request_fields replicas outside_launch"
_MEMORY = "kv_cache_bytes kv_cache_blocks kv_cache_tokens"
_WORKERS = f"workers other_machines distributed_executor_backend thread_binding weights_bytes {_MEMORY}"
_WEIGHTS = f"weights_bytes attention_backend {_MEMORY}"
# For a part of a swept key, the settings that follow from it. The cache gets the memory that the rest leaves.
_FOLLOWING = {
    "base_url": _SERVER,
    "command": _SERVER,
    "model": "model_root",
    **dict.fromkeys(("dialect", "endpoint", "prompt_form", "vllm_fields", "extra_body", "tokenizer"), _REQUEST),
    "workload": "request_fields not_forced prompt_form",
    **dict.fromkeys(("replicas", "tensor_parallel_size", "pipeline_parallel_size"), _WORKERS),
    "data_parallel_size": f"api_server_count {_WORKERS}",
    **dict.fromkeys(("dtype", "quantization", "hf_overrides"), _WEIGHTS),
    "kv_cache_dtype": f"cache_dtype attention_backend {_MEMORY}",
    **dict.fromkeys(("kv_cache_memory_bytes", "num_gpu_blocks_override", "gpu_memory_utilization"), _MEMORY),
    **dict.fromkeys(("block_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens"), _MEMORY),
    **dict.fromkeys(("enforce_eager", "compilation_config"), f"cudagraph_mode {_MEMORY}"),
    "speculative_config": f"num_speculative_tokens weights_bytes {_MEMORY}",
    "attention_config": "attention_backend",
    "scheduling_policy": "policy",
    "threads": "thread_binding",
    "max_batch_size": "max_num_seqs",
    "rank": "max_lora_rank",
    "num_adapters": "max_loras",
    "adapters": "max_loras max_lora_rank",
}


def set_unlike_launches_apart(records: Mapping[str, RunRecord]) -> list[CheckRow]:
    """A launch whose circumstances differ from those of its case's first becomes a case of its own, in memory only.

    That happens on a cluster of unlike machines, or if a server is changed during an experiment.
    """
    kinds: dict[str, list[RunRecord]] = defaultdict(list)  # for each case, the first launch in each circumstances
    found = []
    for run_id, record in records.items():
        if record.settings is None:
            continue
        firsts = kinds[record.variant_id]
        alike = (place for place, first in enumerate(firsts) if not changed_circumstances(first, record))
        place = next(alike, len(firsts))
        if place == len(firsts):
            firsts.append(record)
        if place:
            listed = "; ".join(map(str, changed_circumstances(firsts[0], record)))
            detail = f"it is not pooled with the launches of {firsts[0].label}, which differ in {listed}"
            found.append(CheckRow.of(run_id, CIRCUMSTANCES_DIFFER(detail)))
            record.variant_id += f"-{place + 1}"
            record.label += f" ({place + 1})"
    return found


def experiment_findings(experiment: StoredExperiment) -> Iterator[CheckRow]:
    for run_id in experiment.run_ids:
        status, error = experiment.outcome(run_id)
        if status != RunStatus.OK:
            detail = f"{run_id} is left out: {error}" if status == RunStatus.DAMAGED else error or ""
            if status == RunStatus.INTERRUPTED:
                detail += ", so its results are partial"
            yield CheckRow.of(run_id, BY_NAME[f"run_{status}"](detail))
    intact = {run_id: record for run_id, record in experiment.records.items() if record.status != RunStatus.DAMAGED}
    yield from _consistency_findings(intact)


def _consistency_findings(records: Mapping[str, RunRecord]) -> Iterator[CheckRow]:
    started = {run_id: record for run_id, record in records.items() if record.settings}
    names = names_of(records.values())
    first_of_model: dict[str, RunRecord] = {}
    for run_id, record in started.items():
        first = first_of_model.setdefault(str(record.keys.backend.model), record)
        yield from _differences(run_id, record, first, names[first.variant_id].label)
    yield from _shared_devices(started)
    yield from (CheckRow.of(run_id, finding) for run_id, finding in _colder_starts(records))


def _chosen_settings(record: RunRecord) -> set[str]:
    """Those that the user varies, by name or through a key that they follow from. `core` is part of the mode."""
    parts = {part for key in record.swept for part in key.split(".")}
    if "backend.engine_args" in record.swept:
        parts |= set(record.config["backend"].get("engine_args") or ())
    return {"core", *parts, *(name for part in parts for name in _FOLLOWING.get(part, "").split())}


def _differences(run_id: str, record: RunRecord, first: RunRecord, first_label: str) -> Iterator[CheckRow]:
    chosen = _chosen_settings(record) | _chosen_settings(first)
    ours, theirs = record.settings or {}, first.settings or {}
    if keys := [key for key in differing(ours, theirs) if key not in chosen]:
        listed = ", ".join(f"{key} is {ours[key]}, not {theirs[key]}" for key in keys)
        yield CheckRow.of(run_id, SETTINGS_DIFFER(f"against {first_label}: {listed}"))
    places_are_swept = {"backend", "backend.python", "backend.base_url"} & set(record.swept)
    if record.case_id != first.case_id and not places_are_swept and (found := changed_circumstances(first, record)):
        yield CheckRow.of(run_id, NOT_COMPARABLE(f"{first_label} differs in {'; '.join(map(str, found))}"))
    if record.simulated != first.simulated:
        yield CheckRow.of(run_id, NOT_COMPARABLE("this experiment mixes a simulated and a real device"))
    if record.no_weights != first.no_weights:
        yield CheckRow.of(run_id, NOT_COMPARABLE("this experiment mixes random and real weights"))


def _devices(record: RunRecord) -> set[Hashable]:
    """What a launch's engine ran on: servers, GPUs, or cores."""
    if not record.local:
        return set(record.servers)
    if record.engine_gpus:
        return set(record.engine_gpus)
    return {(record.hardware.host, core) for core in record.hardware.cores}


def _shared_devices(records: Mapping[str, RunRecord]) -> Iterator[CheckRow]:
    spans = sorted(
        (record.started_at, run_id, record.ended_at) for run_id, record in records.items() if record.ended_at
    )
    for place, (_, first, first_ended) in enumerate(spans):
        for started, second, _ in itertools.islice(spans, place + 1, None):
            if started >= first_ended:
                break
            took_turns = records[first].interleaving and records[first].interleaving == records[second].interleaving
            if not took_turns and _devices(records[first]) & _devices(records[second]):
                yield CheckRow.of(first, SHARED_DEVICE(f"it shared its device with the run {second}"))
                yield CheckRow.of(second, SHARED_DEVICE(f"it shared its device with the run {first}"))


def _colder_starts(records: Mapping[str, RunRecord]) -> Iterator[tuple[str, Sized]]:
    """A job drops its weights from the disk's cache, but a launch may also have had to read vLLM itself."""
    by_model: dict[str, dict[str, int]] = defaultdict(dict)
    for run_id, record in records.items():
        if record.is_job and record.load_read_bytes is not None:
            model = record.model, record.no_weights, record.config["scenario"].get("cold_caches")
            by_model[str(model)][run_id] = record.load_read_bytes
    for read_bytes in by_model.values():
        least = min(read_bytes.values())
        for run_id, size in read_bytes.items():
            if size - least > max(_UNLIKE_BYTES, _UNLIKE_SHARE * least):
                mib = (size - least) >> 20
                detail = f"the start read {mib:,} MiB more from the disk than another, which lengthens its job_time"
                yield run_id, COLD_DISK(detail, "warning").sized(mib)
