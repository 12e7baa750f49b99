"""What shapes a launch's figures though it is no part of its ids: hardware, versions, variables and the server.

Launches of one case that differ in any of these are never skipped or pooled, and a comparison names the difference.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm_bench.config.masking import MASK
from llm_bench.host.environment import names_a_place
from llm_bench.host.machine import ENGINE_PACKAGES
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


class Change(NamedTuple):
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name}: {shown(self.old)} against {shown(self.new)}"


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
        whose = "" if self.versions is not None else "client's "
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
            kinds["fingerprints"] = {key: f"{MASK}~{mark}" for key, mark in self.fingerprints.items()}
        for key, name in _SERVER_SETTINGS.items():
            if self.server and self.server.get(key) is not None:
                kinds[key] = {name: self.server[key]}
        return kinds

    def differences(self, later: Circumstances) -> list[Change]:
        found = []
        new_kinds = later._named()
        for kind, old in self._named().items():
            new = new_kinds.get(kind, old)
            found += [Change(name, old.get(name), new.get(name)) for name in old | new]
        return [difference for difference in found if difference.old != difference.new]


def _shapes_figures(variable: str, value: str) -> bool:
    return not names_a_place(variable) and value != MASK


def changed_circumstances(old: RunRecord, new: RunRecord) -> list[Change]:
    return Circumstances.of(old).differences(Circumstances.of(new))
