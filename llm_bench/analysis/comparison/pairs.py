"""Which case of the candidate stands against which of the base, and what else differs between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from llm_bench.analysis import draws
from llm_bench.analysis.findings.experiment import differing
from llm_bench.analysis.results.names import point_keys
from llm_bench.analysis.results.results import Results
from llm_bench.analysis.setup import changed_circumstances
from llm_bench.config.options import each
from llm_bench.config.overrides import in_full
from llm_bench.errors import UsageError
from llm_bench.store.run_record import RunRecord

# With any of these changed, two experiments measure different things, and their ratio is no verdict on a change.
SUBJECT = ("workload.", "scenario.", "backend.name", "backend.model", "backend.no_weights", "backend.serving_mode")
# With one of these findings, taking turns may have made a slower candidate look like the base.
_HIDE_A_SLOWDOWN = ("queue_cut_short", "rounds_too_short", "busy_while_waiting")


@dataclass(eq=False)
class Case:
    results: Results
    records: dict[str, RunRecord]  # of its launches, by run id

    @property
    def record(self) -> RunRecord:
        """The launch that describes the case: the first whose engine started, if any did."""
        records = list(self.records.values())
        return next((record for record in records if record.settings), records[0])

    @property
    def measured_at(self) -> str:
        began = min(record.started_at for record in self.records.values())
        return datetime.fromtimestamp(began, UTC).isoformat(timespec="seconds")

    @cached_property
    def checks(self) -> list[Any]:
        """Its rows of `Results.checks`."""
        checks = self.results.checks
        return list(checks[checks["run_id"].isin(self.records)].itertuples())

    def details_of(self, findings: Sequence[str]) -> list[str]:
        """The text of each of these findings that it has."""
        return list(_first_details(row for row in self.checks if row.check in findings).values())


def _first_details(checks: Iterable[Any]) -> dict[str, str]:
    details: dict[str, str] = {}
    for row in checks:
        details.setdefault(row.check, row.detail)
    return details


@dataclass
class Pair:
    """A case that has no counterpart stands against None."""

    base: Case | None
    candidate: Case | None
    paired: bool = False  # launches with the same `repeat` ran side by side, or had the same random traffic
    differences: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # why it has no verdict
    reservations: list[str] = field(default_factory=list)  # why it cannot pass, though it can be a regression


def cases_of(results: Results) -> list[Case]:
    by_variant: dict[str, dict[str, RunRecord]] = defaultdict(dict)
    for run_id, record in results.records.items():
        by_variant[record.variant_id][run_id] = record
    return [Case(results, records) for records in by_variant.values()]


def pairs_across(base: Results, candidate: Results) -> Iterator[Pair]:
    """Cases with the same id are matched first, and those left over with their nearest."""
    unmatched, left_over = cases_of(candidate), []
    for case in cases_of(base):
        same_id = [other for other in unmatched if other.record.case_id == case.record.case_id]
        if same_id:
            match = next((other for other in same_id if other.record.label == case.record.label), same_id[0])
            unmatched.remove(match)
            yield pair_of(case, match, swept=False)
        else:
            left_over.append(case)
    for case in left_over:
        nearest = min(unmatched, key=lambda other: len(changed_keys(case.record, other.record)), default=None)
        if nearest:
            unmatched.remove(nearest)
        yield pair_of(case, nearest, swept=False)
    for case in unmatched:
        yield pair_of(None, case, swept=False)


def pairs_within(results: Results, key: str, baseline: str | None) -> Iterator[Pair]:
    """Each other value of `key` against the baseline's, which is by default the first in the sweep."""
    key = in_full(key)
    every_case = cases_of(results)
    swept = _varied_keys([case.record for case in every_case])
    if key not in swept:
        listed = ", ".join(swept) or "nothing"
        raise UsageError(f"--by {key}: this experiment does not sweep that key. It sweeps: {listed}")
    by_value: dict[str, list[Case]] = defaultdict(list)
    others: dict[Case, dict[str, str]] = {}
    for case in every_case:
        if case.record.has_key(key):
            by_value[str(case.record.swept_value(key))].append(case)
            own_keys = [name for name in swept if name != key and case.record.has_key(name)]
            others[case] = {name: str(case.record.swept_value(name)) for name in own_keys}

    def are_alike(one: Case, other: Case) -> bool:
        """A key that only one has does not count. A launch that was set apart has no counterpart."""
        is_set_apart = "-" in one.record.variant_id + other.record.variant_id
        return not is_set_apart and all(others[other].get(name, value) == value for name, value in others[one].items())

    bases = by_value.pop(_base_value(key, list(by_value), baseline))
    matched: set[Case] = set()
    for base in bases:
        if not by_value:
            yield pair_of(base, None, swept=True)
        for candidates in by_value.values():
            alike = [case for case in candidates if are_alike(base, case)]
            matched.update(alike)
            yield from (
                (pair_of(base, case, swept=True) for case in alike) if alike else [pair_of(base, None, swept=True)]
            )
    for candidates in by_value.values():
        yield from (pair_of(None, case, swept=True) for case in candidates if case not in matched)


