"""The packaged backends, scenarios and workloads, and sweeps that mix them.

There is no list of them. A module of a group's package that defines a dataclass derived from the group's base class is
a choice, under the module's name: scenarios/batch.py is `scenario=batch`.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llm_bench.config.options import LABELS, defaults
from llm_bench.store.older_formats import current_target


@dataclass(frozen=True)
class Choice:
    name: str
    options: Any  # the dataclass

    @property
    def target(self) -> str:
        return f"{self.options.__module__}.{self.options.__name__}"

    @property
    def keys(self) -> set[str]:
        return {field.name for field in dataclasses.fields(self.options)}


@dataclass(frozen=True)
class Group:
    """The package and the base class are named as text, since they import this package themselves."""

    name: str
    package: str
    base: str
    default: str

    @functools.cached_property
    def choices(self) -> dict[str, Choice]:
        """By name, with the default first."""
        base = pkgutil.resolve_name(self.base)
        found = {}
        for entry in pkgutil.iter_modules(importlib.import_module(self.package).__path__):
            module = importlib.import_module(f"{self.package}.{entry.name}")
            for _, member in inspect.getmembers(module, inspect.isclass):
                is_options = issubclass(member, base) and dataclasses.is_dataclass(member)
                if is_options and member.__module__ == module.__name__ and not inspect.isabstract(member):
                    found[entry.name] = Choice(entry.name, member)
        return {self.default: found.pop(self.default), **found}

    def with_target(self, target: str) -> Choice | None:
        """None for a user's own class."""
        return next((choice for choice in self.choices.values() if choice.target == current_target(target)), None)

    def options_class(self, node: Mapping[str, Any]) -> Any:
        """The class to ask about a config's node.

        Only the child imports a user's own class. The choice that has its name stands in for it, or the base class.
        """
        choice = self.with_target(str(node.get("_target_"))) or self.choices.get(str(node["name"]))
        return choice.options if choice else pkgutil.resolve_name(self.base)

    def default_node(self, choice: Choice) -> dict[str, Any]:
        """What `group=name` puts into a config."""
        node: dict[str, Any] = {"_target_": choice.target, "name": choice.name}
        if self is BACKEND:
            node["python"] = None
        return node | defaults(choice.options)


BACKEND = Group("backend", "llm_bench.backends", "llm_bench.backends.options.BackendOptions", default="vllm")
SCENARIO = Group("scenario", "llm_bench.scenarios", "llm_bench.scenarios.base.Scenario", default="batch")
WORKLOAD = Group("workload", "llm_bench.workloads", "llm_bench.workloads.base.Workload", default="synthetic")
GROUPS = (BACKEND, SCENARIO, WORKLOAD)


def _choice(group: Group, config: Mapping[str, Any]) -> Choice | None:
    node = config.get(group.name)
    return group.with_target(str(node.get("_target_"))) if isinstance(node, dict) else None


@dataclass(frozen=True)
class Mix:
    """A sweep over several choices, in which each takes only the keys that it has.

    A key that none of them has is still refused. A user's own class gets every key, since its own are not known.
    """

    keys: frozenset[str] = frozenset()  # dotted: those that one of the mixed choices has

    @classmethod
    def of(cls, group_name: str, configs: Iterable[Mapping[str, Any]]) -> Mix:
        """`configs` has one for each choice of the group."""
        (group,) = (group for group in GROUPS if group.name == group_name)
        keys: set[str] = set()
        for config in configs:
            choice = _choice(group, config)
            keys |= choice.keys if choice else set(config.get(group.name) or ()) - set(LABELS)
        return cls(frozenset(f"{group.name}.{key}" for key in keys))

    def foreign(self, config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """The groups and names of this config's keys that are meant for the others."""
        for group in GROUPS if self.keys else ():
            if choice := _choice(group, config):
                others = set(config[group.name]) - choice.keys
                yield from ((group.name, key) for key in sorted(others) if f"{group.name}.{key}" in self.keys)

    def own_part(self, config: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(config)
        for group, foreign in self.foreign(config):
            own[group] = {key: value for key, value in own[group].items() if key != foreign}
        return own
