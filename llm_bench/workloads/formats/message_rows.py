"""Conversations with a row for each message, as chat logs are exported."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llm_bench.records import Message
from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.catalog import SPEAKER_KEYS, Role, is_named, names_a_limit, normalised
from llm_bench.workloads.formats.cells import is_absent, parse_amount, parse_length, session_key, structured
from llm_bench.workloads.formats.chats import chat_role, parse_messages, split_into_turns
from llm_bench.workloads.formats.layout import Layout
from llm_bench.workloads.formats.rows import FileError, Record, Turn, excerpt, listed

_LABEL = "If the rows are no messages, set \"workload.columns.role=''\"."


class MessageRow(NamedTuple):
    line: int
    record: Record
    layout: Layout
    at_s: float | None = None

    def cell(self, role: Role) -> Any:
        cell = self.record.get(self.layout.columns.get(role, ""))
        return None if is_absent(cell) or cell == "" else cell

    @property
    def speaker(self) -> Any:
        cell = self.cell(Role.SPEAKER)
        return cell.get("role") if isinstance(cell, dict) else cell

    @property
    def role(self) -> str | None:
        return chat_role(self.speaker)


def are_messages(messages: Sequence[MessageRow]) -> bool:
    """Otherwise the speaker is only a label of each prompt, such as a job's title or who wrote it."""
    roles, columns = {row.role for row in messages}, messages[0].layout.columns
    if Role.SESSION not in columns:
        is_plain = is_named(columns, Role.SPEAKER, *SPEAKER_KEYS, "message_role")
        return is_plain and ("assistant" in roles or (None not in roles and len(roles) > 1))
    if "assistant" in roles:
        return True
    if len({str(row.speaker) for row in messages}) == 1:  # a `prompt` or a `text` makes a request by itself
        return "user" in roles and not is_named(columns, Role.PROMPT, "prompt", "text")
    is_like_a_label = is_named(columns, Role.PROMPT, "prompt") or is_named(columns, Role.SPEAKER, "type")
    return "user" in roles or not is_like_a_label


def add_conversations(messages: list[MessageRow], rows: RowsBuilder) -> None:
    for row in messages:
        if row.role is None:
            cause = f"{row.layout.columns[Role.SPEAKER]} is {excerpt(row.speaker or '')}"
            raise FileError(f"{cause}, but must be system, user, assistant or tool. {_LABEL}", row.line)
    for row in {id(row.layout): row for row in messages}.values():
        rows.note_layout(row.record, row.layout, row.line)
    rows.note(f"each row is a message, whose speaker is its {rows.columns[Role.SPEAKER]}. {_LABEL}")
    if name := rows.columns.get(Role.TIME):
        cells, lines = [row.cell(Role.TIME) for row in messages], [row.line for row in messages]
        if (times_s := rows.time_column(name).seconds(cells, lines, rows.notes)) is not None:
            messages = [row._replace(at_s=at_s) for row, at_s in zip(messages, times_s.tolist(), strict=True)]
            rows.units[name] = "s"
    # Where no row is the assistant's, as in MultiWOZ, the system answers.
    system_replies = all(row.role != "assistant" for row in messages)
    for conversation in _conversations(messages, rows):
        if turns := _turns(conversation, system_replies, rows):
            rows.add(conversation[0].line, turns, turns[0].at_s)
        else:
            rows.skip(conversation[0].line, "no user turn, or content that is not text or an image")


def _conversations(messages: list[MessageRow], rows: RowsBuilder) -> Iterator[list[MessageRow]]:
    name = rows.columns.get(Role.SESSION)
    others = [other for other in rows.unused if normalised(other)]
    if not name and others and Role.SESSION not in rows.column_map.names:
        raise FileError(
            f"each row is a message, but of which conversation? Found: {listed(others)}. Set "
            f"workload.columns.session_id=NAME, or \"workload.columns.session_id=''\" if they are all one. {_LABEL}"
        )
    rows.used.add(name or "")
    of_id: dict[str, list[MessageRow]] = {}
    for row in messages:
        if name and row.cell(Role.SESSION) is None:
            raise FileError(f"{name} is missing here, but other messages have it", row.line)
        of_id.setdefault(session_key(row.cell(Role.SESSION)), []).append(row)
    for conversation in of_id.values():
        _refuse_branches(conversation)
        ordered = []
        for _, group in itertools.groupby(sorted(conversation, key=_order), _order):
            tied = list(group)
            users = [row for row in tied if row.role == "user"]
            if len(users) > 1 and not name and users[0].cell(Role.POSITION) is not None:
                cause = f"{users[0].layout.columns[Role.POSITION]} starts again here, so the file has several"
                raise FileError(f"{cause} conversations. Give each an id, in a column conversation_id.", users[1].line)
            is_one_turn = len(users) == 1 and _order(tied[0])  # whose question comes before its reply
            ordered += sorted(tied, key=lambda row: (row.role != "system", row.role != "user")) if is_one_turn else tied
        yield ordered


def _order(row: MessageRow) -> tuple[float, ...]:
    """Empty if only the file's own order tells."""
    cell = row.cell(Role.POSITION)
    position = None if cell is None else parse_amount(cell, row.layout.columns[Role.POSITION], row.line)
    return tuple(each for each in (position, row.at_s) if each is not None)


def _refuse_branches(conversation: list[MessageRow]) -> None:
    """In a tree such as OpenAssistant's, several messages answer the same one."""
    parents: set[str] = set()
    for row in conversation:
        name = next((name for name in row.record if normalised(name) in ("parentid", "parentmessageid")), "")
        if (parent := session_key(row.record.get(name))) in parents:
            raise FileError(
                f"two messages have the same {name}, so the conversation branches. Keep one branch.", row.line
            )
        parents |= {parent} - {""}


def _turns(conversation: list[MessageRow], system_replies: bool, rows: RowsBuilder) -> list[Turn]:
    messages: list[Message] = []
    row_of: dict[int, MessageRow] = {}  # by the message's id
    for row in conversation:
        content = row.cell(Role.PROMPT)
        fields = {
            name: structured(row.record[own]) for name, own in row.layout.fields if not is_absent(row.record[own])
        }
        if content is None and not fields.get("tool_calls"):
            rows.skip(row.line, "an empty message")
            continue
        text = json.dumps(content, ensure_ascii=False) if isinstance(content, int | float | dict) else content
        is_reply = system_replies and row.role == "system" and any(each["role"] == "user" for each in messages)
        parsed = parse_messages(
            [{"role": "assistant" if is_reply else row.role, "content": text, **fields}], row.line, rows
        )
        if parsed is None:
            return []
        messages += parsed
        row_of[id(parsed[0])] = row
    has_replies = any(message["role"] == "assistant" for message in messages)
    turns = split_into_turns(messages, at_every_reply=True, at_every_user=not has_replies)
    following = dict(zip(map(id, messages), (row_of[id(message)] for message in messages[1:]), strict=False))
    for place, turn in enumerate(turns):
        last = id(turn.messages[-1])
        turn = turn._replace(at_s=row_of[last].at_s)
        for row in (row_of[last], *([] if turn.reference is None else [following[last]])):
            if (cell := row.cell(Role.OUTPUT)) is not None:
                name = row.layout.columns[Role.OUTPUT]
                if length := parse_length(cell, name, row.line, rows.grouping_marks):
                    turn = turn._replace(output_len=length, is_limit=names_a_limit(name))
        turns[place] = turn
    return turns
