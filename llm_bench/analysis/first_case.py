"""Compares the outputs of each case of an experiment with those of the first case that got the same requests."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from llm_bench.analysis import agreement
from llm_bench.analysis.agreement import Agreement, Read
from llm_bench.analysis.findings import CheckRow
from llm_bench.records import Point, Severity
from llm_bench.store.output_hashes import LaunchOutputs
from llm_bench.store.run_record import Damaged, RunRecord

_BASES_KEPT = 8


def agreements(launches: Iterable[LaunchOutputs]) -> list[Agreement]:
    """`launches` are in the order in which they were planned."""
    cases: dict[str, list[LaunchOutputs]] = defaultdict(list)
    for launch in launches:
        if launch.spans and not launch.record.embeds:
            cases[launch.record.variant_id].append(launch)
    if len(cases) < 2:
        return []
    read_base = functools.lru_cache(_BASES_KEPT)(Read.of)
    first_with: dict[float | Point, str] = {}  # for a point's first request, and for a point
    found = []
    for variant, of_case in cases.items():
        bases: dict[Point, str] = {}
        for launch in of_case:
            with contextlib.suppress(Damaged):  # in columns that no other figure needs
                ours = Read.of(launch)
                for point, hashes in ours.hashes.items():
                    firsts = [first_with.setdefault(key, variant) for key in (float(hashes.request_hash[0]), point)]
                    base = bases.setdefault(point, next((each for each in firsts if each != variant), variant))
                    if base != variant:
                        found.append(
                            agreement.at_point(read_base(agreement.counterpart(launch, cases[base])), ours, point)
                        )
    return [each for each in found if each]


def findings(found: Agreement, records: Mapping[str, RunRecord], base_label: str) -> Iterator[CheckRow]:
    if found.why_unknown in (agreement.SAMPLED, agreement.RANDOM_WEIGHTS):
        detail = f"output_agreement would mean nothing: {found.why_unknown}"
        yield CheckRow(found.run_id, None, "outputs_not_compared", "info", detail)
    if not found.first:
        return
    record, differing = records[found.run_id], found.compared - found.agreed
    severity: Severity = "warning" if record.model == records[found.base_id].model else "info"
    are_saved = record.config["workload"].get("save_outputs")
    texts = "Each run's outputs.jsonl has the texts." if are_saved else "workload.save_outputs=true keeps the texts."
    detail = (
        f"{differing:,} of {found.compared:,} outputs differ from those of {base_label}. The first is that of "
        f"{found.first}. {agreement.BATCHING} {texts}"
    )
    yield CheckRow(found.run_id, None, "outputs_differ", severity, detail, found.point, differing / found.compared)
