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
    if value in (None, "") or isinstance(value, bool):
        return False
    if ".headers." in key:  # a header of any name can carry a credential
        return True
    return bool(_SECRET_NAME.search(key)) and not _PLAIN_NAME.search(key)


def _in_url(text: Any) -> Iterator[str]:
    """The login and the query's values of a URL, as written and as decoded."""
    if not isinstance(text, str) or "://" not in text:
        return
    try:
        url = urlsplit(text)
    except ValueError:
        return
    query_values = [pair.partition("=")[2] for pair in url.query.split("&")]
    for part in (url.password or url.username, *query_values):
        if part:
            yield part
            yield unquote(part)


def _secrets_of(config: Mapping[str, Any]) -> Iterator[str]:
    flat = flatten(config)
    yield from (value for name, value in os.environ.items() if is_secret(name, value))
    yield os.environ.get(str(flat.get("backend.api_key_env")), "")
    for key, value in flat.items():
        for item in value if isinstance(value, list) else [value]:
            yield from _in_url(item)
        if is_secret(key, value):
            yield str(value)
            yield str(value).rpartition(" ")[2]  # the token of "Bearer TOKEN"


class Redactor:
    """Knows the secrets of one config and of the environment."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        forms = set()
        for secret in _secrets_of(config):
            as_in_json = json.dumps(secret)[1:-1]
            forms |= {secret, secret.strip(), as_in_json}
        # The longest first, since one secret may hold another.
        self._secrets = sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def tree(self, value: Any, key: str = "") -> Any:
        """Nested dicts and lists, with secret keys masked whole and every text cleaned."""
        if isinstance(value, Mapping):
            return {name: self.tree(inner, f"{key}.{name}") for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.tree(inner, key) for inner in value]
        if is_secret(key, value):
            return MASK
        return self.text(value) if isinstance(value, str) else value
