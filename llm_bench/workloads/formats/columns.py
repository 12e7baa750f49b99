"""The known names of a table's columns and of JSON keys, and what each one gives."""

from __future__ import annotations

import functools
import re
from enum import StrEnum


class Role(StrEnum):
    """What a column gives. The value is its name in messages."""

    TIME = "time"
    INPUT = "input"  # the prompt's length in tokens
    OUTPUT = "output"  # the reply's length in tokens
    PROMPT = "prompt"
    IDS = "token ids"
    MASK = "attention mask"  # 0 for each of the token ids that is padding
    MESSAGES = "messages"  # a chat that is one request
    CONVERSATION = "conversation"  # a chat that is one request for each reply
    TURNS = "turns"  # the user's side of a conversation
    PAYLOADS = "payloads"  # a conversation as whole request bodies
    BLOCKS = "blocks"  # ids of the prompt's blocks, which say what it shares with other prompts
    SYSTEM = "system prompt"
    REPLY = "reply"  # a text whose length is the output length
    SESSION = "session"
    DELAY = "delay"  # from the reply before it to a later turn
    TOOLS = "tools"
    IMAGES = "images"


# A file's own name for each role that it has.
Columns = dict[Role, str]

# Names match whatever their case, spaces and punctuation. A file may have only one of these for a role.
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
# These count only where a file has none of the above for the role. If it has several, the first in this order counts.
FALLBACK_NAMES = {
    Role.TIME: ("arrived_at", "relative_timestamp"),
    Role.INPUT: ("num_prefill_tokens", "prompt_tokens_count", "input_tokens_count"),
    Role.OUTPUT: ("num_decode_tokens", "output_tokens_count", "completion_tokens_count", "max_new_tokens"),
    Role.PROMPT: ("text_input", "texts", "instruction", "question"),
    Role.IDS: ("input_ids", "prompt_token_ids", "token_ids"),
    Role.MASK: ("attention_mask",),
    Role.TURNS: ("turns",),
    Role.PAYLOADS: ("payloads",),
    Role.SYSTEM: ("system_prompt", "system", "prefix"),
    Role.SESSION: ("session_id",),
    Role.DELAY: ("delay_s", "delay_ms", "delay"),
    Role.TOOLS: ("tools",),
    Role.IMAGES: ("images", "image", "image_files", "image_paths", "image_path", "image_urls", "image_url"),
}
# guidellm's other names for a prompt. They could hold anything, so one counts only if nothing else gives a request.
VAGUE_PROMPT_NAMES = ("input", "context", "content")
# A record's key that holds a request's body, as in an OpenAI batch file, or more fields for it, as aiperf's `extra`.
BODY_KEYS = ("body", "payload")
EXTRA_KEYS = ("extra", "extra_body", "params", "sampling_params")
# The end of the message for a file whose names are unknown.
ACCEPTED = (
    "Accepted: start_s, input_len, output_len; Azure's TIMESTAMP, ContextTokens, GeneratedTokens; the names in "
    "BurstGPT, Mooncake, Bailian and Vidur traces; or prompt, question, instruction, input_ids, messages, "
    "conversations, turns or body. Say what others mean, as in workload.columns.prompt=NAME or "
    "workload.columns.input_len=NAME."
)


@functools.lru_cache(maxsize=1024)
def normalised(name: str) -> str:
    """Letters and digits of any script, in lower case."""
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache(maxsize=1024)
def bare(name: str) -> str:
    """`normalised`, and without the key of the body that it is in."""
    holder, dot, inner = name.partition(".")
    return normalised(inner if dot and holder.lower() in BODY_KEYS else name)


def _ranks() -> dict[str, tuple[Role, int]]:
    ranks = {normalised(name): (role, 0) for role, names in NAMES.items() for name in names}
    for role, names in FALLBACK_NAMES.items():
        ranks |= {normalised(name): (role, rank) for rank, name in enumerate(names, start=1)}
    return ranks


ROLE_AND_RANK = _ranks()  # of each normalised name. The lowest rank counts.


def is_named(columns: Columns, role: Role, *names: str) -> bool:
    return role in columns and bare(columns[role]) in map(normalised, names)


@functools.lru_cache(maxsize=1024)
def names_a_limit(name: str) -> bool:
    """Whether a column of output lengths gives the most that a reply may have, and not what one had."""
    return bool(re.search("max|limit", normalised(name.rpartition(".")[2])))


def trace_format(columns: Columns) -> str | None:
    """The public trace that has these names."""
    if is_named(columns, Role.INPUT, "ContextTokens"):
        return "Azure trace"
    if is_burstgpt(columns):
        return "BurstGPT trace"
    if is_named(columns, Role.INPUT, "num_prefill_tokens"):
        return "Vidur trace"
    return None


def is_burstgpt(columns: Columns) -> bool:
    return is_named(columns, Role.INPUT, "Request tokens")
