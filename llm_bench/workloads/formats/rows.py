"""The rows of a workload file, held by column so that a million of them stay small."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from llm_bench.records import Message

UNKNOWN = -1  # a length that the file does not give


@dataclass(frozen=True, slots=True)
class Turn:
    """The messages that a request adds to its conversation, and the reply that the file has for them."""

    messages: list[Message]
    reference: str | None


# A prompt's text, a conversation's turns, a trace's block ids, or None for a trace that has only lengths.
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
    content: list[Content]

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
        self.content = [self.content[index] for index in order.tolist()]
        self.notes.append("the rows were not in time order, and have been sorted")
