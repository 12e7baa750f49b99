"""The tidy tables: summary.csv, metrics.csv, over_time.csv, runs.csv, checks.csv and `Results.requests`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Breakdown, Figure
from llm_bench.analysis.metrics.launch import LaunchFigures
from llm_bench.analysis.metrics.steps import timed_requests, trial_steps
from llm_bench.analysis.metrics.streams import Streamed
from llm_bench.analysis.names import CaseName
from llm_bench.analysis.results.cell import Case
from llm_bench.errors import UsageError
from llm_bench.host.machine import ENGINE_PACKAGES
from llm_bench.records import TrialKind
from llm_bench.store import layout
from llm_bench.store.experiment import LaunchOutcome
from llm_bench.store.parsing import read_table, reading
from llm_bench.store.reader import read_run
from llm_bench.store.run_record import Damaged, RunRecord, RunStatus
from llm_bench.store.stored import Array, Run, Trial

_BREAKDOWNS = list(Breakdown._fields)
_FIGURE_COLUMNS = [*_BREAKDOWNS, "metric", "stat", "unit", "value"]
CASE_COLUMNS = ("case_id", "backend", "mode", "model", "scenario", "workload", "simulated")
_HARDWARE = ("host", "os", "cpu", "cpu_count", "ram_bytes")
_TEXTS = ("status", "error", "finish_reason", "adapter")
_OF_OUTPUTS = ("request_hash", "output_hash", "valid_outputs")
_COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens", "replica", "conversation")
_TIMES = ("due_s", "sent_s", "first_s", "end_s")
_WHOLE_NUMBERS = ("request", "source_line", *_COUNTS, *_OF_OUTPUTS)
_LATENCIES = ("ttft", "tpot", "e2e_latency")
_PARTS = tuple(metric.name for metric in catalog.LATENCY_PARTS)
_OWN_COLUMNS = (
    "request",
    "source_line",
    *_LATENCIES,
    *_TEXTS,
    *_COUNTS,
    *_TIMES,
    "trial_stopped",
    *_OF_OUTPUTS,
    *_PARTS,
)
_UNREAD = ("source_line", "finish_reason", "conversation", "request_hash", "output_hash")  # by the analysis


class _TidyTable:
    """One row for each statistic. Labels are kept once for each group of rows, since a large sweep has millions."""

    def __init__(self, first_columns: Sequence[str], last_columns: Mapping[str, type]) -> None:
        self._first_columns, self._last_columns = first_columns, last_columns
        self._labels: list[Mapping[str, Any]] = []
        self._rows: list[tuple[Any, ...]] = []

    def add(self, labels: Mapping[str, Any], rows: Iterable[tuple[Any, ...]]) -> None:
        self._rows += [(len(self._labels), *row) for row in rows]
        self._labels.append(labels)

    def frame(self) -> pd.DataFrame:
        """An empty text is missing, as `pandas.read_csv` would give it, so that one filter serves both."""
        rows = pd.DataFrame(self._rows, columns=["group", *_FIGURE_COLUMNS, *self._last_columns], dtype=object)
        rows = rows.astype({"group": int, "value": float, **self._last_columns})
        for name in (*_BREAKDOWNS, "method", "note"):
            rows[name] = rows[name].mask(rows[name] == "")
        labels = label_frame(self._first_columns, self._labels).take(rows.pop("group")).reset_index(drop=True)
        return pd.concat([labels, rows], axis=1)


class TrialTables:
    """Collects metrics.csv and over_time.csv."""

    def __init__(self, swept: Sequence[str]) -> None:
        first, last = ["run_id", "case_id", "repeat", "trial"], {"n": int, "method": object, "note": object}
        self._swept = swept
        self._trials = _TidyTable([*first, "kind", *CASE_COLUMNS, *swept], last)
        self._stretches = _TidyTable([*first, "start_s", "end_s", *CASE_COLUMNS, *swept], last)
        self._trial_labels: dict[tuple[str, int], dict[str, Any]] = {}
        self.labels: dict[str, dict[str, Any]] = {}  # of each launch

    def add_launch(self, run: Run, figures: LaunchFigures) -> None:
        record = run.record
        labels = self.labels[run.id] = {
            "run_id": run.id,
            "repeat": record.keys.repeat,
            **case_cells(record, self._swept),
        }
        for trial, of_trial in figures.by_trial:
            own = labels | {"trial": trial.number, "kind": str(trial.kind)}
            own |= ({} if trial.round is None else {"round": trial.round}) | dict(trial.point)
            self._trial_labels[run.id, trial.number] = own
            self._trials.add(own, _rows_of(of_trial, record))
            for stretch in figures.over_time.get(trial.number, ()):
                when = {"trial": trial.number, "start_s": round(stretch.start_s, 3), "end_s": round(stretch.end_s, 3)}
                self._stretches.add(labels | when | dict(trial.point), _rows_of(stretch.figures, record))

    def add_figure(self, run_id: str, record: RunRecord, trial: int, figure: Figure) -> None:
        self._trials.add(self._trial_labels[run_id, trial], _rows_of([figure], record))

    def metrics(self) -> pd.DataFrame:
        return self._trials.frame()

    def over_time(self) -> pd.DataFrame:
        return self._stretches.frame().drop(columns=_BREAKDOWNS)


def _rows_of(figures: Iterable[Figure], record: RunRecord) -> Iterator[tuple[Any, ...]]:
    for figure in figures:
        name, unit, method = figure.metric.name, figure.metric.unit, figure.method_in(record)
        for stat, value in figure.stats(record.percentiles).items():
            if stat not in record.unwanted_stats:
                count = 0 if value is None else figure.n
                yield *figure.part, name, stat, unit, value, count, method, figure.remark(stat)


def summary_table(cases: Sequence[Case], swept: Sequence[str]) -> pd.DataFrame:
    last = {"ci_low": float, "ci_high": float, "runs": int, "method": object, "note": object, "variant_id": object}
    table = _TidyTable([*CASE_COLUMNS, *swept], last)
    for case in cases:
        record, groups = case.record, defaultdict(list)
        for cell in filter(None, (case.cell(key) for key in case.keys if key.stat not in record.unwanted_stats)):
            point, name, stat, part = cell.key
            figure = *part, name, stat, cell.metric.unit, cell.value, *(cell.interval or (None, None)), len(cell.values)
            groups[point, record.adapters.get(part.adapter)].append(
                (*figure, cell.method, cell.note, record.variant_id)
            )
        labels = case_cells(record, swept)
        for (point, rank), rows in groups.items():  # the figures of one adapter are also labelled with its rank
            table.add(labels | dict(point) | ({"rank": rank} if rank else {}), rows)
    return _with_labels(table.frame(), {case.record.variant_id: case.label for case in cases})


def _with_labels(table: pd.DataFrame, labels: Mapping[str, str]) -> pd.DataFrame:
    if "variant_id" in table and "label" not in table:  # a user's scenario may have a point of that name
        table["label"] = table["variant_id"].map(labels)
    return table


def checks_table(rows: Iterable[CheckRow]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(CheckRow._fields))
    return table[["run_id", "trial", "check", "severity", "detail"]].astype({"trial": "Int64"})


def label_frame(first_columns: Sequence[str], labels: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    columns = dict.fromkeys([*first_columns, *(name for each in labels for name in each)])
    frame = pd.DataFrame(labels, columns=list(columns))
    # pandas makes floats of whole numbers that have empty cells beside them. A rate is a float even when whole.
    for name in frame.columns.drop("rate", errors="ignore"):
        if pd.api.types.is_float_dtype(frame[name]) and (frame[name].dropna() % 1 == 0).all():
            frame[name] = frame[name].astype("Int64")
    return frame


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


def runs_table(
    run_ids: Sequence[str],
    records: Mapping[str, RunRecord],
    lost: Mapping[str, LaunchOutcome],
    names: Mapping[str, CaseName],
) -> pd.DataFrame:
    swept = swept_columns(records.values())
    rows = {run_id: _row(run_id, record, swept) for run_id, record in records.items()}
    columns = next(iter(rows.values()), ["run_id", "case_id", "repeat", "status", "error"])
    for run_id, (status, error) in lost.items():
        rows[run_id] = {"run_id": run_id, "status": status.value, "error": error}
    table = pd.DataFrame([rows[run_id] for run_id in run_ids], columns=list(columns))
    return _with_labels(table, {variant: name.label for variant, name in names.items()})


def request_table(folder: Path, records: Mapping[str, RunRecord], labels: Mapping[str, dict[str, Any]]) -> pd.DataFrame:
    """`labels` has the cells that name each launch. Canaries, lead-ins and lead-outs are left out."""
    groups: list[dict[str, Any]] = []
    columns: dict[str, list[Array]] = {name: [] for name in _OWN_COLUMNS}
    for run_id, record in records.items():
        if record.status == RunStatus.DAMAGED:
            continue
        try:
            for trial, own in _measured_trials(layout.run_folder(folder, run_id), record):
                groups.append(labels[run_id] | {"trial": trial.number, **trial.point})
                for name, values in own.items():
                    columns[name].append(values)
        except Damaged as damage:
            raise UsageError(f"the launch {run_id} in {folder} can no longer be read: {damage}") from None
    if not groups:
        return pd.DataFrame(columns=[*next(iter(labels.values()), ["run_id"]), "trial", *_OWN_COLUMNS])
    sizes = [len(part) for part in columns["request"]]
    table = label_frame((), groups).take(np.repeat(np.arange(len(groups)), sizes)).reset_index(drop=True)
    for name in _OWN_COLUMNS:
        column = pd.Series(np.concatenate(columns.pop(name)))
        table[name] = column.astype("Int64") if name in _WHOLE_NUMBERS else column
        if name in _TEXTS:
            table[name] = column.mask(column == "")
    return table


def _measured_trials(folder: Path, record: RunRecord) -> Iterator[tuple[Trial, dict[str, Array]]]:
    trials = read_run(folder, record).trials
    ends = np.cumsum([len(trial.requests) for trial in trials], dtype=int).tolist()
    with reading(folder / layout.REQUESTS) as path:
        unread = read_table(path, ends[-1] if ends else 0, _UNREAD)
    for trial, end in zip(trials, ends, strict=True):
        requests = trial.requests
        if trial.kind != TrialKind.MEASURE or not len(requests):
            continue
        columns = {name: unread.column(name, slice(end - len(requests), end)) for name in _UNREAD} | _latencies(trial)
        columns |= _latency_parts(trial, record)
        columns["trial_stopped"] = np.full(len(requests), trial.stopped)
        columns |= {name: getattr(requests, name) for name in _OWN_COLUMNS if name not in columns}
        if record.embeds:
            columns |= {name: np.full(len(requests), np.nan) for name in ("ttft", "output_tokens")}
        in_order = np.argsort(requests.request, kind="stable")
        rows = in_order[requests.is_measured[in_order]]
        yield trial, {name: values[rows] for name, values in columns.items()}


def _latency_parts(trial: Trial, record: RunRecord) -> dict[str, Array]:
    columns = {name: np.full(len(trial.requests), np.nan) for name in _PARTS}
    if (steps := trial_steps(trial, record)) and len(served := timed_requests(trial)):
        rows = np.isin(trial.requests.request, served.request)
        for name, seconds in steps.split(served).parts_s.items():
            columns[name][rows] = seconds.round(9).clip(min=0)
    return columns


def _latencies(trial: Trial) -> dict[str, Array]:
    """A request that did not succeed has none."""
    requests, tpot_s = trial.requests, np.full(len(trial.requests), np.nan)
    tpot_s[trial.ok & requests.is_measured] = Streamed(trial, ()).tpot_s
    return {
        "ttft": np.where(trial.ok, requests.since_due(requests.first_s), np.nan),
        "tpot": tpot_s,
        "e2e_latency": np.where(trial.ok, requests.since_due(requests.end_s), np.nan),
    }
