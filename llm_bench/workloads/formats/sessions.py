"""Conversations whose turns are records: those that share a session id, and those that one record lists."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_bench.records import Message
from llm_bench.workloads.formats.builder import Delay, RowsBuilder
from llm_bench.workloads.formats.catalog import AIPERF, SPEAKER_KEYS, TICKS_PER_S, Format, Role, TimeUnit
from llm_bench.workloads.formats.cells import is_number, parse_amount, session_key
from llm_bench.workloads.formats.chats import chat_role
from llm_bench.workloads.formats.layout import Layout
from llm_bench.workloads.formats.rows import FileError, Record, SkippedRow, Turn, excerpt
from llm_bench.workloads.formats.times import UNIT_WORDS, unit_in_name

# From a turn's record and its line: its keys that hold something, their layout, its turns and its time.
ReadTurn = Callable[[Record, int], tuple[Record, Layout, list[Turn], Any]]


@dataclass(frozen=True, slots=True)
class SessionLink:
    """What a record says of its place in a session."""

    session: Any
    delay: tuple[str, Any] | None  # the name and the cell
    format: Format | None  # one that has sessions
    is_whole: bool  # Its first turn holds its own history, should it continue a session.


class Sessions:
    def __init__(self, rows: RowsBuilder) -> None:
        self._rows = rows
        self._row_of_session: dict[str, int] = {}
        self._has_restarted = False

    def add(self, line: int, turns: list[Turn], time: Any, link: SessionLink) -> None:
        rows = self._rows
        index = self._row_of_session.get(session_key(link.session))
        may_join = bool(link.format or rows.column_map.names.get(Role.SESSION))
        waits = link.delay is not None or turns[0].delay_s is not None
        # In an ordinary log, a delay beside a row's time is more likely one that was measured.
        delay_wins = waits and (link.format or Role.DELAY in rows.column_map.names)
        if index is not None and may_join and (time is None or delay_wins):
            if time is not None:
                rows.note(f"a later turn waits for its delay, so its {rows.columns[Role.TIME]} is not used")
            self._join(line, rows.turns_at(index), turns, link)
            return
        if link.delay:
            rows.unused[link.delay[0]] = None
        if turns[0].delay_s:
            rows.note(f"{rows.columns[Role.DELAY]} is not used on a request that follows no other in a session")
        _refuse_mixed_history(turns, line)
        rows.add(line, turns, time)
        self.begin(link.session, is_timed=time is not None)

    def _join(self, line: int, earlier: list[Turn], turns: list[Turn], link: SessionLink) -> None:
        rows = self._rows
        first = turns[0]
        is_whole = link.is_whole or first.is_whole or _repeats_blocks(earlier[0], first)
        if not is_whole:
            earlier[-1] = earlier[-1]._replace(raw=False)  # A history needs the chat template.
        added = [first._replace(is_whole=is_whole, raw=first.raw and is_whole), *turns[1:]]
        _refuse_mixed_history([earlier[-1], *added], line)
        if link.delay:
            name, cell = link.delay
            unit = _delay_unit(rows, name, line, link.format)
            rows.delays.setdefault((name, unit), []).append(Delay(cell, line, earlier, len(earlier)))
        earlier += added

        name = rows.columns[Role.SESSION]
        rows.used.add(name)
        if is_whole:
            how = "is sent as it is, after the reply before it"
        else:
            how = f"adds its {'length' if first.input_len else 'text'} to the history of prompts and replies"
        rows.note(
            f"rows with the same {name} are joined into a conversation, in which a later row {how}. "
            "If not, set \"workload.columns.session_id=''\"."
        )

    def begin(self, session: Any, *, is_timed: bool) -> None:
        """The row that was added last is the one that the session's next turn continues."""
        key = session_key(session)
        if is_timed and key in self._row_of_session and not self._has_restarted:
            self._has_restarted = True
            name = self._rows.columns[Role.SESSION]
            self._rows.note(f"rows that have their own time are sent at that time, without the history of their {name}")
        if key:
            self._row_of_session[key] = len(self._rows) - 1


def _delay_unit(rows: RowsBuilder, name: str, line: int, format: Format | None) -> TimeUnit:
    """The unit of a delay that is about to be used."""
    rows.used.add(name)
    if unit := rows.units.get(name) or rows.column_map.unit(Role.DELAY) or unit_in_name(name):
        return unit
    in_seconds = f"workload.columns.delay_s={name}"
    if not (format and format.time_unit):
        cause = f"{name} could be in seconds or milliseconds. Set {in_seconds} or workload.columns.delay_ms={name}."
        raise FileError(cause, line)
    taken = f"{UNIT_WORDS[format.time_unit]}, as in the format {format.name!r}"
    rows.note(f"{name} is taken for {taken}. If not, set {in_seconds}.")
    return format.time_unit


def _repeats_blocks(first: Turn, later: Turn) -> bool:
    """A later turn that begins with its session's first block already counts its history."""
    return bool(first.blocks and later.blocks and first.blocks[0] == later.blocks[0])


def _refuse_mixed_history(turns: list[Turn], line: int) -> None:
    for earlier, later in itertools.pairwise(turns):
        if not later.is_whole and (earlier.ids or bool(earlier.messages) != bool(later.messages)):
            raise FileError("the turns of one conversation must be all texts or all lengths", line)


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
            turn = turn._replace(messages=[*before, *turn.messages])
        if delay_name := layout.columns.get(Role.DELAY):
            delay = parse_amount(flat[delay_name], delay_name, line)
            turn = turn._replace(delay_s=delay / TICKS_PER_S[_delay_unit(rows, delay_name, line, AIPERF)])
        is_whole = are_bodies or layout.kind in (Role.MESSAGES, Role.IDS)
        turn = turn._replace(is_whole=is_whole, raw=turn.raw and is_whole)
        if time is not None:
            turn = turn._replace(at_s=_at_s(turn, time, turns, layout.columns[Role.TIME], line, rows))
        if turns and turn.input_len:
            rows.note("a later turn adds its length to the history of prompts and replies")
        turns += [turn, *more]
        times.append(time)
    if not turns:
        raise SkippedRow("no user turn")
    return turns, times[0]


def _at_s(turn: Turn, time: Any, earlier: list[Turn], name: str, line: int, rows: RowsBuilder) -> float | None:
    if not is_number(time):
        if earlier and turn.delay_s is None:
            raise FileError(f"a later turn's {name} is {excerpt(time)}, but must be a number", line)
        return None
    ticks = parse_amount(time, name, line)
    at_s = ticks / TICKS_PER_S[rows.time_column(name, AIPERF).unit_of(np.array([ticks]), line, rows.notes)]
    if earlier and turn.delay_s is None:
        if earlier[-1].at_s is None:
            raise FileError(f"a turn has a {name}, but the turn before it has none", line)
        if at_s < earlier[-1].at_s:
            raise FileError(f"{name} is {excerpt(time)}, which is before the turn before it", line)
    return at_s


def _role_and_rest(entry: Record, line: int) -> tuple[str, Record]:
    """Who speaks in a turn, and the turn's other keys."""
    key = next((key for key in entry if key.lower() in SPEAKER_KEYS and entry[key] is not None), None)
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
        turns[-1] = last._replace(reference=reference, output_len=sized.output_len, is_limit=sized.is_limit)
