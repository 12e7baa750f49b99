"""Which metrics apply to a launch, which of them lead the console and the report, and which the gate judges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure
from llm_bench.config.choices import SCENARIO
from llm_bench.records import Metric, Selector
from llm_bench.store.run_record import RunRecord, ScenarioMetrics

# An embedding generates nothing, so its prompt's tokens stand where output tokens would.
_STAND_INS = {
    catalog.OUTPUT_THROUGHPUT.name: catalog.PROMPT_THROUGHPUT.name,
    catalog.OUTPUT_TOKENS.name: catalog.PROMPT_TOKENS.name,
}
_OF_GENERATING = {
    *_STAND_INS,
    *(metric.name for metric in (
        catalog.TTFT, catalog.TPOT, catalog.ITL, catalog.TOKENS_PER_CHUNK, catalog.STEADY_OUTPUT_THROUGHPUT,
        catalog.DECODE_LATENCY, catalog.DECODE_THROUGHPUT, catalog.PREFILL_THROUGHPUT, catalog.DECODE_TIME,
        catalog.TTFT_OVERHEAD, catalog.TPOT_OVERHEAD,
    )),
}  # fmt: skip
_FOR_A_TRACE = {
    catalog.MAX_RATE.name: catalog.MAX_SPEED.name,
    catalog.MIN_MISSED_RATE.name: catalog.MIN_MISSED_SPEED.name,
}
_ALSO_BRIEF = ("request_throughput", "e2e_latency:p99")  # for embeddings, which have few other figures


def that_apply(figures: Iterable[Figure], record: RunRecord) -> Iterator[Figure]:
    if not record.embeds:
        return iter(figures)
    return (
        each
        for each in figures
        if each.metric.name not in _OF_GENERATING and each.part.phase not in ("prefill", "decode")
    )


def _applicable(of_generating: Iterable[Selector], record: RunRecord) -> list[Selector]:
    if record.config["scenario"].get("arrival") == "trace":
        of_generating = (Selector(_FOR_A_TRACE.get(name, name), stat) for name, stat in of_generating)
    if not record.embeds:
        return list(of_generating)
    renamed = (Selector(_STAND_INS.get(name, name), stat) for name, stat in of_generating)
    return [selector for selector in renamed if selector.metric not in _OF_GENERATING]


def _declared(record: RunRecord) -> ScenarioMetrics:
    """What a user's own scenario declares. It is empty for a packaged one, whose class is at hand."""
    return record.scenario_metrics or ScenarioMetrics()


def _packaged(record: RunRecord) -> Any:
    return SCENARIO.options_class(record.config["scenario"])


def metric_named(record: RunRecord, name: str, unit: str = "") -> Metric:
    found = catalog.find(name, _declared(record).own)
    return found if found and unit in ("", found.unit) else catalog.undeclared(name, unit)


def gated(record: RunRecord) -> list[Selector]:
    return _applicable(map(Selector.parse, _declared(record).gated or _packaged(record).gated_metrics), record)


def judged(record: RunRecord) -> list[Selector]:
    """What a gate and a history follow by default, beside the `tails`. Each has its `stat` filled in."""
    slo = [Selector(catalog.SLO_ATTAINMENT.name)] if any(record.slo_limits.values()) else []
    return list(dict.fromkeys(with_stats(record, [*slo, *gated(record)])))


def tails(record: RunRecord) -> list[Selector]:
    """The p99 of each distribution that is gated at its median."""
    main = judged(record)
    return [tail for name, stat in main if stat == "p50" and (tail := Selector(name, "p99")) not in main]


def main(record: RunRecord) -> Selector:
    """The figure by which one case is called faster or slower than another."""
    named = "" if _declared(record).gated else _packaged(record).main_metric
    return _applicable([Selector.parse(named)], record)[0] if named else gated(record)[0]


def measures_in_rounds(record: RunRecord) -> bool:
    return bool(_packaged(record).measures_in_rounds)


def headline(record: RunRecord) -> list[Selector]:
    """Those that the page shows. Each has its `stat` filled in."""
    return _in_full(record, _own_headline(record) or _usual_headline())


def brief(record: RunRecord) -> list[Selector]:
    """Those that the console shows as far as it has room, with the most telling first."""
    if not _declared(record).headline and _packaged(record).brief_metrics:
        own = _packaged(record).brief_metrics
        return _in_full(record, map(Selector.parse, (*own[:2], *_ALSO_BRIEF, *own[2:]) if record.embeds else own))
    return _in_full(record, [main(record), *_own_headline(record), *gated(record), *headline(record)])


def with_stats(record: RunRecord, selectors: Iterable[Selector]) -> list[Selector]:
    return [Selector(name, stat or metric_named(record, name).main_stat) for name, stat in selectors]


def _in_full(record: RunRecord, selectors: Iterable[Selector]) -> list[Selector]:
    return list(dict.fromkeys(with_stats(record, _applicable(selectors, record))))


def _own_headline(record: RunRecord) -> list[Selector]:
    return [Selector.parse(text) for text in _declared(record).headline or _packaged(record).headline_metrics]


def _usual_headline() -> list[Selector]:
    """For a user's scenario that names none: the main statistic of whatever a packaged scenario shows."""
    texts = [text for choice in SCENARIO.choices.values() for text in choice.options.headline_metrics]
    return [Selector(Selector.parse(text).metric) for text in texts]
