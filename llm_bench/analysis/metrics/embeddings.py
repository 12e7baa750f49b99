"""Which figures an embedding has. It generates nothing, so its prompt's tokens stand where output tokens would."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure
from llm_bench.analysis.metrics.throughput import Throughput
from llm_bench.records import Selector
from llm_bench.store.run_record import RunRecord

_STAND_INS = {
    catalog.OUTPUT_THROUGHPUT.name: catalog.PROMPT_THROUGHPUT.name,
    catalog.OUTPUT_TOKENS.name: catalog.PROMPT_TOKENS.name,
}
_OF_GENERATING = {
    *_STAND_INS,
    *(metric.name for metric in (
        catalog.TTFT, catalog.TPOT, catalog.ITL, catalog.TOKENS_PER_CHUNK, catalog.STEADY_OUTPUT_THROUGHPUT,
        catalog.DECODE_LATENCY, catalog.DECODE_THROUGHPUT, catalog.PREFILL_THROUGHPUT,
    )),
}  # fmt: skip


def that_apply(figures: Iterable[Figure], record: RunRecord) -> Iterator[Figure]:
    if not record.embeds:
        return iter(figures)
    return (
        each
        for each in figures
        if each.metric.name not in _OF_GENERATING and each.part.phase not in ("prefill", "decode")
    )


def selectors(of_generating: Iterable[Selector], record: RunRecord) -> list[Selector]:
    if not record.embeds:
        return list(of_generating)
    renamed = (Selector(_STAND_INS.get(name, name), stat) for name, stat in of_generating)
    return [selector for selector in renamed if selector.metric not in _OF_GENERATING]


def tokens(done: Throughput, record: RunRecord) -> float:
    """Those that energy is divided by. NaN if they are unknown."""
    return done.total(done.requests.prompt_tokens if record.embeds else done.requests.output_tokens)
