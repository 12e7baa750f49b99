"""Makes the requests of one record, whatever its kind, as turns."""

from __future__ import annotations

import itertools
from array import array
from typing import Any

from llm_bench.records import Message
from llm_bench.workloads.formats.builder import NO_PROMPT, RowsBuilder
from llm_bench.workloads.formats.catalog import Role, bare
from llm_bench.workloads.formats.cells import (
    is_list_of,
    is_number,
    parse_block_ids,
    parse_length,
    parse_token_ids,
    structured,
)
from llm_bench.workloads.formats.chats import parse_messages, split_into_turns, without_lone_surrogates
from llm_bench.workloads.formats.image_parts import with_column
from llm_bench.workloads.formats.layout import Layout
from llm_bench.workloads.formats.rows import FileError, Record, SkippedRow, Turn, excerpt
from llm_bench.workloads.params import merged

_BETWEEN_TEXTS = "\n\n"


def turns_of(record: Record, layout: Layout, line: int, rows: RowsBuilder) -> list[Turn]:
    if layout.numbered:
        return [_numbered_turn(record, text, length, line) for text, length in layout.numbered]
    assert layout.kind is not None
    name = layout.columns[layout.kind]
    value = record[name]
    if layout.kind == Role.INPUT:
        return [_made_up_turn(record, layout, line, rows)]
    if layout.kind == Role.IDS:
        turn = _ids_turn(value, name, line)
        return [_without_padding(turn, record, layout, line, rows) if Role.MASK in layout.columns else turn]
    if layout.kind == Role.TURNS:
        value = structured(value)
        if is_list_of(value, str):
            return [Turn([_user(text, name, line)]) for text in value]
        if not is_list_of(value, dict):
            raise FileError(f"{name} is {excerpt(value)}, but must be a list of texts or of objects", line)
    elif layout.kind == Role.PROMPT and not is_list_of(value, dict):  # Some datasets keep messages under `prompt`.
        if bare(name) == "texts" and is_list_of(value, str) and len(value) > 1:
            rows.note(f"a row's {name} are joined into one prompt. If not, set workload.columns.records={name}.")
        return [_prompt_turn(record, layout, line)]
    if bare(name) == "texts":  # aiperf's named texts, as in [{"name": "query", "contents": ["..."]}]
        texts = [text for entry in value for text in _as_list(entry.get("contents"))]
        return [Turn([_user(texts, name, line)], raw=True)]
    messages = parse_messages(structured(value), line, rows)
    if messages is None:
        raise SkippedRow("a role other than system, user, assistant and tool, or content that is not text or an image")
    turns = split_into_turns(messages, at_every_reply=layout.kind in (Role.CONVERSATION, Role.TURNS))
    if not turns:
        raise SkippedRow("no user turn")
    return turns


def with_context(
    turns: list[Turn], record: Record, layout: Layout, params: Record, line: int, rows: RowsBuilder
) -> list[Turn]:
    """Adds what a record says of all its turns: the system prompt, the reply, the images and further fields."""
    columns = layout.columns
    if Role.SYSTEM in columns:
        system = record[columns[Role.SYSTEM]]
        first = turns[0]
        if not isinstance(system, str) or not first.messages or first.messages[0]["role"] == "system":
            rows.unused[columns[Role.SYSTEM]] = None
        elif system.strip():
            _note_system(columns[Role.SYSTEM], rows)
            message = {"role": "system", "content": without_lone_surrogates(system)}
            turns = [first._replace(messages=[message, *first.messages]), *turns[1:]]
    if Role.REPLY in columns:
        name = columns[Role.REPLY]
        if isinstance(record[name], dict | list):
            raise FileError(
                f"{name} is {excerpt(record[name])}, but a reply must be text. Name a text in workload.columns.reply, "
                f"as in {name}.KEY, or set \"workload.columns.reply=''\".",
                line,
            )
        turns = [*turns[:-1], turns[-1]._replace(reference=without_lone_surrogates(str(record[name])))]
    if name := columns.get(Role.IMAGES, ""):
        turns = with_column(turns, name, record[name], line, rows)
    if name := columns.get(Role.CUSTOM_ID, ""):
        turns = [turn._replace(custom_id=str(record[name])) for turn in turns]
    if not params:
        return turns
    # Only a chat template can write tools into a prompt.
    has_tools = "tools" in params
    return [
        turn._replace(params=merged(params, turn.params) if turn.params else params, raw=turn.raw and not has_tools)
        for turn in turns
    ]


