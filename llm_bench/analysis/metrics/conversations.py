"""The time of a whole conversation, or of an agent's task, beside that of its requests."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure, distribution
from llm_bench.store.stored import Trial

_MOST_CUT = 0.05


def conversation_figures(trial: Trial) -> Iterator[Figure]:
    """A loop's end cuts off the long ones first. If it cuts many, only those count that began before the first."""
    if not trial.is_loop or not (trial.requests.turns > 1).any():
        return
    requests = trial.requests[~np.isnan(trial.requests.turns)]
    order = np.lexsort((requests.due_s, requests.conversation))
    _, firsts, places = np.unique(requests.conversation[order], return_index=True, return_inverse=True)
    due_s, end_s, status = requests.due_s[order], requests.end_s[order], requests.status[order]
    began_s = due_s[firsts]
    has_failed = np.bincount(places, (status != "ok") & (status != "cancelled")) > 0
    is_cut = ~has_failed & (np.bincount(places, status == "ok") < requests.turns[order][firsts])
    is_disturbed = np.bincount(places, requests.stalled[order]) > 0
    time_s = np.maximum.reduceat(end_s, firsts) - began_s
    for began, ended in (*trial.stalls, *([trial.paused_span] if trial.paused_span else [])):
        is_disturbed |= (began_s < ended) & (began < began_s + time_s)
    is_whole = ~(has_failed | is_disturbed | is_cut)
    counts, why_empty = is_whole & (began_s < trial.complete_until), "no conversation ran to its end"
    if is_cut.mean() > _MOST_CUT:
        counts &= began_s < began_s[is_cut].min()
    if counts.sum() < is_whole.sum() / 2:
        counts, why_empty = np.zeros_like(counts), "the end cut off the longer conversations. Let the load run longer."

    # Each conversation is moved to a time of its own, so that one running maximum serves them all.
    shift_s = (np.cumsum(time_s) - time_s - began_s)[places]
    busy_until_s = np.maximum.accumulate(end_s + shift_s)
    added_s = busy_until_s - np.maximum(due_s + shift_s, np.concatenate([[0.0], busy_until_s[:-1]]))
    busy_s = np.bincount(places, added_s)
    for metric, samples in (catalog.CONVERSATION_TIME, time_s), (catalog.CONVERSATION_BUSY_TIME, busy_s):
        figure = distribution(metric, samples[counts], why_empty)
        if 0 < figure.n < len(firsts):
            figure.note = "only of the conversations that ran to their end"
        figure.is_of_survivors = bool(has_failed.any())
        yield figure
