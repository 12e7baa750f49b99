"""The parts of a URL that may be secret: its login and its query. The URL may be mistyped."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from llm_bench.config import secret_names
from llm_bench.config.secret_names import Secrecy

_SCHEME = re.compile(r"([A-Za-z][\w+.-]*(:/+|//+))?")


class _Parts(NamedTuple):
    scheme: str  # with the signs after it
    login: str
    place: str  # the host and the path
    query: str


def is_url(key: str, value: Any) -> bool:
    """A key that is named as a URL holds one, whatever it looks like."""
    if not isinstance(value, str):
        return False
    return key.lower().endswith("url") or bool(re.fullmatch(r"[A-Za-z][\w+.-]*://\S+", value))


def _end_of_authority(url: str, start: int) -> int:
    """A password with a bare / or # makes the URL invalid. Its login then reaches to the last @."""
    try:
        parsed = urlsplit(url)
        is_valid = parsed.hostname and parsed.port != 0 and not parsed.netloc.endswith(":")
    except ValueError:
        is_valid = False
    return start + len(parsed.netloc) if is_valid else len(url)


def _split(url: str) -> _Parts:
    scheme = found[0] if (found := _SCHEME.match(url)) else ""
    at = url.rfind("@", len(scheme), _end_of_authority(url, len(scheme)))
    login, rest = (url[len(scheme) : at], url[at + 1 :]) if at >= 0 else ("", url[len(scheme) :])
    place, _, query = rest.partition("?")
    return _Parts(scheme, login, place, query)


def rewritten(url: str, replace: Callable[[str, Secrecy], str]) -> str:
    """The URL with `replace` applied to each part that may be secret. A user's name may be a token, too."""
    scheme, login, place, query = _split(url)
    user, _, password = login.partition(":")
    if password:
        login = f"{replace(user, Secrecy.POSSIBLE)}:{replace(password, Secrecy.CERTAIN)}"
    elif login:
        login = replace(user, Secrecy.CERTAIN) + login[len(user) :]

    def parameter(pair: str) -> str:
        name, equals, value = pair.partition("=")
        if not equals:
            return replace(pair, Secrecy.POSSIBLE)
        secrecy = secret_names.of_parameter(name)
        return f"{name}={replace(value, secrecy)}" if secrecy and value else pair

    head = f"{scheme}{login}@{place}" if login else scheme + place
    return f"{head}?{'&'.join(map(parameter, query.split('&')))}" if query else head


def secrets_in(url: str) -> Iterator[tuple[str, Secrecy]]:
    """As written, as decoded, and as the Authorization header carries a login."""
    found: list[tuple[str, Secrecy]] = []

    def note(part: str, secrecy: Secrecy) -> str:
        found.extend([(part, secrecy), (unquote(part), secrecy)])
        return part

    rewritten(url, note)
    yield from found
    if login := _split(url).login:
        user, _, password = login.partition(":")
        pair = f"{unquote(user)}:{unquote(password)}"
        yield pair, Secrecy.CERTAIN
        yield b64encode(pair.encode(errors="replace")).decode(), Secrecy.CERTAIN
