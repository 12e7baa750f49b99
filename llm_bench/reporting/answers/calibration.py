"""How well a calibration predicts the steps, and how far it got, in words."""

from __future__ import annotations

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.overview import CaseSeries
from llm_bench.reporting import phrases
from llm_bench.reporting.figures import number, value_of

_FAR_ENOUGH = 0.75  # of a limit. A forecast may go a little beyond the steps.


def calibration_sentences(series: CaseSeries) -> list[str]:
    row = next((row for row in series.rows.values() if row.cell(catalog.STEP_ERROR)), None)
    if row is None:
        return []
    metrics = catalog.STEP_ERROR, catalog.DECODE_ERROR, catalog.PREFILL_ERROR
    step, decode, prefill = (number(cell) for metric in metrics if (cell := row.cell(metric)))
    setting = row.case.record.setting
    limits = (
        (catalog.CALIBRATED_REQUESTS, setting("max_num_seqs"), "requests at once"),
        (catalog.CALIBRATED_TOKENS, setting("max_num_batched_tokens"), "tokens in a step"),
        (catalog.CALIBRATED_LENGTH, setting("max_model_len"), "tokens in a request"),
        (catalog.CALIBRATED_CONTEXT, setting("kv_cache_tokens"), "tokens in the KV cache"),
    )
    short = [
        f"{value_of(row, metric):,.0f} of {limit:,} {words}"
        for metric, limit, words in limits
        if limit and value_of(row, metric) < _FAR_ENOUGH * limit
    ]
    return [
        f"The step model predicts a step that it has not seen with a median error of {step}.",
        f"In 95% of whole trials, it is within {decode} for decoding and {prefill} for prefill.",
        f"It reached only {phrases.listed(short)}, and a larger scenario.budget_s goes further."
        if short
        else "It covers the engine up to its limits.",
        "To forecast with it, add backend.clock=virtual, and this folder as backend.step_model.",
    ]
