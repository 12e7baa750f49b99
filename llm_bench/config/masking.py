"""Makes a text safe to show: without known secrets, however they are encoded, and without terminal commands."""

from __future__ import annotations

import html
import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

MASK = "<redacted>"

_SHORTEST_ANYWHERE = 6  # a shorter secret is masked only as a whole word
_SHORTEST_WORD = 4  # a shorter one still is masked only after "Bearer"
_ANCHOR = 8
_SHORTEST_PIECE = 2 * _ANCHOR  # a piece of this length always holds a whole anchor

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_Span = tuple[int, int]


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _forms(secret: str) -> set[str]:
    in_json, data = json.dumps(secret)[1:-1], secret.encode(errors="replace")
    forms = {secret, in_json, in_json.replace("/", "\\/"), repr(secret)[1:-1], html.escape(secret)}
    forms |= {quote(data), quote(data, safe=""), quote_plus(data), " ".join(secret.split())}
    if len(secret) >= _SHORTEST_ANYWHERE:
        forms.add(b64encode(data).decode().rstrip("="))
    return forms


def _pattern_of_short(form: str) -> str:
    before = r"(?<![^\W_])" if len(form) >= _SHORTEST_WORD else "(?<=Bearer )"
    return rf"{before}{re.escape(form)}(?![^\W_])"


def _places(part: str, text: str) -> Iterator[int]:
    place = text.find(part)
    while place >= 0:
        yield place
        place = text.find(part, place + 1)


def _pieces(secret: str, text: str) -> Iterator[_Span]:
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


class Masker:
    """`in_pieces` are those of the secrets of which a long piece is masked too."""

    def __init__(self, secrets: Iterable[str], in_pieces: Iterable[str] = ()) -> None:
        forms = {form for secret in secrets for form in _forms(secret) if form}
        self._long = [form for form in forms if len(form) >= _SHORTEST_ANYWHERE]
        self._short = [re.compile(_pattern_of_short(form)) for form in forms if len(form) < _SHORTEST_ANYWHERE]
        self._in_pieces = [secret for secret in in_pieces if len(secret) > _SHORTEST_PIECE]

    def _spans(self, text: str) -> Iterator[_Span]:
        for form in self._long:
            yield from ((place, place + len(form)) for place in _places(form, text))
        for pattern in self._short:
            yield from (found.span() for found in pattern.finditer(text))
        for secret in self._in_pieces:
            yield from _pieces(secret, text)

    def __call__(self, text: str) -> str:
        """Secrets that overlap get one mask, so that no part of either is left."""
        kept, done = [], 0
        for start, end in sorted(self._spans(text)):
            if start >= done:
                kept += [text[done:start], MASK]
            done = max(done, end)
        return "".join(kept) + text[done:]