def _note_system(name: str, rows: RowsBuilder) -> None:
    rows.used.add(name)
    if Role.SYSTEM not in rows.column_map.names:
        rows.note(f"{name} is sent as a system prompt, before the prompt. If not, set \"workload.columns.system=''\".")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _user(text: Any, name: str, line: int) -> Message:
    if is_list_of(text, str):
        text = "\n".join(text)
    if not isinstance(text, str):
        raise FileError(f"{name} is {excerpt(text)}, but must be text", line)
    if not text.strip():
        raise SkippedRow(NO_PROMPT)
    return {"role": "user", "content": without_lone_surrogates(text)}


def _numbered_turn(record: Record, text: str, length: str | None, line: int) -> Turn:
    output_len = parse_length(record[length], length, line) if length else None
    return Turn([_user(record[text], text, line)], output_len=output_len)


def _made_up_turn(record: Record, layout: Layout, line: int, rows: RowsBuilder) -> Turn:
    columns = layout.columns
    input_len = parse_length(record[columns[Role.INPUT]], columns[Role.INPUT], line, rows.grouping_marks)
    if not input_len:
        raise SkippedRow(NO_PROMPT)
    blocks = parse_block_ids(record[columns[Role.BLOCKS]], line) if Role.BLOCKS in columns else None
    name = columns.get(Role.IMAGE_COUNT)
    image_count = rows.image_count(record[name], line) if name else 0
    return Turn(input_len=input_len, blocks=blocks, image_count=image_count)


def _ids_turn(value: Any, name: str, line: int) -> Turn:
    ids = parse_token_ids(value, name, line)
    if not ids:
        raise SkippedRow(NO_PROMPT)
    return Turn(ids=ids)


def _without_padding(turn: Turn, record: Record, layout: Layout, line: int, rows: RowsBuilder) -> Turn:
    name, ids = layout.columns[Role.MASK], turn.ids or ()
    mask = parse_block_ids(record[name], line, name)
    if len(mask) != len(ids) or not set(mask) <= {0, 1}:
        raise FileError(f"{name} must have a 0 or a 1 for each of the {len(ids)} {layout.columns[Role.IDS]}", line)
    if all(mask):
        return turn
    if not any(mask):
        raise SkippedRow(NO_PROMPT)
    rows.note(f"token ids whose {name} is 0 are padding, and are not sent")
    return turn._replace(ids=array("i", itertools.compress(ids, mask)))


def _prompt_turn(record: Record, layout: Layout, line: int) -> Turn:
    name = layout.columns[Role.PROMPT]
    value = record[name]
    if is_list_of(value, (int, float)):
        return _ids_turn(value, name, line)
    if is_list_of(value, str) and len(value) > 1 and bare(name) != "texts":
        raise FileError(
            f"{name} is a list of texts, which could be several prompts or one conversation. "
            f"Write a record for each prompt, or set workload.columns.turns={name}.",
            line,
        )
    if layout.is_vague and isinstance(value, str) and is_number(value):
        raise FileError(
            f"{name} is {excerpt(value)}, which could be a prompt or its length. "
            f"Set workload.columns.prompt={name} or workload.columns.input_len={name}.",
            line,
        )
    if layout.leading or layout.joined:
        texts = [_as_text(record[part], part, line) for part in (*layout.leading, name, *layout.joined)]
        value = _BETWEEN_TEXTS.join(text for text in texts if text.strip())
    return Turn([_user(value, name, line)], raw=True)


def _as_text(value: Any, name: str, line: int) -> str:
    """A list, such as a question's choices, takes a line for each item."""
    if any(isinstance(item, dict | list) for item in _as_list(value)):
        cause = f"{name} is {excerpt(value)}, but a part of a prompt must be text"
        raise FileError(f"{cause}. Name the parts in workload.columns.prompt.", line)
    return "\n".join(map(str, _as_list(value)))
