"""Gives the launches of one repeat the same new prompts, unless one would find the other's in a prefix cache."""

from __future__ import annotations

import itertools
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from urllib.parse import urlsplit

from llm_bench.config import command_lines
from llm_bench.config.choices import BACKEND
from llm_bench.config.options import each
from llm_bench.launch.messages import Freshness
from llm_bench.launch.spec import LaunchSpec

_NEVER_REMEMBER = ("vllm", "transformers")  # the one resets its cache, and the other has none
_DECIDE_ON_SALT = ("_target_", "base_url", "command", "dialect", "vllm_fields")
_THIS_MACHINE = ("localhost", "::1", "0.0.0.0")
_CACHE_PATH = re.compile(r"(?:cache|slot.save)[\w-]*[= ](\S*/\S*)", re.IGNORECASE)


def freshness_of(specs: Sequence[LaunchSpec]) -> list[Freshness]:
    """Each call gives other seeds, so a launch that is run again is new again."""
    backends = [spec.config["backend"] for spec in specs]
    choices = [BACKEND.with_target(backend["_target_"]) for backend in backends]
    may_remember = [not choice or choice.name not in _NEVER_REMEMBER for choice in choices]
    # Only a started server shows whether it takes a salt, and by then another launch may have sent its prompts.
    may_differ = len({str([backend.get(key) for key in _DECIDE_ON_SALT]) for backend in backends}) > 1
    first = secrets.randbits(32)
    seeds: list[tuple[int, set[object]]] = []
    for caches in map(_lasting_caches, specs):
        taken = {seed for seed, others in seeds if others & caches}
        seeds.append((next(seed for seed in itertools.count(first) if seed not in taken), caches))
    remembered = Counter(seed for seed, _ in itertools.compress(seeds, may_remember))
    return [Freshness(seed, any(may_remember) and may_differ, has_twin=remembered[seed] > 1) for seed, _ in seeds]


def _lasting_caches(spec: LaunchSpec) -> set[object]:
    """A running server's address, or a command line and the paths of the caches that it names."""
    backend = spec.config["backend"]
    caches: set[object] = {_address(str(url)) for url in each(backend.get("base_url")) if url}
    if line := " ".join(command_lines.words(backend.get("command"))):
        caches |= {line, *_CACHE_PATH.findall(line)}
    return caches


def _address(url: str) -> object:
    try:
        parts = urlsplit(url)
        host = "127.0.0.1" if parts.hostname in _THIS_MACHINE else parts.hostname
        return host, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:  # a user's backend may mean anything by this key
        return url
