"""runs.csv, and the columns that name a launch's case in every table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from llm_bench.host.machine import ENGINE_PACKAGES
from llm_bench.store.experiment import StoredExperiment
from llm_bench.store.run_record import RunRecord

CASE_COLUMNS = ("case_id", "backend", "mode", "model", "scenario", "workload", "simulated")
_HARDWARE = ("host", "os", "cpu", "cpu_count", "ram_bytes")


def swept_columns(records: Iterable[RunRecord]) -> list[str]:
    """The swept keys and the tags, which need a column of their own."""
    keys = dict.fromkeys(
        key for record in records for key in (*record.swept, *(f"tags.{name}" for name in record.keys.tags))
    )
    return [key for key in keys if key not in CASE_COLUMNS]


def case_cells(record: RunRecord, swept: Sequence[str]) -> dict[str, Any]:
    keys = record.keys
    return {
        "case_id": record.case_id,
        "backend": keys.backend.name,
        "mode": keys.backend.serving_mode,
        "model": record.model,
        "scenario": keys.scenario.name,
        "workload": keys.workload.name,
        "simulated": record.simulated,
        **{key: record.swept_value(key) for key in swept},
    }


def _engine_cells(record: RunRecord) -> dict[str, Any]:
    """Of a running server, only what it tells is known."""
    hardware = {name: None if record.is_remote else getattr(record.hardware, name) for name in _HARDWARE}
    if not (record.is_remote or record.is_from_command):
        return {name: record.versions.get(name) for name in ENGINE_PACKAGES} | hardware
    version = record.setting("server_version") if record.setting("server") == "vllm" else None
    return dict.fromkeys(ENGINE_PACKAGES) | {"vllm": version} | hardware


def _client(record: RunRecord) -> str | None:
    """The machine that sent the load to a running server."""
    hardware = record.hardware
    return f"{hardware.host}, {hardware.cpu_count} cores of {hardware.cpu}" if record.is_remote else None


def _lowest(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)


def _row(run_id: str, record: RunRecord, swept: Sequence[str]) -> dict[str, Any]:
    return {
        "run_id": run_id,
        **case_cells(record, swept),
        "repeat": record.keys.repeat,
        "status": record.status.value,
        "error": record.error,
        "started": pd.Timestamp(record.started_at, unit="s", tz="UTC").isoformat(timespec="seconds"),
        "no_weights": record.no_weights,
        **{name: record.versions.get(name) for name in ("llm_bench", "python")},
        **_engine_cells(record),
        "gpu": ", ".join(sorted({gpu.name for gpu in record.gpus})) or None,
        "gpu_count": len(record.gpus) or None,
        "gpu_driver": record.gpu_driver,
        "variant_id": record.variant_id,
        "schema_version": record.schema_version,
        "vllm_commit": None if record.is_remote or record.is_from_command else record.versions.get("vllm_commit"),
        "server": record.setting("server"),
        "server_version": record.setting("server_version"),
        "client": _client(record),
        "attention_backend": record.setting("attention_backend"),
        "cudagraph_mode": record.setting("cudagraph_mode"),
        "gpu_power_limit_w": _lowest(gpu.power_limit_w for gpu in record.gpus),
        "gpu_max_clock_mhz": _lowest(gpu.max_clock_mhz for gpu in record.gpus),
        "gpu_max_memory_clock_mhz": _lowest(gpu.max_memory_clock_mhz for gpu in record.gpus),
    }


def runs_table(experiment: StoredExperiment, swept: Sequence[str]) -> pd.DataFrame:
    rows = {run_id: _row(run_id, record, swept) for run_id, record in experiment.records.items()}
    columns = next(iter(rows.values()), ["run_id", "case_id", "repeat", "status", "error"])
    for run_id, (status, error) in experiment.lost.items():
        rows[run_id] = {"run_id": run_id, "status": status.value, "error": error}
    return pd.DataFrame([rows[run_id] for run_id in experiment.run_ids], columns=list(columns))
