"""Reads one override in Hydra's grammar: its value, the values of its sweep, or its part of a search's space."""

from __future__ import annotations

import functools
import json
import math
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from llm_bench.config.limits import check_launches, check_override, check_tree
from llm_bench.config.overrides import key_of, spelled
from llm_bench.config.schema import json_in_text
from llm_bench.config.space import Between, Dimension, OneOf
from llm_bench.errors import UsageError


def in_grammar(override: str) -> str:
    """As Hydra reads it. JSON is rewritten, since Hydra's grammar has no quotes around a key."""
    check_override(override)
    key, (start, _, text) = key_of(override), override.partition("=")
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        try:
            return f"{start}={','.join(_from_json(key, value) for value in json.loads(f'[{text}]'))}"
        except ValueError:
            hint = "A value with commas, brackets or other signs needs quotes that the shell passes on"
            example = f"\"{key}='...'\", or for JSON '{key}={{\"name\": 1}}'"
            raise UsageError(f"Hydra cannot parse the override of {key}. {hint}: {example}") from None
    if parsed.is_choice_sweep() and "{" in text:
        values = [getattr(value, "text", value) for value in parsed.sweep_iterator()]
    else:
        values = [parsed.value()]
    read = [json_in_text(key, value) for value in values]
    return override if read == values else f"{start}={','.join(_from_json(key, value) for value in read)}"


def _from_json(key: str, value: Any) -> str:
    check_tree(value, key)
    try:
        read_back = OverridesParser.create().parse_override(f"key={spelled(value)}").value()
        if json.dumps(read_back) == json.dumps(value):
            return spelled(value)
    except HydraException:
        pass
    raise UsageError(f"Hydra's command line cannot spell a name in the JSON of {key}. Put it in a config file.")


@functools.lru_cache(maxsize=1024)
def parsed_override(override: str) -> Any:
    return OverridesParser.create().parse_override(override)


def values_of(override: Override) -> list[str]:
    sweep: Any = override.value()
    if override.is_range_sweep() and sweep.step:
        check_launches((sweep.stop - sweep.start) / sweep.step, f"the range of {override.key_or_group}")
    if not (values := list(override.sweep_string_iterator())):
        raise UsageError(f"{override.key_or_group} sweeps over no values")
    return values


def dimension_of(override: Override) -> tuple[str, Dimension]:
    if not override.is_sweep_override():
        return "", OneOf((override.input_line or "",), is_ordered=False)
    key, start = override.key_or_group, f"{override.get_key_element()}="
    sweep: Any = override.value()
    tags: set[str] = getattr(sweep, "tags", set())
    if tags - {"log"}:
        raise UsageError(f"{key} has the tag {min(tags - {'log'})}, but the only one that a search knows is log")
    step: int | None
    if override.is_interval_sweep():
        low, high = sweep.start, sweep.end
        step = 1 if isinstance(low, int) and isinstance(high, int) else None
    elif (
        override.is_range_sweep()
        and isinstance(steps := sweep.range(), range)
        and steps[1:]
        and not (tags and steps.step != 1)
    ):
        low, high, step = min(steps[0], steps[-1]), max(steps[0], steps[-1]), abs(steps.step)
    else:
        return start, OneOf.of(values_of(override))
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"the interval of {key} must go from a lower number to a higher one")
    if tags and low <= 0:
        raise UsageError(f"tag(log, ...) needs values above 0, but {key} starts at {low:g}")
    return start, Between(low, high, step, is_log=bool(tags))
