"""Decides from a header's or a record's names what kind of request it holds, and which name gives what."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llm_bench.workloads.formats.catalog import (
    BODY_KEYS,
    EXTRA_KEYS,
    FORMATS,
    MESSAGE_NAMES,
    ROLE_AND_RANK,
    VAGUE_PROMPT_NAMES,
    Columns,
    Format,
    Role,
    bare,
    formats_of,
    is_among,
    is_named,
    normalised,
)
from llm_bench.workloads.formats.column_map import ColumnMap
from llm_bench.workloads.formats.rows import FileError
from llm_bench.workloads.params import FIELDS

# Each of these gives a request by itself. In a record that has several, the first counts.
_KINDS = (Role.CONVERSATION, Role.MESSAGES, Role.PROMPT, Role.IDS, Role.TURNS, Role.PAYLOADS, Role.INPUT)
# In a table, `conversation` or `messages` beside a prompt or lengths is an id or a count.
_KINDS_IN_TABLE = (Role.PROMPT, Role.IDS, Role.INPUT, Role.CONVERSATION, Role.MESSAGES, Role.TURNS)
_ALWAYS_USED = (Role.TIME, Role.OUTPUT, Role.CUSTOM_ID)
_OF_A_MESSAGE = ("tool_calls", "tool_call_id")
_OF_SESSIONS = (Role.SESSION, Role.DELAY)
_USED_BESIDE = {
    Role.CONVERSATION: (Role.SYSTEM, Role.TOOLS, Role.IMAGES),
    Role.MESSAGES: (Role.SYSTEM, Role.TOOLS, Role.IMAGES, Role.REPLY),
    Role.PROMPT: (Role.SYSTEM, Role.TOOLS, Role.IMAGES, Role.REPLY),
    Role.IDS: (Role.REPLY, Role.MASK),
    Role.TURNS: (Role.SYSTEM, Role.TOOLS, Role.IMAGES),
    Role.PAYLOADS: (),
    Role.INPUT: (Role.BLOCKS, Role.IMAGE_COUNT),
}
_LENGTHS = (Role.INPUT, Role.OUTPUT)
_FIELD_OF_NAME = {normalised(name): name for name in FIELDS if name != "tools"}  # tools have a role
_ALSO_OF_A_TRACE = ("stop", "seed")  # beside lengths in a table, these are a time and a label
_NUMBERED = re.compile(r"(prompt|turn|outputtokenscount)(\d{1,4})")  # guidellm's columns for a conversation


@dataclass(frozen=True)
class Layout:
    kind: Role | None  # the role that gives the request; None if the names give none
    columns: Columns  # only the roles that are used
    leading: tuple[str, ...] = ()  # texts that precede the prompt, such as SQuAD's context
    joined: tuple[str, ...] = ()  # texts that follow the prompt, such as Alpaca's input
    numbered: tuple[tuple[str, str | None], ...] = ()  # for each turn, the names of its text and its output length
    fields: tuple[tuple[str, str], ...] = ()  # for each field of the body, its name in the API and in the file
    is_vague: bool = False  # the prompt's name could as well be that of a length
    formats: tuple[Format, ...] = ()  # those that it fits
    sessions: Format | None = None  # one of them by which a session is a conversation

    @cached_property
    def used(self) -> set[str]:
        numbered = [name for pair in self.numbered for name in pair if name]
        return {*self.columns.values(), *self.leading, *self.joined, *numbered, *(name for _, name in self.fields)}

    @cached_property
    def is_only_lengths(self) -> bool:
        """Such rows take the fast path. One with its own time and no delay joins no conversation."""
        simple = {*_LENGTHS, Role.TIME, Role.BLOCKS, Role.IMAGE_COUNT}
        simple |= {Role.SESSION} if Role.TIME in self.columns else set()
        return set(_LENGTHS) <= self.columns.keys() <= simple and not self.fields

    @cached_property
    def is_only_text(self) -> bool:
        has_more = bool(self.leading or self.joined or self.fields or self.is_vague)
        return not has_more and self.columns.keys() - {Role.OUTPUT, Role.TIME} == {Role.PROMPT}


def candidates(names: Sequence[str], column_map: ColumnMap) -> dict[Role, list[str]]:
    """For each role, the best of the names that could give it. Several are a tie, unless the user has named them."""
    mapped = {role: found for role in column_map.names if (found := column_map.found(role, names))}
    taken = {name for found in mapped.values() for name in found}
    ranked: dict[Role, dict[tuple[bool, int, bool], list[str]]] = {}
    for name in names:
        if name not in taken and (known := ROLE_AND_RANK.get(bare(name))):
            role, rank = known
            # A record's own name counts first. In a body, max_completion_tokens overrules max_tokens.
            in_body = bare(name) != normalised(name)
            order = in_body, rank, in_body and not is_among(name, ["max_completion_tokens"])
            ranked.setdefault(role, {}).setdefault(order, []).append(name)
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
    """Whether it is a main name of the catalog, and outside any body."""
    _, rank = ROLE_AND_RANK.get(normalised(name), (None, None))
    return rank == 0


def message_layout(names: Sequence[str], column_map: ColumnMap) -> Layout | None:
    """None unless the names could be those of one message of a chat."""
    found = candidates(names, column_map)
    if Role.SPEAKER not in column_map.names and any(is_among(name, MESSAGE_NAMES[Role.SESSION]) for name in names):
        found[Role.SPEAKER] = found.get(Role.SPEAKER) or _named(names, "type")  # as LangChain stores it
    if not found.get(Role.SPEAKER) or {Role.CONVERSATION, Role.MESSAGES, Role.TURNS} & column_map.names.keys():
        return None
    for role, wanted in MESSAGE_NAMES.items():
        if role not in column_map.names:
            found[role] = [name for each in wanted for name in names if is_among(name, [each])]
    roles = (Role.SPEAKER, *MESSAGE_NAMES, Role.OUTPUT)
    columns = {role: found[role][0] for role in roles if found.get(role)}
    fields = tuple((field, name) for field in _OF_A_MESSAGE for name in names if is_among(name, [field]))
    if Role.PROMPT not in columns and not fields:
        return None
    return Layout(Role.SPEAKER, columns, fields=fields, formats=_formats_of_kind(Role.SPEAKER))


def task_layout(name: str) -> Layout:
    return Layout(Role.AGENT, {Role.AGENT: name}, formats=_formats_of_kind(Role.AGENT))


def _formats_of_kind(kind: Role) -> tuple[Format, ...]:
    return tuple(each for each in FORMATS if kind in each.kinds)


def find_layout(
    names: Sequence[str],
    column_map: ColumnMap,
    line: int,
    *,
    in_table: bool = False,
    sessions: Format | None = None,
    empty: Sequence[str] = (),
) -> Layout:
    """`sessions` is the format of what holds the record, if it has them. `empty` are its keys that hold nothing."""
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

    formats = formats_of(kind, columns, [*names, *(["delay"] if Role.DELAY in found else [])])
    leading: list[str] = []
    free = [name for name in names if name not in columns.values() and kind not in column_map.names]
    for each in formats:
        leading += _named(free, *each.before)
        joined += _named(free, *each.after)
        if (replies := _named(free, *each.reply)) and Role.REPLY not in column_map.names:
            columns[Role.REPLY] = replies[0]

    # A table's session_id is as often a user's, unless a delay shows that its rows follow one another.
    may_be_json = not in_table or (Role.DELAY in found and Role.TIME not in columns)
    joining = (each for each in formats if each.has_sessions and (may_be_json or not each.is_json))
    sessions = sessions or next(joining, None)
    # Whether a chat or a list of turns continues a session shows only in its values, or in a later record.
    if sessions or (kind in (Role.MESSAGES, Role.TURNS) and not in_table) or column_map.names.get(Role.SESSION):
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
        formats=tuple(formats),
        sessions=sessions,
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


def _vague_prompts(names: Sequence[str]) -> list[str]:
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
