"""Prints docs/formats.md, from the table of formats. `make docs` runs it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from llm_bench.workloads.formats.catalog import FORMATS, MAIN_NAMES, OTHER_NAMES, Format, Role

_INTRODUCTION = """\
# File formats

<!-- `make docs` writes this page from llm_bench/workloads/formats/catalog.py. Make changes there. -->

Names match in any letter case. [Workloads](workloads.md#files) says how a file is sent, and how to map other names.
A file with no header is plain text, with a prompt on each line.

| Format | Its names | Notes |
|---|---|---|"""
_MOST_SHOWN = 6


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _notes(format: Format) -> Iterator[str]:
    if format.time_unit:
        yield f"Times are in {format.time_unit}{'' if format.is_unit_sure else ' if all are whole'}."
    if format.block_size:
        yield f"Blocks have {format.block_size} tokens."
    if format.has_sessions:
        yield "It has [sessions](workloads.md#sessions)."
    for names, what in (format.before, "comes first"), (format.after, "follows"), (format.reply, "is the reply"):
        if names:
            yield f"{' or '.join(f'`{name}`' for name in names)} {what}."
    if format.about:
        yield format.about


def _lines() -> Iterator[str]:
    yield _INTRODUCTION
    for format in FORMATS:
        own = [name for names in (*format.names.values(), *map(str.split, format.marks)) for name in names]
        yield f"| {format.name} | {_names(own) or 'Those below'} | {' '.join(_notes(format))} |"
    yield "\nAny file may use these names, and `start`, `timestamp`, `arrival` or `arrival_time` with a unit:\n"
    yield "| For the | Names |\n|---|---|"
    for role in Role:
        if names := (*MAIN_NAMES.get(role, ()), *OTHER_NAMES.get(role, ())):
            yield f"| {role} | {_names(names[:_MOST_SHOWN] if role == Role.TIME else names)} |"


def page() -> str:
    return "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    print(page(), end="")
