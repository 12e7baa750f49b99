"""`Results.requests`: every measured request of an experiment, with its labels and its latencies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.analysis.metrics.streams import Streamed
from llm_bench.analysis.results.tables import label_frame
from llm_bench.errors import UsageError
from llm_bench.records import TrialKind
from llm_bench.store import layout
from llm_bench.store.parsing import read_table, reading
from llm_bench.store.reader import read_run
from llm_bench.store.run_record import Damaged, RunRecord, RunStatus
from llm_bench.store.stored import Array, Trial

_TEXTS = ("status", "error", "finish_reason", "adapter")
_OF_OUTPUTS = ("request_hash", "output_hash", "valid_outputs")
_COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens", "replica", "conversation")
_TIMES = ("due_s", "sent_s", "first_s", "end_s")
_WHOLE_NUMBERS = ("request", "source_line", *_COUNTS, *_OF_OUTPUTS)
_LATENCIES = ("ttft", "tpot", "e2e_latency")
_OWN_COLUMNS = ("request", "source_line", *_LATENCIES, *_TEXTS, *_COUNTS, *_TIMES, "trial_stopped", *_OF_OUTPUTS)
_UNREAD = ("source_line", "finish_reason", "conversation", "request_hash", "output_hash")  # by the analysis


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
        columns["trial_stopped"] = np.full(len(requests), trial.stopped)
        columns |= {name: getattr(requests, name) for name in _OWN_COLUMNS if name not in columns}
        if record.embeds:
            columns |= {name: np.full(len(requests), np.nan) for name in ("ttft", "output_tokens")}
        in_order = np.argsort(requests.request, kind="stable")
        rows = in_order[requests.is_measured[in_order]]
        yield trial, {name: values[rows] for name, values in columns.items()}


def _latencies(trial: Trial) -> dict[str, Array]:
    """A request that did not succeed has none."""
    requests, tpot_s = trial.requests, np.full(len(trial.requests), np.nan)
    tpot_s[trial.ok & requests.is_measured] = Streamed(trial, ()).tpot_s
    return {
        "ttft": np.where(trial.ok, requests.since_due(requests.first_s), np.nan),
        "tpot": tpot_s,
        "e2e_latency": np.where(trial.ok, requests.since_due(requests.end_s), np.nan),
    }
