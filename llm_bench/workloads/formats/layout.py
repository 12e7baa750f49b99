"""Decides from a header's or a record's names what kind of request it holds, and which name gives what."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llm_bench.workloads.formats.column_map import ColumnMap
from llm_bench.workloads.formats.columns import (
    BODY_KEYS,
    EXTRA_KEYS,
    ROLE_AND_RANK,
    VAGUE_PROMPT_NAMES,
    Columns,
    Role,
    bare,
    is_named,
    normalised,
)
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.params import FIELDS

# Each of these gives a request by itself. In a record that has several, the first counts.
_KINDS = (Role.CONVERSATION, Role.MESSAGES, Role.PROMPT, Role.IDS, Role.TURNS, Role.PAYLOADS, Role.INPUT)
# In a table, `conversation` or `messages` beside a prompt or lengths is an id or a count.
_KINDS_IN_TABLE = (Role.PROMPT, Role.IDS, Role.INPUT, Role.CONVERSATION, Role.MESSAGES, Role.TURNS)
_ALWAYS_USED = (Role.TIME, Role.OUTPUT)
_OF_SESSIONS = (Role.SESSION, Role.DELAY)
_USED_BESIDE = {
    Role.CONVERSATION: (Role.SYSTEM, Role.TOOLS, Role.IMAGES),
    Role.MESSAGES: (Role.SYSTEM, Role.TOOLS, Role.IMAGES, Role.REPLY),
    Role.PROMPT: (Role.SYSTEM, Role.TOOLS, Role.IMAGES, Role.REPLY),
    Role.IDS: (Role.REPLY, Role.MASK),
    Role.TURNS: (Role.SYSTEM, Role.TOOLS, Role.IMAGES),
    Role.PAYLOADS: (),
    Role.INPUT: (Role.BLOCKS,),
}
_LENGTHS = (Role.INPUT, Role.OUTPUT)
_FIELD_OF_NAME = {normalised(name): name for name in FIELDS if name != "tools"}  # tools have a role
_ALSO_OF_A_TRACE = ("stop", "seed")  # beside lengths in a table, these are a time and a label
_NUMBERED = re.compile(r"(prompt|turn|outputtokenscount)(\d{1,4})")  # guidellm's columns for a conversation
_IN_BODY = 100  # added to the rank of a name inside a body, so that the record's own name counts first


@dataclass(frozen=True)
class Layout:
    kind: Role | None  # the role that gives the request; None if the names give none
    columns: Columns  # only the roles that are used
    leading: tuple[str, ...] = ()  # texts that precede the prompt, such as SQuAD's context
    joined: tuple[str, ...] = ()  # texts that follow the prompt, such as Alpaca's input
    numbered: tuple[tuple[str, str | None], ...] = ()  # for each turn, the names of its text and its output length
    fields: tuple[tuple[str, str], ...] = ()  # for each field of the body, its name in the API and in the file
    is_vague: bool = False  # the prompt's name could as well be that of a length
    is_aiperf: bool = False  # the names are aiperf's, in whose inputs a session is a conversation

    @cached_property
    def used(self) -> set[str]:
        numbered = [name for pair in self.numbered for name in pair if name]
        return {*self.columns.values(), *self.leading, *self.joined, *numbered, *(name for _, name in self.fields)}

    @cached_property
    def is_plain(self) -> bool:
        """Whether each row is only a text or only lengths. Such rows take the fast paths."""
        simple_roles = {self.kind, Role.TIME, Role.OUTPUT, Role.BLOCKS}
        if Role.TIME in self.columns:  # A row with its own time and no delay joins no conversation.
            simple_roles.add(Role.SESSION)
        has_more = bool(self.leading or self.joined or self.fields or self.is_vague or set(self.columns) - simple_roles)
        return not has_more and (self.kind == Role.PROMPT or (self.kind == Role.INPUT and Role.OUTPUT in self.columns))


def candidates(names: Sequence[str], column_map: ColumnMap) -> dict[Role, list[str]]:
    """For each role, the best of the names that could give it. Several are a tie, unless the user has named them."""
    mapped = {role: found for role in column_map.names if (found := column_map.found(role, names))}
    taken = {name for found in mapped.values() for name in found}
    ranked: dict[Role, dict[int, list[str]]] = {}
    for name in names:
        if name not in taken and (known := ROLE_AND_RANK.get(bare(name))):
            role, rank = known
            if bare(name) != normalised(name):  # In the API, max_completion_tokens overrules max_tokens.
                rank += _IN_BODY - (bare(name) == "maxcompletiontokens")
            ranked.setdefault(role, {}).setdefault(rank, []).append(name)
    best = {role: by_rank[min(by_rank)] for role, by_rank in ranked.items() if role not in column_map.names}
    return best | mapped


def find_kind(names: Sequence[str], column_map: ColumnMap, *, in_table: bool) -> Role | None:
    found = candidates(names, column_map)
    kinds: tuple[Role, ...] = _KINDS_IN_TABLE if in_table else _KINDS
    kinds = tuple(kind for kind in kinds if column_map.names.get(kind)) or kinds
    is_trace = Role.INPUT in found and Role.OUTPUT in found
    is_plain_trace = is_trace and all(_is_main_name(found[role][0]) or role in column_map.names for role in _LENGTHS)
    for kind in kinds:
        if kind not in found:
            continue
        if kind in column_map.names or kind == Role.INPUT or _is_main_name(found[kind][0]):
            return kind
        # Beside a trace's lengths, `turns` is a count, and a name such as `question` may well be a label.
        if not (is_plain_trace or (is_trace and kind == Role.TURNS)):
            return kind
    if any(column_map.names.get(kind) for kind in _KINDS) or Role.PROMPT in column_map.names:
        return None
    if _numbered(names):
        return Role.TURNS
    return Role.PROMPT if _vague_prompts(names) else None


def _is_main_name(name: str) -> bool:
    """Whether it is one of `columns.NAMES`, and outside any body."""
    _, rank = ROLE_AND_RANK.get(normalised(name), (None, None))
    return rank == 0


def find_layout(
    names: Sequence[str],
    column_map: ColumnMap,
    line: int,
    *,
    in_table: bool = False,
    in_aiperf: bool = False,
    empty: Sequence[str] = (),
) -> Layout:
    """`in_aiperf` says that what holds the record is known to be aiperf's. `empty` are its keys that hold nothing."""
    kind = find_kind(names, column_map, in_table=in_table)
    if kind is None:
        return Layout(None, {})
    found = candidates(names, column_map)
    numbered = () if kind in found else _numbered(names)
    is_vague = kind == Role.PROMPT and kind not in found
    if is_vague:
        if Role.PROMPT in candidates(empty, column_map):  # A missing question is not made up for by its context.
            return Layout(None, {})
        found[kind] = _vague_prompts(names)
    joined: list[str] = []
    if kind == Role.PROMPT and kind in column_map.names:
        found[kind], joined = found[kind][:1], found[kind][1:]
    elif kind == Role.PROMPT and normalised(found[kind][0]) == "text" and _is_alpaca((*names, *empty)):
        # The `text` of tatsu-lab/alpaca is a whole training example, with the answer.
        found[kind] = _named(names, "instruction") or found[kind]
    columns = _single_names(found, (kind, *_ALWAYS_USED, *_USED_BESIDE[kind]), line)
    if Role.SYSTEM not in column_map.names and _is_system_a_label(kind, columns):
        del columns[Role.SYSTEM]

    leading: list[str] = []
    free = [name for name in names if name not in columns.values() and kind not in column_map.names]
    if is_named(columns, Role.PROMPT, "instruction"):  # Alpaca, or Dolly
        joined += _named(free, "input", "context")
        replies = _named(free, "output", "response")
        if replies and Role.REPLY not in column_map.names:
            columns[Role.REPLY] = replies[0]
    elif is_named(columns, Role.PROMPT, "question"):  # SQuAD, or BoolQ
        leading = _named(free, "context", "passage")

    is_aiperf = in_aiperf or _is_aiperf(kind, columns, found, in_table=in_table)
    # Whether a chat or a list of turns continues a session shows only in its values, or in a later record.
    may_be_aiperf = is_aiperf or (kind in (Role.MESSAGES, Role.TURNS) and not in_table)
    if may_be_aiperf or column_map.names.get(Role.SESSION):
        columns |= _single_names(found, _OF_SESSIONS, line)
    if in_table and Role.TIME in columns and Role.DELAY not in columns and Role.SESSION not in column_map.names:
        columns.pop(Role.SESSION, None)  # Every row is sent at its own time.
    not_fields = {*columns.values(), *joined}
    if in_table and kind == Role.INPUT:
        not_fields.update(_named(names, *_ALSO_OF_A_TRACE))
    return Layout(
        kind,
        columns,
        leading=tuple(leading),
        joined=tuple(joined),
        numbered=numbered,
        fields=_fields([name for name in names if name not in not_fields]),
        is_vague=is_vague,
        is_aiperf=is_aiperf,
    )


