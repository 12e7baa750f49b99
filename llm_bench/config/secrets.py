"""Keeps secrets out of files, logs and the console."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from llm_bench.config.options import flatten

MASK = "<redacted>"
_SECRET_NAME = re.compile(
    r"(^|[._-])(api[_-]?key|key|token|secret|password|passwd|credentials?|authorization|auth|cookie)$", re.IGNORECASE
)
_PLAIN_NAME = re.compile(r"[._](bos|eos|pad|unk)_token$")
# A shorter value, such as the customary key EMPTY, would also match ordinary words in a log.
_SHORTEST = 6


def is_secret(key: str, value: Any) -> bool:
    """Every header counts, since any name can carry a credential."""
    named = ".headers." in key or (_SECRET_NAME.search(key) and not _PLAIN_NAME.search(key))
    return bool(named) and value not in (None, "") and not isinstance(value, bool)


def _in_urls(value: Any) -> Iterator[str]:
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and "://" in text:
            try:
                url = urlsplit(text)
            except ValueError:
                continue
            written = url.password or url.username, *(pair.partition("=")[2] for pair in url.query.split("&"))
            yield from (form for part in written if part for form in (part, unquote(part)))


class Redactor:
    """Knows the secrets of one config and of the environment."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        flat = flatten(config)
        found = {value for name, value in os.environ.items() if is_secret(name, value)}
        found.add(os.environ.get(str(flat.get("backend.api_key_env")), ""))
        for key, value in flat.items():
            found.update(_in_urls(value))
            if is_secret(key, value):
                found.update((str(value), str(value).rpartition(" ")[2]))
        found = {form for secret in found for form in (secret, secret.strip(), json.dumps(secret)[1:-1])}
        self._secrets = sorted((secret for secret in found if len(secret) >= _SHORTEST), key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def tree(self, value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: self.tree(inner, f"{key}.{name}") for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.tree(inner, key) for inner in value]
        if is_secret(key, value):
            return MASK
        return self.text(value) if isinstance(value, str) else value
