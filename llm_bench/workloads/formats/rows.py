"""The rows of a workload file, held by column so that a million of them stay small."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llm_bench.records import Message

UNKNOWN = -1  # a length that the file does not give
MOONCAKE_BLOCK_SIZE = 512
# A message with images has its texts and images in order under this key. Its `content` is only the text.
PARTS = "parts"

Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class ReadOptions:
    """What the workload's other keys mean for its rows."""

    embeds: bool = False
    params: Mapping[str, Any] = field(default_factory=dict)  # for the rows that lack them
    left_out: frozenset[str] = frozenset()  # fields that are not to be read
    folder: Path = Path()  # where the paths of images start
    most_rows: int | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    """One request of a row. Its prompt is given by `messages`, by `ids`, or only by `input_len`."""

    messages: list[Message]
    reference: str | None = None  # the reply that the file has for it
    raw: bool = False  # the messages are a plain prompt, which takes no chat template
    ids: array[int] | None = None
    input_len: int | None = None
    blocks: array[int] | None = None
    output_len: int | None = None
    is_limit: bool = False  # `output_len` is only the most that the reply may have
    is_whole: bool = False  # it holds its own history, instead of adding to the turns and replies before it
    delay_s: float | None = None  # from the reply before it
    gap_s: float | None = None  # from when the turn before it was sent
    params: Mapping[str, Any] | None = None  # more fields of the request's body

    @property
    def wait_s(self) -> float | None:
        return self.gap_s if self.delay_s is None else self.delay_s

    @property
    def has_images(self) -> bool:
        return any(PARTS in message for message in self.messages)


# A prompt's text, a trace's block ids, None for a trace that has only lengths, or turns for anything else.
Content: TypeAlias = "str | list[Turn] | array[int] | None"


@dataclass(eq=False, repr=False)
class Rows:
    """Each column has one entry per row, in time order."""

    format: str
    notes: list[str]  # on how the file was read
    skipped: list[str]  # a note for each reason that rows were left out
    line: NDArray[np.int64]
    start_s: NDArray[np.float64] | None  # counted from the first row; None if the file has no times
    input_len: NDArray[np.int64]
    output_len: NDArray[np.int64]
    is_limit: NDArray[np.bool_]
    content: list[Content]
    block_size: int = MOONCAKE_BLOCK_SIZE
    has_blocks: bool = False
    doubts: list[str] = field(default_factory=list)  # warnings that the requests may not be what the file means
    fields: dict[str, int] = field(default_factory=dict)  # the further fields of its requests, with their first lines

    def __len__(self) -> int:
        return len(self.line)

    def sort_by_time(self) -> None:
        if self.start_s is None or not (np.diff(self.start_s) < 0).any():
            return
        order = np.argsort(self.start_s, kind="stable")
        self.line = self.line[order]
        self.start_s = self.start_s[order]
        self.input_len = self.input_len[order]
        self.output_len = self.output_len[order]
        self.is_limit = self.is_limit[order]
        self.content = [self.content[index] for index in order.tolist()]
        self.notes.append("the rows were not in time order, and have been sorted")
