"""aiperf's conversations, in which each turn is a record of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from llm_bench.records import Message
from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.chats import chat_role
from llm_bench.workloads.formats.column_map import unit_in_name
from llm_bench.workloads.formats.columns import (
    Role,
)
from llm_bench.workloads.formats.errors import FileError, SkippedRow, excerpt
from llm_bench.workloads.formats.layout import Layout
from llm_bench.workloads.formats.numbers import parse_delay
from llm_bench.workloads.formats.rows import Record, Turn
from llm_bench.workloads.formats.sessions import delay_unit
from llm_bench.workloads.formats.times import AIPERF_UNIT, checked_unit, unit_note

_SPEAKER_KEYS = ("role", "speaker", "from")
# From a turn's record and its line: its keys that hold something, their layout, its turns and its time.
ReadTurn = Callable[[Record, int], tuple[Record, Layout, list[Turn], Any]]


def inner_turns(
    entries: list[Record], read: ReadTurn, line: int, rows: RowsBuilder, *, are_bodies: bool
) -> tuple[list[Turn], Any]:
    """Also gives the time of the first turn."""
    turns: list[Turn] = []
    times: list[Any] = []
    before: list[Message] = []  # what is said before the user first speaks
    for entry in entries:
        role, entry = _role_and_rest(entry, line)
        flat, layout, (turn, *more), time = read({"payload": entry} if are_bodies else entry, line)
        if role != "user":
            for name in filter(None, map(layout.columns.get, (Role.TIME, Role.DELAY))):
                rows.unused[name] = None
            _add_other_speaker(role, turn, turns, before, line)
            continue
        if before and not turns:
            if not turn.messages:
                raise FileError("the turns of one conversation must be all texts or all lengths", line)
            turn = replace(turn, messages=[*before, *turn.messages])
        if delay_name := layout.columns.get(Role.DELAY):
            delay = parse_delay(flat[delay_name], delay_name, line)
            unit = delay_unit(rows, delay_name, line, is_aiperf=True)
            turn = replace(turn, delay_s=delay if unit == "s" else delay / 1000)
        is_whole = are_bodies or layout.kind in (Role.MESSAGES, Role.IDS)
        turn = replace(turn, is_whole=is_whole, raw=turn.raw and is_whole)
        if turns and time is not None and turn.delay_s is None:
            turn = replace(turn, gap_s=_gap_s(times[-1], time, layout.columns[Role.TIME], line, rows))
        if turns and turn.input_len:
            rows.note("a later turn adds its length to the history of prompts and replies")
        turns += [turn, *more]
        times.append(time)
    if not turns:
        raise SkippedRow("no user turn")
    return turns, times[0]


def _gap_s(earlier: Any, later: Any, name: str, line: int, rows: RowsBuilder) -> float:
    if earlier is None:
        raise FileError(f"a turn has a {name}, but the turn before it has none", line)
    gap = parse_delay(later, name, line) - parse_delay(earlier, name, line)
    if gap < 0:
        raise FileError(f"{name} is {excerpt(later)}, which is before the turn before it", line)
    unit = rows.time_unit or rows.column_map.unit(Role.TIME) or unit_in_name(name)
    if unit is None:
        unit = checked_unit(name, AIPERF_UNIT, np.array([parse_delay(earlier, name, line)]), line)
        rows.note(unit_note(name, AIPERF_UNIT))
    return gap if unit == "s" else gap / 1000


def _role_and_rest(entry: Record, line: int) -> tuple[str, Record]:
    """Who speaks in a turn, and the turn's other keys."""
    key = next((key for key in entry if key.lower() in _SPEAKER_KEYS and entry[key] is not None), None)
    if key is None:
        return "user", entry
    role = chat_role(entry[key])
    if role is None or role not in ("system", "user", "assistant"):
        cause = f"a turn's {key} is {excerpt(entry[key])}, which could be the user or the model"
        raise FileError(f"{cause}. Write system, user or assistant.", line)
    return role, {name: value for name, value in entry.items() if name != key}


def _add_other_speaker(role: str, spoken: Turn, turns: list[Turn], before: list[Message], line: int) -> None:
    """What the user does not say is the reply to the last of `turns`, or is added to `before` if there is none."""
    if not spoken.raw or not spoken.messages:
        raise FileError(f"a turn of the {role} must be a text", line)
    text = spoken.messages[-1]["content"]
    if not turns:
        before.append({"role": role, "content": text})
    elif role == "system":
        raise FileError(
            "a turn of the system follows one of the user, so it could be an instruction or the model's reply. "
            "Write assistant for a reply, or put the instruction first.",
            line,
        )
    else:
        last = turns[-1]
        reference = text if last.reference is None else f"{last.reference}\n{text}"
        sized = last if last.output_len else spoken
        turns[-1] = replace(last, reference=reference, output_len=sized.output_len, is_limit=sized.is_limit)
