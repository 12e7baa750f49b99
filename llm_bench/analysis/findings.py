"""Findings: what makes a figure invalid (`error`), doubtful (`warning`) or worth a word (`info`)."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from llm_bench.analysis import resources
from llm_bench.analysis.metrics import prefill_end
from llm_bench.config.options import each
from llm_bench.store.reader import Run, Trial

P99_REQUESTS = 100
_LATE_S = 0.005


class Finding(NamedTuple):
    run_id: str
    trial: int | None
    check: str
    severity: str
    detail: str


def _requests(trial: Trial) -> Iterator[tuple[str, str, str]]:
    all_, ok = trial.requests, trial.served.requests
    count = len(trial.ok)
    if causes := Counter(all_["error"][~trial.ok & (all_["status"] != "cancelled")]):
        listed = "; ".join(f"{number} x {cause}" for cause, number in causes.most_common(3))
        yield "requests_failed", "warning", f"{causes.total()} of {count} requests failed: {listed}"
    guessed = ok["counted_by"] == "chunks"
    if guessed.any():
        yield (
            "chunks_counted",
            "warning",
            "the server gives neither token ids nor usage, so chunks were counted as tokens",
        )
    elif np.isnan(trial.served.chunks["tokens"]).any():
        yield (
            "chunk_sizes_unknown",
            "info",
            "chunks hold several tokens, counted from usage. TPOT takes the first to hold one.",
        )
    for side, got, planned in (
        ("output", ok["output_tokens"], ok["planned_output_tokens"]),
        ("prompt", ok["prompt_tokens"], ok["planned_prompt_tokens"]),
    ):
        # A server may add a template or a start token to a prompt that it gets as text.
        wrong = np.flatnonzero(np.abs(got - planned) > 0 if side == "output" else got < planned)
        if len(wrong):
            example = f"{got[wrong[0]]:.0f} tokens, not {planned[wrong[0]]:.0f}"
            severity = "warning" if side == "prompt" or guessed.any() else "error"
            yield (
                "wrong_length",
                severity,
                f"{len(wrong)} of {count} requests had the wrong {side} length, such as {example}",
            )
    added = np.nan_to_num(ok["prompt_tokens"] - ok["planned_prompt_tokens"]).clip(min=0)
    # Two random prompts can share a first token, which a cache that matches single tokens will find.
    extra = (ok["cached_tokens"] - ok["planned_cached_tokens"] - added)[ok["samples"] == 1]
    if (hit := extra > 2).any():
        detail = f"{hit.sum()} of {count} requests found {extra[hit].sum():.0f} unplanned tokens in the prefix cache"
        yield "unplanned_cache_hits", "error", f"{detail}, so prefill looks too fast"


def _load(run: Run, trial: Trial) -> Iterator[tuple[str, str, str]]:
    requests, ok = trial.requests, trial.served.requests
    if trial.stopped:
        yield "stopped_early", "info", "the probe was stopped once it had missed, so its slowest requests are absent"
    boundary = prefill_end(trial) if trial.load == "batch" else None
    steps_s = requests["tpot_s"][~np.isnan(requests["tpot_s"])]
    if boundary and len(steps_s) and np.ptp(requests["first_s"]) > np.median(steps_s) / 2:
        early = trial.chunks["time"] < boundary - 1e-6
        share = np.nan_to_num(trial.chunks["tokens"][early], nan=1).sum() / requests["output_tokens"].sum()
        decoded = share - requests["samples"].sum() / requests["output_tokens"].sum()
        detail = f"first tokens came in several steps: {share:.0%} of all tokens arrived inside prefill_latency"
        yield "batch_split", "warning" if decoded > 0.1 else "info", detail
    if trial.load not in ("open", "closed") or not len(ok["first_s"]):
        return
    if len(ok["first_s"]) < P99_REQUESTS and not trial.stopped:
        yield "few_requests", "warning", f"p99 rests on {len(ok['first_s'])} requests, and needs {P99_REQUESTS} or more"
    if held := (requests["held_s"] > 0).sum():
        detail = f"{held} requests waited behind scenario.concurrency={trial.slots}: the client's cap limited the load"
        yield "client_limited", "warning", detail
    if run.info.get("blocking") or np.isnan(ok["first_s"]).all():
        return
    late_s = np.nanquantile(requests["sent_s"] - requests["due_s"] - requests["held_s"], 0.9)
    busy = (trial.client_cpu_s or 0) / (trial.end - trial.start)
    if late_s > max(_LATE_S, 0.1 * np.nanmedian(ok["first_s"] - ok["due_s"])) or busy > 0.9:
        who = "the client" if run.info.get("client_apart") else "the process of the driver and the engine's front end"
        detail = (
            f"{who} was the limit: it used {busy:.0%} of a core, and a tenth of requests left "
            f"{late_s * 1000:.1f} ms late or more"
        )
        yield "client_limited", "warning", detail


def _meters(run: Run, start: float, end: float) -> Iterator[tuple[str, str, str]]:
    cards = resources.devices(run)
    for (meter, device), series in run.series.items():
        if meter.startswith("gpu") and device not in cards:
            continue
        rows = resources.inside(series, start, end + (meter in ("other_cpu", "preemptions")))
        values, notes = series.value[rows], series.note[rows]
        if meter == "gpu_throttled" and len(values):
            yield "gpu_throttled", "warning", f"GPU {device} ran at lowered clocks: {', '.join(sorted(set(notes)))}"
        elif meter == "gpu_other_processes" and len(values):
            yield "gpu_shared", "warning", f"another process is on GPU {device}, and its energy and memory are included"
        elif meter == "other_cpu" and len(values):
            if (cores := values.mean()) > max(0.5, 0.1 * run.info["hardware"]["cpu_count"]):
                yield "busy_host", "warning", f"other processes kept {cores:.1f} cores busy"
        elif meter == "preemptions":
            before = series.value[max(rows.start - 1, 0)]
            if len(values) and values[-1] > before:
                yield "preempted", "info", f"the engine preempted requests {values[-1] - before:.0f} time(s)"
        else:
            upto = slice(0 if meter != "gpu_process_memory" else rows.start, rows.stop)
            for note in sorted(set(series.note[upto][np.isnan(series.value[upto])])):
                yield "meter_fault", "warning", f"{meter}{device and f' of GPU {device}'}: {note}"


def of_run(run: Run) -> Iterator[Finding]:
    for row in run.findings:
        yield Finding(run.id, None, row["check"], row["severity"], row["detail"])
    measured = [trial for trial in run.trials if trial.kind == "measure"]
    for trial in measured:
        if len(trial.load_only.ok):
            for found in (*_requests(trial.load_only), *_load(run, trial.load_only)):
                yield Finding(run.id, trial.number, *found)
    for found in _meters(run, measured[0].start, measured[-1].end) if measured else ():
        yield Finding(run.id, None, *found)


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Settings that both report, with other values. A GPU's cache differs by a few blocks from launch to launch."""

    def differs(key: str, a: Any, b: Any) -> bool:
        if key.startswith("kv_cache_") and a and b:
            return bool(abs(a - b) > 0.02 * a)
        return bool(a != b)

    return [key for key in first if key in second and differs(key, first[key], second[key])]


