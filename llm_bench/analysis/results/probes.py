"""The probes of a capacity search: how each ended, and why it missed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.launch import LaunchFigures
from llm_bench.analysis.metrics.streams import came_in_one_piece
from llm_bench.records import Point
from llm_bench.store.stored import Array, Run, Trial


class ProbeResult(NamedTuple):
    run_id: str
    search: Point  # the point under which the search's result is stored
    rate: float
    passed: bool
    reason: str  # why it missed
    tails_s: dict[str, float]  # for each metric with an SLO: what the required share of requests stayed within


def probes_of(run: Run, figures: LaunchFigures) -> Iterator[ProbeResult]:
    limits = {name: limit for name, limit in run.record.slo_limits.items() if limit}
    share = run.record.config["scenario"].get("attainment")
    for trial in (trial.measured for trial in run.trials):
        outcome = next((fact for fact in trial.facts if fact.metric == catalog.PROBE_PASSED.name), None)
        if not (outcome and trial.point.is_probe and trial.number in figures.streamed and "rate" in trial.point):
            continue
        latencies_s = _latencies_s(trial, figures.streamed[trial.number].tpot_s)
        reason = outcome.note
        if trial.stopped:
            reason = _commonest_miss(trial, latencies_s, limits) or reason
        tails_s = {}
        if share and not trial.stopped:  # a stopped probe lacks its slowest requests
            known = {name: latencies_s[name][~np.isnan(latencies_s[name])] for name in limits}
            tails_s = {name: _tail(values, share) for name, values in known.items() if len(values)}
        yield ProbeResult(run.id, trial.point.of_result, trial.point["rate"], bool(outcome.value), reason, tails_s)


def _tail(values: Array, share: float) -> float:
    return float(np.quantile(values, share, method="inverted_cdf"))


def _latencies_s(trial: Trial, tpot_s: Array) -> dict[str, Array]:
    ok = trial.served.requests
    return {"ttft": ok.since_due(ok.first_s), "tpot": tpot_s, "e2e_latency": ok.since_due(ok.end_s)}


def _commonest_miss(trial: Trial, latencies_s: dict[str, Array], limits: dict[str, float]) -> str:
    misses = Counter({f"{name} was over its limit": (latencies_s[name] > limits[name]).sum() for name in limits})
    errors = Counter(trial.requests.error[~trial.ok & (trial.requests.status != "cancelled")])
    if errors:
        misses[f"requests failed ({errors.most_common(1)[0][0]})"] = errors.total()
    if "tpot" in limits:
        misses["replies came in one piece, so their tpot is unknown"] = came_in_one_piece(trial.served).sum()
    return next((reason for reason, count in misses.most_common(1) if count), "")
