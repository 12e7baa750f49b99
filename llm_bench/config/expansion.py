"""Refuses a config that is small as written and grows without bound, through YAML's aliases or interpolations."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import yaml
from omegaconf._utils import get_yaml_loader

from llm_bench.config.limits import MOST_COPIES, check_levels
from llm_bench.errors import UsageError


def _loader() -> Any:
    class Bounded(get_yaml_loader()):  # type: ignore[misc]
        """It counts while it reads, before anything is copied."""

        levels = values = copies = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            is_alias, values_before = self.check_event(yaml.AliasEvent), self.values
            self.levels += 1
            check_levels(self.levels, self.name)
            node = super().compose_node(parent, index)
            self.levels -= 1
            if is_alias:
                size = getattr(node, "size", MOST_COPIES + 1)  # one that has no size yet holds itself
                self.values, self.copies = self.values + size, self.copies + size
                if self.copies > MOST_COPIES:
                    raise UsageError(f"the aliases in {self.name} repeat more than {MOST_COPIES:,} values")
            else:
                self.values += 1
                node.size = self.values - values_before
            return node

    return Bounded


def bounded_yaml() -> contextlib.AbstractContextManager[Any]:
    """OmegaConf reads every file of Hydra's, and the text of `oc.create`, with the loader of this function."""
    return mock.patch("omegaconf._utils.get_yaml_loader", _loader)


def _nodes(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, tree
    for name, inner in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield from _nodes(inner, (*path, str(name)))


def check_interpolations(written: Any) -> None:
    nodes = dict(_nodes(written, ()))

    @functools.cache
    def copies(path: tuple[str, ...], levels: int) -> int:
        """How many values the interpolations at and below `path` repeat."""
        check_levels(levels, f"the interpolation of {'.'.join(path)}")
        count = 0
        for place, value in _nodes(nodes.get(path), path):
            for dots, key in re.findall(r"\$\{(?:oc\.select:)?\s*(\.*)([\w.\[\]-]+)\s*[,}]", _text(value)):
                target = (*(place[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))
                count += sum(1 for _ in _nodes(nodes.get(target), ())) + copies(target, levels + 1)
        return count

    if copies((), 0) > MOST_COPIES:
        raise UsageError(f"the config's interpolations repeat more than {MOST_COPIES:,} values")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
