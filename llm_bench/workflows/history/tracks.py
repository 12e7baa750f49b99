"""Follows each case from night to night, and tells when its hardware or its workload changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from llm_bench.analysis import draws
from llm_bench.analysis.comparison.pairs import SUBJECT, changed_keys
from llm_bench.analysis.setup import changed_circumstances, shown
from llm_bench.store.run_record import RunRecord
from llm_bench.workflows.history.experiments import Night, NightCase


class Kind(StrEnum):
    STEP = "step"
    HARDWARE = "hardware"
    WORKLOAD = "workload"


class Entry(NamedTuple):
    night: Night
    case: NightCase
    setup: int  # entries with the same number had the same hardware and workload


class Switch(NamedTuple):
    """A change of hardware or of workload between two entries."""

    kind: Kind
    before: Entry
    after: Entry
    detail: str


@dataclass(eq=False)
class Track:
    """One case, in each night that has it."""

    label: str
    entries: list[Entry] = field(default_factory=list)
    switches: list[Switch] = field(default_factory=list)
    _setups: dict[str, int] = field(default_factory=dict)
    _last_started: Entry | None = None

    def add(self, night: Night, case: NightCase) -> None:
        """A launch whose engine never started has not told its hardware, so it changes no setup."""
        record, before = case.record, self._last_started
        self.label = case.label
        if record.settings is None:
            self.entries.append(Entry(night, case, before.setup if before else 1))
            return
        setup = repr([sorted(of(record).items()) for of in (_hardware, _workload)])
        entry = self._last_started = Entry(night, case, self._setups.setdefault(setup, len(self._setups) + 1))
        self.entries.append(entry)
        if before and before.setup != entry.setup:
            for kind, of in ((Kind.HARDWARE, _hardware), (Kind.WORKLOAD, _workload)):
                if detail := _described(before.case.record, record, of(before.case.record), of(record)):
                    self.switches.append(Switch(kind, before, entry, detail))


def _hardware(record: RunRecord) -> dict[str, Any]:
    machine, whose = record.hardware, "client's " if record.is_remote else ""
    gpus = [gpu.name for gpu in record.gpus]
    return {
        f"{whose}cpu": machine.cpu,
        f"{whose}cpu_count": machine.cpu_count,
        f"{whose}cpu_quota": machine.cpu_quota,
        "gpu": ", ".join(f"{gpus.count(name)} x {name}" for name in sorted(set(gpus)))
        or ", ".join(machine.gpu_models or ())
        or None,
        "gpu_power_limit_w": min((gpu.power_limit_w for gpu in record.gpus if gpu.power_limit_w), default=None),
        "simulated": record.simulated,
    }


def _workload(record: RunRecord) -> dict[str, Any]:
    """What `compare` also refuses to see past."""
    keys = {key: value for key, value in record.case.items() if key.startswith(SUBJECT)}
    served = record.setting("model") if record.is_remote and not record.keys.backend.model else None
    is_cut = bool(record.interleaving) and record.keys.scenario.name == "serve"
    return keys | {
        "served model": served,
        "interleaved": is_cut,
        "one draw for all launches": draws.replays_one_draw(record),
    }


def _described(old: RunRecord, new: RunRecord, before: dict[str, Any], after: dict[str, Any]) -> str:
    texts = []
    for key in before | after:
        if before.get(key) != after.get(key):
            is_config = key in old.case or key in new.case
            was, now = (old.swept_value(key), new.swept_value(key)) if is_config else (before.get(key), after.get(key))
            texts.append(f"{key} from {shown(was)} to {shown(now)}" if was != now else f"the contents of {key}")
    return "; ".join(texts)


def what_else_changed(before: Entry, after: Entry) -> str:
    """What may explain a step: versions, variables, weights, the engine's arguments, and where it ran."""
    old, new = before.case.record, after.case.record
    texts = [f"{name} from {shown(was)} to {shown(now)}" for name, was, now in changed_circumstances(old, new)]
    texts.append(_described(old, new, old.case, new.case))
    if old.weights != new.weights:
        texts.append("the weights")
    texts.append(_described(old, new, _place(old), _place(new)))
    return "; ".join(filter(None, texts))


def _place(record: RunRecord) -> dict[str, Any]:
    return {
        "gpu_driver": record.gpu_driver,
        "backend.base_url": record.config["backend"].get("base_url"),
        "host": record.hardware.host,
        "memory": f"{record.hardware.ram_bytes / (1 << 30):.0f} GiB",
    }


def tracks_of(nights: Sequence[Night]) -> list[Track]:
    """A case continues the track that had its `case_id`, or else that of a like case which has not come again."""
    last_nights = {case.record.case_id: place for place, night in enumerate(nights) for case in night.cases}
    tracks: list[Track] = []
    by_id: dict[str, list[Track]] = {}
    for place, night in enumerate(nights):
        taken: dict[Track, NightCase] = {}
        for case in sorted(night.cases, key=lambda case: case.record.case_id not in by_id):
            same_id = [track for track in by_id.get(case.record.case_id, ()) if track not in taken]
            track = _with_same_id(case, night, same_id)
            if track is None:
                free = [track for track in tracks if track not in taken]
                track = _predecessor(case, free, nights[place : last_nights[case.record.case_id] + 1])
            if track is None:
                tracks.append(track := Track(case.label))
            taken[track] = case
            if track not in by_id.setdefault(case.record.case_id, []):
                by_id[case.record.case_id].append(track)
        for track, case in taken.items():
            track.add(night, case)
    return tracks


def _with_same_id(case: NightCase, night: Night, tracks: Sequence[Track]) -> Track | None:
    """Cases that differ only in where they run share an id, and then their labels tell them apart.

    New labels, as of servers on other ports, are taken in order, but only while the number of such cases stays.
    """
    lasts = {track: track.entries[-1] for track in tracks}
    tonight = _labels_of_id(night, case)
    for track, last in lasts.items():
        if last.case.record.label == case.record.label:
            return track
    for track, last in lasts.items():
        if last.case.record.label not in tonight and len(_labels_of_id(last.night, last.case)) == len(tonight):
            return track
    return None


def _labels_of_id(night: Night, case: NightCase) -> list[str]:
    return [other.record.label for other in night.cases if other.record.case_id == case.record.case_id]


def _predecessor(case: NightCase, tracks: Sequence[Track], own_nights: Sequence[Night]) -> Track | None:
    """The nearest track whose case does not run in `own_nights`, which reach from this case's first night to its last.

    So of two jobs that take turns, neither continues the other. Nor does one value of a swept key continue another.
    """
    running = {other.record.case_id for night in own_nights for other in night.cases}
    distances = {}
    for track in tracks:
        last, new = track.entries[-1].case.record, case.record
        changed = changed_keys(last, new)
        if last.case_id not in running and {*last.swept, *new.swept}.isdisjoint(changed):
            distances[track] = last.label != new.label, len(changed)
    return min(distances, key=lambda track: distances[track], default=None)
