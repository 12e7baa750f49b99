"""Names each case of an experiment by what tells it from the others."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from llm_bench.config.choices import SCENARIO, WORKLOAD
from llm_bench.config.options import each, flatten
from llm_bench.records.words import counted
from llm_bench.store.run_record import RunRecord

_SPEED = "workload.speed"
_NO_PART_OF_A_CASE = ("repeat", "output_dir", "resume", "percentiles", "tags.")


class CaseName(NamedTuple):
    """Cases that differ only in their points, as in a sweep of `scenario.rate`, are shown as one series."""

    label: str  # no other case has it
    series: str


def names_of(records: Iterable[RunRecord]) -> dict[str, CaseName]:
    """By `variant_id`."""
    cases: dict[str, RunRecord] = {}
    for record in records:
        cases.setdefault(record.variant_id, record)
    by_name: dict[str, dict[str, RunRecord]] = defaultdict(dict)
    for variant, name in _by_swept_keys(cases).items():
        by_name[name][variant] = cases[variant]
    names: dict[str, CaseName] = {}
    for name, alike in by_name.items():
        names |= _told_apart(name, alike, is_alone=len(by_name) == 1)
    uses = Counter(name.label for name in names.values())
    for variant, (label, _) in names.items():
        if uses[label] > 1:  # as when they differ only in the contents of a file
            with_id = f"{label} ({variant[:6]})"
            names[variant] = CaseName(with_id, with_id)
    return {variant: names[variant] for variant in cases}


def short_keys(keys: Sequence[str]) -> dict[str, str]:
    """Each key's last part, unless another key ends in it too."""
    uses = Counter(key.rpartition(".")[2] for key in keys)
    return {key: last if uses[last := key.rpartition(".")[2]] == 1 else key for key in keys}


def _by_swept_keys(cases: Mapping[str, RunRecord]) -> dict[str, str]:
    """A stored label is the backend's own words and then the swept keys. Of these, what all cases share is dropped."""
    swept = list(dict.fromkeys(key for record in cases.values() for key in record.swept))
    labels = [record.label for record in cases.values()]
    shown = [key for key in swept if any(f" {key.rpartition('.')[2]}=" in label for label in labels)]
    keys = [key for key in shown if len({str(record.swept_value(key)) for record in cases.values()}) > 1]
    if all(record.sweeps_speed for record in cases.values()):  # it is a load, and its cases are one series
        keys = [key for key in keys if key != _SPEED]
    backends = {variant: _backend_words(record, shown) for variant, record in cases.items()}
    names_backend = not keys or len(set(backends.values())) > 1
    short = short_keys(keys)
    named = {
        key: _named(key, short[key], {id: each.swept_value(key) for id, each in cases.items() if each.has_key(key)})
        for key in keys
    }
    names = {}
    for variant, record in cases.items():
        words = [backends[variant]] if names_backend else []
        words += [named[key][variant] for key in keys if record.has_key(key)]
        words = words or [f"{backends[variant]} without {short[keys[0]]}"]
        if record.set_apart:
            words.append(f"({record.set_apart})")
        names[variant] = " ".join(words)
    return names


def _backend_words(record: RunRecord, keys: Sequence[str]) -> str:
    label = record.label.removesuffix(f" ({record.set_apart})")
    for key in keys:
        label = label.partition(f" {key.rpartition('.')[2]}=")[0]
    return label


def _named(key: str, name: str, values: Mapping[str, Any]) -> dict[str, str]:
    """Each case's words for one key, in the shortest form that still tells its values apart."""
    whole = {variant: f"{name}={_shown(value)}" for variant, value in values.items()}
    forms = [{variant: short_commits(text) for variant, text in whole.items()}]
    if key == "backend.base_url":
        servers = {variant: re.findall(r"//(?:[^/@\s]*@)?([^/?\"'\s]+)", text) for variant, text in whole.items()}
        forms = [{variant: _servers(own) or whole[variant] for variant, own in servers.items()}]
        if any(len(own) > 2 for own in servers.values()):
            forms.insert(0, {variant: counted(len(own), "server") for variant, own in servers.items()})
    return next((form for form in forms if len(set(form.values())) == len(set(whole.values()))), whole)


def short_commits(text: str) -> str:
    return re.sub(r"\b([\da-f]{12})(?:[\da-f]{28}|[\da-f]{52})\b", r"\1", text)


def _servers(addresses: Sequence[str]) -> str:
    """After the first, those on the same host are only their ports."""
    host = addresses[0].rpartition(":")[0] if addresses else ""
    return "+".join([*addresses[:1], *(each.removeprefix(f"{host}:") for each in addresses[1:])])


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return "null" if value is None else str(value)


def point_keys(record: RunRecord) -> set[str]:
    return {
        f"{group.name}.{key}"
        for group in (SCENARIO, WORKLOAD)
        for key in group.options_class(record.config[group.name]).point_keys
    }


def _told_apart(name: str, cases: Mapping[str, RunRecord], is_alone: bool) -> dict[str, CaseName]:
    """For cases to which the swept keys give one name. `is_alone` says that the experiment has no others."""
    if len(cases) == 1:
        return dict.fromkeys(cases, CaseName(name, name))
    configs = {variant: flatten(record.config) for variant, record in cases.items()}
    every_key = dict.fromkeys(key for config in configs.values() for key in config)
    differing = [
        key
        for key in every_key
        if not key.startswith(_NO_PART_OF_A_CASE) and len({str(config.get(key)) for config in configs.values()}) > 1
    ]
    of_points = set.intersection(
        *(point_keys(each) | ({_SPEED} if each.sweeps_speed else set()) for each in cases.values())
    )
    is_one_series = of_points.issuperset(differing) and _share_no_point(list(configs.values()), differing)
    short = short_keys(differing)
    named = {
        key: _named(key, short[key], {variant: config.get(key) for variant, config in configs.items()})
        for key in differing
    }
    names = {}
    for variant in configs:
        words = [] if is_alone and differing else [name]
        label = " ".join([*words, *(named[key][variant] for key in differing)])
        names[variant] = CaseName(label, name if is_one_series else label)
    return names


def _share_no_point(configs: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> bool:
    values = [[set(map(str, each(config.get(key)))) for key in keys] for config in configs]
    return all(
        any(not ours & theirs for ours, theirs in zip(one, other, strict=True))
        for place, one in enumerate(values)
        for other in values[:place]
    )
