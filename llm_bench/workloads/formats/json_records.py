"""Makes a row of each JSON record: a trace's request, a chat or a prompt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.chats import parse_messages, split_into_turns, without_lone_surrogates
from llm_bench.workloads.formats.columns import ACCEPTED, Columns, Role, find_columns, names_by_role
from llm_bench.workloads.formats.errors import FileError, excerpt
from llm_bench.workloads.formats.json_stream import json_values
from llm_bench.workloads.formats.numbers import parse_block_ids, parse_length
from llm_bench.workloads.formats.rows import UNKNOWN
from llm_bench.workloads.formats.source import Source

Record = dict[Any, Any]
_KEYS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class _Keys:
    """A record's key for each role, or None where it has none.

    Looking each role up in `columns` for every record would slow the reading of JSON Lines by a third or more.
    """

    columns: Columns
    time: str | None
    input: str | None
    output: str | None
    prompt: str | None
    messages: str | None
    conversation: str | None
    blocks: str | None

    @classmethod
    def of(cls, columns: Columns) -> _Keys:
        return cls(columns, **{role.value: columns.get(role) for role in Role})


def read_json(source: Source, rows: RowsBuilder) -> None:
    # Nearly all records of a file have the same names, so each set of names is looked up once.
    keys_of_names: dict[tuple[str, ...], _Keys] = {}
    for line, value in json_values(source):
        if isinstance(value, dict) and (keys := keys_of_names.get(tuple(value))):
            _add_record(rows, line, value, keys)
            continue
        for item in _unwrapped(value):
            record = _as_record(item, line)
            names = tuple(record)
            if names not in keys_of_names:
                columns = find_columns(names, line)
                _merge_columns(rows, columns, line)
                keys_of_names[names] = _Keys.of(columns)
            _add_record(rows, line, record, keys_of_names[names])


def _unwrapped(value: Any) -> list[Any]:
    """The items of a wrapper such as {"data": [...]}, which has no known key and one list. Else the value alone."""
    if isinstance(value, dict) and not names_by_role(tuple(value)):
        lists = [inner for inner in value.values() if isinstance(inner, list)]
        if len(lists) == 1:
            return lists[0]
    return [value]


def _as_record(item: Any, line: int) -> Record:
    if isinstance(item, str):
        return {"prompt": item}
    if not isinstance(item, dict):
        raise FileError(f"expected an object, but found {excerpt(item)}", line)
    return item


def _merge_columns(rows: RowsBuilder, columns: Columns, line: int) -> None:
    """All times are read in one unit, which their key implies, so that key must not change."""
    here = columns.get(Role.TIME)
    above = rows.columns.get(Role.TIME)
    if here and above and here.lower() != above.lower():
        raise FileError(f"the time is in {here} here, but in {above} above", line)
    rows.columns.update(columns)


def _add_record(rows: RowsBuilder, line: int, record: Record, keys: _Keys) -> None:
    """Each kind of record has a branch here."""
    time = record.get(keys.time)
    output_cell = record.get(keys.output)
    output_len = UNKNOWN if output_cell is None else parse_length(output_cell, keys.columns[Role.OUTPUT], line)
    has_text = keys.prompt or keys.messages or keys.conversation
    if keys.input and output_len != UNKNOWN and not has_text:
        _add_trace(rows, line, record, keys, time, output_len)
    elif (chat := _find_chat(record, keys)) is not None:
        _add_chat(rows, line, chat, keys, time, output_len)
    elif keys.prompt:
        _add_prompt(rows, line, record, keys, time, output_len)
    else:
        found = ", ".join(list(record)[:_KEYS_SHOWN]) or "none"
        raise FileError(f"unknown or missing keys. Found: {found}. {ACCEPTED}", line)


def _add_trace(rows: RowsBuilder, line: int, record: Record, keys: _Keys, time: Any, output_len: int) -> None:
    rows.name_format("Mooncake trace" if keys.blocks else "trace")
    blocks = parse_block_ids(record[keys.blocks], line) if keys.blocks else None
    input_len = parse_length(record[keys.input], keys.columns[Role.INPUT], line)
    rows.add(line, time=time, input_len=input_len, output_len=output_len, content=blocks)


def _find_chat(record: Record, keys: _Keys) -> Any:
    """What the record has as its messages, unchecked, or None if it is not a chat."""
    chat = record.get(keys.conversation) or record.get(keys.messages)
    if chat:
        return chat
    prompt = record.get(keys.prompt)
    if isinstance(prompt, list):  # Some datasets keep their messages under `prompt`.
        return prompt
    if prompt is None and (keys.conversation or keys.messages):
        return []
    return None


def _add_chat(rows: RowsBuilder, line: int, chat: Any, keys: _Keys, time: Any, output_len: int) -> None:
    is_sharegpt = bool(keys.conversation)
    rows.name_format("ShareGPT" if is_sharegpt else "messages")
    messages = parse_messages(chat, line)
    if messages is None:
        rows.skip(line, "a role other than system, user and assistant, or content that is not text")
        return
    turns = split_into_turns(messages, at_every_reply=is_sharegpt)
    if turns:
        rows.add(line, time=time, output_len=output_len, content=turns)
    else:
        rows.skip(line, "no user turn")


def _add_prompt(rows: RowsBuilder, line: int, record: Record, keys: _Keys, time: Any, output_len: int) -> None:
    prompt = record[keys.prompt]
    if not isinstance(prompt, str):
        raise FileError(f"{keys.prompt} is {excerpt(prompt)}, but must be text", line)
    rows.name_format("prompts")
    rows.add_prompt(line, without_lone_surrogates(prompt), time=time, output_len=output_len)
