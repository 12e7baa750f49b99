"""Which case of the candidate stands against which of the base, and what else differs between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llm_bench.analysis.findings import differing
from llm_bench.analysis.tables import Results, swept_value
from llm_bench.errors import UsageError

# With any of these changed, two experiments measure different things, and their ratio is no verdict on a change.
_SUBJECT = ("workload.", "scenario.", *(f"backend.{key}" for key in ("name", "model", "no_weights", "serving_mode")))


@dataclass
class Case:
    results: Results
    infos: dict[str, dict[str, Any]]  # its runs

    @property
    def first(self) -> dict[str, Any]:
        return next((info for info in self.infos.values() if info.get("settings")), next(iter(self.infos.values())))


@dataclass
class Pair:
    base: Case | None
    candidate: Case | None
    paired: bool = False
    differences: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # why it cannot pass


def cases(results: Results) -> list[Case]:
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    for id, info in results.infos.items():
        groups.setdefault(info["variant_id"], {})[id] = info
    return [Case(results, infos) for infos in groups.values()]


def _changed(base: Case, candidate: Case) -> list[str]:
    a, b = base.first["case"], candidate.first["case"]
    return [key for key in dict.fromkeys([*a, *b]) if a.get(key) != b.get(key)]


def _machine(info: dict[str, Any]) -> dict[str, Any]:
    hardware = info["hardware"]
    gpus = ", ".join(gpu["name"] for gpu in info.get("gpus", [])) or None
    return {
        "cpu": hardware["cpu"],
        "cpu_count": hardware["cpu_count"],
        "gpu": gpus,
        "gpu_driver": info.get("gpu_driver"),
    }


def _describe(pair: Pair, chosen: bool) -> Pair:
    """`chosen`: the user named the key that the two differ in."""
    for side, case in (("base", pair.base), ("candidate", pair.candidate)):
        if case is None:
            pair.obstacles.append(f"the case is missing from the {side}")
            continue
        table = case.results.checks
        grave = (table["severity"] == "error") | (table["check"] == "run_unsupported")
        for row in table[grave & table["run_id"].isin(case.infos)].drop_duplicates("check").itertuples():
            pair.obstacles.append(f"{side} {row.check}: {row.detail}")
    if pair.base is None or pair.candidate is None:
        return pair
    a, b = pair.base.first, pair.candidate.first
    for key in _changed(pair.base, pair.candidate):
        values = [swept_value(info["config"], key) for info in (a, b)]
        text = f"{key}: {values[0]} against {values[1]}" if values[0] != values[1] else f"{key}: other contents"
        (pair.obstacles if key.startswith(_SUBJECT) and not chosen else pair.differences).append(text)
    if bool(a.get("simulated")) != bool(b.get("simulated")):
        pair.obstacles.append("one device is simulated and the other is real")
    for kind, ours, theirs in (
        ("hardware", _machine(a), _machine(b)),
        ("weights", {"fingerprint": a.get("weights")}, {"fingerprint": b.get("weights")}),
        ("version", a["versions"], b["versions"]),
        ("engine", a.get("settings", {}), b.get("settings", {})),
    ):
        pair.differences += [f"{kind} {key}: {ours[key]} against {theirs[key]}" for key in differing(ours, theirs)]
    return pair


def across(base: Results, candidate: Results) -> Iterator[Pair]:
    """Cases with the same id are matched first, and those left over with their nearest."""
    waiting, left_over = cases(candidate), []
    for case in cases(base):
        same = [other for other in waiting if other.first["case_id"] == case.first["case_id"]]
        if same:
            waiting.remove(match := max(same, key=lambda other: other.first["label"] == case.first["label"]))
            yield _describe(Pair(case, match), chosen=False)
        else:
            left_over.append(case)
    for case in left_over:
        nearest = min(waiting, key=lambda other: len(_changed(case, other)), default=None)
        if nearest:
            waiting.remove(nearest)
        yield _describe(Pair(case, nearest), chosen=False)
    for case in waiting:
        yield _describe(Pair(None, case), chosen=False)


def within(results: Results, key: str, baseline: str | None) -> Iterator[Pair]:
    """Each other value of `key` against the baseline's, which is by default the first in the sweep."""
    key = "backend.serving_mode" if key == "mode" else key
    swept = list(dict.fromkeys(name for info in results.infos.values() for name in info["swept"]))
    if key not in swept:
        raise UsageError(
            f"--by {key}: this experiment does not sweep that key. It sweeps: {', '.join(swept) or 'nothing'}"
        )
    groups: dict[str, dict[str, Case]] = {}
    for case in cases(results):
        config = case.first["config"]
        others = str([swept_value(config, name) for name in swept if name != key])
        groups.setdefault(others, {})[str(swept_value(config, key))] = case
    values = list(dict.fromkeys(value for group in groups.values() for value in group))
    wanted = values[0] if baseline is None else baseline.lower()
    first = next((value for value in values if wanted.lower() in (value.lower(), value.removesuffix(".0"))), None)
    if first is None:
        raise UsageError(f"--baseline {baseline}: {key} takes the values {', '.join(values)}")
    for group in groups.values():
        for value in [value for value in values if value != first] or [""]:
            if first in group or value in group:
                yield _describe(Pair(group.get(first), group.get(value), paired=True), chosen=True)
