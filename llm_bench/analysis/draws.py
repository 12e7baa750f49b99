"""The random arrivals and lengths of a launch. Each repeat has its own, which the first release got wrong."""

from __future__ import annotations

from collections.abc import Iterator

from llm_bench.records import Finding
from llm_bench.store.run_record import RunRecord


def has_random_arrivals(record: RunRecord) -> bool:
    scenario = record.config["scenario"]
    has_rate = scenario.get("rate") or record.keys.scenario.name == "capacity"
    return bool(has_rate) and scenario.get("arrival") in ("poisson", "gamma")


def _is_random(record: RunRecord) -> bool:
    workload = record.config["workload"]
    return has_random_arrivals(record) or bool(workload.get("input_spread") or workload.get("output_spread"))


def replays_one_draw(record: RunRecord) -> bool:
    """A launch of the first release is known by its having no `environment`."""
    return record.environment is None and _is_random(record)


def are_shared(old: RunRecord, new: RunRecord) -> bool:
    """Whether each repeat of two cases has the same draws, so that pairing the repeats takes out their luck."""
    seeds = {str(record.config["workload"].get("seed") or 0) for record in (old, new)}
    return len(seeds) == 1 and all(_is_random(record) and not replays_one_draw(record) for record in (old, new))


def findings(record: RunRecord) -> Iterator[Finding]:
    if replays_one_draw(record) and record.keys.repeat:
        detail = "the release that measured this replayed one draw of the traffic, so the intervals are too narrow"
        yield Finding("same_draws", "warning", detail)
