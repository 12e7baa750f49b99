"""vLLM's server unloads an adapter by forgetting its name. The other modes also free it in the workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from llm_bench.analysis.metrics import catalog
from llm_bench.records import Finding, UnloadAdapter
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Run

_ONLY_FORGETS = "vLLM's server only forgets an adapter's name, and frees nothing"


def _only_forgets(record: RunRecord) -> bool:
    return record.keys.backend.serving_mode == "server"


def findings(run: Run) -> Iterator[Finding]:
    kinds = {command.kind for trial in run.trials for command in trial.commands}
    if UnloadAdapter.kind in kinds and _only_forgets(run.record):
        detail = f"{_ONLY_FORGETS}, so unload_adapter_latency is not compared with the other modes'"
        yield Finding("unload_only_forgets", "info", detail)


def why_not_compared(metric: str, records: Iterable[RunRecord]) -> str:
    """Nothing if this metric of these launches can be compared."""
    if metric == catalog.UNLOAD_ADAPTER_LATENCY.name and len(set(map(_only_forgets, records))) > 1:
        return f"the modes do different work: {_ONLY_FORGETS}"
    return ""
