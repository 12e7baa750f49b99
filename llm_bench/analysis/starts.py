"""The figures of an engine's start. They depend on what the disk's cache held, which differs with a launch's place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from llm_bench.analysis.metrics import catalog
from llm_bench.records import Finding, Sized
from llm_bench.store.run_record import RunRecord

METRICS = {metric.name for metric in (catalog.LOAD_TIME, catalog.COLD_LATENCY, catalog.COLD_PREFILL_LATENCY)}
_COLD_BYTES = 64 << 20


def sets_the_caches(record: RunRecord) -> bool:
    """Whether its scenario makes each start cold or warm on purpose."""
    return bool(record.keys.scenario.name == "startup") or bool(
        record.is_job and record.config["scenario"].get("cold_caches")
    )


def found_disk_cold(record: RunRecord) -> bool:
    return (record.load_read_bytes or 0) > _COLD_BYTES and not sets_the_caches(record)


def findings(record: RunRecord) -> Iterator[Finding | Sized]:
    if found_disk_cold(record):
        mib = (record.load_read_bytes or 0) >> 20
        detail = f"the start read {mib:,} MiB from the disk, which lengthens its load_time"
        yield Finding("cold_disk", "info", detail).sized(mib)


def why_not_compared(metric: str, records: Iterable[RunRecord]) -> str:
    """Nothing if this metric of these launches can be compared."""
    if metric in METRICS and len(set(map(found_disk_cold, records))) > 1:
        return "the starts were not alike, since only some found the disk's cache cold. Use scenario=startup."
    return ""
