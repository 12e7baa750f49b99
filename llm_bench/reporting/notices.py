"""The findings in brief: one notice for all the rows of checks.csv that say the same thing."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import pandas as pd

from llm_bench.analysis.tables import Results

_RANKS = {"error": 0, "warning": 1, "info": 2}
_MOST_LABELS = 4
_WITH_A_READING = (
    "busy_host",
    "few_requests",
    "cold_disk",
    "busy_while_waiting",
)  # their text differs from launch to launch


class Notice(NamedTuple):
    severity: str
    check: str
    where: str
    detail: str


def notices(results: Results) -> list[Notice]:
    """The gravest first. Findings about trials are grouped by case, and the others by their text."""
    groups: dict[tuple[str, str, str], list[Notice]] = defaultdict(list)
    for row in results.checks.itertuples():
        record = results.records.get(row.run_id)
        label = record.label if record else row.run_id
        subject = row.detail if pd.isna(row.trial) and row.check not in _WITH_A_READING else label
        groups[row.severity, row.check, subject].append(Notice(row.severity, row.check, label, row.detail))
    merged = [group[0]._replace(where=_where([notice.where for notice in group])) for group in groups.values()]
    return sorted(merged, key=lambda notice: _RANKS.get(notice.severity, _RANKS["warning"]))


def _where(labels: list[str]) -> str:
    distinct = list(dict.fromkeys(labels))
    text = ", ".join(distinct[:_MOST_LABELS])
    if len(distinct) > _MOST_LABELS:
        text += f" and {len(distinct) - _MOST_LABELS} more"
    if len(labels) > len(distinct):
        text += f", {len(labels)} times"
    return text
