"""Compares the outputs of each case of an experiment with those of the first case that got the same requests."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from llm_bench.analysis import agreement
from llm_bench.analysis.agreement import Agreement, Read
from llm_bench.analysis.findings import CheckRow
from llm_bench.records import Point, Severity
from llm_bench.store.output_hashes import Hashes, LaunchOutputs
from llm_bench.store.run_record import Damaged, RunRecord

_BASES_KEPT = 8
_REQUESTS_LOOKED_AT = 200


def agreements(launches: Iterable[LaunchOutputs]) -> list[Agreement]:
    """`launches` are in the order in which they were planned."""
    cases: dict[str, list[LaunchOutputs]] = defaultdict(list)
    for launch in launches:
        if launch.spans and not launch.record.embeds:
            cases[launch.record.variant_id].append(launch)
    if len(cases) < 2:
        return []
    read_base = functools.lru_cache(_BASES_KEPT)(Read.of)
    senders = _FirstSenders()
    found = []
    for variant, of_case in cases.items():
        bases: dict[Point, str] = {}
        for launch in of_case:
            with contextlib.suppress(Damaged):  # in columns that no other figure needs
                ours = Read.of(launch)
                for point, hashes in ours.hashes.items():
                    base = bases.setdefault(point, senders.base_of(variant, point, hashes))
                    if base != variant:
                        found.append(
                            agreement.at_point(read_base(agreement.counterpart(launch, cases[base])), ours, point)
                        )
    return [each for each in found if each]


class _FirstSenders:
    """Which case first served each request, and first had each point."""

    def __init__(self) -> None:
        self._of_request: dict[float, str] = {}
        self._of_point: dict[Point, str] = {}

    def base_of(self, variant: str, point: Point, hashes: Hashes) -> str:
        """The earlier case that has most of these requests, or else this point. Without one, it is `variant` itself."""
        served = hashes.request_hash[hashes.status == "ok"][:_REQUESTS_LOOKED_AT].tolist()
        votes = Counter(self._of_request.setdefault(request, variant) for request in served)
        del votes[variant]
        first_at_point = self._of_point.setdefault(point, variant)
        return votes.most_common(1)[0][0] if votes else first_at_point


def findings(found: Agreement, records: Mapping[str, RunRecord], base_label: str) -> Iterator[CheckRow]:
    if found.why_unknown in (agreement.SAMPLED, agreement.SAMPLED_BY_SERVER, agreement.RANDOM_WEIGHTS):
        detail = f"output_agreement would mean nothing: {found.why_unknown}"
        yield CheckRow(found.run_id, None, "outputs_not_compared", "info", detail)
    if not found.first:
        return
    record, differing = records[found.run_id], found.compared - found.agreed
    severity: Severity = "warning" if record.model == records[found.base_id].model else "info"
    are_saved = record.config["workload"].get("save_outputs")
    texts = "Each run's outputs.jsonl has the texts." if are_saved else "workload.save_outputs=true keeps the texts."
    count = f"{differing:,} of {found.compared:,} outputs differ from those of {base_label}"
    detail = f"{agreement.with_batching(f'{count}. The first is that of {found.first}.', found.agreed)} {texts}"
    yield CheckRow(found.run_id, None, "outputs_differ", severity, detail, found.point, differing / found.compared)
