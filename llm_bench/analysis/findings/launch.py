"""The findings about one launch, from its raw files. docs/metrics.md says what each means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm_bench.analysis import draws, side_effects, starts, unloading
from llm_bench.analysis.findings.machine import energy_findings
from llm_bench.analysis.findings.requests import reply_findings
from llm_bench.analysis.findings.steadiness import BURSTS_NEEDED, drift_findings, too_few_bursts
from llm_bench.analysis.metrics.launch import LaunchFigures
from llm_bench.analysis.metrics.requests import prefill_end
from llm_bench.analysis.metrics.streams import CHUNK_RESOLUTION_S, Streamed
from llm_bench.records import Finding, Load, Point, Severity, Sized, TrialKind
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Run, Series, Trial

P99_REQUESTS = 100
_LATE_S = 0.005
# Two random prompts can share a first token or two, which a cache that matches single tokens will find.
_CHANCE_HITS = 2
# A reading of these meters covers the second before it, so one that comes just after a window is about the window.
_LAGGING_METERS = ("other_cpu", "preemptions")


class CheckRow(NamedTuple):
    """A row of checks.csv, which leaves out the last two fields."""

    run_id: str
    trial: int | None
    check: str
    severity: Severity
    detail: str
    point: Point | None = None
    extent: float | None = None  # see `Sized`

    @classmethod
    def of(cls, run_id: str, finding: Finding | Sized, trial: Trial | None = None) -> CheckRow:
        number, point = (trial.number, trial.point) if trial else (None, None)
        if isinstance(finding, Sized):
            return cls(run_id, number, *finding.finding, point, finding.extent)
        return cls(run_id, number, *finding, point)


def launch_findings(run: Run, figures: LaunchFigures) -> Iterator[CheckRow]:
    of_launch: list[Finding | Sized] = [
        *run.findings,
        *side_effects.findings(run),
        *starts.findings(run.record),
        *draws.findings(run.record),
        *energy_findings(run),
        *unloading.findings(run),
    ]
    yield from (CheckRow.of(run.id, each) for each in of_launch)
    measured = [trial for trial in run.trials if trial.kind == TrialKind.MEASURE]
    for trial in measured:
        if len((load := trial.without_canaries).requests):
            of_trial: list[Finding | Sized] = [
                *_of_trial(load, figures.streamed[trial.number], run.record),
            ]
            if not run.record.is_job:  # it is not meant to be steady
                of_trial += drift_findings(load, figures.over_time.get(trial.number, ()))
            yield from (CheckRow.of(run.id, each, trial) for each in of_trial)
    served = Counter[Point]()
    for trial in filter(side_effects.is_round_of_a_loop, measured):
        served[trial.point] += len(trial.served.requests)
    for point, count in served.items():
        yield from (CheckRow.of(run.id, each)._replace(point=point) for each in _few_requests(count))
    if measured:
        for (meter, device), series in run.series.items():
            if run.uses(meter, device):
                of_meter = _of_meter(meter, device, series, measured[0].start, measured[-1].end, run.record)
                yield from (CheckRow.of(run.id, each) for each in of_meter)


def _of_trial(trial: Trial, streamed: Streamed, record: RunRecord) -> Iterator[Finding | Sized]:
    yield from _interruptions(trial)
    yield from _failures(trial)
    yield from reply_findings(trial, streamed)
    yield from _cache_hits(trial)
    if trial.stopped:
        detail = "the probe was stopped once it had missed, so it has no latencies, throughput or attainment"
        yield Finding("stopped_early", "info", detail)
    if trial.load == Load.BATCH:
        yield from _batch_split(trial, streamed)
    served = len(trial.served.requests)
    if trial.load in (Load.OPEN, Load.CLOSED) and served:
        if not (trial.stopped or record.is_job) and trial.round is None:  # the rounds of a point are counted together
            yield from _few_requests(served)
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


def _few_requests(served: int) -> Iterator[Finding | Sized]:
    if 0 < served < P99_REQUESTS:
        detail = f"p99 rests on {served} requests, and needs {P99_REQUESTS} or more"
        yield Finding("few_requests", "warning", detail).sized(-served)


def _few_bursts(trial: Trial, record: RunRecord) -> Iterator[Finding | Sized]:
    ok = trial.served.requests
    if not draws.has_random_arrivals(record) or trial.point.is_probe or len(ok) < P99_REQUESTS:
        return
    if bursts := too_few_bursts((ok.first_s - ok.due_s)[np.argsort(ok.due_s, kind="stable")]):
        detail = (
            f"p99 rests on {bursts} burst(s) of slow requests, and needs {BURSTS_NEEDED} or more. Under lasting load "
            "it is likely to be higher. Send more requests."
        )
        yield Finding("few_bursts", "warning", detail).sized(-bursts)


def _failures(trial: Trial) -> Iterator[Finding | Sized]:
    requests = trial.requests
    causes = Counter(requests.error[~trial.ok & (requests.status != "cancelled")])
    if causes:
        listed = "; ".join(f"{number} x {cause}" for cause, number in causes.most_common(3))
        detail = f"{causes.total()} of {len(requests)} requests failed: {listed}"
        yield Finding("requests_failed", "warning", detail).sized(causes.total() / len(requests))


def _cache_hits(trial: Trial) -> Iterator[Finding | Sized]:
    ok = trial.served.requests
    added_by_server = np.nan_to_num(ok.prompt_tokens - ok.planned_prompt_tokens).clip(min=0)
    unplanned = (ok.cached_tokens - ok.planned_cached_tokens - added_by_server)[ok.samples == 1]
    hits = unplanned[unplanned > _CHANCE_HITS]
    if len(hits):
        count = f"{len(hits)} of {len(trial.requests)} requests"
        detail = f"{count} found {hits.sum():.0f} unplanned tokens in the prefix cache, so prefill looks too fast"
        yield Finding("unplanned_cache_hits", "error", detail).sized(hits.sum())


def _batch_split(batch: Trial, streamed: Streamed) -> Iterator[Finding | Sized]:
    """The first tokens are taken to come from several steps if they are more than half a step apart."""
    boundary = prefill_end(batch)
    if boundary is None:
        return
    requests, steps_s = batch.requests, streamed.tpot_s
    steps_s = steps_s[~np.isnan(steps_s)]
    if not len(steps_s) or np.ptp(requests.first_s) <= np.median(steps_s) / 2:
        return
    early_share = streamed.between(until=boundary - CHUNK_RESOLUTION_S).tokens / requests.output_tokens.sum()
    first_token_share = requests.samples.sum() / requests.output_tokens.sum()
    detail = f"first tokens came in several steps: {early_share:.0%} of all tokens arrived inside prefill_latency"
    yield Finding("batch_split", "warning" if early_share - first_token_share > 0.1 else "info", detail).sized(
        early_share
    )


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


def _of_meter(
    meter: str, device: str, series: Series, start: float, end: float, record: RunRecord
) -> Iterator[Finding | Sized]:
    rows = series.between(start, end + 1 if meter in _LAGGING_METERS else end)
    values = series.value[rows]
    if meter == "gpu_throttled" and len(values):
        reasons = ", ".join(sorted(set(series.note[rows])))
        yield Finding("gpu_throttled", "warning", f"GPU {device} ran at lowered clocks: {reasons}")
    elif meter == "gpu_other_processes" and len(values):
        detail = f"another process is on GPU {device}, and its energy and memory are included"
        yield Finding("gpu_shared", "warning", detail)
    elif meter == "other_cpu" and len(values):
        if (cores := values.mean()) > max(0.5, 0.1 * record.hardware.cpu_count):
            yield Finding("busy_host", "warning", f"other processes kept {cores:.1f} cores busy").sized(cores)
    elif meter == "preemptions":
        before = series.value[max(rows.start - 1, 0)]
        if len(values) and values[-1] > before:
            count = values[-1] - before
            yield Finding("preempted", "info", f"the engine preempted requests {count:.0f} time(s)").sized(count)
    else:
        # A meter that died before the window counts too. But an engine is not on its GPU until it has loaded.
        rows = rows if meter == "gpu_process_memory" else slice(0, rows.stop)
        name = f"{meter} of GPU {device}" if device else meter
        for note in sorted(set(series.note[rows][np.isnan(series.value[rows])])):
            yield Finding("meter_fault", "warning", f"{name}: {note}")
