"""An order of a file's rows in which the first few stand for all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_OFFSETS_TRIED = 64


def in_stretches(lengths: NDArray[np.float64], count: int, seed: int) -> Iterator[int]:
    """Each row's place once. `lengths` has a line for each row, and a column for each of its sizes.

    The first `count` are stretches of consecutive rows, which keep shared prefixes and runs of heavy rows together,
    spread evenly over the file. Each stretch is then continued in turn, so the rows after them are as mixed.
    """
    size = len(lengths)
    if count >= size:
        yield from range(size)
        return
    parts = max(1, round(math.sqrt(count) / 2))
    widths = np.diff(np.arange(parts + 1) * count // parts)
    bounds = np.cumsum([0, *widths]) * size // count
    first = np.concatenate([start + np.arange(width) for start, width in zip(bounds, widths, strict=False)])
    means = lengths.mean(axis=0)

    def error(offset: int) -> float:
        return float((np.abs(lengths[(first + offset) % size].mean(axis=0) - means) / np.maximum(means, 1)).max())

    offset = min(np.random.default_rng(seed).integers(size, size=_OFFSETS_TRIED).tolist(), key=error)
    stretches = [iter(range(start, end)) for start, end in itertools.pairwise(bounds.tolist())]
    for _ in range(size // count + 2):
        for stretch, width in zip(stretches, widths.tolist(), strict=True):
            yield from ((place + offset) % size for place in itertools.islice(stretch, width))
