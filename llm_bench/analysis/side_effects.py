"""What taking turns does to a launch's own figures. Each effect is noted on the figures, and is a finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from llm_bench.analysis import starts
from llm_bench.analysis.findings.trend import rises
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure
from llm_bench.records import Finding, Load, Point, TrialKind
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Run, Trial

IDLE_NEIGHBOURS = "includes the idle engines of the other cases"
_SHARED_START = "other engines were loading or loaded at the time"
_SHORT_ROUNDS = "over short rounds, each of which starts idle and drains"

_OF_THE_MACHINE = catalog.ENERGY.names | {catalog.GPU_MEMORY.name}
_OVER_THE_WINDOW = {
    metric.name
    for metric in (catalog.OUTPUT_THROUGHPUT, catalog.PROMPT_THROUGHPUT, catalog.REQUEST_THROUGHPUT, catalog.GOODPUT)
}


def is_round_of_a_loop(trial: Trial) -> bool:
    return trial.round is not None and trial.kind == TrialKind.MEASURE and trial.load in (Load.OPEN, Load.CLOSED)


def add_notes(trial: Trial, figures: Iterable[Figure]) -> None:
    """For a trial of a launch that took turns."""
    notes = dict.fromkeys(_OF_THE_MACHINE, IDLE_NEIGHBOURS) | dict.fromkeys(starts.METRICS, _SHARED_START)
    if is_round_of_a_loop(trial):
        notes |= dict.fromkeys(_OVER_THE_WINDOW, _SHORT_ROUNDS)
    for figure in figures:
        if figure.amount is not None and (note := notes.get(figure.metric.name)):
            figure.note = f"{note}; {figure.note}" if figure.note else note


def why_not_compared(metric: str, records: Iterable[RunRecord]) -> str:
    """Nothing if this metric of these launches can be compared."""
    if not any(record.interleaving for record in records):
        return ""
    if metric in starts.METRICS:
        return f"the starts were not alike, since {_SHARED_START}. Set interleave=false."
    if metric == catalog.GPU_MEMORY.name:
        return f"it {IDLE_NEIGHBOURS}. Set interleave=false, or compare gpu_process_memory."
    return ""


def findings(run: Run) -> Iterator[Finding]:
    if run.record.interleaving is None:
        return
    meters = {meter for meter, device in run.series if run.uses(meter, device)}
    if meters & _OF_THE_MACHINE:
        detail = "energy and gpu_memory include the other cases' engines, which were loaded and idle"
        yield Finding("idle_neighbours", "info", detail)
    by_point: dict[Point, list[Trial]] = defaultdict(list)
    for trial in filter(is_round_of_a_loop, run.trials):
        by_point[trial.point].append(trial)
    if by_point:
        detail = "each round starts on an idle engine and drains, so throughput reads lower than in one long trial"
        yield Finding("cut_into_rounds", "info", detail)
    for point, rounds in by_point.items():
        if rounds[0].load == Load.OPEN and _queue_builds_up(rounds):
            detail = (
                f"at {point.name or 'this load'}, waiting was still growing when each round ended. Latency under a "
                "lasting load would be higher. To measure that, set interleave=false."
            )
            yield Finding("queue_cut_short", "warning", detail)


def _queue_builds_up(rounds: Sequence[Trial]) -> bool:
    """Whether requests take longer the later they come in their round, beyond its first quarter."""
    since_start = np.concatenate([trial.served.requests.due_s - trial.start for trial in rounds])
    if not len(since_start):
        return False
    late = since_start >= since_start.max() / 4
    served = [trial.served.requests for trial in rounds]
    ttft = np.concatenate([requests.first_s - requests.due_s for requests in served])
    latency = np.concatenate([requests.end_s - requests.due_s for requests in served])
    late &= ~np.isnan(ttft)
    return rises(since_start[late], ttft[late]) or rises(since_start[late], latency[late])
