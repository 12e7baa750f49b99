"""Joins the records that share a session id into one conversation."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.cells import is_absent
from llm_bench.workloads.formats.column_map import TimeUnit, unit_in_name
from llm_bench.workloads.formats.columns import Role
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.formats.rows import UNKNOWN, Turn


@dataclass(frozen=True, slots=True)
class Link:
    """What a record says of its place in a session."""

    session: Any
    delay: tuple[str, Any] | None  # the name and the cell
    is_aiperf: bool
    is_whole: bool  # Its first turn holds its own history, should it continue a session.


class Sessions:
    def __init__(self, rows: RowsBuilder) -> None:
        self._rows = rows
        self._row_of_session: dict[str, int] = {}
        self._has_restarted = False

    def add(self, line: int, turns: list[Turn], time: Any, link: Link) -> None:
        rows = self._rows
        index = self._row_of_session.get(_key(link.session))
        may_join = link.is_aiperf or bool(rows.column_map.names.get(Role.SESSION))
        waits = link.delay is not None or turns[0].delay_s is not None
        # In an ordinary log, a delay beside a row's time is more likely one that was measured.
        delay_wins = waits and (link.is_aiperf or Role.DELAY in rows.column_map.names)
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
        self._add_row(line, turns, time)
        self.begin(link.session, is_timed=time is not None)

    def _join(self, line: int, earlier: list[Turn], turns: list[Turn], link: Link) -> None:
        rows = self._rows
        first = turns[0]
        is_whole = link.is_whole or first.is_whole or _repeats_blocks(earlier[0], first)
        if not is_whole:
            earlier[-1] = replace(earlier[-1], raw=False)  # A history needs the chat template.
        added = [replace(first, is_whole=is_whole, raw=first.raw and is_whole), *turns[1:]]
        _refuse_mixed_history([earlier[-1], *added], line)
        if link.delay:
            name, cell = link.delay
            unit = delay_unit(rows, name, line, is_aiperf=link.is_aiperf)
            rows.delays.add(name, unit, cell, line, earlier, len(earlier))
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
        key = _key(session)
        if is_timed and key in self._row_of_session and not self._has_restarted:
            self._has_restarted = True
            name = self._rows.columns[Role.SESSION]
            self._rows.note(f"rows that have their own time are sent at that time, without the history of their {name}")
        if key:
            self._row_of_session[key] = len(self._rows) - 1

    def _add_row(self, line: int, turns: list[Turn], time: Any) -> None:
        """A lone text or length is kept in the smaller form that such rows have."""
        turn = turns[0]
        output_len = turn.output_len or UNKNOWN
        add = partial(self._rows.add, line, time=time, is_limit=turn.is_limit)
        is_bare = len(turns) == 1 and not turn.params and turn.reference is None
        if is_bare and turn.input_len:
            add(input_len=turn.input_len, output_len=output_len, content=turn.blocks)
        elif is_bare and turn.raw and len(turn.messages) == 1:
            add(output_len=output_len, content=turn.messages[0]["content"])
        else:
            add(output_len=output_len if len(turns) == 1 else UNKNOWN, content=turns)


def delay_unit(rows: RowsBuilder, name: str, line: int, *, is_aiperf: bool) -> TimeUnit:
    """The unit of a delay that is about to be used."""
    rows.used.add(name)
    if unit := rows.units.get(name) or rows.column_map.unit(Role.DELAY) or unit_in_name(name):
        return unit
    in_seconds = f"workload.columns.delay_s={name}"
    if not is_aiperf:
        cause = f"{name} could be in seconds or milliseconds. Set {in_seconds} or workload.columns.delay_ms={name}."
        raise FileError(cause, line)
    rows.note(f"{name} is taken for milliseconds, as in aiperf's inputs. If not, set {in_seconds}.")
    return "ms"


def _key(session: Any) -> str:
    """A data frame writes the id 7 as 7.0 if some rows have none."""
    return "" if is_absent(session) else str(session).strip().removesuffix(".0")


def _repeats_blocks(first: Turn, later: Turn) -> bool:
    """A later turn that begins with its session's first block already counts its history."""
    return bool(first.blocks and later.blocks and first.blocks[0] == later.blocks[0])


def _refuse_mixed_history(turns: list[Turn], line: int) -> None:
    for earlier, later in itertools.pairwise(turns):
        if not later.is_whole and (earlier.ids or bool(earlier.messages) != bool(later.messages)):
            raise FileError("the turns of one conversation must be all texts or all lengths", line)
