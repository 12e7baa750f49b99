"""Every format of a workload file: its names, its unit of time, its blocks and its sessions.

A format whose records are of a known kind is one entry in FORMATS. The manual's table is written from these.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

TimeUnit = Literal["s", "ms", "us", "ns"]
TICKS_PER_S: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
USUAL_BLOCK_SIZE = 512


class Role(StrEnum):
    """What a column or key gives. The value is its name in messages."""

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
    AGENT = "agent's requests"  # with those of its subagents among them
    SPEAKER = "speaker"  # of a row that is one message
    POSITION = "position"  # of such a message in its conversation
    BLOCKS = "blocks"  # ids of the prompt's blocks, which say what it shares with other prompts
    SYSTEM = "system prompt"
    REPLY = "reply"  # a text whose length is the output length
    SESSION = "session"
    DELAY = "delay"  # from the reply before it to a later turn
    TOOLS = "tools"
    IMAGES = "images"
    IMAGE_COUNT = "number of images"
    CUSTOM_ID = "custom id"  # the user's own, which is saved with the output


Columns = dict[Role, str]  # a file's own name for each role that it has
Names = Mapping[Role, tuple[str, ...]]  # they match whatever their case, spaces and punctuation


@dataclass(frozen=True, eq=False)
class Format:
    """A record has a format if one of the format's `names` gives its request, and it has one of its `marks`."""

    name: str
    kind: Role | tuple[Role, ...]  # the roles that may give the request
    names: Names
    about: str = ""  # for the manual
    marks: tuple[str, ...] = ("",)  # each lists names that a record has together
    is_main: bool = False  # otherwise its names count only where a file has no main name for the role
    is_strict: bool = False  # a record whose time or output length has another name is not of this format
    is_json: bool = False  # its tool writes no tables
    time_unit: TimeUnit | None = None  # of its time, where the name states none
    is_unit_sure: bool = True  # otherwise the unit holds only if all times are whole numbers
    block_size: int | None = None  # the tokens that each of its hash_ids stands for
    has_sessions: bool = False  # rows with one session_id are a conversation, and their delay is in its unit of time
    before: tuple[str, ...] = ()  # texts that are sent before the prompt
    after: tuple[str, ...] = ()
    reply: tuple[str, ...] = ()

    @property
    def kinds(self) -> tuple[Role, ...]:
        return self.kind if isinstance(self.kind, tuple) else (self.kind,)


_T, _IN, _OUT, _PROMPT = Role.TIME, Role.INPUT, Role.OUTPUT, Role.PROMPT
_AIPERFS: Names = {_T: ("timestamp",), _OUT: ("output_length",)}
_WITH_BLOCKS: Names = {_T: ("timestamp", "time"), Role.BLOCKS: ("hash_ids",)}

