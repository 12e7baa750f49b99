"""Makes rows of records, which are JSON objects, or the rows of a Parquet file or of a table."""

from __future__ import annotations

from typing import Any

from llm_bench.workloads.formats.builder import NO_PROMPT, NO_RESPONSE, Lengths, RowsBuilder
from llm_bench.workloads.formats.catalog import (
    ACCEPTED,
    AIPERF,
    BODY_KEYS,
    EXTRA_KEYS,
    ROLE_AND_RANK,
    Columns,
    Role,
    bare,
    is_named,
    names_a_limit,
    normalised,
)
from llm_bench.workloads.formats.cells import (
    is_absent,
    is_list_of,
    looks_like_list,
    parse_length,
    structured,
)
from llm_bench.workloads.formats.chats import is_message, without_lone_surrogates
from llm_bench.workloads.formats.fields import FieldReader, for_its_route
from llm_bench.workloads.formats.layout import Layout, find_kind, find_layout, message_layout, task_layout
from llm_bench.workloads.formats.message_rows import MessageRow, add_conversations, are_messages
from llm_bench.workloads.formats.rows import FileError, Record, SkippedRow, Turn, listed
from llm_bench.workloads.formats.sessions import SessionLink, Sessions, inner_turns
from llm_bench.workloads.formats.turns import turns_of, with_context
from llm_bench.workloads.formats.weka import is_task, task_turns

_CHATS = ("conversation", "conversations", "messages")


