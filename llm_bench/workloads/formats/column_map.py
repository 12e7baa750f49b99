"""`workload.columns`: the user's word on which of a file's columns or keys mean what."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from llm_bench.errors import UsageError
from llm_bench.workloads.formats.catalog import ROLE_AND_RANK, Role, TimeUnit, bare, normalised
from llm_bench.workloads.formats.rows import FileError, listed
from llm_bench.workloads.formats.times import unit_in_name

ColumnsOption = dict[str, str | int | list[str] | None]

_RECORDS = "records"  # the one meaning that is no part of a record
_MEANINGS = {
    "prompt": Role.PROMPT,
    "system": Role.SYSTEM,
    "reply": Role.REPLY,
    "messages": Role.MESSAGES,
    "conversations": Role.CONVERSATION,
    "turns": Role.TURNS,
    "tools": Role.TOOLS,
    "images": Role.IMAGES,
    "input_ids": Role.IDS,
    "attention_mask": Role.MASK,
    "input_len": Role.INPUT,
    "output_len": Role.OUTPUT,
    "hash_ids": Role.BLOCKS,
    "start_s": Role.TIME,
    "start_ms": Role.TIME,
    "time": Role.TIME,
    "session_id": Role.SESSION,
    "delay_s": Role.DELAY,
    "delay_ms": Role.DELAY,
    "image_count": Role.IMAGE_COUNT,
    "role": Role.SPEAKER,
    "position": Role.POSITION,
    "custom_id": Role.CUSTOM_ID,
}
_OTHER_SPELLINGS = {
    Role.TIME: ("start", "start_us", "start_ns", "time_ms", "arrival", "arrival_ms", "arrival_time"),
    Role.INPUT: ("isl",),
    Role.OUTPUT: ("osl", "max_new_tokens"),
    Role.IDS: ("ids", "token_ids", "prompt_token_ids", "prompt_ids"),
    Role.BLOCKS: ("blocks", "block_ids"),
    Role.SYSTEM: ("system_prompt", "prefix"),
    Role.REPLY: ("response", "reference", "completion"),
    Role.SESSION: ("session", "conversation_id"),
    Role.DELAY: ("delay", "delay_us", "delay_ns"),
    Role.PROMPT: ("content",),
    Role.SPEAKER: ("speaker",),
    Role.IMAGE_COUNT: ("num_images",),
    Role.IMAGES: ("image",),
}
_ROLE_OF_MEANING = {
    **{name: role for name, (role, rank) in ROLE_AND_RANK.items() if rank == 0},
    **{normalised(name): role for role, names in _OTHER_SPELLINGS.items() for name in names},
    **{normalised(name): role for name, role in _MEANINGS.items()},
}


@dataclass(frozen=True)
class ColumnMap:
    names: dict[Role, tuple[str, ...]] = field(default_factory=dict)  # No name at all switches the role off.
    meanings: dict[Role, str] = field(default_factory=dict)  # as the user spelled them
    records: str | None = None  # the key of a JSON object that lists the records

    @classmethod
    def of(cls, option: Mapping[str, str | int | list[str] | None]) -> ColumnMap:
        records = option.get(_RECORDS)
        if isinstance(records, list):
            raise UsageError(f"workload.columns.{_RECORDS} takes one name")
        column_map = cls(records=str(records) if records else None)
        for meaning, value in option.items():
            if value is None or meaning == _RECORDS:
                continue
            role = _role_of(meaning, value)
            if role in column_map.names:
                other = column_map.meanings[role]
                raise UsageError(f"workload.columns.{other} and workload.columns.{meaning} mean the same. Keep one.")
            names = tuple(filter(None, value if isinstance(value, list) else [str(value)]))
            if len(names) > 1 and role != Role.PROMPT:
                raise UsageError(f"workload.columns.{meaning} takes one name. Only a prompt is joined from several.")
            if role == Role.DELAY and names and not (unit_in_name(meaning) or unit_in_name(names[0])):
                raise UsageError(
                    f"workload.columns.{meaning}={names[0]} could be in seconds or milliseconds. "
                    f"Set workload.columns.delay_s={names[0]} or workload.columns.delay_ms={names[0]}."
                )
            column_map.names[role] = names
            column_map.meanings[role] = meaning
        return column_map

    @property
    def names_any(self) -> bool:
        return any(self.names.values())

    def unit(self, role: Role) -> TimeUnit | None:
        """The unit that a meaning such as start_ms states."""
        return unit_in_name(self.meanings.get(role, ""))

    def refuse_other_unit(self, time_unit: TimeUnit | None) -> None:
        unit = self.unit(Role.TIME)
        if unit and time_unit and unit != time_unit and self.names[Role.TIME]:
            raise UsageError(
                f"workload.columns.{self.meanings[Role.TIME]} says that the times are in {unit}, "
                f"but workload.time_unit is {time_unit}. Leave workload.time_unit unset, or use start_{time_unit}."
            )

    def records_key(self, names: Iterable[str], line: int) -> str:
        names = list(names)
        key = _match(self.records or "", names)
        if key is None:
            cause = f"workload.columns.{_RECORDS} names {self.records!r}, which is not there. Found: {listed(names)}."
            raise FileError(cause, line)
        return key

    def found(self, role: Role, names: Iterable[str]) -> list[str]:
        """The file's spelling of each name that is mapped to the role, and that it has."""
        names = list(names)
        matches = [_match(wanted, names) for wanted in self.names.get(role, ())]
        return [name for name in matches if name is not None]

    def refuse_missing(self, names: Iterable[str], line: int | None = None) -> None:
        names = list(names)
        for role, wanted_names in self.names.items():
            for wanted in wanted_names:
                if _match(wanted, names) is None:
                    key = f"workload.columns.{self.meanings[role]}"
                    raise FileError(f"{key} names {wanted!r}, which is not there. Found: {listed(names)}.", line)


def _match(wanted: str, names: list[str]) -> str | None:
    if wanted in names:
        return wanted
    plain = normalised(wanted)
    return next((name for name in names if plain and plain in (normalised(name), bare(name))), None)


def _role_of(meaning: str, value: object) -> Role:
    if role := _ROLE_OF_MEANING.get(normalised(meaning)):
        return role
    meanings = [*_MEANINGS, _RECORDS]
    if close := difflib.get_close_matches(meaning, meanings, n=2):
        hint = f"Did you mean {' or '.join(close)}? "
    elif normalised(str(value)) in _ROLE_OF_MEANING:
        hint = f"The meaning comes first, as in workload.columns.{value}={meaning}. "
    else:
        hint = ""
    raise UsageError(f"unknown meaning workload.columns.{meaning}. {hint}The meanings are: {', '.join(meanings)}.")
