"""The rows of a workload file, held by column so that a million of them stay small."""

from __future__ import annotations

import functools
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from llm_bench.records import Message
from llm_bench.workloads.formats import values
from llm_bench.workloads.formats.text import FileError

TimeUnit = Literal["s", "ms"]
UNKNOWN = -1
NAMES = {
    "time": ("start_s", "start_ms", "timestamp", "timestamp_s", "timestamp_ms", "arrival_s", "time_s", "time"),
    "input": ("input_len", "input_length", "input_tokens", "prompt_len", "prompt_tokens", "ContextTokens",
              "Request tokens"),
    "output": ("output_len", "output_length", "output_tokens", "max_tokens", "max_completion_tokens",
               "completion_tokens", "GeneratedTokens", "Response tokens"),
    "prompt": ("prompt", "text"),
    "messages": ("messages",),
    "conversation": ("conversations", "conversation"),
    "blocks": ("hash_ids",),
}  # fmt: skip
ACCEPTED = (
    "Accepted: start_s, input_len, output_len; Azure's TIMESTAMP, ContextTokens, GeneratedTokens; BurstGPT's "
    "Timestamp, Request tokens, Response tokens; Mooncake's timestamp, input_length, output_length, hash_ids; "
    "or prompt, messages or conversations."
)


def plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_ROLES = {plain(name): role for role, names in NAMES.items() for name in names}


@functools.lru_cache(maxsize=256)
def roles(names: tuple[str, ...]) -> dict[str, list[str]]:
    """The given column names that have each role."""
    found: dict[str, list[str]] = {}
    for name in names:
        if role := _ROLES.get(plain(name)):
            found.setdefault(role, []).append(name)
    return found


def single_roles(names: Iterable[str], line: int) -> dict[str, str]:
    found = roles(tuple(names))
    for role, same in found.items():
        if len(same) > 1:
            raise FileError(f"{' and '.join(same)} could both give the {role}. Keep one.", line)
    return {role: same[0] for role, same in found.items()}


@dataclass(frozen=True, slots=True)
class Turn:
    """The messages that a request adds to its conversation, and the reply that the file has for them."""

    messages: list[Message]
    reference: str | None


class Rows:
    """After `finished`, the columns are arrays in time order. `content` is a text, turns or block ids."""

    def __init__(self) -> None:
        self.format = ""
        self.notes: list[str] = []
        self.line: Any = array("q")
        self.input_len: Any = array("q")
        self.output_len: Any = array("q")
        self.start_s: Any = None
        self.content: list[Any] = []
        self.columns: dict[str, str] = {}
        self.comma_is_decimal = False
        self._times: list[Any] = []
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.line)

    def skip(self, line: int, why: str) -> None:
        self._skipped[why] += 1
        self._first_skipped.setdefault(why, line)

    def add(
        self, line: int, time: Any = None, input_len: int = UNKNOWN, output_len: int = UNKNOWN, content: Any = None
    ) -> None:
        if not (input_len and output_len):
            return self.skip(line, "no response, as for a failed request" if input_len else "an empty prompt")
        self.line.append(line)
        self.input_len.append(input_len)
        self.output_len.append(output_len)
        self._times.append(time)
        self.content.append(content)

    def finished(self, unit: TimeUnit | None) -> Rows:
        for why, count in self._skipped.items():
            self.notes.append(f"skipped {count} row(s) with {why} (the first on line {self._first_skipped[why]})")
        if not len(self):
            raise FileError("; ".join(["holds no requests", *self.notes]))
        self.start_s = self._seconds(unit)
        self.line, self.input_len, self.output_len = map(np.asarray, (self.line, self.input_len, self.output_len))
        if self.start_s is not None and (np.diff(self.start_s) < 0).any():
            order = np.argsort(self.start_s, kind="stable")
            for name in ("start_s", "line", "input_len", "output_len"):
                setattr(self, name, getattr(self, name)[order])
            self.content = [self.content[index] for index in order.tolist()]
            self.notes.append("the rows were not in time order, and have been sorted")
        return self

    def _seconds(self, unit: TimeUnit | None) -> Any:
        times, self._times = self._times, []
        missing = [index for index, time in enumerate(times) if time is None or time == ""]
        if len(missing) == len(times):
            return None
        column = self.columns["time"]
        if missing:
            raise FileError(f"{column} is missing here, but other rows have it", self.line[missing[0]])
        if 2 * sum(map(values.is_number, times[:9])) < len(times[:9]):
            seconds = values.dates(times, self.line, column)
        else:
            seconds = values.numbers(times, self.line, column, self.comma_is_decimal)
            seconds = seconds / (1000 if (unit or self._unit(column)) == "ms" else 1)
        return np.round(seconds - seconds.min(), 6)

    def _unit(self, column: str) -> TimeUnit:
        name, lengths = plain(column), plain(self.columns.get("input", ""))
        if name.endswith("s"):
            return "ms" if name.endswith("ms") else "s"
        if "blocks" in self.columns:  # Mooncake
            return "ms"
        if lengths == "requesttokens":  # BurstGPT
            return "s"
        raise FileError(
            f"{column} could be in seconds or milliseconds. Name the column start_s or start_ms, "
            "or set workload.time_unit (--time-unit).",
            self.line[0],
        )
