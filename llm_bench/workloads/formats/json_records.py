"""Finds the records in a JSON or JSON Lines file."""

from __future__ import annotations

import itertools
from typing import Any

from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.cells import is_list_of
from llm_bench.workloads.formats.columns import ROLE_AND_RANK, normalised
from llm_bench.workloads.formats.errors import FileError, excerpt
from llm_bench.workloads.formats.json_stream import json_values
from llm_bench.workloads.formats.records import RecordReader
from llm_bench.workloads.formats.rows import Record
from llm_bench.workloads.formats.source import Source

# A list of texts under any other key may be a question's choices or a row's tags.
_LISTS_OF_PROMPTS = ("prompts", "questions", "instructions", "inputs", "requests", "data", "samples", "examples")
# Texts that describe a file. Any other text beside `questions` may be what they ask about.
_LABELS = ("name", "title", "description", "version", "model", "dataset", "source", "license", "split", "language")


def read_json(source: Source, rows: RowsBuilder) -> None:
    reader = RecordReader(rows)
    values = json_values(source)
    if rows.column_map.records:
        for line, value in values:
            wrapper = _as_record(value, line)
            _add_listed(wrapper, rows.column_map.records_key(wrapper, line), line, reader, rows)
        return
    first_two = list(itertools.islice(values, 2))
    # In a series or an array, an object with a list is a record of an unknown kind.
    if len(first_two) == 1 and source.head().lstrip().startswith("{"):
        line, value = first_two[0]
        if (key := _wrapped_key(value, reader, is_mapped=bool(rows.column_map.names))) is not None:
            _add_listed(value, key, line, reader, rows)
            return
    for line, value in itertools.chain(first_two, values):
        if not (isinstance(value, dict) and reader.add_if_plain(line, value)):
            reader.add(line, _as_record(value, line))


def _add_listed(wrapper: Record, key: str, line: int, reader: RecordReader, rows: RowsBuilder) -> None:
    if not isinstance(wrapper[key], list):
        raise FileError(f"{key} is {excerpt(wrapper[key])}, but must be a list of requests", line)
    rows.unused |= dict.fromkeys(name for name in wrapper if name != key)
    for item in wrapper[key]:
        record = _as_record(item, line)
        if not reader.add_if_plain(line, record):
            reader.add(line, record)


def _wrapped_key(value: Record, reader: RecordReader, *, is_mapped: bool) -> str | None:
    """The key of the records in a wrapper such as {"data": [...]}. None if the value is no wrapper."""
    if reader.is_request(value):
        # With no other key of a request, these are a file's prompts, and not the parts of one of aiperf's.
        known = [key for key in value if normalised(key) in ROLE_AND_RANK]
        is_list = len(known) == 1 and normalised(known[0]) == "texts" and is_list_of(value[known[0]], str)
        return known[0] if is_list and not is_mapped else None
    keys = [key for key in value if _lists_requests(value, key, reader)]
    return keys[0] if len(keys) == 1 else None


def _lists_requests(wrapper: Record, key: str, reader: RecordReader) -> bool:
    items = wrapper[key]
    texts = {normalised(name) for name, value in wrapper.items() if name != key and _is_text(value)}
    if normalised(key) in _LISTS_OF_PROMPTS:
        has_subject = normalised(key) == "questions" and bool(texts.difference(_LABELS))
        return (is_list_of(items, (str, dict)) or items == []) and not has_subject
    # Beside a text, the objects may as well be its passages or its answers. With speakers, they are one chat.
    if texts or not is_list_of(items, dict):
        return False
    return reader.is_request(items[0]) and not {"role", "from", "speaker"} & set(map(normalised, items[0]))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or is_list_of(value, str)


def _as_record(item: Any, line: int) -> Record:
    if isinstance(item, str):
        return {"prompt": item}
    if not isinstance(item, dict):
        raise FileError(f"expected an object, but found {excerpt(item)}", line)
    return item
