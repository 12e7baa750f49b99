"""What an experiment ran with: its settings, its hardware, and the command that runs it again."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from llm_bench.analysis.results.results import Results
from llm_bench.config.options import flatten
from llm_bench.config.overrides import spelled
from llm_bench.reporting.document import Block, Code, ColumnRole, Heading, Paragraph, Table
from llm_bench.reporting.numbers import show
from llm_bench.store.run_record import RunRecord

_MOST_ROWS = 500
_GROUPS = ("backend", "scenario", "workload")
_PLACES = ("backend.base_url", "backend.python", "backend.model")
_NO_SETTINGS = ("repeat", "output_dir", "resume", "percentiles")


def _first_records(results: Results) -> dict[str, RunRecord]:
    """Of each case, the first launch whose engine started, if any did."""
    firsts: dict[str, RunRecord] = {}
    for record in results.records.values():
        label = results.names[record.variant_id].label
        if label not in firsts or (record.settings and not firsts[label].settings):
            firsts[label] = record
    return firsts


def settings(results: Results) -> list[Block]:
    """What an engine reported counts as differing only among the cases whose engine started."""
    records = _first_records(results)
    by_case = {label: _settings(record) for label, record in records.items()}
    started = [by_case[label] for label, record in records.items() if record.settings]
    differing, shared = [], {}
    for key in dict.fromkeys(key for case in by_case.values() for key in case):
        values = [case.get(key) for case in (started if key.startswith(("engine.", "gpu.")) else by_case.values())]
        if len(set(map(repr, values))) > 1:
            differing.append(key)
        elif values and values[0] is not None:
            shared[key] = values[0]
    rows = [
        [label, " ".join(f"{key}={case[key]}" for key in differing if case.get(key) is not None)]
        for label, case in by_case.items()
    ]
    own = Table(
        [Heading("case"), Heading("settings", ColumnRole.NOTE)], rows[:_MOST_ROWS], "differing", "Settings that differ"
    )
    common = Table(
        [Heading("key"), Heading("value", ColumnRole.NOTE)],
        [[key, str(value)] for key, value in shared.items()],
        "shared",
        "Settings that all cases share" if differing else "",
        ["Keys under engine are what the engine reported."],
    )
    return [own, common] if differing else [common]


def _settings(record: RunRecord) -> dict[str, Any]:
    own_versions = {name: record.versions.get(name) for name in ("llm_bench", "python")}
    machine: dict[str, Any] = {"version": record.versions, "environment": record.environment or {}}
    if record.gpus:
        card = msgspec.structs.asdict(record.gpus[0])
        machine["gpu"] = {"driver": record.gpu_driver} | {
            key: card[key] for key in card if key not in ("index", "uuid")
        }
    if record.is_from_command:
        machine["version"] = own_versions
    if record.is_remote:
        machine = {"client": {"version": own_versions}}
    found = flatten({**record.config, "engine": record.settings or {}, **machine})
    return {key: value for key, value in found.items() if "_target_" not in key and key not in _NO_SETTINGS}


def hardware(results: Results) -> list[Block]:
    """Each machine in words, with the labels of the cases that ran on it."""
    found = defaultdict(list)
    for label, record in _first_records(results).items():
        found[machine_of(record)].append(label)
    return [Paragraph(f"{text} ({', '.join(labels)})" if len(found) > 1 else text) for text, labels in found.items()]


def machine_of(record: RunRecord) -> str:
    machine = record.hardware
    parts = [f"{machine.cpu_count} cores of {machine.cpu}", f"{show(machine.ram_bytes, 'bytes')} of memory"]
    if machine.cpu_quota:
        parts[0] += f" (limited to {machine.cpu_quota:g})"
    if record.is_remote:
        return f"A running server, whose hardware is unknown. Its client had {' and '.join(parts)}."
    names = [gpu.name for gpu in record.gpus]
    gpus = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
    return f"{', '.join([*gpus, *parts])}, on {machine.host} ({machine.os})."


def commands(results: Results) -> list[Block]:
    """More than one if later commands added to the folder."""
    found: list[str] = []
    for part in results.parts.values() or [results]:
        records = list(part.records.values())
        found += [record.command for record in records if record.command]
        if unrecorded := [record for record in records if not record.command]:
            found.append(shlex.join(["llm-bench", "-m", *overrides_of(unrecorded)]))
    advice = "Run it where the experiment was run, with the same config and input files. Secrets are left out."
    return [*map(Code, list(dict.fromkeys(found))[:_MOST_ROWS]), Paragraph(advice, "quiet")]


def overrides_of(records: Sequence[RunRecord]) -> list[str]:
    """A baseline and the first release store no command, but they do store which keys were not at their defaults."""
    configs = [flatten(record.config) | {name: record.config[name]["name"] for name in _GROUPS} for record in records]
    chosen = [key for record in records for key in (*record.case, *record.swept) if not key.endswith(".name")]
    words = []
    for key in dict.fromkeys([*_GROUPS, *chosen, *_PLACES, "interleave", "repeat"]):
        values = [config[key] for config in configs if config.get(key) is not None]
        if values and (key in chosen or any(values)):
            texts = dict.fromkeys(str(value) if key in _GROUPS else spelled(value) for value in values)
            words.append(f"{key}={','.join(texts)}")
    return words