def _single_names(found: dict[Role, list[str]], roles: Sequence[Role], line: int) -> Columns:
    for role in roles:
        if len(found.get(role, ())) > 1:
            tied = " and ".join(found[role])
            raise FileError(f"{tied} could both give the {role}. Keep one, or name it in workload.columns.", line)
    return {role: found[role][0] for role in roles if role in found}


def _named(names: Sequence[str], *wanted: str) -> list[str]:
    return [name for name in names if normalised(name) in wanted]


def _is_alpaca(names: Sequence[str]) -> bool:
    return {"instruction", "input", "output"} <= set(map(normalised, names))


def _is_system_a_label(kind: Role, columns: Columns) -> bool:
    """Beside a finished prompt, `system` or `prefix` as often says which engine or which group a row belongs to."""
    if is_named(columns, Role.OUTPUT, "output_tokens_count"):  # guidellm's, whose `prefix` is a system prompt
        return False
    if kind in (Role.MESSAGES, Role.CONVERSATION):
        return is_named(columns, Role.SYSTEM, "prefix")
    return is_named(columns, Role.SYSTEM, "system", "prefix") and is_named(columns, Role.PROMPT, "prompt", "text")


def has_aiperf_prompt(columns: Columns) -> bool:
    """Whether the request is under a name that only aiperf uses."""
    in_payload = any(name.lower().startswith("payload.") for name in columns.values())
    return in_payload or Role.PAYLOADS in columns or is_named(columns, Role.PROMPT, "text_input", "texts")


