"""The figures of a long loop, for each stretch of its time: over_time.csv."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog, selection
from llm_bench.analysis.metrics.figure import Figure, distribution, summarised
from llm_bench.analysis.metrics.requests import PAUSED, STALLED, judged_by_slo, meets_slo, without_uncounted
from llm_bench.analysis.metrics.slo import Slo
from llm_bench.analysis.metrics.streams import Streamed
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Array, Trial

_SHORTEST_POINT_S = 10
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400, 604_800)
_MOST_STRETCHES = 100
_FEWEST_STRETCHES = 5
_REQUESTS_WANTED = 10  # in a stretch
_THROUGHPUTS = (catalog.OUTPUT_THROUGHPUT, catalog.PROMPT_THROUGHPUT, catalog.REQUEST_THROUGHPUT)
_NONE_SERVED = "no request that was due in this stretch succeeded"


class Stretch(NamedTuple):
    """Its times are in seconds since its trial began."""

    start_s: float
    end_s: float
    figures: list[Figure]
    offered_tokens: float  # the planned lengths of the requests that were due in it


def edges(load: Trial) -> list[float]:
    """Where a trial is cut into stretches. Nothing unless it is one long loop."""
    length_s, requests = load.end - load.start, len(load.requests)
    is_loop = load.is_loop and load.round is None and not load.point.is_probe
    if not (is_loop and requests and _SHORTEST_POINT_S <= length_s <= _MOST_STRETCHES * _STEPS_S[-1]):
        return []
    wanted_s = min(length_s * _REQUESTS_WANTED / requests, length_s / _FEWEST_STRETCHES / 2)
    step_s = next(step for step in _STEPS_S if step >= min(max(length_s / _MOST_STRETCHES, wanted_s), _STEPS_S[-1]))
    count = max(1, round(length_s / step_s))  # a short rest joins the last stretch
    return [*(load.start + place * step_s for place in range(count)), load.end]


def stretches(trial: Trial, streamed: Streamed, record: RunRecord) -> list[Stretch]:
    """Latencies and failures count where their request was due, and throughput where the tokens arrived."""
    load = trial.measured
    times = edges(load)
    if not times:
        return []
    inner, spans = np.array(times[1:-1]), list(itertools.pairwise(times))
    requests, ok = load.requests, load.served.requests

    def stretch_of(times_s: Array) -> Array:
        return inner.searchsorted(times_s, "right").astype(np.uint8)

    def totals(places: Array, weights: Array | None = None) -> Array:
        return np.bincount(places, weights, minlength=len(spans))

    due_in, served_due_in = stretch_of(requests.due_s), stretch_of(ok.due_s)
    in_time = trial.served.requests if trial.is_steady else ok
    if trial.is_steady:
        in_time = in_time[(in_time.end_s > load.start) & (in_time.end_s <= load.end)]
    ended_in = stretch_of(in_time.end_s)
    ended, unseen = totals(ended_in), totals(ended_in, in_time.unseen_tokens)
    counted = totals(due_in[judged_by_slo(requests)])
    failed = totals(due_in[requests.status != "cancelled"]) - totals(served_due_in)
    first, last = (load.start, load.end) if trial.is_steady else (-math.inf, math.inf)
    offered = totals(due_in, np.nan_to_num(requests.planned_prompt_tokens) + np.nan_to_num(requests.max_output_tokens))
    slo = Slo(**record.slo_limits)
    met = totals(served_due_in[meets_slo(load.served, streamed.tpot_s, slo)]) if slo else None
    met = None if slo.tpot and load.served.token_method else met
    embedded = totals(ended_in, in_time.prompt_tokens) if record.embeds else None
    found = []
    for place, (start, end) in enumerate(spans):
        arrived = streamed.between(start if place else first, end if end < load.end else last)
        method = load.served.token_method or ("" if arrived.sizes_are_known else "estimated")
        figures = [
            Figure(catalog.OUTPUT_THROUGHPUT, arrived.tokens + unseen[place], over=end - start, method=method),
            Figure(catalog.REQUEST_THROUGHPUT, ended[place], over=end - start),
            Figure(catalog.REQUESTS_FAILED, failed[place]),
        ]
        if embedded is not None and not np.isnan(embedded[place]):
            figures.append(Figure(catalog.PROMPT_THROUGHPUT, embedded[place], over=end - start))
        if met is not None:
            note = "" if counted[place] else "no request was due in this stretch"
            figures.append(Figure(catalog.SLO_ATTAINMENT, met[place], over=counted[place], note=note))
        found.append(Stretch(start - load.start, end - load.start, figures, offered[place]))
    for place, figure in _latencies(load.served, streamed, served_due_in, len(spans)):
        figure.is_of_survivors = bool(failed[place])
        found[place].figures.append(summarised(figure, record.percentiles))
    for stretch in found:
        stretch.figures[:] = map(without_uncounted, list(selection.that_apply(stretch.figures, record)))
        for figure in stretch.figures:
            figure.is_partial = load.is_partial
            if figure.metric in _THROUGHPUTS and (gap := _gap_in_the_load(load, stretch)):
                figure.amount, figure.note = None, gap
    # The later ones lack the requests that were in flight, and would look like a collapse.
    return [stretch for stretch in found if load.start + stretch.end_s <= load.complete_until]


def _gap_in_the_load(load: Trial, stretch: Stretch) -> str:
    gaps = [(PAUSED, load.paused_span or (math.inf, math.inf)), *((STALLED, stall) for stall in load.stalls)]
    start, end = load.start + stretch.start_s, load.start + stretch.end_s
    return next((why for why, (began, ended) in gaps if began < end and start < ended), "")


def _latencies(served: Trial, streamed: Streamed, due_in: Array, count: int) -> Iterator[tuple[int, Figure]]:
    """One metric at a time, since each takes an array as long as the trial."""
    ok = served.requests
    for metric, values_s in (
        (catalog.TTFT, lambda: ok.since_due(ok.first_s)),
        (catalog.TPOT, lambda: streamed.tpot_s),
        (catalog.E2E_LATENCY, lambda: ok.since_due(ok.end_s)),
    ):
        values = values_s()
        method = served.token_method if metric is catalog.TPOT else ""
        for place in range(count):
            own = values[due_in == place]
            why_empty = "no reply of this stretch shows it" if len(own) else _NONE_SERVED
            yield place, distribution(metric, own, why_empty, method)
