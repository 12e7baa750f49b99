"""The set-up that a launch ran on, and how two set-ups differ.

Its circumstances shape its figures though they are no part of its ids: hardware, versions, variables and the server.
Launches of one case that differ in those are never skipped or pooled.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from llm_bench.config import inputs
from llm_bench.config.secret_names import REFERENCE
from llm_bench.config.secrets import MASK, is_same
from llm_bench.host.machine import ENGINE_PACKAGES, names_a_place
from llm_bench.store.run_record import Hardware, RunRecord

_SERVER_SETTINGS = {
    "model": "served model",
    "model_root": "served model's root",
    "max_model_len": "served model's max_model_len",
    "server": "server",
    "server_version": "server's version",
}
# These have been recorded for as long as `environment` has.
_LATER_VERSIONS = ("triton", "flashinfer-python", *(f"{name}_commit" for name in ENGINE_PACKAGES))


# With any of these keys changed, two cases measure different things.
_SUBJECT = ("workload.", "scenario.", "backend.name", "backend.model", "backend.no_weights", "backend.serving_mode")
_HARDWARE = ("cpu", "cpu_count", "cpu_quota", "gpu")
_SERVED_MODEL = _SERVER_SETTINGS["model"], _SERVER_SETTINGS["model_root"]  # one name may stand for two models
_CLIENTS = "client's "
_COLD_BYTES = 64 << 20
ONLY_FORGETS = "vLLM's server only forgets an adapter's name, and frees nothing"


class Aspect(StrEnum):
    HARDWARE = "hardware"
    DEVICES = "devices"  # which of the machine's the engine used
    SUBJECT = "subject"  # the workload, the scenario, the model or the mode
    SERVED_MODEL = "served model"  # where the config leaves it to the server
    METHOD = "method"
    OTHER = "other"  # what a comparison is there to judge, such as versions and the engine's arguments


class SetupChange(NamedTuple):
    """Equal values are the names of a file or a model whose contents differ."""

    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        values = f"{shown(self.old)} against {shown(self.new)}" if self.old != self.new else "other contents"
        return f"{self.name}: {values}"


def shown(value: Any) -> str:
    return "unset" if value is None else str(value)


@dataclass(frozen=True)
class Circumstances:
    """A field of None is unknown, and differs from nothing. The first release did not record all of them."""

    hardware: Hardware | None = None
    versions: Mapping[str, str | None] | None = None  # of an engine on this machine
    environment: Mapping[str, str] | None = None
    fingerprints: Mapping[str, str] | None = None
    server: Mapping[str, Any] | None = None  # what a running server says of itself

    @classmethod
    def of(cls, record: RunRecord) -> Circumstances:
        if record.is_remote:
            return cls(record.hardware, None, record.environment, record.fingerprints, record.settings)
        server = record.settings if record.is_from_command else None
        return cls(record.hardware, record.versions, record.environment, record.fingerprints, server)

    def _named(self) -> dict[str, dict[str, Any]]:
        """Each known kind, as its values by the names under which they are shown."""
        kinds: dict[str, dict[str, Any]] = {}
        whose = "" if self.versions is not None else _CLIENTS
        if hardware := self.hardware:
            kinds[f"{whose}cpu"] = {f"{whose}cpu": hardware.cpu, f"{whose}cpu_count": hardware.cpu_count}
            if self.environment is not None:
                kinds[f"{whose}quota"] = {f"{whose}cpu_quota": hardware.cpu_quota}
            if hardware.gpu_models is not None:
                kinds["gpu"] = {"gpu": ", ".join(hardware.gpu_models) or None}
        if (versions := self.versions) is not None:
            kinds["versions"] = {name: versions.get(name) for name in ENGINE_PACKAGES}
            if self.environment is not None:
                kinds["commits"] = {name: versions.get(name) for name in _LATER_VERSIONS}
        if self.environment is not None:
            kinds[f"{whose}environment"] = {
                whose + name: value for name, value in self.environment.items() if _shapes_figures(name, value)
            }
        if self.fingerprints is not None:
            kinds["fingerprints"] = {
                key: f"{MASK}~{mark}" for key, mark in self.fingerprints.items() if not key.startswith(inputs.PREFIX)
            }
        for key, name in _SERVER_SETTINGS.items():
            if self.server and self.server.get(key) is not None:
                kinds[key] = {name: self.server[key]}
        return kinds

    def differences(self, later: Circumstances) -> list[SetupChange]:
        found = []
        new_kinds = later._named()
        for kind, old in self._named().items():
            new = new_kinds.get(kind, old)
            found += [SetupChange(name, old.get(name), new.get(name)) for name in old | new]
        return [difference for difference in found if not is_same(difference.old, difference.new)]


def _shapes_figures(variable: str, value: str) -> bool:
    return not names_a_place(variable) and value != MASK


def changed_circumstances(old: RunRecord, new: RunRecord) -> list[SetupChange]:
    """Two cases may well have other inputs under one name. An input that only one has recorded is unknown."""
    ours, theirs = inputs_of(old), inputs_of(new) if old.case_id == new.case_id else {}
    changed = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    return Circumstances.of(old).differences(Circumstances.of(new)) + [input_change(name) for name in changed]


def inputs_of(record: RunRecord) -> dict[str, str]:
    return {name: mark for name, mark in (record.fingerprints or {}).items() if name.startswith(inputs.PREFIX)}


def input_change(name: str) -> SetupChange:
    return SetupChange(name.removeprefix(inputs.PREFIX), None, None)


def _differs(key: str, first: Any, second: Any) -> bool:
    are_sizes = all(isinstance(value, int | float) and value for value in (first, second))
    if key.startswith("kv_cache_") and are_sizes:  # a GPU's cache differs by a few blocks from launch to launch
        return bool(abs(first - second) > 0.02 * first)
    return not is_same(first, second)


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The keys that both have, with other values."""
    return [key for key in first if key in second and _differs(key, first[key], second[key])]


