"""What the work costs at `meters.price_per_hour`. Without that key, a cost is only that of the electricity."""

from __future__ import annotations

import math
from collections.abc import Iterator

from llm_bench.analysis.metrics import catalog, energy
from llm_bench.analysis.metrics.figure import WHOLE, Breakdown, Figure
from llm_bench.analysis.metrics.throughput import Throughput
from llm_bench.records import JOULES_PER_KWH
from llm_bench.store.stored import Run, Trial

_HOURS_IN_A_MONTH = 730


def spent(run: Run, seconds: float, trials: list[Trial], part: Breakdown = WHOLE) -> Figure:
    """On all of the launch's replicas for so long, and on the electricity of these trials if it has a price."""
    meters = run.record.keys.meters
    amount = (meters.price_per_hour or 0.0) * (run.record.setting("replicas") or 1) * seconds / 3600
    if meters.price_per_kwh is None:
        return Figure(catalog.JOB_COST, amount, part=part)
    joules = energy.total(run, [(trial.start, trial.end) for trial in trials], part)
    if joules.amount is None:
        return Figure(catalog.JOB_COST, note=f"the electricity is unknown: {joules.note}", part=part)
    amount += joules.amount * meters.price_per_kwh / JOULES_PER_KWH
    return Figure(catalog.JOB_COST, amount, method=joules.method, part=part)


def _unit_costs(money: Figure, requests: float, prompt_tokens: float, output_tokens: float) -> Iterator[Figure]:
    for metric, units in (
        (catalog.COST_PER_MILLION_TOKENS, output_tokens / 1e6),
        (catalog.COST_PER_MILLION_TOTAL_TOKENS, (prompt_tokens + output_tokens) / 1e6),
        (catalog.COST_PER_THOUSAND_REQUESTS, requests / 1e3),
    ):
        if math.isnan(units):
            yield Figure(metric, note="the tokens were not counted")
        else:
            yield Figure(metric, money.amount, units, method=money.method, note=money.note, why_empty="none was served")


def of_load(run: Run, trial: Trial, done: Throughput) -> Iterator[Figure]:
    """Only what was served counts, so failures make the rest dearer."""
    prompts, outputs = (done.total(tokens) for tokens in (done.requests.prompt_tokens, done.requests.output_tokens))
    if run.record.embeds:
        prompts, outputs = 0.0, prompts  # as for the energy, its prompts stand where output tokens would
    counted = math.nan if trial.served.token_method else outputs
    return _unit_costs(spent(run, done.seconds, [trial]), done.served, prompts, counted)


def of_search(run: Run, result: Trial) -> Iterator[Figure]:
    """At the load that a search has found, around the clock."""
    meters, found = run.record.keys.meters, {fact.metric: fact.value for fact in result.facts}
    if meters.price_per_hour is None:
        return
    note = "" if meters.price_per_kwh is None else "without the electricity"
    needed = found.get(catalog.REPLICAS_NEEDED.name)
    hourly = meters.price_per_hour * (needed or run.record.setting("replicas") or 1)
    if needed:
        yield Figure(catalog.COST_PER_MONTH, hourly * _HOURS_IN_A_MONTH, note=note)
    metrics = catalog.REQUEST_THROUGHPUT, catalog.PROMPT_THROUGHPUT, catalog.OUTPUT_THROUGHPUT
    requests, prompts, outputs = (found.get(metric.name) or math.nan for metric in metrics)
    if run.record.embeds:
        prompts, outputs = 0.0, prompts
    if requests > 0:
        yield from _unit_costs(Figure(catalog.JOB_COST, hourly / 3600, note=note), requests, prompts, outputs)
