"""Released names that have since moved. Plug-ins import them and saved configs name them, so they keep working."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module of llm_bench, and the modules that hold its names now.
_MODULES = {
    "analysis.gate": ["analysis.comparison"],
    "analysis.report": ["reporting.files", "reporting.page"],
    "load.adapters": ["weights.adapters"],
    "load.file": ["workloads.file"],
    "load.files": ["workloads.formats"],
    "load.helper": ["host.remote_object"],
    "load.prompts": ["workloads.prompts"],
    "load.synthetic": ["workloads.synthetic"],
    "load.workload": ["workloads.base"],
    "machine": ["host.machine"],
    "model": ["host.model", "host.download"],
    "scenarios.probes": ["scenarios.canary", "scenarios.background"],
    "scenarios.weights": ["scenarios.weight_versions"],
    "schema": ["config.options"],
    "tensors": ["weights.checksum", "weights.checkpoint", "weights.broadcast"],
}
# The names in those modules that changed in the move.
_RENAMED = {
    "load.helper": {"Helper": "RemoteObject"},
    "scenarios.probes": {"probe": "canary", "require_probe": "require_canary"},
}
_PREFIX = "llm_bench."


def current_target(target: str) -> str:
    """Today's spelling of a config's `_target_`."""
    module, _, name = target.removeprefix(_PREFIX).rpartition(".")
    if target.startswith(_PREFIX) and module in _MODULES:
        return f"{_PREFIX}{_MODULES[module][0]}.{name}"
    return target


class _Importer:
    """Builds a released module from today's. Python asks it last, so only about a module that has no file."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _MODULES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        released = module.__name__.removeprefix(_PREFIX)
        for home in _MODULES[released]:
            for name, value in vars(importlib.import_module(_PREFIX + home)).items():
                if not name.startswith("_"):
                    setattr(module, name, value)
        for old, new in _RENAMED.get(released, {}).items():
            setattr(module, old, getattr(module, new))


def keep_released_modules_importable() -> None:
    sys.meta_path.append(_Importer())


class OldName:
    """The released name of a renamed attribute.

    A user's subclass may override either name. The harness therefore reads the old one, which falls back to the new.
    """

    def __init__(self, new_name: str) -> None:
        self._new_name = new_name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self._new_name)

    def __set__(self, instance: Any, value: Any) -> None:
        setattr(instance, self._new_name, value)
