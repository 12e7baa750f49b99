"""JSON and JSON Lines, read one record at a time: prompts, messages, ShareGPT and Mooncake."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Iterator
from typing import Any

import msgspec

from llm_bench.records import Message
from llm_bench.workloads.formats.rows import ACCEPTED, UNKNOWN, Rows, Turn, roles, single_roles
from llm_bench.workloads.formats.text import MAX_LINE, TOO_LONG, FileError, Source
from llm_bench.workloads.formats.values import length

MAX_DEPTH = 32
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
_TEXTS = frozenset(("prompt", "messages", "conversation"))
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_SPEAKERS = {"human": "user", "user": "user", "system": "system", "developer": "system"} | dict.fromkeys(
    ("gpt", "assistant", "chatgpt", "bing", "bard", "model", "bot"), "assistant"
)


def _one_a_line(text: str) -> list[Any] | None:
    """The quick way, for whole lines that each hold one small object. Anything else takes the careful one."""
    lines = text.split("\n")[:-1]
    if any(line[:1] != "{" or len(line) > MAX_LINE or line.count("[") + line.count("{") > MAX_DEPTH for line in lines):
        return None
    try:
        return list(map(msgspec.json.decode, lines))
    except ValueError:
        return None


def _records(source: Source) -> Iterator[tuple[int, Any]]:
    """Each value, with its line, of one array or of a series of values."""
    decode = json.JSONDecoder().raw_decode
    text, at, line, in_array, ended = "", 0, 1, False, False
    with source.open() as file:
        while True:
            if at == 0 and not in_array and (values := _one_a_line(text)):
                yield from enumerate(values, line)
                at, line = text.rindex("\n") + 1, line + len(values)
            start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            if text[at : at + 1] == ("]" if in_array else "["):
                at, in_array = at + 1, not in_array
                continue
            if ended and at == len(text):
                if in_array:
                    raise FileError("the array is never closed, so the file is cut short", line)
                return
            try:
                value, end = decode(text, at)
            except RecursionError:
                raise FileError(_TOO_DEEP, line) from None
            except ValueError as error:
                place = getattr(error, "pos", at)
                cut = len(text) - place < 16 or "Unterminated" in str(error)
                if ended or not cut:
                    cause = getattr(error, "msg", error)
                    raise FileError(f"not valid JSON: {cause}", line + text[at:place].rstrip().count("\n")) from None
                if len(text) - at > MAX_LINE:
                    raise FileError(f"the record is {TOO_LONG}", line) from None
                more = file.read(max(1 << 20, len(text) - at))
                text, at, ended = text[at:] + more, 0, not more
                continue
            if end - at > MAX_LINE:
                raise FileError(f"the record is {TOO_LONG}", line)
            if end - at > 2 * MAX_DEPTH and text.count("[", at, end) + text.count("{", at, end) > MAX_DEPTH:
                _check_depth(value, line)
            yield line, value
            line, at = line + text.count("\n", at, end), end


def _check_depth(value: Any, line: int) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise FileError(_TOO_DEEP, line)


def block_ids(value: Any, line: int) -> array[int]:
    try:
        ids = json.loads(value) if isinstance(value, str) else value
        try:
            return array("q", ids)
        except TypeError:  # written as 7.0 or "7"
            return array("q", [int(str(id).removesuffix(".0")) for id in ids])
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise FileError(f"hash_ids is {str(value)[:60]!r}, but must be a list of whole numbers", line) from None


def read_objects(source: Source, rows: Rows) -> None:
    shapes: dict[tuple[str, ...], dict[str, str]] = {}
    for line, value in _records(source):
        if type(value) is dict and (keys := shapes.get(tuple(value))):
            _add(rows, line, value, keys)
            continue
        wrapped = isinstance(value, dict) and not roles(tuple(value))
        lists = [inner for inner in value.values() if isinstance(inner, list)] if wrapped else []
        for record in lists[0] if len(lists) == 1 else [value]:
            record = {"prompt": record} if isinstance(record, str) else record
            if not isinstance(record, dict):
                raise FileError(f"expected an object, but found {str(record)[:60]!r}", line)
            names = tuple(record)
            if (keys := shapes.get(names)) is None:
                keys = shapes[names] = single_roles(names, line)
                if "time" in keys and rows.columns.get("time", keys["time"]).lower() != keys["time"].lower():
                    raise FileError(f"the time is in {keys['time']} here, but in {rows.columns['time']} above", line)
                rows.columns |= keys
            _add(rows, line, record, keys)


def _add(rows: Rows, line: int, record: dict[str, Any], keys: dict[str, str]) -> None:
    time, wanted = record.get(keys.get("time", "")), record.get(keys.get("output", ""))
    output_len = UNKNOWN if wanted is None else length(wanted, keys["output"], line)
    if "input" in keys and wanted is not None and _TEXTS.isdisjoint(keys):
        rows.format = rows.format or ("Mooncake trace" if "blocks" in keys else "trace")
        blocks = block_ids(record[keys["blocks"]], line) if "blocks" in keys else None
        return rows.add(line, time, length(record[keys["input"]], keys["input"], line), output_len, blocks)
    prompt = record.get(keys.get("prompt", ""))
    talk = record.get(keys.get("conversation", "")) or record.get(keys.get("messages", ""))
    if talk or isinstance(prompt, list) or (prompt is None and ("conversation" in keys or "messages" in keys)):
        rows.format = rows.format or ("ShareGPT" if "conversation" in keys else "messages")
        messages = _messages(talk or prompt or [], line)
        if messages is None:
            rows.skip(line, "a role other than system, user and assistant, or content that is not text")
        elif turns := _turns(messages, each_reply="conversation" in keys):
            rows.add(line, time, UNKNOWN, output_len, turns)
        else:
            rows.skip(line, "no user turn")
    elif "prompt" in keys:
        if not isinstance(prompt, str):
            raise FileError(f"{keys['prompt']} is {str(prompt)[:60]!r}, but must be text", line)
        rows.format = rows.format or "prompts"
        rows.add(line, time, UNKNOWN if prompt.strip() else 0, output_len, _whole_characters(prompt))
    else:
        raise FileError(f"unknown or missing keys. Found: {', '.join(list(record)[:20]) or 'none'}. {ACCEPTED}", line)


def _whole_characters(text: str) -> str:
    """Scraped chats hold halves of surrogate pairs, which no tokenizer takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _messages(entries: Any, line: int) -> list[Message] | None:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise FileError("messages must be a list of objects with a role and content", line)
    messages = []
    for entry in ({key.lower(): value for key, value in entry.items()} for entry in entries):
        role = _SPEAKERS.get(str(entry.get("role", entry.get("from"))).strip().lower())
        content = entry.get("content", entry.get("value"))
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "\n".join(part["text"] for part in content)
        if role is None or not isinstance(content, str):
            return None
        messages.append({"role": role, "content": _whole_characters(content)})
    return messages


def _turns(messages: list[Message], each_reply: bool) -> list[Turn]:
    """A ShareGPT conversation is one request for each reply. A `messages` row is one request, history and all."""
    turns: list[Turn] = []
    pending: list[Message] = []
    for index, message in enumerate(messages):
        answers = message["role"] == "assistant" and any(earlier["role"] == "user" for earlier in pending)
        if answers and (each_reply or index == len(messages) - 1):
            turns.append(Turn(pending, message["content"]))
            pending = []
        else:
            pending.append(message)
    if any(message["role"] == "user" for message in pending):
        turns.append(Turn(pending, None))
    return turns