def _is_aiperf(kind: Role, columns: Columns, found: dict[Role, list[str]], *, in_table: bool) -> bool:
    if has_aiperf_prompt(columns):
        return True
    for role, name in ((Role.TIME, "timestamp"), (Role.OUTPUT, "output_length")):
        if role in columns and not is_named(columns, role, name):
            return False
    if in_table and (Role.DELAY not in found or Role.TIME in columns):  # aiperf itself writes no tables.
        return False
    if kind == Role.INPUT:
        return is_named(columns, kind, "input_length") and Role.SESSION in found
    if kind == Role.MESSAGES:
        return Role.SESSION in found and (Role.DELAY in found or Role.OUTPUT in columns)
    return is_named(columns, Role.PROMPT, "text") and Role.SESSION in found


def _vague_prompts(names: Sequence[str]) -> list[str]:
    if "role" in map(normalised, names):  # It is one message of a chat, and no request.
        return []
    return [name for name in names if normalised(name) in VAGUE_PROMPT_NAMES]


def _numbered(names: Sequence[str]) -> tuple[tuple[str, str | None], ...]:
    texts: dict[int, str] = {}
    lengths: dict[int, str] = {}
    for name in names:
        if match := _NUMBERED.fullmatch(normalised(name)):
            (lengths if match[1] == "outputtokenscount" else texts)[int(match[2])] = name
    if 0 not in texts:  # prompt_1 and prompt_2 are as often two versions of one prompt.
        return ()
    return tuple((texts[number], lengths.get(number)) for number in sorted(texts))


def _fields(names: Sequence[str]) -> tuple[tuple[str, str], ...]:
    fields = []
    for name in names:
        holder, dot, inner = name.partition(".")
        own_name = inner if dot and holder.lower() in (*BODY_KEYS, *EXTRA_KEYS) else name
        if field := _FIELD_OF_NAME.get(normalised(own_name)):
            fields.append((field, name))
    return tuple(fields)
