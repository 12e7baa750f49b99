"""The known names of a table's columns and of JSON keys, and what each one gives."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from enum import StrEnum

from llm_bench.workloads.formats.errors import FileError


class Role(StrEnum):
    """What a column gives. The value is its name in messages."""

    TIME = "time"
    INPUT = "input"  # the prompt's length in tokens
    OUTPUT = "output"  # the reply's length in tokens
    PROMPT = "prompt"
    MESSAGES = "messages"  # a chat that is one request
    CONVERSATION = "conversation"  # a chat that is one request for each reply
    BLOCKS = "blocks"  # ids of the prompt's blocks, which say what it shares with other prompts


# A file's own name for each role that it has.
Columns = dict[Role, str]

# Names match whatever their case, spaces and punctuation.
NAMES = {
    Role.TIME: ("start_s", "start_ms", "timestamp", "timestamp_s", "timestamp_ms", "arrival_s", "time_s", "time"),
    Role.INPUT: (
        "input_len",
        "input_length",
        "input_tokens",
        "prompt_len",
        "prompt_tokens",
        "ContextTokens",
        "Request tokens",
    ),
    Role.OUTPUT: (
        "output_len",
        "output_length",
        "output_tokens",
        "max_tokens",
        "max_completion_tokens",
        "completion_tokens",
        "GeneratedTokens",
        "Response tokens",
    ),
    Role.PROMPT: ("prompt", "text"),
    Role.MESSAGES: ("messages",),
    Role.CONVERSATION: ("conversations", "conversation"),
    Role.BLOCKS: ("hash_ids",),
}
# The end of the message for a file whose names are unknown.
ACCEPTED = (
    "Accepted: start_s, input_len, output_len; Azure's TIMESTAMP, ContextTokens, GeneratedTokens; BurstGPT's "
    "Timestamp, Request tokens, Response tokens; Mooncake's timestamp, input_length, output_length, hash_ids; "
    "or prompt, messages or conversations."
)


def normalised(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_ROLE_OF_NAME = {normalised(name): role for role, names in NAMES.items() for name in names}


@functools.lru_cache(maxsize=256)
def names_by_role(names: tuple[str, ...]) -> dict[Role, list[str]]:
    """The known ones among `names`, grouped by role."""
    found: dict[Role, list[str]] = {}
    for name in names:
        role = _ROLE_OF_NAME.get(normalised(name))
        if role is not None:
            found.setdefault(role, []).append(name)
    return found


def find_columns(names: Iterable[str], line: int) -> Columns:
    """The one name that has each role. Two names for a role are refused."""
    columns = {}
    for role, candidates in names_by_role(tuple(names)).items():
        if len(candidates) > 1:
            raise FileError(f"{' and '.join(candidates)} could both give the {role}. Keep one.", line)
        columns[role] = candidates[0]
    return columns


def is_azure(columns: Columns) -> bool:
    return normalised(columns.get(Role.INPUT, "")) == "contexttokens"


def is_burstgpt(columns: Columns) -> bool:
    return normalised(columns.get(Role.INPUT, "")) == "requesttokens"


def is_mooncake(columns: Columns) -> bool:
    return Role.BLOCKS in columns
