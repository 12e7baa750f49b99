"""The images of a record: among the parts of a message, or in a column of their own."""

from __future__ import annotations

import mimetypes
import os
from typing import Any
from urllib.parse import unquote

from llm_bench.workloads import images
from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.cells import structured
from llm_bench.workloads.formats.rows import PARTS, FileError, SkippedRow, Turn, excerpt

_PLACEHOLDER = "<image>"  # LLaVA's datasets mark with this where an image goes
_KEYS_OF_A_SOURCE = ("bytes", "url", "path", "image_url", "image")
_LONGEST_PATH = 300  # in a message


def is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image_url", "image", "input_image") or "image_url" in part


def part_of(value: Any, line: int, rows: RowsBuilder) -> dict[str, Any]:
    """Its URL is a data URL or an absolute path."""
    detail = None
    while isinstance(value, dict):
        detail = value.get("detail") or detail
        value = next((value[key] for key in _KEYS_OF_A_SOURCE if value.get(key)), None)
    if value is None:
        raise SkippedRow("an image that has no path or data")
    if not isinstance(value, str | bytes):
        raise FileError(f"an image is {excerpt(value)}, but must be a path or a data URL", line)
    if isinstance(value, str) and value.lower().startswith(("http://", "https://")):
        raise SkippedRow("an image at a web address, which is never fetched. Give a path or a data URL")
    name = "an image"
    try:
        if isinstance(value, bytes):
            source = images.data_url(value)
        elif value.startswith("data:"):
            images.check(source := value)
        else:
            path = unquote(value.removeprefix("file://")) if value.startswith("file://") else value
            source = os.path.abspath(rows.options.folder / os.path.expanduser(path))
            name = f"the image {source[:_LONGEST_PATH]!r}"
            images.check(source)
    except images.BadImage as error:
        raise FileError(f"{name} {error}", line) from None
    part = images.image_part(source)
    if detail:
        part["image_url"]["detail"] = detail
    return part


def with_column(turns: list[Turn], name: str, cell: Any, line: int, rows: RowsBuilder) -> list[Turn]:
    """The images go into the user's first message: at its placeholders, or else before its text."""
    first, cell = turns[0], structured(cell)
    place = next((at for at, message in enumerate(first.messages) if message["role"] == "user"), None)
    if place is None or not cell:
        return turns
    values: list[Any] = []
    for item in cell if isinstance(cell, list) else [cell]:
        values += item["contents"] if isinstance(item, dict) and isinstance(item.get("contents"), list) else [item]
    try:
        pictures = [part_of(value, line, rows) for value in values]
    except FileError as error:
        if all(_is_a_label(value, rows) for value in values):
            return turns  # the column is then named as unused, with a warning
        raise FileError(f"{error}. If {name} holds no images, set \"workload.columns.images=''\".", line) from None
    message = first.messages[place]
    texts = message["content"].split(_PLACEHOLDER)
    if PARTS in message:
        parts = [*pictures, *message[PARTS]]
    elif len(texts) == len(pictures) + 1:
        parts = _text_parts(texts[0])
        for picture, text in zip(pictures, texts[1:], strict=True):
            parts += [picture, *_text_parts(text)]
    else:
        parts = [*pictures, *_text_parts("".join(texts))]
    messages = list(first.messages)
    messages[place] = {**message, "content": "".join(texts), PARTS: parts}
    rows.used.add(name)
    return [first._replace(messages=messages, raw=False), *turns[1:]]


def _is_a_label(value: Any, rows: RowsBuilder) -> bool:
    """Such as a number, or a container's image."""
    if not isinstance(value, str):
        return isinstance(value, int | float)
    is_file = os.path.isfile(rows.options.folder / value)
    return not (is_file or value.startswith("data:") or (mimetypes.guess_type(value)[0] or "").startswith("image/"))


def _text_parts(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text.strip() else []
