"""Finds the records in a JSON or JSON Lines file, one value at a time, so that a large file is never held whole."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.catalog import ROLE_AND_RANK, SPEAKER_KEYS, normalised
from llm_bench.workloads.formats.cells import is_list_of
from llm_bench.workloads.formats.records import RecordReader
from llm_bench.workloads.formats.rows import FileError, Record, excerpt
from llm_bench.workloads.formats.source import MAX_LINE_CHARS, TOO_LONG, Source

MAX_DEPTH = 32
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
_READ_CHARS = 1 << 20
_CUT_TOKEN_CHARS = 16  # An error this near the end of the buffer may be only a token that is cut in two.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # Files that were joined have byte order marks inside.
# A list of texts under any other key may be a question's choices or a row's tags.
_LISTS_OF_PROMPTS = ("prompts", "questions", "instructions", "inputs", "requests", "data", "samples", "examples")
# Texts that describe a file. Any other text beside `questions` may be what they ask about.
_LABELS = ("name", "title", "description", "version", "model", "dataset", "source", "license", "split", "language")


def read_json(source: Source, rows: RowsBuilder) -> None:
    reader = RecordReader(rows)
    _read_values(source, reader, rows)
    reader.finish()


def _read_values(source: Source, reader: RecordReader, rows: RowsBuilder) -> None:
    values = _values(source)
    if rows.column_map.records:
        for line, value in values:
            wrapper = _as_record(value, line)
            _add_listed(wrapper, rows.column_map.records_key(wrapper, line), line, reader, rows)
        return
    first_two = list(itertools.islice(values, 2))
    # In a series or an array, an object with a list is a record of an unknown kind.
    if len(first_two) == 1 and source.head().lstrip().startswith("{"):
        line, value = first_two[0]
        if (key := _wrapped_key(value, reader, is_mapped=rows.column_map.names_any)) is not None:
            _add_listed(value, key, line, reader, rows)
            return
    for line, value in itertools.chain(first_two, values):
        reader.add(line, _as_record(value, line))


def _add_listed(wrapper: Record, key: str, line: int, reader: RecordReader, rows: RowsBuilder) -> None:
    if not isinstance(wrapper[key], list):
        raise FileError(f"{key} is {excerpt(wrapper[key])}, but must be a list of requests", line)
    rows.unused |= dict.fromkeys(name for name in wrapper if name != key)
    for item in wrapper[key]:
        reader.add(line, _as_record(item, line))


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
    return reader.is_request(items[0]) and set(SPEAKER_KEYS).isdisjoint(map(normalised, items[0]))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or is_list_of(value, str)


def _as_record(item: Any, line: int) -> Record:
    if isinstance(item, dict):
        return item
    if not isinstance(item, str):
        raise FileError(f"expected an object, but found {excerpt(item)}", line)
    return {"prompt": item}


class _Buffer:
    """The part of a file that is in memory, and how far it has been decoded."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.text = ""
        self.position = 0
        self.line = 1  # the file's line at `position`
        self.file_ended = False

    def advance_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def read_more(self) -> None:
        """A long value is decoded anew after each read, so the reads grow with it."""
        pending = self.text[self.position :]
        more = self._file.read(max(_READ_CHARS, len(pending)))
        self.text = pending + more
        self.position = 0
        self.file_ended = not more


def _values(source: Source) -> Iterator[tuple[int, Any]]:
    """The line and the value of each item of an array, or of each value in a series of them."""
    decode = json.JSONDecoder().raw_decode
    in_array = False
    with source.open() as file:
        buffer = _Buffer(file)
        while True:
            if buffer.position == 0 and not in_array:
                values = _decode_whole_lines(buffer.text)
                if values:
                    yield from enumerate(values, start=buffer.line)
                    buffer.advance_to(buffer.text.rindex("\n") + 1)

            gap = _BETWEEN_VALUES.match(buffer.text, buffer.position)
            assert gap  # The pattern also matches no text.
            buffer.advance_to(gap.end())
            bracket = "]" if in_array else "["
            if buffer.text.startswith(bracket, buffer.position):
                buffer.position += 1
                in_array = not in_array
                continue
            if buffer.file_ended and buffer.position == len(buffer.text):
                if in_array:
                    raise FileError("the array is never closed, so the file is cut short", buffer.line)
                return

            try:
                value, end = decode(buffer.text, buffer.position)
            except RecursionError:
                raise FileError(_TOO_DEEP, buffer.line) from None
            except ValueError as error:
                _refuse_unless_incomplete(buffer, error)
                buffer.read_more()
                continue
            _check_limits(buffer, value, end)
            yield buffer.line, value
            buffer.advance_to(end)


def _decode_whole_lines(text: str) -> list[Any] | None:
    """The fast path, for whole lines that each hold one small object. None leaves the text to the general path.

    msgspec decodes about three times as fast as `json`, but it cannot find where a value ends in a longer text.
    """
    *lines, _unfinished = text.split("\n")
    for line in lines:
        if not line.startswith("{") or len(line) > MAX_LINE_CHARS or line.count("[") + line.count("{") > MAX_DEPTH:
            return None
    try:
        return list(map(msgspec.json.decode, lines))
    except ValueError:
        return None


def _refuse_unless_incomplete(buffer: _Buffer, error: ValueError) -> None:
    """Returns only if reading more of the file may complete the value."""
    if isinstance(error, json.JSONDecodeError):
        cause, position = error.msg, error.pos
    else:  # An integer with too many digits gives a plain ValueError.
        cause, position = str(error), buffer.position
    looks_cut = len(buffer.text) - position < _CUT_TOKEN_CHARS or "Unterminated" in cause
    if buffer.file_ended or not looks_cut:
        valid_part = buffer.text[buffer.position : position].rstrip()
        raise FileError(f"not valid JSON: {cause}", buffer.line + valid_part.count("\n")) from None
    if len(buffer.text) - buffer.position > MAX_LINE_CHARS:
        raise FileError(f"the record is {TOO_LONG}", buffer.line) from None


def _check_limits(buffer: _Buffer, value: Any, end: int) -> None:
    start = buffer.position
    if end - start > MAX_LINE_CHARS:
        raise FileError(f"the record is {TOO_LONG}", buffer.line)
    # Walking a value is slow. One that is too short or has too few brackets to be deep is spared it.
    if end - start <= 2 * MAX_DEPTH:
        return
    brackets = buffer.text.count("[", start, end) + buffer.text.count("{", start, end)
    if brackets > MAX_DEPTH and _is_too_deep(value):
        raise FileError(_TOO_DEEP, buffer.line)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for container in level:
            children.extend(container.values() if isinstance(container, dict) else container)
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
