"""Latency and throughput: one definition of each, for every backend. docs/metrics.md gives them in words."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.figures import Figure, spread
from llm_bench.analysis.slo import Slo
from llm_bench.store.reader import Run, Trial

_FIRST_TOKEN_AFTER = {"load_adapter": "swap_ttft", "sync_weights": "sync_ttft", "wake": "wake_ttft"}
_NO_CHUNK_SIZES = "the server does not say how many tokens each chunk holds"


def latencies(trial: Trial) -> Iterator[Figure]:
    ok, sent = trial.served.requests, trial.requests
    times, same_stream = trial.served.gaps
    one_chunk = "no reply had a second chunk"
    yield spread("ttft", "s", ok["first_s"] - ok["due_s"])
    yield spread("tpot", "s", ok["tpot_s"].copy(), one_chunk, method=trial.served.counting)
    yield spread("itl", "s", np.diff(times)[same_stream], one_chunk)
    yield spread("e2e_latency", "s", ok["end_s"] - ok["due_s"])
    yield spread("send_lag", "s", sent["sent_s"] - sent["due_s"], "no request was sent")
    tokens = ok["output_tokens"].sum() if not trial.served.counting else None
    yield Figure("tokens_per_chunk", "tokens", tokens, over=ok["chunks"].sum(), stat="mean")


def totals(trial: Trial, slo: Slo) -> Iterator[Figure]:
    requests, ok, length_s = trial.requests, trial.ok, trial.end - trial.start
    tokens, method = requests["output_tokens"][ok].sum(), trial.served.counting
    yield Figure("requests_ok", "count", ok.sum(), "sum")
    yield Figure("requests_failed", "count", (~ok & (requests["status"] != "cancelled")).sum(), "sum")
    yield Figure("output_tokens", "count", tokens, "sum", method=method)
    yield Figure("output_throughput", "tokens/s", tokens, over=length_s, method=method)
    yield Figure("request_throughput", "requests/s", ok.sum(), over=length_s)
    if slo:
        due = requests["due_s"]
        met = slo.met(ok, requests["first_s"] - due, requests["tpot_s"], requests["end_s"] - due).sum()
        yield Figure("goodput", "requests/s", met, over=length_s)
        yield Figure("slo_attainment", "share", met, over=(requests["status"] != "cancelled").sum())


def cache_hits(trial: Trial) -> Iterator[Figure]:
    ok = trial.served.requests
    for metric, hits, of, why in (
        ("planned_cache_hit_rate", "planned_cached_tokens", "planned_prompt_tokens", "none is planned for real text"),
        ("cache_hit_rate", "cached_tokens", "prompt_tokens", "the backend does not report cached tokens"),
    ):
        cached, total = ok[hits].sum(), ok[of].sum()
        yield (
            Figure(metric, "share", None, note=why)
            if np.isnan(cached + total)
            else Figure(metric, "share", cached, over=total)
        )


def prefill_end(trial: Trial) -> float | None:
    """When the last request of a batch got its first token; None unless all were served."""
    first = trial.requests["first_s"]
    return float(first.max()) if len(first) and trial.ok.all() and not np.isnan(first).any() else None


def decode_tokens(trial: Trial, after: float) -> float | None:
    later = trial.chunks["time"] > after + 1e-6  # chunk times are rounded to microseconds
    tokens = float(trial.chunks["tokens"][later].sum(dtype=float))
    if np.isnan(tokens) and (~later).sum() == len(trial.ok):  # only first chunks came before, of one token each
        tokens = trial.requests["output_tokens"].sum() - len(trial.ok)
    return None if np.isnan(tokens) else tokens


def phases(trial: Trial) -> Iterator[Figure]:
    prefill_s = decode_s = prompt = decoded = None
    note = decode_note = "a request of the batch failed"
    if (boundary := prefill_end(trial)) is not None:
        prefill_s, note, decode_note = boundary - trial.start, "", "the batch generated nothing after its first tokens"
        prompt = trial.requests["prompt_tokens"].sum()
        if (end := trial.requests["end_s"].max()) > boundary:
            decode_s, decoded = end - boundary, decode_tokens(trial, boundary)
            decode_note = _NO_CHUNK_SIZES if decoded is None else ""
    yield Figure("prefill_latency", "s", prefill_s, note=note)
    yield Figure("decode_latency", "s", decode_s, note="" if decode_s else decode_note)
    if prompt is not None and np.isnan(prompt):
        prompt, note = None, "the prompts' lengths are unknown"
    yield Figure("prefill_throughput", "tokens/s", prompt, over=prefill_s or 1, note=note)
    yield Figure("decode_throughput", "tokens/s", decoded, over=decode_s or 1, note=decode_note, method=trial.counting)


def overhead(trial: Trial) -> Iterator[Figure]:
    """Over the whole pass, since a front end that lags merges steps and would make the later ones look short."""
    tokens, length_s = trial.requests["output_tokens"], trial.end - trial.start if trial.ok.all() else None
    yield Figure("step_time", "s", length_s, over=(tokens / trial.requests["samples"]).max())
    yield Figure("time_per_token", "s", length_s, over=tokens.sum())


def steady_state(trial: Trial) -> Iterator[Figure]:
    """From the first completion, when the load has built up, to the last request sent, when it starts to drain."""
    ok, tokens, length_s = trial.served.requests, None, 1.0
    note = "the load was not held for the length of one request. Send more requests."
    if len(ok["end_s"]):
        start, end = ok["end_s"].min(), np.nanmax(trial.requests["sent_s"])
        if end - start >= np.median(ok["end_s"] - ok["sent_s"]):
            time = trial.served.chunks["time"]
            inside = trial.served.chunks["tokens"][(time > start) & (time <= end)].sum(dtype=float)
            tokens, length_s, note = (None, 1.0, _NO_CHUNK_SIZES) if np.isnan(inside) else (inside, end - start, "")
    yield Figure("steady_output_throughput", "tokens/s", tokens, over=length_s, note=note, method=trial.served.counting)


def operations(trial: Trial) -> Iterator[Figure]:
    """What the trial's commands took, and what they cost the requests around them."""
    for row in trial.commands:
        if row["command"] != "measure_memory":
            seconds = float(row["end_s"]) - float(row["sent_s"])
            yield spread(f"{row['command']}_latency", "s", np.array([seconds]), phase=row["phase"])
            if row["bytes"]:
                yield Figure("sync_bandwidth", "bytes/s", float(row["bytes"]), over=seconds)
    lead = next((row for row in trial.commands if row["command"] in _FIRST_TOKEN_AFTER), None)
    probes = trial.requests["probe"] == 1
    if lead is None or not probes.any():
        return
    sent = float(lead["sent_s"])
    yield spread(_FIRST_TOKEN_AFTER[lead["command"]], "s", trial.requests["first_s"][probes][:1] - sent)
    if trial.load == "background":
        times, same_stream = trial.load_only.served.gaps
        until = trial.requests["sent_s"][probes][0]
        gaps, during = np.diff(times), same_stream & (times[:-1] <= until) & (times[1:] >= sent)
        usual = gaps[same_stream & ~during]
        excess = [max(0.0, gaps[during].max() - np.median(usual))] if during.any() and len(usual) else []
        yield spread("stall", "s", np.array(excess), "no request ran through the command. Raise workload.output_len.")


