"""Makes a text safe to show: without known secrets, however they are encoded, and without terminal commands."""

from __future__ import annotations

import functools
import hashlib
import html
import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "<redacted>"
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")  # stands for what came from the environment
_MARK = re.compile(r"~~([0-9a-f]{6})\Z")

_SHORTEST_ANYWHERE = 6  # a shorter secret is masked only as a whole word
_SHORTEST_WORD = 4  # a shorter one still is masked only after "Bearer"
_ANCHOR = 8
_SHORTEST_PIECE = 2 * _ANCHOR  # a piece of this length always holds a whole anchor

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@functools.cache
def fingerprint(secret: str) -> str:
    """Tells two values apart. It is too short to give either away, and slow to try guesses against."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"llm-bench", 20_000).hex()[:6]


def marked(shown: str, value: Any) -> str:
    """`shown` hides parts of `value`. With the fingerprint of the whole, the two can still be compared."""
    return shown if shown == value or _MARK.search(shown) else f"{shown}~~{fingerprint(str(value))}"


def is_same(one: Any, other: Any) -> bool:
    """Whether two stored values stand for the same, though either may be `marked`."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    ours, theirs = _MARK.search(str(one)), _MARK.search(str(other))
    if not (ours or theirs):
        return bool(one == other)
    return (ours[1] if ours else fingerprint(str(one))) == (theirs[1] if theirs else fingerprint(str(other)))


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


@functools.lru_cache(maxsize=1024)
def _forms(secret: str) -> set[str]:
    in_json, data = json.dumps(secret)[1:-1], secret.encode(errors="replace")
    forms = {secret, in_json, in_json.replace("/", "\\/"), repr(secret)[1:-1], html.escape(secret)}
    forms |= {quote(data), quote(data, safe=""), quote_plus(data), " ".join(secret.split())}
    if len(secret) >= _SHORTEST_ANYWHERE:
        forms.add(b64encode(data).decode().rstrip("="))
    return forms


def _places(part: str, text: str) -> Iterator[int]:
    place = text.find(part)
    while place >= 0:
        yield place
        place = text.find(part, place + 1)


def _pieces(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Where the text has a long stretch of the secret, as it does if someone else has cut the secret short."""
    for offset in range(0, len(secret) - _ANCHOR + 1, _ANCHOR):
        for place in _places(secret[offset : offset + _ANCHOR], text):
            shift = place - offset
            # Each anchor looks only as far as its neighbours, which carry on from there.
            start, end = offset, offset + _ANCHOR
            first, last = max(0, -shift, start - _ANCHOR), min(len(secret), len(text) - shift, end + _ANCHOR)
            while start > first and secret[start - 1] == text[start - 1 + shift]:
                start -= 1
            while end < last and secret[end] == text[end + shift]:
                end += 1
            if end - start >= _SHORTEST_PIECE:
                yield start + shift, end + shift


def occurrences(secret: str, text: str, in_pieces: bool) -> Iterator[tuple[int, int]]:
    for form in _forms(secret):
        if len(form) >= _SHORTEST_ANYWHERE:
            yield from ((place, place + len(form)) for place in _places(form, text))
        elif form and form in text:
            before = r"(?<![^\W_])" if len(form) >= _SHORTEST_WORD else "(?<=Bearer )"
            yield from (found.span() for found in re.finditer(rf"{before}{re.escape(form)}(?![^\W_])", text))
    if in_pieces and len(secret) > _SHORTEST_PIECE:
        yield from _pieces(secret, text)


def replaced(text: str, masks: Iterable[tuple[int, int, str]]) -> str:
    """Stretches that overlap get one mask, so that no part of either is left."""
    kept, done = [], 0
    for start, end, mask in sorted(masks, key=lambda each: (each[0], -each[1])):
        if start >= done:
            kept += [text[done:start], mask]
        done = max(done, end)
    return "".join(kept) + text[done:]