class RecordReader:
    def __init__(self, rows: RowsBuilder, *, table: Layout | None = None) -> None:
        """`table` is what a table's header gives."""
        self._rows = rows
        self._map = rows.column_map
        self._in_table = table is not None
        self._sessions_format = table.sessions if table else None
        self._sessions = Sessions(rows)
        self._fields = FieldReader(rows, in_table=self._in_table)
        # Nearly all records of a file have the same names, so each set of names is looked up once.
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._layouts_of_turns: dict[tuple[str, ...], Layout] = {}
        self._lengths: dict[tuple[str, ...], tuple[Lengths, str | None]] = {}  # with the key of the session
        self._texts: dict[tuple[str, ...], Columns] = {}  # of the records that are only a prompt
        self._message_layouts: dict[tuple[str, ...], Layout | None] = {}
        self._messages: list[MessageRow] = []  # only all of them together show whether they are messages
        paths = [name.lower().split(".") for names in self._map.names.values() for name in names]
        mapped_holders = {".".join(path[:end]) for path in paths for end in range(1, len(path))}
        self._holders = {*BODY_KEYS, *EXTRA_KEYS, *mapped_holders}

    def is_request(self, record: Record) -> bool:
        if tuple(record) in self._layouts or self._task_key(record):
            return True
        names = tuple(self._flattened(record))
        return names in self._layouts or find_kind(names, self._map, in_table=self._in_table) is not None

    def add(self, line: int, record: Record) -> None:
        names = tuple(record)
        if (known := self._lengths.get(names)) and self._add_lengths(line, record, *known):
            return
        if (columns := self._texts.get(names)) and self._add_text(line, record, columns):
            return
        if names not in self._message_layouts:
            self._message_layouts[names] = message_layout(names, self._map)
        if layout := self._message_layouts[names]:
            self._rows.names |= dict.fromkeys(names)
            self._messages.append(MessageRow(line, record, layout))
        else:
            self._add_request(line, record)

    def finish(self) -> None:
        if self._messages and (self._map.names.get(Role.SPEAKER) or are_messages(self._messages)):
            add_conversations(self._messages, self._rows)
        else:
            for line, record, *_ in self._messages:
                self._add_request(line, record)

    def _add_lengths(self, line: int, record: Record, keys: Lengths, session: str | None) -> bool:
        """For a record like an earlier one. False if a value is absent, which only the general path can judge."""
        for key in keys.input, keys.output, keys.blocks, keys.images, keys.time if session else None:
            if key is not None and ((value := record[key]) is None or value != value):
                return False
        count = len(self._rows) if session else 0
        self._rows.add_lengths(line, record, keys)
        if session and len(self._rows) > count:
            self._sessions.begin(record[session], is_timed=True)
        return True

    def _add_text(self, line: int, record: Record, columns: Columns) -> bool:
        """A shortcut to the turn that the general path would make."""
        text, name = record[columns[Role.PROMPT]], columns.get(Role.OUTPUT, "")
        if type(text) is not str or not text.strip() or looks_like_list(text) or any(map(is_absent, record.values())):
            return False
        if name and not str(record[name]).isdecimal():
            return False
        output_len = parse_length(record[name], name, line) if name else None
        if output_len == 0:
            return False
        messages = [{"role": "user", "content": without_lone_surrogates(text)}]
        turn = Turn(messages, raw=True, output_len=output_len, is_limit=names_a_limit(name))
        self._rows.add(line, [turn], record[columns[Role.TIME]] if Role.TIME in columns else None)
        return True

    def _task_key(self, record: Record) -> str | None:
        names = (name for name in record if ROLE_AND_RANK.get(normalised(name), ("",))[0] == Role.AGENT)
        return next((name for name in names if is_task(record, structured(record[name]))), None)

    def _add_request(self, line: int, record: Record) -> None:
        try:
            if name := self._task_key(record):
                self._rows.names |= dict.fromkeys(record)
                self._rows.note_layout(record, task_layout(name), line)
                self._rows.add(line, task_turns(record, structured(record[name]), line, self._rows))
                return
            flat, layout = self._read_names(record, line)
            if layout.is_only_lengths and flat.keys() == record.keys() and not self._in_table:
                self._lengths[tuple(record)] = Lengths.of(layout.columns), layout.columns.get(Role.SESSION)
            if layout.is_only_text and flat.keys() == record.keys():
                self._texts[tuple(record)] = layout.columns
            if self._in_table and layout.kind == Role.PROMPT:
                name = layout.columns[Role.PROMPT]
                flat[name] = self._prompt_in_cell(flat[name], name)
            delay = layout.columns.get(Role.DELAY)
            link = SessionLink(
                session=flat.get(layout.columns.get(Role.SESSION, "")),
                delay=(delay, flat[delay]) if delay else None,
                format=AIPERF if _listed_records(flat, layout) else layout.sessions,
                is_whole=_is_whole(layout),
            )
            requests = _one_for_each_prompt(flat, layout)
            if len(requests) > 1:
                self._rows.note("where a body lists several prompts, each is sent as a request of its own")
            for request in requests:
                turns, time = self._turns_and_time(request, layout, line)
                self._sessions.add(line, turns, time, link)
        except SkippedRow as skipped:
            self._rows.skip(line, str(skipped))

    def _prompt_in_cell(self, cell: str, name: str) -> Any:
        """pandas writes a list as Python prints it. A list of messages is plainly one, but [1, 2] could be a text."""
        if not looks_like_list(cell):
            return cell
        value = structured(cell)
        if is_list_of(value, dict) and all(map(is_message, value)):
            self._rows.note(f"where {name} spells a list of messages, it is read as a chat")
            return value
        self._rows.doubt(
            f"some cells of {name} look like lists, and are sent as text. If they are token ids or the turns of a "
            f"conversation, set workload.columns.input_ids={name} or workload.columns.turns={name}."
        )
        return cell

    def _flattened(self, record: Record, prefix: str = "") -> Record:
        """The keys of a request's body, and of any object that `workload.columns` points into, become dotted keys."""
        flat: Record = {}
        for key, value in record.items():
            name = prefix + key
            if name.lower() in self._holders and isinstance(inner := structured(value), dict):
                flat |= self._flattened(inner, f"{name}.")
            else:
                flat[name] = value
        return flat

    def _read_names(self, record: Record, line: int, *, is_turn: bool = False) -> tuple[Record, Layout]:
        """The record's keys that hold something, and what they give."""
        whole = for_its_route(self._flattened(record), embeds=self._rows.options.embeds)
        flat = self._without_false_leads(
            {name: value for name, value in whole.items() if not self._is_empty(name, value)}
        )
        names = tuple(flat)
        layouts = self._layouts_of_turns if is_turn else self._layouts
        if names not in layouts:
            empty = [name for name in whole if name not in flat]
            sessions = AIPERF if is_turn else self._sessions_format
            layout = find_layout(names, self._map, line, in_table=self._in_table, sessions=sessions, empty=empty)
            lacks_lengths = layout.kind == Role.INPUT and not self._has_lengths(names, layout)
            self._rows.names |= dict.fromkeys(whole)
            if layout.kind is None or lacks_lengths:
                self._refuse(whole, line)
            self._fields.check_names(names, layout, line)
            self._rows.note_layout(
                names, layout, line, empty=[name for name in empty if bare(name) not in ROLE_AND_RANK]
            )
            layouts[names] = layout
        return flat, layouts[names]

    def _without_false_leads(self, record: Record) -> Record:
        """Leaves out a chat's id or a blank prompt, where it would hide the request that the other keys give."""
        for name, value in record.items():
            if isinstance(value, list):
                continue
            is_id = bare(name) in _CHATS and not isinstance(structured(value), list | dict)
            is_blank = isinstance(value, str) and not value.strip() and bare(name) in ("prompt", "text")
            if not (is_id or is_blank):
                continue
            rest = {other: record[other] for other in record if other != name}
            kind = find_kind(tuple(rest), self._map, in_table=self._in_table)
            if is_id and kind in (Role.PROMPT, Role.IDS, Role.INPUT):
                self._rows.unused[name] = None
                return self._without_false_leads(rest)
            if is_blank and kind == Role.IDS:
                return self._without_false_leads(rest)
        return record

    def _is_empty(self, name: str, value: Any) -> bool:
        if isinstance(value, list):
            return not value and bare(name) != "hashids"
        if self._in_table and isinstance(value, str):
            return not (value.strip(" ") if bare(name) == "stop" else value.strip())  # a line break is a usual stop
        return is_absent(value)

    def _has_lengths(self, names: tuple[str, ...], layout: Layout) -> bool:
        """aiperf's traces may leave the output length out. Beside an unknown key, it more likely has another name."""
        if Role.OUTPUT in layout.columns or Role.INPUT in self._map.names:
            return True
        is_aiperf = is_named(layout.columns, Role.INPUT, "input_length") and not self._in_table
        return is_aiperf and layout.used == set(names)

    def _refuse(self, record: Record, line: int) -> None:
        names = tuple(record)
        kind = find_kind(names, self._map, in_table=self._in_table)
        if kind in (Role.MESSAGES, Role.CONVERSATION, Role.TURNS, Role.PAYLOADS):
            raise SkippedRow("no user turn")
        if kind in (Role.PROMPT, Role.IDS):
            raise SkippedRow(NO_PROMPT)
        self._map.refuse_missing(names, line)
        if kind == Role.INPUT:
            for name in names:
                role, _ = ROLE_AND_RANK.get(bare(name), (None, 0))
                is_length = role in (Role.INPUT, Role.OUTPUT) or name in self._map.found(Role.INPUT, names)
                if is_length and self._is_empty(name, record[name]):
                    raise FileError(f"{name} is empty, but must be a whole number of tokens", line)
        cause = f"unknown or missing keys. Found: {listed(names)}. {ACCEPTED}"
        if lists := [name for name in names if is_list_of(record[name], (str, dict))]:
            key = listed(lists[:1])
            cause += (
                f" If each item of {key} is a request by itself, set workload.columns.records={key}."
                f" If they are the user's side of a conversation, set workload.columns.turns={key}."
            )
        raise FileError(cause, line)

    def _turns_and_time(self, record: Record, layout: Layout, line: int) -> tuple[list[Turn], Any]:
        columns = layout.columns
        time = record[columns[Role.TIME]] if Role.TIME in columns else None
        if inner := _listed_records(record, layout):
            self._rows.formats = {AIPERF: None} | self._rows.formats
            turns, first_time = inner_turns(
                inner, self._read_turn, line, self._rows, are_bodies=layout.kind == Role.PAYLOADS
            )
            time = first_time if time is None else time
        else:
            turns = turns_of(record, layout, line, self._rows)
        turns = with_context(turns, record, layout, self._fields.read(record, layout, line), line, self._rows)
        if Role.OUTPUT in columns:
            name = columns[Role.OUTPUT]
            output_len = parse_length(record[name], name, line, self._rows.grouping_marks)
            turns = [
                turn._replace(output_len=output_len, is_limit=names_a_limit(name)) if turn.output_len is None else turn
                for turn in turns
            ]
        if any(turn.output_len == 0 for turn in turns):
            raise SkippedRow(NO_RESPONSE)
        return turns, time

    def _read_turn(self, record: Record, line: int) -> tuple[Record, Layout, list[Turn], Any]:
        flat, layout = self._read_names(record, line, is_turn=True)
        return flat, layout, *self._turns_and_time(flat, layout, line)


def _listed_records(record: Record, layout: Layout) -> list[Record]:
    """The turns of a conversation, if each is a record of its own."""
    if layout.kind not in (Role.TURNS, Role.PAYLOADS) or layout.numbered:
        return []
    inner = structured(record[layout.columns[layout.kind]])
    return inner if is_list_of(inner, dict) and not is_message(inner[0]) else []


def _is_whole(layout: Layout) -> bool:
    """Whether a record that continues a session holds its whole prompt. Otherwise it adds to the history."""
    adds = layout.kind in (Role.INPUT, Role.TURNS) or is_named(layout.columns, Role.PROMPT, "text_input")
    return not adds


def _one_for_each_prompt(record: Record, layout: Layout) -> list[Record]:
    """The body of a request may list several prompts."""
    name = layout.columns.get(Role.PROMPT, "")
    if bare(name) != normalised(name) and is_list_of(record[name], (str, list)):
        return [{**record, name: prompt} for prompt in record[name]]
    return [record]
