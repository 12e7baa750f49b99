"""The tidy tables: one row for each statistic, beside the labels of what it describes, and runs.csv."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from llm_bench.analysis.metrics.figure import Breakdown, Figure
from llm_bench.host.machine import ENGINE_PACKAGES
from llm_bench.store.experiment import StoredExperiment
from llm_bench.store.run_record import RunRecord

BREAKDOWNS = list(Breakdown._fields)
FIGURE_COLUMNS = [*BREAKDOWNS, "metric", "stat", "unit"]  # together, they say which figure a row holds
_COLUMNS = [*FIGURE_COLUMNS, "value", "n", "method", "note"]
# On the simulated device, a figure with one of these methods says `simulated` instead. Host memory is real there.
_FROM_THE_ENGINE = ("", "engine", "scraped")
CASE_COLUMNS = ("case_id", "backend", "mode", "model", "scenario", "workload", "simulated")
_HARDWARE = ("host", "os", "cpu", "cpu_count", "ram_bytes")


def method_of(figure: Figure, simulated: bool) -> str:
    return "simulated" if simulated and figure.method in _FROM_THE_ENGINE else figure.method


class TidyTable:
    """Collects rows. Labels are kept once for each group of figures, since a large sweep has millions of rows."""

    def __init__(self, first_columns: Sequence[str]) -> None:
        self._first_columns = first_columns
        self._labels: list[Mapping[str, Any]] = []
        self._rows: list[tuple[Any, ...]] = []

    def add(self, labels: Mapping[str, Any], figures: Iterable[Figure], simulated: bool) -> None:
        group = len(self._labels)
        self._labels.append(labels)
        for figure in figures:
            name, unit = figure.metric.name, figure.metric.unit
            method, remark = method_of(figure, simulated), figure.remark
            for stat, value in figure.stats().items():
                count = 0 if value is None else figure.n
                self._rows.append((group, *figure.part, name, stat, unit, value, count, method, remark))

    def frame(self) -> pd.DataFrame:
        figures = pd.DataFrame(self._rows, columns=["group", *_COLUMNS], dtype=object)
        figures = figures.astype({"group": int, "value": float, "n": int})
        labels = label_frame(self._first_columns, self._labels).take(figures.pop("group")).reset_index(drop=True)
        return pd.concat([labels, figures], axis=1)


def label_frame(first_columns: Sequence[str], labels: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    columns = dict.fromkeys([*first_columns, *(name for each in labels for name in each)])
    frame = pd.DataFrame(labels, columns=list(columns))
    # pandas makes floats of whole numbers that have empty cells beside them. A rate is a float even when whole.
    for name in frame.columns.drop("rate", errors="ignore"):
        if pd.api.types.is_float_dtype(frame[name]) and (frame[name].dropna() % 1 == 0).all():
            frame[name] = frame[name].astype("Int64")
    return frame


def whole_only(table: pd.DataFrame, breakdowns: Sequence[str] = tuple(BREAKDOWNS)) -> pd.DataFrame:
    """The rows of `Results.launches` that are about no single device, replica, adapter or phase."""
    return table[(table[list(breakdowns)] == "").all(axis=1)]


def blank_as_missing(table: pd.DataFrame) -> pd.DataFrame:
    """As `pandas.read_csv` would give it, so that one filter serves the API and the files."""
    for name in (*BREAKDOWNS, "method", "note"):
        table[name] = table[name].mask(table[name] == "")
    return table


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
