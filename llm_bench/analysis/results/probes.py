"""The probes of a capacity search: how each ended, and why it missed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.launch import LaunchFigures
from llm_bench.analysis.metrics.streams import came_in_one_piece
from llm_bench.records import Point, TrialKind
from llm_bench.store.stored import Array, Run, Trial

SOUGHT = {"rate": catalog.MAX_RATE, "speed": catalog.MAX_SPEED, "replicas": catalog.REPLICAS_NEEDED}


class ProbeResult(NamedTuple):
    run_id: str
    search: Point  # the point under which the search's result is stored
    load: float
    load_name: str  # a key of `SOUGHT`
    passed: bool
    reason: str  # why it missed
    tails_s: dict[str, float]  # for each metric with an SLO: what the required share of requests stayed within


def probes_of(run: Run, figures: LaunchFigures) -> Iterator[ProbeResult]:
    limits = {name: limit for name, limit in run.record.slo_limits.items() if limit}
    share = run.record.config["scenario"].get("attainment")
    by_point: dict[Point, list[Trial]] = defaultdict(list)  # a trace's probe has a trial for each stretch
    for trial in run.trials:
        if trial.point.is_probe and trial.point.load_name and trial.kind != TrialKind.INVALID:
            by_point[trial.point].append(trial)
    for point, own in by_point.items():
        outcome = next((fact for fact in own[-1].facts if fact.metric == catalog.PROBE_PASSED.name), None)
        trials = [trial.measured for trial in own if trial.number in figures.streamed]
        if not (outcome and trials) or figures.uncovered.keys() & {point, point.of_result}:
            continue
        each = [_latencies_s(trial, figures.streamed[trial.number].tpot_s) for trial in trials]
        latencies_s = {name: np.concatenate([own[name] for own in each]) for name in limits}
        reason, was_stopped = outcome.note, any(trial.stopped for trial in trials)
        if was_stopped:
            reason = _commonest_miss(trials, latencies_s, limits, share) or reason
        tails_s = {}
        if share and not was_stopped:  # a stopped probe lacks its slowest requests
            known = {name: latencies_s[name][~np.isnan(latencies_s[name])] for name in limits}
            tails_s = {name: _tail(values, share) for name, values in known.items() if len(values)}
        yield ProbeResult(run.id, point.of_result, point.load, point.load_name, bool(outcome.value), reason, tails_s)


def _tail(values: Array, share: float) -> float:
    return float(np.quantile(values, share, method="inverted_cdf"))


def _latencies_s(trial: Trial, tpot_s: Array) -> dict[str, Array]:
    ok = trial.served.requests
    return {"ttft": ok.since_due(ok.first_s), "tpot": tpot_s, "e2e_latency": ok.since_due(ok.end_s)}


def _commonest_miss(
    trials: list[Trial], latencies_s: dict[str, Array], limits: dict[str, float], share: float | None
) -> str:
    stat = "" if not share else " max" if share == 1 else f" p{100 * share:g}"
    misses = Counter({f"{name}{stat} was over its limit": (latencies_s[name] > limits[name]).sum() for name in limits})
    failed = (trial.requests.error[~trial.ok & (trial.requests.status != "cancelled")] for trial in trials)
    if errors := Counter(error for own in failed for error in own):
        misses[f"requests failed ({errors.most_common(1)[0][0]})"] = errors.total()
    if "tpot" in limits:
        in_one_piece = sum(came_in_one_piece(trial.served).sum() for trial in trials)
        misses["replies came in one piece, so their tpot is unknown"] = in_one_piece
    return next((reason for reason, count in misses.most_common(1) if count), "")