# A file is named after the first that fits. With no name for a kind, a format takes that kind under any name.
# fmt: off
FORMATS = (
    Format("Azure trace", _IN, {_T: ("TIMESTAMP",), _IN: ("ContextTokens",), _OUT: ("GeneratedTokens",),
        Role.IMAGE_COUNT: ("NumImages",)}, "A row's images are made up, in `workload.image_size`.", is_main=True),
    Format("BurstGPT trace", _IN, {_T: ("Timestamp",), _IN: ("Request tokens",), _OUT: ("Response tokens",)},
        is_main=True, time_unit="s"),
    Format("Vidur trace", _IN, {_T: ("arrived_at",), _IN: ("num_prefill_tokens",), _OUT: ("num_decode_tokens",)},
        time_unit="s"),
    Format("LLMServingSim trace", _IN, {_T: ("arrival_time_ns",), _IN: ("input_toks",), _OUT: ("output_toks",)}),
    Format("Bailian trace", _IN, _WITH_BLOCKS, "Each row holds its whole prompt, and is sent at its own time.",
        marks=("hash_ids chat_id", "hash_ids parent_chat_id"), is_main=True, time_unit="s", block_size=16),
    Format("Mooncake trace", _IN, _WITH_BLOCKS, "Blocks with the same id get the same tokens.",
        marks=("hash_ids",), is_main=True, time_unit="ms", block_size=USUAL_BLOCK_SIZE),
    Format("Weka trace", Role.AGENT, {Role.AGENT: ("requests",)}, "See [agents' traces](workloads.md#agents-traces)."),
    Format("aiperf inputs", (_PROMPT, Role.PAYLOADS), {**_AIPERFS, _PROMPT: ("text_input", "texts"),
        Role.PAYLOADS: ("payloads",)}, "Also a body under `payload`, and `turns` that lists such records.",
        is_json=True, time_unit="ms", has_sessions=True),
    Format("aiperf sessions", (_IN, _PROMPT, Role.MESSAGES), {**_AIPERFS, _IN: ("input_length",),
        _PROMPT: ("text",), Role.MESSAGES: ("messages",)}, "A table needs a delay, and no times.",
        marks=("session_id input_length", "session_id text", "session_id delay", "session_id output_length"),
        is_main=True, is_strict=True, is_json=True, time_unit="ms", is_unit_sure=False, has_sessions=True),
    Format("texts", _PROMPT, {_T: ("timestamp",), _PROMPT: ("text",)},
        is_main=True, is_json=True, time_unit="ms", is_unit_sure=False),
    Format("OpenAI batch", (Role.MESSAGES, _PROMPT), {Role.CUSTOM_ID: ("custom_id",)},
        "Chat or completions requests, or embeddings with `workload.task=embed`. Other routes are skipped.",
        marks=("body",)),
    Format("Alpaca", _PROMPT, {_PROMPT: ("instruction",)}, "A `text` beside these holds the answer, and is not used.",
        after=("input", "context"), reply=("output", "response")),
    Format("questions", _PROMPT, {_PROMPT: ("question",)}, before=("context", "passage")),
    Format("guidellm data", (_IN, _PROMPT), {_T: ("relative_timestamp",),
        _IN: ("prompt_tokens_count", "input_tokens_count"), _OUT: ("output_tokens_count", "completion_tokens_count")},
        "`prompt_0`, `prompt_1` and so on are a conversation.", marks=("output_tokens_count", "relative_timestamp"),
        time_unit="s"),
    Format("ShareGPT", Role.CONVERSATION, {Role.CONVERSATION: ("conversations", "conversation")},
        "Each reply of the assistant is one request, with that reply's length.", is_main=True),
    Format("message rows", Role.SPEAKER,
        {Role.SPEAKER: ("role", "message_role", "speaker", "from", "sender", "author")},
        "See [a row for each message](workloads.md#a-row-for-each-message)."),
    Format("conversations", Role.TURNS, {Role.TURNS: ("turns",)}, "The user's messages, as in MT-Bench."),
    Format("messages", Role.MESSAGES, {}, "A chat that is one request."),
    Format("token ids", Role.IDS, {Role.IDS: ("input_ids", "prompt_token_ids", "token_ids"),
        Role.MASK: ("attention_mask",)}, "Padding is left out. A `prompt` may be a list of ids too."),
    Format("prompts", _PROMPT, {}, "A lone `input`, `context` or `content` counts too."),
    Format("trace", _IN, {}, "The prompts are made up."),
)
# The names that any file may use. It may have only one main name for a role. Of the others, the first counts.
MAIN_NAMES: Names = {
    _T: ("start_s", "start_ms", "timestamp", "timestamp_s", "timestamp_ms", "arrival_s", "time_s", "time"),
    _IN: ("input_len", "input_length", "input_tokens", "prompt_len", "prompt_tokens"),
    _OUT: ("output_len", "output_length", "output_tokens", "completion_tokens", "max_tokens", "max_completion_tokens"),
    _PROMPT: ("prompt", "text"),
    Role.MESSAGES: ("messages",),
}
OTHER_NAMES: Names = {
    _T: tuple(f"{stem}_{unit}" for stem in ("start", "timestamp", "arrival", "arrival_time")
        for unit in (*TICKS_PER_S, "millis", "micros", "nanos")),
    _OUT: ("max_new_tokens",),
    Role.SYSTEM: ("system_prompt", "system", "prefix"),
    Role.SESSION: ("session_id",),
    Role.DELAY: ("delay_s", "delay_ms", "delay_us", "delay_ns", "delay"),
    Role.TOOLS: ("tools",),
    Role.IMAGES: ("images", "image", "image_files", "image_paths", "image_path", "image_urls", "image_url"),
    Role.IMAGE_COUNT: ("image_count", "images_count", "n_images"),
}
# fmt: on
AIPERF = next(each for each in FORMATS if each.name == "aiperf inputs")
# These could hold anything, so one counts as the prompt only if nothing else gives a request.
VAGUE_PROMPT_NAMES = ("input", "context", "content")
SPEAKER_KEYS = ("role", "speaker", "from")  # unlike `author`, these are hardly ever a mere label
# Beside a speaker, these names count before all others.
MESSAGE_NAMES: Names = {
    Role.PROMPT: ("content", "message", "text", "value", "utterance", "prompt"),
    Role.SESSION: (
        *(f"{name}_id" for name in ("conversation", "conv", "thread", "chat", "dialogue", "dialog", "session")),
        *("conversation", "thread", "session"),
    ),
    Role.POSITION: (
        *("message_index", "position", "seq", "sequence", "order"),
        *("turn_index", "turn_idx", "turn_id", "turn_number", "turn"),
    ),
    Role.TIME: (*MAIN_NAMES[_T], *OTHER_NAMES[_T], "created_at", "create_time", "sent_at", "datetime"),
}
# A record's key that holds a request's body, as in an OpenAI batch file, or more fields for it, as aiperf's `extra`.
BODY_KEYS = ("body", "payload")
EXTRA_KEYS = ("extra", "extra_body", "params", "sampling_params")
# The end of the message for a file whose names are unknown.
ACCEPTED = (
    "Accepted: start_s, input_len, output_len; Azure's TIMESTAMP, ContextTokens, GeneratedTokens; the names of other "
    "public traces; or prompt, question, instruction, input_ids, messages, conversations, turns or body. "
    "Say what others mean, as in workload.columns.prompt=NAME or workload.columns.input_len=NAME."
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
    ranks: dict[str, tuple[Role, int]] = {}
    main = [MAIN_NAMES, *(each.names for each in FORMATS if each.is_main)]
    for table in (*main, *(each.names for each in FORMATS), OTHER_NAMES):
        for role, names in table.items():
            for name in names:
                ranks.setdefault(normalised(name), (role, 0 if table in main else len(ranks)))
    return ranks


ROLE_AND_RANK = _ranks()  # of each normalised name. The lowest rank counts, and 0 is that of a main name.
# A time's name that only one format uses has that format's unit in any file.
UNIT_OF_NAME = {
    name: each.time_unit
    for each in FORMATS
    for name in map(normalised, each.names.get(Role.TIME, ()))
    if each.time_unit and ROLE_AND_RANK[name][1]
}


def is_among(name: str, names: Iterable[str]) -> bool:
    return bare(name) in map(normalised, names)


def is_named(columns: Columns, role: Role, *names: str) -> bool:
    return role in columns and is_among(columns[role], names)


@functools.lru_cache(maxsize=1024)
def names_a_limit(name: str) -> bool:
    """Whether a column of output lengths gives the most that a reply may have, and not what one had."""
    return bool(re.search("max|limit", normalised(name.rpartition(".")[2])))


def formats_of(kind: Role, columns: Columns, names: Iterable[str]) -> list[Format]:
    """Those that fit a record with these `names`, of which `columns` are used."""
    present = {normalised(part) for name in names for part in name.split(".")}
    present |= {"hashids"} if Role.BLOCKS in columns else set()  # under any name

    def fits(each: Format) -> bool:
        named = {kind, *((Role.TIME, Role.OUTPUT) if each.is_strict else ())} & columns.keys() & each.names.keys()
        has_names = all(is_named(columns, role, *each.names[role]) for role in named)
        has_mark = any(present.issuperset(map(normalised, mark.split())) for mark in each.marks)
        return kind in each.kinds and has_names and has_mark

    in_payload = any(name.lower().startswith("payload.") for name in columns.values())
    return [each for each in FORMATS if fits(each) or (each is AIPERF and in_payload)]
