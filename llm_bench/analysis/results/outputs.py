"""Whether two launches gave the same outputs to the same requests."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure
from llm_bench.records import Point, Severity
from llm_bench.records.findings import OUTPUTS_DIFFER, OUTPUTS_NOT_COMPARED
from llm_bench.records.observations import draws_experts
from llm_bench.records.outputs import EMPTY_TEXT_HASH
from llm_bench.records.words import counted
from llm_bench.store.output_hashes import Hashes, LaunchOutputs
from llm_bench.store.run_record import Damaged, RunRecord
from llm_bench.store.table import Array

BATCHING = "Batching alone can change a token, and with it the rest of a reply."
SIMULATED = "the simulated device has no model, so its outputs mean nothing"
SAMPLED = "the outputs are sampled, so they differ by chance. Set workload.temperature=0."
SAMPLED_BY_SERVER = "the outputs may be sampled, since the server was not sent a temperature of 0"
RANDOM_WEIGHTS = "the weights are random, and not the same on both sides. Set backend.no_weights=false."
DRAWN_EXPERTS = "each token's experts are drawn at random. Set backend.no_weights=false."
OTHER_REQUESTS = "the two did not get the same requests"
_FRESH_PROMPTS = (
    f"{OTHER_REQUESTS}, since a running server gets new prompts. Run both in one command on separate servers, or set "
    "workload.reuse_prompts=true."
)
_NO_OUTPUT = "a backend gives no output unless workload.save_outputs is set"
OTHER_FORMS = "one side gives plain text, and the other token ids, or reasoning and tool calls apart"
_LEAST_COVERED = 0.9  # timed trials end at other requests, so a few of each side have no counterpart
# Each backend draws its random weights from a fixed seed, tensor by tensor. These decide what it then draws.
_SHAPE_OF_WEIGHTS = ("device", "dtype", "quantization", "tensor_parallel_size", "weights_bytes")
_BASES_KEPT = 8
_REQUESTS_LOOKED_AT = 200


class Differing(NamedTuple):
    request: int
    base_request: int
    source_line: int | None

    def __str__(self) -> str:
        if self.source_line is not None:
            return f"line {self.source_line} of the file (request {self.request})"
        against = "" if self.request == self.base_request else f" (the base's {self.base_request})"
        return f"request {self.request}{against}"


@dataclass
class Agreement:
    """Of one launch with one of the base, at one point."""

    run_id: str
    base_id: str
    point: Point
    why_unknown: str = ""
    is_left_to_chance: bool = False  # the outputs are sampled, or the weights random
    agreed: int = 0
    compared: int = 0
    expected: int = 0  # how many would have been compared, had both sides served the same requests
    failed: int = 0  # the requests that only the base served
    unlike: int = 0  # the outputs whose form only one side has
    first: Differing | None = None
    by_trial: dict[int, tuple[int, int]] = field(default_factory=dict)  # how many agreed, and of how many

    def figure(self, trial: int | None = None) -> Figure:
        if why_unknown := self.why_unknown or Total.of([self]).why_too_few:
            return Figure(catalog.OUTPUT_AGREEMENT, note=why_unknown)
        agreed, compared = (self.agreed, self.compared) if trial is None else self.by_trial[trial]
        note = f"without {counted(self.unlike, 'output')} for which {OTHER_FORMS}" if self.unlike else ""
        return Figure(
            catalog.OUTPUT_AGREEMENT, agreed, over=compared, n=compared, note=note, is_of_survivors=self.failed > 0
        )


class Total(NamedTuple):
    """Of several launches or points. It is unknown only if all of them are."""

    why_unknown: str
    agreed: int = 0
    compared: int = 0
    expected: int = 0
    failed: int = 0
    unlike: int = 0
    first: Differing | None = None

    @classmethod
    def of(cls, parts: Sequence[Agreement]) -> Total:
        return cls(
            why_unknown=parts[0].why_unknown if all(each.why_unknown for each in parts) else "",
            agreed=sum(each.agreed for each in parts),
            compared=sum(each.compared for each in parts),
            expected=sum(max(each.expected, each.compared) for each in parts),
            failed=sum(each.failed for each in parts),
            unlike=sum(each.unlike for each in parts),
            first=next((each.first for each in parts if each.first), None),
        )

    @property
    def share(self) -> float:
        return self.agreed / self.compared

    @property
    def why_too_few(self) -> str:
        """Nothing if the requests that were compared can stand for all."""
        if self.compared >= _LEAST_COVERED * self.expected:
            return ""
        return f"only {self.compared:,} of {self.expected:,} requests could be compared, and {self.agreed:,} agreed"


def all_of(count: int) -> str:
    return "the one request" if count == 1 else f"all {count:,} requests"


def with_batching(text: str, agreed: int) -> str:
    """Batching changes a few outputs, and so does not explain that none agrees."""
    return f"{text} {BATCHING}" if agreed else text


class Read(NamedTuple):
    launch: LaunchOutputs
    hashes: Mapping[Point, Hashes]

    @classmethod
    def of(cls, launch: LaunchOutputs) -> Read:
        return cls(launch, launch.read())


def counterpart(launch: LaunchOutputs, of_base: Sequence[LaunchOutputs]) -> LaunchOutputs:
    """Made-up prompts differ from one repeat to the next."""
    return next((each for each in of_base if each.record.keys.repeat == launch.record.keys.repeat), of_base[0])


def at_point(base: Read, candidate: Read, point: Point) -> Agreement | None:
    """None if the base has no launch that was meant to get these requests."""
    old, new = base.launch.record, candidate.launch.record
    ours = candidate.hashes[point]
    agreement = Agreement(candidate.launch.run_id, base.launch.run_id, point, _why_meaningless(old, new))
    agreement.expected = _ended(ours)
    agreement.is_left_to_chance = bool(agreement.why_unknown) and not (old.simulated or new.simulated)
    if agreement.why_unknown:
        return agreement
    if not base.hashes:
        return None
    theirs = base.hashes.get(point) or Hashes.joined(list(base.hashes.values()))
    if not np.isin(ours.request_hash, theirs.request_hash).any():
        is_fresh = old.seed != new.seed
        agreement.why_unknown = _FRESH_PROMPTS if is_fresh else OTHER_REQUESTS
        return agreement if old.keys.repeat == new.keys.repeat else None
    # The faster side gets further in its time. That is no excuse in a job, or for a side that skipped other rows.
    needs_all = (old.is_job and new.is_job) or (old.skipped or {}).keys() != (new.skipped or {}).keys()
    agreement.expected = (max if needs_all else min)(_ended(theirs), _ended(ours))
    _count(agreement, *_paired(theirs.only(theirs.status == "ok"), ours))
    return agreement


def _ended(requests: Hashes) -> int:
    return int((requests.status != "cancelled").sum())


def agreements_between(base: Sequence[LaunchOutputs], candidate: Sequence[LaunchOutputs]) -> Iterator[Agreement]:
    """For each launch of one case against another case, at each of its points."""
    for launch in candidate if base else ():
        theirs, ours = Read.of(counterpart(launch, base)), Read.of(launch)
        yield from filter(None, (at_point(theirs, ours, point) for point in ours.hashes))


def _why_meaningless(old: RunRecord, new: RunRecord) -> str:
    if old.simulated or new.simulated:
        return SIMULATED
    for record in (old, new):
        extra_body = record.config["backend"].get("extra_body") or {}
        if extra_body.get("temperature") or "temperature" in (record.setting("not_forced") or ""):
            return SAMPLED_BY_SERVER
        if record.config["workload"].get("temperature"):
            return SAMPLED
        if draws_experts(record.setting("expert_routing")):
            return DRAWN_EXPERTS
    return RANDOM_WEIGHTS if _random_weights(old) != _random_weights(new) else ""


def _random_weights(record: RunRecord) -> list[Any]:
    if not record.no_weights:
        return []
    settings = dict.fromkeys(_SHAPE_OF_WEIGHTS) | (record.settings or {})
    if isinstance(settings["weights_bytes"], int):
        settings["weights_bytes"] //= (settings.get("replicas") or 1) * (settings.get("data_parallel_size") or 1)
    drawn_by = record.config["backend"].get("_target_"), record.versions.get("torch")
    return [*drawn_by, record.case.get("backend.model"), *(settings[key] for key in _SHAPE_OF_WEIGHTS)]


def _paired(theirs: Hashes, ours: Hashes) -> tuple[Hashes, Hashes]:
    """Where a request was sent several times, its first outputs are paired, then its second, and so on."""
    order, own_order = (np.argsort(side.request_hash, kind="stable") for side in (theirs, ours))
    ordered, own_ordered = theirs.request_hash[order], ours.request_hash[own_order]
    earlier = np.empty(len(own_order), int)
    earlier[own_order] = np.arange(len(own_order)) - own_ordered.searchsorted(own_ordered)
    first, end = ordered.searchsorted(ours.request_hash), ordered.searchsorted(ours.request_hash, "right")
    is_shared = first < end
    return theirs.only(order[np.minimum(first + earlier, end - 1)[is_shared]]), ours.only(is_shared)


def _count(agreement: Agreement, theirs: Hashes, ours: Hashes) -> None:
    served = ours.status == "ok"
    agreement.failed = int((~served & (ours.status != "cancelled")).sum())
    theirs, ours = theirs.only(served), ours.only(served)
    agreement.why_unknown = _why_not_comparable(theirs, ours)
    if agreement.why_unknown:
        return
    if set(theirs.output_form) != set(ours.output_form):  # perhaps only one side has a parser
        alike = theirs.output_form == ours.output_form
        agreement.unlike = int((~alike).sum())
        theirs, ours = theirs.only(alike), ours.only(alike)
    same = theirs.output_hash == ours.output_hash
    agreement.agreed, agreement.compared = int(same.sum()), len(same)
    trials, places = np.unique(ours.trial, return_inverse=True)
    counts = zip(np.bincount(places, same).astype(int).tolist(), np.bincount(places).tolist(), strict=True)
    agreement.by_trial = dict(zip(trials.tolist(), counts, strict=True))
    if not same.all():
        place = int(same.argmin())
        line = None if np.isnan(ours.source_line[place]) else int(ours.source_line[place])
        agreement.first = Differing(int(ours.request[place]), int(theirs.request[place]), line)


def _why_not_comparable(theirs: Hashes, ours: Hashes) -> str:
    if not len(ours.request):
        return "no request succeeded on both sides"
    hashes: Array = np.concatenate([theirs.output_hash, ours.output_hash])
    if np.isnan(hashes).any():
        return _NO_OUTPUT
    if (theirs.output_form != ours.output_form).all():
        return OTHER_FORMS
    return "the outputs have no text" if (hashes == EMPTY_TEXT_HASH).all() else ""


def agreements_with_first(launches: Iterable[LaunchOutputs]) -> list[Agreement]:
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
                        found.append(at_point(read_base(counterpart(launch, cases[base])), ours, point))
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


def agreement_findings(found: Agreement, records: Mapping[str, RunRecord], base_label: str) -> Iterator[CheckRow]:
    if found.is_left_to_chance:
        detail = f"output_agreement would mean nothing: {found.why_unknown}"
        yield CheckRow.of(found.run_id, OUTPUTS_NOT_COMPARED(detail))
    if not found.first:
        return
    record, differing = records[found.run_id], found.compared - found.agreed
    severity: Severity = "warning" if record.model == records[found.base_id].model else "info"
    are_saved = record.config["workload"].get("save_outputs")
    texts = "Each run's outputs.jsonl has the texts." if are_saved else "workload.save_outputs=true keeps the texts."
    count = f"{differing:,} of {found.compared:,} outputs differ from those of {base_label}"
    detail = f"{with_batching(f'{count}. The first is that of {found.first}.', found.agreed)} {texts}"
    yield CheckRow(found.run_id, None, *OUTPUTS_DIFFER(detail, severity), found.point, differing / found.compared)
