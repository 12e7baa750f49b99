"""The figures that come from a trial's requests: latency and throughput, in the same way for every backend."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.cache import cache_hit_rates
from llm_bench.analysis.metrics.conversations import conversation_figures
from llm_bench.analysis.metrics.figure import WHOLE, Breakdown, Figure, distribution
from llm_bench.analysis.metrics.slo import Slo
from llm_bench.analysis.metrics.streams import CHUNK_RESOLUTION_S, Streamed, came_in_one_piece, parts
from llm_bench.analysis.metrics.throughput import Throughput
from llm_bench.records import Load, Metric
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Array, Requests, Trial

_MOST_UNFINISHED = 0.05
_MOST_IN_ONE_PIECE = 0.01  # of the replies. So few count as missing an SLO on TPOT.
_BATCH_FAILED = "a request of the batch failed"
_STOPPED = "the trial was stopped early, so its slowest requests are absent"
_COUNTED_SO_FAR = (catalog.REQUESTS_OK, catalog.REQUESTS_FAILED, catalog.OUTPUT_TOKENS, catalog.SEND_LAG)
UNCOUNTED = "the server does not say how many tokens its replies have"
STALLED = "the client stood still during the trial"
PAUSED = "the command was suspended during the trial"
OVER_THE_WINDOW = {
    metric.name
    for metric in (catalog.OUTPUT_THROUGHPUT, catalog.PROMPT_THROUGHPUT, catalog.REQUEST_THROUGHPUT, catalog.GOODPUT)
}
_ONE_PIECE = "the replies came in one piece, so the time between their tokens is unknown"
_UNSEEN = "the server does not send its reasoning tokens"
_NO_CHUNK_SIZES = "the server does not say how many tokens each chunk holds"


def moments(trial: Trial) -> list[float]:
    """Those between which `of_requests` counts the chunks of a trial."""
    if trial.is_loop:
        return list(steady_span(trial) or ())
    boundary = prefill_end(trial) if trial.load == Load.BATCH else None
    return [] if boundary is None else [boundary - CHUNK_RESOLUTION_S, boundary + CHUNK_RESOLUTION_S]


def request_figures(trial: Trial, streamed: Streamed, record: RunRecord) -> Iterator[Figure]:
    """`trial` has measured requests."""
    for figure in _of_requests(trial.measured, Throughput.of(trial, streamed), streamed, record):
        if trial.stopped and figure.metric not in _COUNTED_SO_FAR:
            samples = None if figure.samples is None else np.empty(0)
            yield Figure(figure.metric, samples=samples, n=0, note=_STOPPED, part=figure.part)
        elif not (trial.is_partial and trial.load == Load.BATCH and figure.metric.name in OVER_THE_WINDOW):
            yield without_uncounted(figure)


def _of_requests(trial: Trial, done: Throughput, streamed: Streamed, record: RunRecord) -> Iterator[Figure]:
    slo = Slo(**record.slo_limits)
    if trial.load == Load.BATCH and not trial.is_partial:
        yield from _batch_phases(trial, streamed)
        if record.simulated and not record.forecast:
            yield from _engine_overhead(trial)
    yield from _latencies(trial, streamed.tpot_s, streamed.gaps.get(WHOLE))
    yield from _totals(trial, done, streamed.tpot_s, slo)
    yield from _of_prompts(trial, done, record)
    yield from _valid_outputs(trial)
    yield from conversation_figures(trial)
    if record.client_apart and not np.isnan(trial.requests.resent).any():
        yield Figure(catalog.REQUESTS_RESENT, trial.requests.resent.sum())
    if trial.is_loop:
        yield _steady_throughput(trial, done, streamed)
        yield Figure(catalog.MEASURED_TIME, trial.length_s)
    if trial.load == Load.OPEN:
        yield _offered_rate(trial, done.seconds)
    yield from cache_hit_rates(trial)
    done_by = dict(parts(done.requests, trial.point))
    for part, mask in parts(trial.requests, trial.point):
        own = done.only(done_by.get(part, np.zeros(len(done.requests), bool)))
        share, tpot_s = trial.only(mask), streamed.tpot_s[mask[trial.ok]]
        for figure in (
            *_latencies(share, tpot_s, streamed.gaps.get(part)),
            *_totals(share, own, tpot_s, slo),
            *_of_prompts(share, own, record),
        ):
            figure.part = part
            yield figure


def _latencies(trial: Trial, tpot_s: Array, gaps: Figure | None) -> Iterator[Figure]:
    served = trial.served
    ok = served.requests
    any_in_one_piece = came_in_one_piece(served).any()
    why_no_gaps = _ONE_PIECE if any_in_one_piece else "no reply had a second chunk"
    any_failed = not trial.ok.all() and bool((~trial.ok & (trial.requests.status != "cancelled")).any())
    tpot = distribution(catalog.TPOT, tpot_s.copy(), why_no_gaps, served.token_method)
    if tpot.n and any_in_one_piece:
        tpot.note = "without the replies that came in one piece"
    for figure in (
        _ttft(served),
        tpot,
        gaps if gaps and gaps.n else distribution(catalog.ITL, np.empty(0), why_no_gaps),
        distribution(catalog.E2E_LATENCY, ok.since_due(ok.end_s)),
        *_answer_ttft(served),
    ):
        figure.is_of_survivors = any_failed
        yield figure
    yield distribution(catalog.SEND_LAG, trial.requests.since_due(trial.requests.sent_s), "no request was sent")
    tokens = None if served.token_method else ok.output_tokens.sum() - ok.unseen_tokens.sum()
    yield Figure(catalog.TOKENS_PER_CHUNK, tokens, over=ok.chunks.sum())


def _ttft(served: Trial) -> Figure:
    figure = distribution(catalog.TTFT, served.requests.since_due(served.requests.first_s))
    if served.requests.hides_reasoning.any():
        figure.note = f"it includes reasoning, since {_UNSEEN}"
    return figure


def _answer_ttft(served: Trial) -> Iterator[Figure]:
    ok = served.requests
    if ok.reasoned.any():
        answered_s = np.where(ok.reasoned, ok.answer_s, ok.first_s)
        figure = distribution(catalog.ANSWER_TTFT, ok.since_due(answered_s), "every reply ended while it was reasoning")
        if 0 < figure.n < len(ok):
            figure.note = "only of the replies that reached an answer"
        yield figure


def meets_slo(served: Trial, tpot_s: Array, slo: Slo) -> Array:
    ok = served.requests
    one_piece = came_in_one_piece(served)
    return slo.met(~ok.stalled, ok.first_s - ok.due_s, tpot_s, ok.end_s - ok.due_s, one_piece)


def judged_by_slo(requests: Requests) -> Array:
    return (requests.status != "cancelled") & ~(requests.stalled & (requests.status == "ok"))


def _totals(trial: Trial, done: Throughput, tpot_s: Array, slo: Slo) -> Iterator[Figure]:
    ok, method = trial.served.requests, trial.served.token_method
    failed = (trial.requests.status != "cancelled").sum() - len(ok)
    yield Figure(catalog.REQUESTS_OK, len(ok))
    yield Figure(catalog.REQUESTS_FAILED, failed)
    yield Figure(catalog.OUTPUT_TOKENS, ok.output_tokens.sum(), method=method)
    yield Figure(catalog.OUTPUT_THROUGHPUT, done.total(done.requests.output_tokens), over=done.seconds, method=method)
    yield Figure(catalog.REQUEST_THROUGHPUT, done.served, over=done.seconds)
    if slo:
        met, judged = meets_slo(trial.served, tpot_s, slo).sum(), judged_by_slo(trial.requests).sum()
        if slo.tpot and (why := _why_no_tpot(trial.served)):
            yield from (Figure(metric, note=why) for metric in (catalog.GOODPUT, catalog.SLO_ATTAINMENT))
            return
        yield Figure(catalog.GOODPUT, met * done.served / max(1, judged - failed), over=done.seconds)
        if trial.unfinished > _MOST_UNFINISHED * judged:
            yield Figure(
                catalog.SLO_ATTAINMENT, note=f"{trial.unfinished:,} requests were in flight, and may have missed"
            )
        else:
            yield Figure(catalog.SLO_ATTAINMENT, met, over=judged)


def _why_no_tpot(served: Trial) -> str:
    if served.token_method:
        return UNCOUNTED
    return _ONE_PIECE if came_in_one_piece(served).sum() > _MOST_IN_ONE_PIECE * len(served.requests) else ""


def without_uncounted(figure: Figure) -> Figure:
    """A chunk may hold any number of tokens, so a count of chunks cannot stand for them."""
    if figure.method != "chunks":
        return figure
    return Figure(
        figure.metric, samples=None if figure.samples is None else np.empty(0), n=0, note=UNCOUNTED, part=figure.part
    )


def _of_prompts(trial: Trial, done: Throughput, record: RunRecord) -> Iterator[Figure]:
    if not (record.embeds or record.is_job or record.config["workload"].get("images")):
        return
    tokens, in_time = trial.served.requests.prompt_tokens.sum(), done.total(done.requests.prompt_tokens)
    note = "the prompts' lengths are unknown" if np.isnan(tokens + in_time) else ""
    yield Figure(catalog.PROMPT_TOKENS, None if note else tokens, note=note)
    yield Figure(catalog.PROMPT_THROUGHPUT, None if note else in_time, over=done.seconds, note=note)


def _valid_outputs(trial: Trial) -> Iterator[Figure]:
    valid = trial.requests.valid_outputs
    if (has_schema := ~np.isnan(valid)).any():
        samples = trial.requests.samples[has_schema].sum()
        yield Figure(
            catalog.VALID_OUTPUT_RATE, valid[has_schema].sum(), over=samples, is_of_survivors=not trial.ok.all()
        )


def _offered_rate(trial: Trial, counted_s: float) -> Figure:
    if trial.paused_s is not None:
        return Figure(catalog.OFFERED_RATE, note=PAUSED)
    if trial.is_steady:
        return Figure(catalog.OFFERED_RATE, len(trial.requests), over=counted_s)
    first, last = trial.requests.due_s.min(), trial.requests.due_s.max()
    if first == last:
        return Figure(catalog.OFFERED_RATE, note="all requests were due at the same time")
    stalled_s = sum(ended - began for began, ended in trial.stalls if first < began and ended < last)
    return Figure(catalog.OFFERED_RATE, len(trial.requests) - 1, over=float(last - first) - stalled_s)


def steady_span(trial: Trial) -> tuple[float, float] | None:
    """From the first completion, when the load has built up, to the last request sent, when it starts to drain."""
    if trial.is_steady:
        return trial.start, trial.end
    ok = trial.served.requests
    if not len(ok) or np.isnan(ok.sent_s).any():
        return None
    start, end = ok.end_s.min(), min(np.nanmax(trial.requests.sent_s), trial.complete_until)
    return None if end - start < np.median(ok.end_s - ok.sent_s) else (start, end)


def _steady_throughput(trial: Trial, done: Throughput, streamed: Streamed) -> Figure:
    ok = trial.served.requests
    figure = Figure(catalog.STEADY_OUTPUT_THROUGHPUT, method=trial.served.token_method)
    if trial.paused_s is not None:
        figure.note = PAUSED
    elif trial.is_steady:
        figure.amount, figure.over = done.total(done.requests.output_tokens), done.seconds
    elif trial.stalls:
        figure.note = STALLED
    elif (span := steady_span(trial)) is None:
        figure.note = "the load was not held for the length of one request. Send more requests."
    elif not (arrived := streamed.between(*span)).sizes_are_known:
        figure.note = _NO_CHUNK_SIZES
    elif ok.hides_reasoning.any():
        figure.note = _UNSEEN
    else:
        start, end = span
        figure.amount = arrived.tokens + ok.unseen_tokens[(ok.end_s > start) & (ok.end_s <= end)].sum()
        figure.over = end - start
    return figure


def prefill_end(batch: Trial) -> float | None:
    """When every request of a batch had its first token. None unless all were served, and that could be seen."""
    if batch.is_partial:
        return None
    first_s = batch.requests.first_s
    if len(first_s) and batch.ok.all() and not np.isnan(first_s).any() and not _why_no_phases(batch):
        return float(first_s.max())
    return None


def _why_no_phases(batch: Trial) -> str:
    """For a served batch whose first chunks came long after its first tokens were made."""
    if batch.requests.hides_reasoning.any():
        return _UNSEEN
    return _ONE_PIECE if came_in_one_piece(batch).all() else ""


def decode_tokens(batch: Trial, streamed: Streamed, boundary: float) -> float | None:
    after = boundary + CHUNK_RESOLUTION_S
    if (later := streamed.between(after)).sizes_are_known:
        return later.tokens + float(batch.requests.unseen_tokens.sum())
    if (firsts := streamed.between(until=after)).chunks == len(batch.requests):
        # A first chunk of unknown size is taken to hold one token.
        return float(batch.requests.output_tokens.sum() - (firsts.tokens if firsts.sizes_are_known else firsts.chunks))
    return None


def _without_phases(batch: Trial, metric: Metric, part: Breakdown = WHOLE) -> Figure:
    return Figure(metric, note=(batch.ok.all() and _why_no_phases(batch)) or _BATCH_FAILED, part=part)


def _batch_phases(batch: Trial, streamed: Streamed) -> Iterator[Figure]:
    boundary = prefill_end(batch)
    prefill_latency, prefill_throughput = _prefill(batch, boundary)
    decode_latency, decode_throughput = _decode(batch, streamed, boundary)
    decode_throughput.method = batch.token_method
    yield from (prefill_latency, decode_latency, prefill_throughput, decode_throughput)


def _prefill(batch: Trial, boundary: float | None) -> tuple[Figure, Figure]:
    latency, throughput = catalog.PREFILL_LATENCY, catalog.PREFILL_THROUGHPUT
    if boundary is None:
        return _without_phases(batch, latency), _without_phases(batch, throughput)
    seconds, tokens = boundary - batch.start, batch.requests.prompt_tokens.sum()
    if np.isnan(tokens):
        return Figure(latency, seconds), Figure(throughput, note="the prompts' lengths are unknown")
    return Figure(latency, seconds), Figure(throughput, tokens, over=seconds)


def _decode(batch: Trial, streamed: Streamed, boundary: float | None) -> tuple[Figure, Figure]:
    latency, throughput = catalog.DECODE_LATENCY, catalog.DECODE_THROUGHPUT
    if boundary is None:
        return _without_phases(batch, latency), _without_phases(batch, throughput)
    seconds = batch.requests.end_s.max() - boundary
    if seconds <= 0:
        note = "the batch generated nothing after its first tokens"
        return Figure(latency, note=note), Figure(throughput, note=note)
    tokens = decode_tokens(batch, streamed, boundary)
    if tokens is None:
        return Figure(latency, seconds), Figure(throughput, note=_NO_CHUNK_SIZES)
    return Figure(latency, seconds), Figure(throughput, tokens, over=seconds)


def _engine_overhead(batch: Trial) -> Iterator[Figure]:
    """Over the whole batch, since a front end that lags merges steps and would make the later ones look short."""
    tokens = batch.requests.output_tokens
    length_s = batch.length_s if batch.ok.all() else None
    yield Figure(catalog.STEP_TIME, length_s, over=(tokens / batch.requests.samples).max())
    yield Figure(catalog.TIME_PER_TOKEN, length_s, over=tokens.sum())


def cold_batch_figures(batch: Trial, made_up: bool) -> Iterator[Figure]:
    """`made_up` says that it was other work than its point's, as it is with a file, whose rows it must not use up."""
    boundary = prefill_end(batch)
    part = Breakdown(phase="made_up_prompts") if made_up else WHOLE
    if boundary is None:
        yield _without_phases(batch, catalog.COLD_PREFILL_LATENCY, part)
    else:
        yield Figure(catalog.COLD_PREFILL_LATENCY, boundary - batch.start, part=part)
    if batch.ok.all():
        yield Figure(catalog.COLD_LATENCY, batch.length_s, part=part)
    else:
        yield Figure(catalog.COLD_LATENCY, note=_BATCH_FAILED, part=part)
