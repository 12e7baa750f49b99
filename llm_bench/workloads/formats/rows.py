"""The rows of a workload file, and what a reader raises for one that it refuses."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llm_bench.records import Message

UNKNOWN = -1  # a length that the file does not give
# A message with images has its texts and images in order under this key. Its `content` is only the text.
PARTS = "parts"
_EXCERPT_CHARS = 60
_NAME_CHARS_SHOWN = 40

Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class ReadOptions:
    """What the workload's other keys mean for its rows."""

    embeds: bool = False
    params: Mapping[str, Any] = field(default_factory=dict)  # for the rows that lack them
    left_out: frozenset[str] = frozenset()  # fields that are not to be read
    saves_outputs: bool = False
    encoding: str | None = None
    folder: Path = Path()  # where the paths of images start
    most_rows: int | None = None


class Turn(NamedTuple):
    """One request of a row. Its prompt is given by `messages`, by `ids`, or only by `input_len`."""

    messages: Sequence[Message] = ()
    reference: str | None = None  # the reply that the file has for it
    raw: bool = False  # the messages are a plain prompt, which takes no chat template
    ids: array[int] | None = None
    input_len: int | None = None
    blocks: array[int] | None = None
    image_count: int = 0  # to be made up
    output_len: int | None = None
    is_limit: bool = False  # `output_len` is only the most that the reply may have
    is_whole: bool = False  # it holds its own history, instead of adding to the turns and replies before it
    delay_s: float | None = None  # from the reply before it
    at_s: float | None = None  # when it was sent, on a clock that the row's turns share
    after: tuple[int, ...] | None = None  # the places of the turns whose replies it waits for, if not the one before
    timed_from: int | None = None  # if `after` is empty: the place of the turn from whose sending its wait counts
    params: Mapping[str, Any] | None = None  # more fields of the request's body
    custom_id: str | None = None

    @property
    def has_images(self) -> bool:
        return bool(self.image_count) or any(PARTS in message for message in self.messages)

    @property
    def is_chat(self) -> bool:
        return bool(self.messages) and not self.raw


def waits_s(turns: Sequence[Turn]) -> Iterator[float | None]:
    """For each later turn, the longest that it waits. None where the file does not say."""
    for earlier, turn in itertools.pairwise(turns):
        if turn.delay_s is None and turn.at_s is not None and earlier.at_s is not None:
            yield turn.at_s - earlier.at_s
        else:
            yield turn.delay_s


@dataclass(eq=False, repr=False)
class Rows:
    """Each row is a list of turns. One that is only lengths is held in the columns, so that a million stay small."""

    line: NDArray[np.int64]
    input_len: NDArray[np.int64]
    output_len: NDArray[np.int64]
    is_limit: NDArray[np.bool_]
    blocks: list[array[int] | None]
    turns: list[list[Turn] | None]  # None for a row that the columns hold
    notes: list[str]  # on how the file was read
    doubts: list[str]  # warnings that the requests may not be what the file means
    fields: dict[str, int]  # the further fields of its requests, with their first lines
    format: str = ""
    start_s: NDArray[np.float64] | None = None  # in order, from the first row; None if the file has no times
    block_size: int | None = None  # if it has block ids

    def __len__(self) -> int:
        return len(self.line)

    def __getitem__(self, index: int) -> list[Turn]:
        lengths = self.input_len[index], self.output_len[index], self.is_limit[index], self.blocks[index]
        return self.turns[index] or [lengths_turn(*lengths)]

    def beyond_lengths(self, chosen: range) -> Iterator[tuple[int, list[Turn]]]:
        """The index and the turns of each row that the columns do not hold."""
        return ((index, turns) for index in chosen if (turns := self.turns[index]))

    def sort_by_time(self) -> None:
        if self.start_s is None or not (np.diff(self.start_s) < 0).any():
            return
        order = np.argsort(self.start_s, kind="stable")
        for name in ("line", "start_s", "input_len", "output_len", "is_limit"):
            setattr(self, name, getattr(self, name)[order])
        self.blocks = [self.blocks[index] for index in order.tolist()]
        self.turns = [self.turns[index] for index in order.tolist()]
        self.notes.append("the rows were not in time order, and have been sorted")


def lengths_turn(input_len: int, output_len: int, is_limit: int, blocks: array[int] | None) -> Turn:
    known_len = None if output_len == UNKNOWN else int(output_len)
    return Turn(input_len=int(input_len), blocks=blocks, output_len=known_len, is_limit=bool(is_limit))


class FileError(Exception):
    """`read_workload` puts the path and the line in front of the cause."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class SkippedRow(Exception):
    """A record is left out, and the rest of the file is read. The text completes "skipped 3 rows with ..."."""


def listed(names: Iterable[str], most: int = 20) -> str:
    """A file's own names, for a message."""
    shown = [name[:_NAME_CHARS_SHOWN] if name.isprintable() else excerpt(name) for name in names if name]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return (", ".join(shown[:most]) or "none") + more


def excerpt(value: object) -> str:
    """The beginning of a value, in quotes, for a message."""
    return repr(str(value)[:_EXCERPT_CHARS])
