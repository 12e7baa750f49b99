"""Which case of the candidate stands against which of the base."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from llm_bench.analysis.comparison.rules import Pair
from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.results import Results
from llm_bench.analysis.setup import changed_keys
from llm_bench.config.options import flatten
from llm_bench.config.overrides import in_full
from llm_bench.config.secrets import is_same
from llm_bench.config.times import without_units
from llm_bench.errors import UsageError
from llm_bench.store.run_record import RunRecord


def checked_across(words: Iterable[str], records: Iterable[RunRecord]) -> frozenset[str]:
    """The values of --across."""
    across = frozenset([words] if isinstance(words, str) else words)
    known = {"hardware", "model"}
    if across - known:
        known.update(key for record in records for key in (*flatten(record.config), *record.case))
    if unknown := across - known:
        raise UsageError(f"--across {min(unknown)}: expected hardware, model, or a config key such as workload.path")
    return across


def pairs_across(base: Results, candidate: Results, across: frozenset[str]) -> Iterator[Pair]:
    """Cases with the same id are matched first, and those left over with their nearest."""
    unmatched, left_over = list(candidate.cases), []
    for case in base.cases:
        same_id = [other for other in unmatched if other.record.case_id == case.record.case_id]
        if same_id:
            match = next((other for other in same_id if is_same(other.record.label, case.record.label)), same_id[0])
            unmatched.remove(match)
            yield Pair(case, match, swept=False, across=across)
        else:
            left_over.append(case)
    for case in left_over:
        nearest = min(unmatched, key=lambda other: len(changed_keys(case.record, other.record)), default=None)
        if nearest:
            unmatched.remove(nearest)
        yield Pair(case, nearest, swept=False, across=across)
    for case in unmatched:
        yield Pair(None, case, swept=False)


def pairs_within(results: Results, key: str, baseline: str | None, across: frozenset[str]) -> Iterator[Pair]:
    """Each other value of `key` against the baseline's, which is by default the first in the sweep."""
    key = in_full(key)
    every_case = results.cases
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
        is_set_apart = one.record.set_apart or other.record.set_apart
        return not is_set_apart and all(others[other].get(name, value) == value for name, value in others[one].items())

    bases = by_value.pop(_base_value(key, list(by_value), baseline))
    matched: set[Case] = set()
    for base in bases:
        if not by_value:
            yield Pair(base, None, swept=True)
        for candidates in by_value.values():
            alike = [case for case in candidates if are_alike(base, case)]
            matched.update(alike)
            yield from (
                (Pair(base, case, swept=True, across=across) for case in alike)
                if alike
                else [Pair(base, None, swept=True)]
            )
    for candidates in by_value.values():
        yield from (Pair(None, case, swept=True) for case in candidates if case not in matched)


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
    """A user may write `true` for True, and `5` or `5ms` for 5.0."""
    if baseline is None:
        return values[0]
    if baseline in values:
        return baseline
    meant = str(without_units(baseline, key)).lower().removesuffix(".0")
    for value in values:
        if meant == value.lower().removesuffix(".0"):
            return value
    raise UsageError(f"--baseline {baseline}: {key} takes the values {', '.join(values)}")
