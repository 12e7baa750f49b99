"""The findings about the client's side of a loop: whether it sent the load that was asked for."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.records import Finding, Sized
from llm_bench.records.findings import CLIENT_LIMITED, CLIENT_STALLED, PARTIAL, SUSPENDED
from llm_bench.records.words import counted
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Trial

_LATE_S = 0.005
_BUSY, _FULL = 0.5, 0.9  # of a core. An idler client sends late only in a burst, or while a server is slow to accept.


def sending_findings(trial: Trial, record: RunRecord) -> Iterator[Finding | Sized]:
    yield from _interruptions(trial)
    if trial.is_loop and len(trial.served.requests):
        yield from _client_limits(trial, record)


def _interruptions(trial: Trial) -> Iterator[Finding | Sized]:
    at = f" at {trial.point.name}" if trial.point.name else ""
    if trial.is_partial:
        detail = (
            f"the figures{at} are partial: they are of the {counted(len(trial.requests), 'request')} that had "
            f"finished when the trial was cut off after {trial.length_s:,.1f} s. Those in flight are absent, and may "
            "be the slowest."
        )
        yield PARTIAL(detail)
    if trial.paused_s is not None:
        detail = (
            f"the command was suspended{at}, and sent nothing meanwhile. The {trial.paused_s:,.1f} s with no request "
            "in flight are left out of the throughput, but any queue drained."
        )
        yield SUSPENDED(detail)
    if stalled := trial.requests.stalled.sum():
        lasted_s = sum(ended - began for began, ended in trial.stalls)
        detail = (
            f"the client stood still{at}, so {counted(stalled, 'request is', 'requests are')} left out of the latencies"
            + (f", and {lasted_s:,.1f} s are left out of the throughput" if lasted_s and trial.is_loop else "")
        )
        yield CLIENT_STALLED(detail).sized(lasted_s)


def _client_limits(trial: Trial, record: RunRecord) -> Iterator[Finding | Sized]:
    requests, ok = trial.requests, trial.served.requests
    if held := (requests.held_s > 0).sum():
        detail = f"{held} requests waited behind scenario.concurrency={trial.slots}: the client's cap limited the load"
        yield CLIENT_LIMITED(detail).sized(requests.held_s.max())
    ttft_s = ok.since_due(ok.first_s)
    if record.blocking or np.isnan(ttft_s).all() or trial.length_s <= 0:
        return
    late_s = np.nan_to_num(np.nanquantile(requests.since_due(requests.sent_s) - requests.held_s, 0.9))
    is_late = late_s > max(_LATE_S, 0.1 * np.nanmedian(ttft_s))
    sending_s = np.nanmax(requests.sent_s) - trial.start if is_late else trial.length_s
    span_s = min(sending_s, trial.length_s)
    busy, waiting = (min(1.0, (seconds or 0) / span_s) for seconds in (trial.client_cpu_s, trial.client_wait_s))
    if busy > _FULL or (is_late and busy + waiting > _BUSY):
        who = "the client" if record.client_apart else "the process of the driver and the engine's front end"
        use = f"it used {busy:.0%} of a core" + (f", waited for one {waiting:.0%} of the time" if waiting > 0.1 else "")
        detail = f"{who} was the limit: {use}, and a tenth of requests left {late_s * 1000:.1f} ms late or more"
        if record.client_apart:
            detail += ". If this machine has cores to spare, raise scenario.clients."
        yield CLIENT_LIMITED(detail).sized(late_s)
