"""The findings about the client's side of a loop: whether it sent the load that was asked for."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.findings.steadiness import BURSTS_NEEDED, too_few_bursts
from llm_bench.analysis.setup import has_random_arrivals
from llm_bench.records import Finding, Load, Sized
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Trial

P99_REQUESTS = 100
_LATE_S = 0.005


def sending_findings(trial: Trial, record: RunRecord) -> Iterator[Finding | Sized]:
    yield from _interruptions(trial)
    if trial.stopped:
        detail = "the probe was stopped once it had missed, so it has no latencies, throughput or attainment"
        yield Finding("stopped_early", "info", detail)
    served = len(trial.served.requests)
    if trial.load in (Load.OPEN, Load.CLOSED) and served:
        if not (trial.stopped or record.is_job) and trial.round is None:  # the rounds of a point are counted together
            yield from few_requests(served)
            yield from _few_bursts(trial, record)
        yield from _client_limits(trial, record)


def _interruptions(trial: Trial) -> Iterator[Finding | Sized]:
    at = f" at {trial.point.name}" if trial.point.name else ""
    if trial.is_partial:
        detail = (
            f"the figures{at} are partial: they are of the {len(trial.requests):,} request(s) that had finished when "
            f"the trial was cut off after {trial.length_s:,.1f} s. Those in flight are absent, and may be the slowest."
        )
        yield Finding("partial", "error", detail)
    if trial.paused_s is not None:
        detail = (
            f"the command was suspended{at}, and sent nothing meanwhile. The {trial.paused_s:,.1f} s with no request "
            "in flight are left out of the throughput, but any queue drained."
        )
        yield Finding("suspended", "warning", detail)


def few_requests(served: int) -> Iterator[Finding | Sized]:
    if 0 < served < P99_REQUESTS:
        detail = f"p99 rests on {served} requests, and needs {P99_REQUESTS} or more"
        yield Finding("few_requests", "warning", detail).sized(-served)


def _few_bursts(trial: Trial, record: RunRecord) -> Iterator[Finding | Sized]:
    ok = trial.served.requests
    if not has_random_arrivals(record) or trial.point.is_probe or len(ok) < P99_REQUESTS:
        return
    if bursts := too_few_bursts((ok.first_s - ok.due_s)[np.argsort(ok.due_s, kind="stable")]):
        detail = (
            f"p99 rests on {bursts} burst(s) of slow requests, and needs {BURSTS_NEEDED} or more. Under lasting load "
            "it is likely to be higher. Send more requests."
        )
        yield Finding("few_bursts", "warning", detail).sized(-bursts)


def _client_limits(trial: Trial, record: RunRecord) -> Iterator[Finding | Sized]:
    requests, ok = trial.requests, trial.served.requests
    if held := (requests.held_s > 0).sum():
        detail = f"{held} requests waited behind scenario.concurrency={trial.slots}: the client's cap limited the load"
        yield Finding("client_limited", "warning", detail).sized(requests.held_s.max())
    if record.blocking or np.isnan(ok.first_s).all() or trial.length_s <= 0:
        return
    late_s = np.nanquantile(requests.sent_s - requests.due_s - requests.held_s, 0.9)
    busy = (trial.client_cpu_s or 0) / trial.length_s
    if late_s > max(_LATE_S, 0.1 * np.nanmedian(ok.first_s - ok.due_s)) or busy > 0.9:
        who = "the client" if record.client_apart else "the process of the driver and the engine's front end"
        used = f"it used {busy:.0%} of a core, and " if trial.client_cpu_s else ""
        detail = f"{who} was the limit: {used}a tenth of requests left {late_s * 1000:.1f} ms late or more"
        if record.client_apart and busy > 0.5:
            detail += ". If this machine has cores to spare, raise scenario.clients."
        yield Finding("client_limited", "warning", detail).sized(late_s)