def changed_keys(old: RunRecord, new: RunRecord) -> list[str]:
    return [key for key in old.case | new.case if not is_same(old.case.get(key), new.case.get(key))]


def setup_changes(old: RunRecord, new: RunRecord) -> Iterator[tuple[Aspect, SetupChange]]:
    """Every known difference between two launches. One whose engine never started has only told its config."""
    keys = changed_keys(old, new)
    for key in keys:
        aspect = Aspect.SUBJECT if key.startswith(_SUBJECT) else Aspect.OTHER
        yield aspect, SetupChange(key, old.swept_value(key), new.swept_value(key))
    if old.settings is None or new.settings is None:
        return
    for change in changed_circumstances(old, new):
        if change.name == "gpu" and old.gpus and new.gpus:  # it has the driver too, and the metered GPUs tell more
            continue
        if change.name.removeprefix(_CLIENTS) in _HARDWARE:
            yield Aspect.HARDWARE, change
        elif change.name in _SERVED_MODEL and old.is_remote and not (old.keys.backend.model and new.keys.backend.model):
            yield Aspect.SERVED_MODEL, change
        else:
            yield Aspect.OTHER, change
    later, told = _details(new), {f"engine {key.rpartition('.')[2]}" for key in keys}
    for aspect, earlier in _details(old).items():
        for name in earlier:
            values = earlier[name], later[aspect].get(name)
            if None not in values and name not in told and _differs(name.removeprefix("engine "), *values):
                yield aspect, SetupChange(name, *values)


def _details(record: RunRecord) -> dict[Aspect, dict[str, Any]]:
    """A value of None is unknown."""
    engine, url = {} if record.is_remote else record.settings or {}, record.keys.backend.base_url
    return {
        Aspect.HARDWARE: {
            "gpu": ", ".join(sorted({gpu.name for gpu in record.gpus})) or None,
            "gpu_power_limit_w": min((gpu.power_limit_w for gpu in record.gpus if gpu.power_limit_w), default=None),
        },
        Aspect.DEVICES: {"device": engine.get("device"), "gpu_count": len(record.gpus) or None},
        Aspect.METHOD: {
            "forecast": bool(record.forecast),
            "simulated device": record.simulated,
            "virtual clock": record.is_virtual,
            "one draw of the traffic for all launches": replays_one_draw(record),
        },
        Aspect.OTHER: {
            "interleaved": bool(record.interleaving),
            "gpu_driver": record.gpu_driver,
            "weights": record.weights,
            "backend.base_url": None if REFERENCE.search(str(url)) else url,
            "host": record.hardware.host,
            "memory": f"{record.hardware.ram_bytes / (1 << 30):.0f} GiB",
            **{name: record.versions.get(name) for name in ("llm_bench", "python")},
            **{f"engine {key}": value for key, value in engine.items() if key != "device"},
        },
    }


def has_random_arrivals(record: RunRecord) -> bool:
    scenario = record.config["scenario"]
    has_rate = scenario.get("rate") or record.keys.scenario.name == "capacity"
    return bool(has_rate) and scenario.get("arrival") in ("poisson", "gamma")


def has_random_lengths(record: RunRecord) -> bool:
    return any(record.config["workload"].get(key) for key in ("input_spread", "output_spread"))


def _is_random(record: RunRecord) -> bool:
    return has_random_arrivals(record) or has_random_lengths(record)


def replays_one_draw(record: RunRecord) -> bool:
    """In raw files of version 1, which have no `environment`, every repeat has the same arrivals and lengths."""
    return record.environment is None and _is_random(record)


def share_draws(old: RunRecord, new: RunRecord) -> bool:
    """Whether each repeat of two cases has the same draws, so that pairing the repeats takes out their luck."""
    seeds = {str(record.config["workload"].get("seed") or 0) for record in (old, new)}
    return len(seeds) == 1 and all(_is_random(record) and not replays_one_draw(record) for record in (old, new))


def sets_the_caches(record: RunRecord) -> bool:
    """Whether its scenario makes each start cold or warm on purpose."""
    return bool(record.keys.scenario.name == "startup") or bool(
        record.is_job and record.config["scenario"].get("cold_caches")
    )


def found_disk_cold(record: RunRecord) -> bool:
    return (record.load_read_bytes or 0) > _COLD_BYTES and not sets_the_caches(record)


def only_forgets_adapters(record: RunRecord) -> bool:
    """The other modes also free an unloaded adapter in the workers."""
    return record.keys.backend.serving_mode == "server"
