"""What a request generated, and the hashes by which requests and outputs are matched between cases."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, NoReturn

import msgspec

_HASH_BYTES = 6  # so that a float, and a spreadsheet's cell, hold a hash exactly
_encode = msgspec.json.Encoder(enc_hook=str).encode


def hash_of(*parts: object) -> int:
    """Stored results are compared by these, so it must give the same ones in every release."""
    try:
        data = _encode(parts)
    except UnicodeEncodeError:  # half of a surrogate pair
        data = ascii(parts).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=_HASH_BYTES).digest())


class OutputForm(StrEnum):
    """Only outputs of one form can be compared."""

    TEXT = "text"
    PARSED = "parsed"  # a server has taken reasoning or tool calls out of the text
    IDS = "ids"  # the backend gave no text


class Output(NamedTuple):
    texts: Sequence[str]  # one for each sample
    reasoning: str = ""
    tool_calls: str = ""
    token_ids: Sequence[int] | None = None  # only if there is no text

    @property
    def form(self) -> OutputForm:
        if not self.texts:
            return OutputForm.IDS
        return OutputForm.PARSED if self.reasoning or self.tool_calls else OutputForm.TEXT

    @property
    def hash(self) -> int:
        return hash_of(*self)

    def count_valid(self, schema: Mapping[str, Any]) -> int | None:
        """How many of its samples are JSON that meets the schema. None if it has no answer in text, or if a pattern of
        the schema is one that Python cannot match.
        """
        if not self.texts or self.tool_calls:
            return None
        validator = validator_of(_encode(schema))
        try:
            return sum(_is_valid(text, validator) for text in self.texts)
        except re.error:
            return None


EMPTY_TEXT_HASH = Output([""]).hash


@functools.lru_cache(maxsize=256)
def validator_of(schema_json: bytes) -> Any:
    import jsonschema  # slow to import, and seldom needed
    import referencing

    schema = json.loads(schema_json)
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry())  # the default registry would fetch any URL in a $ref


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _is_valid(text: str, validator: Any) -> bool:
    try:
        return bool(validator.is_valid(json.loads(text, parse_constant=_refuse_constant)))
    except (ValueError, RecursionError, OverflowError):
        return False
