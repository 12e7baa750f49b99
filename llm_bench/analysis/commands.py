"""The figures that come from a trial's commands: what they took, and what they cost the requests around them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis import catalog
from llm_bench.analysis.figures import Breakdown, Figure, distribution
from llm_bench.records import Load, LoadAdapter, MeasureMemory, Metric, Pooling, SyncWeights, Wake
from llm_bench.store.stored import Block, Trial

_FIRST_TOKEN_AFTER = {
    LoadAdapter.kind: catalog.SWAP_TTFT,
    SyncWeights.kind: catalog.SYNC_TTFT,
    Wake.kind: catalog.WAKE_TTFT,
}


def _latency_metric(kind: str) -> Metric:
    """A user's own command gets one too."""
    name = f"{kind}_latency"
    known = catalog.find(name)
    if known and known.pooling == Pooling.DISTRIBUTION:
        return known
    return catalog.undeclared(name, "s", Pooling.DISTRIBUTION)


def of_commands(trial: Trial) -> Iterator[Figure]:
    for command in trial.commands:
        if command.kind == MeasureMemory.kind:  # only a reading
            continue
        seconds = command.end_s - command.sent_s
        yield distribution(_latency_metric(command.kind), np.array([seconds]), part=Breakdown(phase=command.phase))
        if command.size_bytes is not None:
            yield Figure(catalog.SYNC_BANDWIDTH, command.size_bytes, over=seconds)
    change = next((command for command in trial.commands if command.kind in _FIRST_TOKEN_AFTER), None)
    if change is None or not trial.requests.is_canary.any():
        return
    canaries = trial.requests[trial.requests.is_canary]
    yield distribution(_FIRST_TOKEN_AFTER[change.kind], canaries.first_s[:1] - change.sent_s)
    if trial.load == Load.BACKGROUND:
        (block,) = trial.blocks(whole=True)
        yield _stall(block.only(trial.ok & ~trial.requests.is_canary), start=change.sent_s, end=canaries.sent_s[0])


def _stall(background: Block, start: float, end: float) -> Figure:
    chunks, _, continues = background.streams
    gaps = np.diff(chunks.time)
    overlaps = (chunks.time[:-1] <= end) & (chunks.time[1:] >= start)
    during, usual = gaps[continues & overlaps], gaps[continues & ~overlaps]
    excess = [max(0.0, during.max() - np.median(usual))] if len(during) and len(usual) else []
    why_empty = "no request ran through the command. Raise workload.output_len."
    return distribution(catalog.STALL, np.array(excess), why_empty)
