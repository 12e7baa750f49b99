"""Cuts a trace into stretches that can be replayed apart, and ranks them by how hard they are for an engine.

It models the engine as a queue that works at a steady pace. Whether requests, prompt tokens or output tokens make that
work is not known, so each of the three is modelled apart.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Stretch(NamedTuple):
    """Places of rows in the trace. `sent` has a lead-in and a lead-out around those that are `judged`."""

    judged: NDArray[np.int64]
    sent: NDArray[np.int64]


def queued_s(due_s: Floats, work_s: Floats) -> Floats:
    """How long each row waits in the model. `work_s` has a column for each kind of work, and so has the result."""
    before_s = work_s.cumsum(axis=0) - work_s
    return np.asarray(before_s + np.maximum.accumulate(due_s[:, None] - before_s, axis=0) - due_s[:, None])


def hardest_first(due_s: Floats, work_s: Floats, replicas: int, least_s: float, lead_s: float) -> list[Stretch]:
    """Those of every replica's share. A stretch ends only where the model's queue is empty.

    It can be hard by its longest wait, by all its waiting or by its largest row, in any kind of work. It takes the best
    of its ranks, so that the first stretches hold the worst of each.
    """
    stretches, hardness = [], []
    for first in range(min(replicas, len(due_s))):
        rows = np.arange(first, len(due_s), replicas)
        times_s, waits_s = due_s[rows], queued_s(due_s[rows], work_s[rows])
        starts = _starts(times_s, (waits_s + work_s[rows]).max(axis=1), least_s, lead_s)
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
            begin, stop = times_s.searchsorted([times_s[start] - lead_s, times_s[end - 1] + lead_s], "right")
            stretches.append(Stretch(rows[start:end], rows[min(begin, start) : stop]))
            own_s = waits_s[start:end]
            hardness.append([*own_s.max(axis=0), *own_s.sum(axis=0), *work_s[rows[start:end]].max(axis=0)])
    scores = -np.round(hardness, 9)
    ranks = np.column_stack([np.sort(each).searchsorted(each, "right") for each in scores.T])  # a tie counts as last
    return [stretches[place] for place in np.lexsort((ranks.sum(axis=1), ranks.min(axis=1)))]


def _starts(due_s: Floats, lives_s: Floats, least_s: float, lead_s: float) -> list[int]:
    rest_s, starts = due_s[1:] - (due_s + lives_s)[:-1], [0]
    for place in (np.flatnonzero(rest_s >= 0) + 1).tolist():
        if due_s[place] - due_s[starts[-1]] >= least_s or rest_s[place - 1] > 2 * lead_s:
            starts.append(place)
    return starts