def across_runs(infos: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    started = {id: info for id, info in infos.items() if info.get("settings")}
    firsts: dict[str, str] = {}
    for id, info in started.items():
        # Against the first run of the same model. The key that is swept is a difference that the user chose.
        other = firsts.setdefault(str(info["config"]["backend"].get("model")), id)
        chosen = {key.rpartition(".")[2] for key in info["swept"]} | {"core"}
        ours, theirs = info["settings"], started[other]["settings"]
        if keys := [key for key in differing(ours, theirs) if key not in chosen]:
            listed = ", ".join(f"{key} is {ours[key]}, not {theirs[key]}" for key in keys)
            yield Finding(id, None, "settings_differ", "warning", f"against {started[other]['label']}: {listed}")
        for flag, what in (("simulated", "a simulated and a real device"), ("no_weights", "random and real weights")):
            if info.get(flag) != started[other].get(flag):
                yield Finding(id, None, "not_comparable", "warning", f"this experiment mixes {what}")
    yield from _shared_devices(started)


def _shared_devices(infos: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    def used(info: Mapping[str, Any]) -> set[Any]:
        if not info.get("local"):
            return set(each(info["config"]["backend"].get("base_url", [])))
        cores = {(info["hardware"]["host"], core) for core in info["hardware"]["cores"]}
        return set(info.get("engine_gpus") or cores)

    ordered = sorted((info["started_at"], id) for id, info in infos.items() if info.get("ended_at"))
    for place, (_, first) in enumerate(ordered):
        for started, second in itertools.islice(ordered, place + 1, None):
            if started >= infos[first]["ended_at"]:
                break
            if used(infos[first]) & used(infos[second]):
                for id, other in ((first, second), (second, first)):
                    yield Finding(id, None, "shared_device", "error", f"it shared its device with the run {other}")