def _varied_keys(records: Sequence[RunRecord]) -> list[str]:
    """Those that were swept, and those by which a later command has added a backend or a mode."""
    keys = [name for record in records for name in record.swept]
    if len({record.swept_value("backend") for record in records}) > 1:
        keys.append("backend")
    for key in ("backend.serving_mode", "backend.core"):
        if len({record.swept_value(key) for record in records if record.has_key(key)}) > 1:
            keys.append(key)
    return list(dict.fromkeys(keys))


def _base_value(key: str, values: Sequence[str], baseline: str | None) -> str:
    """A user may write `true` for True, and `5` for 5.0."""
    if baseline is None:
        return values[0]
    for value in values:
        if baseline.lower() in (value.lower(), value.removesuffix(".0")):
            return value
    raise UsageError(f"--baseline {baseline}: {key} takes the values {', '.join(values)}")


def pair_of(base: Case | None, candidate: Case | None, swept: bool) -> Pair:
    """`swept`: the two come from one experiment, and the user named the key that they differ in."""
    pair = Pair(base, candidate, paired=swept)
    pair.obstacles += faults_of(base, candidate)
    if base is None or candidate is None:
        return pair
    old, new = base.record, candidate.record
    for key in changed_keys(old, new):
        old_value, new_value = old.swept_value(key), new.swept_value(key)
        text = f"{key}: {old_value} against {new_value}" if old_value != new_value else f"{key}: other contents"
        if key.startswith(SUBJECT) and not (swept or _share_a_point(key, old, new)):
            pair.obstacles.append(text)
        else:
            pair.differences.append(text)
    pair.obstacles += [*_other_model(old, new), *_other_method(base, candidate)]
    pair.reservations += candidate.details_of(_HIDE_A_SLOWDOWN)
    pair.differences += _other_differences(old, new)
    pair.paired = swept or draws.are_shared(old, new)
    return pair


def _share_a_point(key: str, old: RunRecord, new: RunRecord) -> bool:
    """A key such as `scenario.batch_size` lists points, and each point is judged by itself."""
    if key not in point_keys(old) & point_keys(new):
        return False
    group, _, name = key.partition(".")
    before, after = (each(record.config[group].get(name)) for record in (old, new))
    return any(value in after for value in before)


def _other_method(base: Case, candidate: Case) -> Iterator[str]:
    old, new = base.record, candidate.record
    if old.simulated != new.simulated:
        yield "one device is simulated and the other is real"
    if draws.replays_one_draw(old) != draws.replays_one_draw(new):
        yield "one side replayed the same random traffic in every launch, and must be measured again"
    if bool(base.details_of(["cut_into_rounds"])) != bool(candidate.details_of(["cut_into_rounds"])):
        yield "only one side was interleaved, and short rounds give other figures than one long trial"


def _other_differences(old: RunRecord, new: RunRecord) -> Iterator[str]:
    """What may explain a difference, though it is no part of the config."""
    if bool(old.interleaving) != bool(new.interleaving):
        yield "only one side was interleaved"
    yield from map(str, changed_circumstances(old, new))
    old_details, new_details = _details(old), _details(new)
    for kind, before in old_details.items():
        after = new_details[kind]
        yield from (f"{kind} {key}: {before[key]} against {after[key]}" for key in differing(before, after))


def _other_model(old: RunRecord, new: RunRecord) -> Iterator[str]:
    """Where the config names no model, each server has chosen its own. One name may be an alias of two models."""
    if not (old.is_remote and new.is_remote) or (old.keys.backend.model and new.keys.backend.model):
        return
    for key in ("model", "model_root"):
        models = old.setting(key), new.setting(key)
        if all(models) and models[0] != models[1]:
            yield f"the two sides serve different models: {models[0]} against {models[1]}"
            return


def faults_of(base: Case | None, candidate: Case | None, but: Sequence[str] = ()) -> list[str]:
    """The obstacles that are about one side alone. `but` names the findings that do not count."""
    return [*_faults(base, "base", but), *_faults(candidate, "candidate", but)]


def _faults(case: Case | None, side: str, but: Sequence[str]) -> Iterator[str]:
    if case is None:
        yield f"the case is missing from the {side}"
        return
    grave = (row for row in case.checks if row.severity == "error" or row.check == "run_unsupported")
    for check, detail in _first_details(grave).items():
        if check not in but:
            yield f"{side} {check}: {detail}"


def changed_keys(old: RunRecord, new: RunRecord) -> list[str]:
    return [key for key in old.case | new.case if old.case.get(key) != new.case.get(key)]


def _details(record: RunRecord) -> dict[str, dict[str, Any]]:
    return {
        "metered": {"gpu": ", ".join(gpu.name for gpu in record.gpus) or None, "gpu_driver": record.gpu_driver},
        "weights": {"fingerprint": record.weights},
        "version": {name: record.versions.get(name) for name in ("llm_bench", "python")},
        "engine": {} if record.is_remote else record.settings or {},
    }
