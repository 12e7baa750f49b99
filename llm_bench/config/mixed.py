"""A sweep over several backends, scenarios or workloads, in which each takes only the keys that it has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llm_bench.config.choices import GROUPS, Choice, Group
from llm_bench.config.hints import keys_of
from llm_bench.config.options import LABELS


def _choice(group: Group, config: Mapping[str, Any]) -> Choice | None:
    node = config.get(group.name)
    return group.with_target(str(node.get("_target_"))) if isinstance(node, dict) else None


@dataclass(frozen=True)
class Mix:
    """A key that none of them has is still refused. A user's own class gets every key, since its own are not known."""

    keys: frozenset[str] = frozenset()  # dotted: those that one of the mixed choices has

    @classmethod
    def of(cls, group_name: str, configs: Iterable[Mapping[str, Any]]) -> Mix:
        """`configs` has one for each choice of the group."""
        (group,) = (group for group in GROUPS if group.name == group_name)
        keys: set[str] = set()
        for config in configs:
            choice = _choice(group, config)
            keys |= keys_of(choice) if choice else set(config.get(group.name) or ()) - set(LABELS)
        return cls(frozenset(f"{group.name}.{key}" for key in keys))

    def foreign(self, config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """The groups and names of this config's keys that are meant for the others."""
        for group in GROUPS if self.keys else ():
            if choice := _choice(group, config):
                others = set(config[group.name]) - keys_of(choice)
                yield from ((group.name, key) for key in sorted(others) if f"{group.name}.{key}" in self.keys)

    def own_part(self, config: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(config)
        for group, foreign in self.foreign(config):
            own[group] = {key: value for key, value in own[group].items() if key != foreign}
        return own