def facts(trial: Trial) -> Iterator[Figure]:
    for row in trial.facts:
        value = float(row["value"]) if row["value"] else None
        yield Figure(row["metric"], row["unit"], value, phase=row["phase"], note=row["note"])


def measured(run: Run, trial: Trial) -> Iterator[Figure]:
    """Every figure of a measured trial that comes from requests and commands."""
    load, slo = trial.load_only, Slo(**run.info["config"]["scenario"].get("slo", {}))
    yield from operations(trial)
    if not len(load.ok):
        return
    if trial.load == "batch":
        yield from phases(load)
        yield from overhead(load) if run.info.get("simulated") else ()
    yield from latencies(load)
    yield from totals(load, slo)
    if trial.load in ("closed", "open"):
        yield from steady_state(load)
    yield from cache_hits(load)
    replicas, adapters = load.requests["replica"], load.requests["adapter"]
    parts = [
        ("replica", str(int(replica)), replicas == replica) for replica in np.unique(replicas[~np.isnan(replicas)])
    ]
    if "adapters" in trial.point:
        parts += [("adapter", name, adapters == name) for name in sorted(set(adapters) - {""})]
    for breakdown, name, mask in parts:
        part = load.only(mask)
        for figure in (*latencies(part), *totals(part, slo)):
            setattr(figure, breakdown, name)
            yield figure


def cold_pass(trial: Trial) -> Iterator[Figure]:
    boundary = prefill_end(trial)
    note = "" if boundary else "a request of the batch failed"
    yield Figure("cold_prefill_latency", "s", boundary and boundary - trial.start, note=note)
    yield Figure("cold_latency", "s", boundary and trial.end - trial.start, note=note)
