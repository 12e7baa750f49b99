"""Refuses a file's lengths and waits that are beyond the limits, and names their line."""

from __future__ import annotations

import numpy as np

from llm_bench.config.limits import LONGEST_WAIT_S, MOST_TOKENS
from llm_bench.errors import UsageError
from llm_bench.workloads.formats import Rows


def check_length(path: str, line: int, tokens: int) -> None:
    if tokens > MOST_TOKENS:
        raise UsageError(f"{path}, line {line}: a length of {tokens:,} tokens is beyond the limit of {MOST_TOKENS:,}")


def check_lengths(path: str, rows: Rows, chosen: range) -> None:
    lengths = np.maximum(rows.input_len, rows.output_len)[chosen.start : chosen.stop]
    if len(lengths):
        longest = int(lengths.argmax())
        check_length(path, rows.line[chosen[longest]], int(lengths[longest]))
    for index in chosen:
        if isinstance(turns := rows.content[index], list):
            longest = max(max(turn.input_len or 0, turn.output_len or 0) for turn in turns)
            check_length(path, rows.line[index], longest)


def _check_wait(path: str, line: int, wait_s: float, remedy: str) -> None:
    if wait_s > LONGEST_WAIT_S:
        raise UsageError(
            f"{path}, line {line}: the run would wait {wait_s / 86_400:,.1f} days for this request, and the limit is "
            f"{LONGEST_WAIT_S:,} s. Correct the time, or set {remedy}."
        )


def check_arrivals(path: str, lines: np.ndarray, due_s: np.ndarray) -> None:
    if len(due_s):
        gaps_s = np.diff(due_s, prepend=0.0)
        longest = int(gaps_s.argmax())
        line, remedy = lines[longest], "workload.end_s, workload.time_unit or workload.speed"
        if 0 < longest < len(due_s) / 2:  # the rows before the gap are the odd ones out
            remedy = f"workload.start_s to pass over line {lines[longest - 1]}, whose time is far earlier"
        _check_wait(path, line, gaps_s[longest], remedy)


def check_turn_waits(path: str, rows: Rows, chosen: range, speed: float) -> None:
    for index in chosen:
        if isinstance(turns := rows.content[index], list):
            wait_s = max((turn.wait_s or 0.0 for turn in turns[1:]), default=0.0)
            _check_wait(path, rows.line[index], wait_s / speed, "workload.speed")
