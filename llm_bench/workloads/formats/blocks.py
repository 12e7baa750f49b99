"""The number of tokens that a block id stands for, which a trace shows by how many ids its prompts have."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from llm_bench.workloads.formats.catalog import USUAL_BLOCK_SIZE, Format
from llm_bench.workloads.formats.rows import FileError, Rows

# Fewer ids than blocks of 512 need may cover only a prompt's beginning, so they show no larger size.
_POWERS_OF_TWO = [1 << power for power in range(USUAL_BLOCK_SIZE.bit_length())]
_SAMPLE_PROMPTS = 2000
_ENOUGH = 0.9  # the share of prompts that must fit a size


class BlockCounts:
    """For the first prompts of a trace, their tokens and their ids."""

    def __init__(self, rows: Rows) -> None:
        turns = (turn for index in range(len(rows)) for turn in rows[index])
        counts = ((turn.input_len or 0, len(turn.blocks)) for turn in turns if turn.blocks)
        self._counts = list(itertools.islice(counts, _SAMPLE_PROMPTS))

    def _fit(self, size: int, *, last_has_id: bool | None = None) -> bool:
        """A trace may or may not give an id to a last block that is not full. None allows both."""
        fitting = 0
        for tokens, ids in self._counts:
            with_last = last_has_id is not False and ids == -(-tokens // size)
            without_last = last_has_id is not True and ids == tokens // size
            fitting += with_last or without_last
        return fitting >= _ENOUGH * len(self._counts)

    def _have_too_many_ids(self, size: int) -> bool:
        """Too few ids are no contradiction, since they may cover only a prompt's shared beginning."""
        return sum(ids > -(-tokens // size) for tokens, ids in self._counts) > (1 - _ENOUGH) * len(self._counts)

    def _shown_size(self, usual: int) -> int | None:
        """None if the counts fit no size, or several."""
        if self._fit(usual):
            return usual
        if all(ids == 1 for _, ids in self._counts):
            return None
        smallest = max(-(-tokens // ids) for tokens, ids in self._counts)
        is_doubtful = smallest > USUAL_BLOCK_SIZE or self._fit(smallest + 1, last_has_id=True)
        odd_sizes = [] if is_doubtful else [smallest]
        for sizes, last_has_id in ((_POWERS_OF_TWO, True), (_POWERS_OF_TWO, False), (odd_sizes, True)):
            fitting = [size for size in sizes if self._fit(size, last_has_id=last_has_id)]
            if len(fitting) == 1:
                return fitting[0]
        return None

    def format_among(self, formats: Sequence[Format]) -> Format | None:
        """Those with blocks differ in their unit of time, so a file has one only if nothing speaks against it."""
        sized = [(each, each.block_size) for each in formats if each.block_size]
        if len(sized) == 1:
            return next((each for each, size in sized if not self._have_too_many_ids(size)), None)
        fitting = [each for each, size in sized if self._fit(size)]
        return fitting[0] if len(fitting) == 1 else None

    def settle_size(self, rows: Rows, chosen: int | None, stated: int | None, usual: int) -> None:
        """Sets `rows.block_size`, and says so where it is not plainly right. `chosen` is the user's."""
        shown = stated or self._shown_size(usual)
        size = rows.block_size = chosen or shown or usual
        if chosen and shown and (chosen != stated if stated else not self._fit(chosen)):
            doubt = f"workload.block_size is {chosen}, but the file shows blocks of {shown} tokens"
            # 512 is no part of a case's id, so these runs would be pooled with those that take the size shown.
            if chosen == USUAL_BLOCK_SIZE:
                raise FileError(f"{doubt}. Leave workload.block_size unset.")
            rows.doubts.append(doubt)
        elif self._have_too_many_ids(size):
            rows.doubts.append(
                f"prompts have more hash_ids than blocks of {size} tokens, so the planned cache hits may be "
                "too high. Set workload.block_size."
            )
        elif not chosen and not shown:
            rows.notes.append(f"hash_ids cover only a part of each prompt, if blocks have {usual} tokens as assumed")
        elif not (chosen or stated) and shown != USUAL_BLOCK_SIZE:
            rows.notes.append(f"a block has {shown} tokens, as the number of hash_ids shows")
