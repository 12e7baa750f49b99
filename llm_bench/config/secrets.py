"""Keeps secrets out of files, logs and the console, and leaves harmless values as they are.

A secret is always masked in its own place. Its text is also masked wherever else it turns up, however it is encoded,
unless it is an ordinary word there: `ollama` may be an API key, and is a part of the model's name `ollama/llama3`.
"""

from __future__ import annotations

import functools
import hashlib
import html
import json
import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

from llm_bench.config.options import flatten
from llm_bench.config.secret_names import REFERENCE, Secrecy, is_secret, is_url, key_secrecy, spans

MASK = "<redacted>"
# A launch's config has this key if it needs it, and the stored one never does. Under `named` are the dotted keys that
# draw on the environment, with `${oc.env:NAME}` for each variable. Under `env_set` are the variables that Hydra sets.
ENVIRONMENT = "_environment_"

# What people give as a key to a server that needs none.
_PLACEHOLDERS = {"", "empty", "none", "null", "dummy", "ollama", "lm-studio", "not-needed", "sk-no-key-required", MASK}
# These keys name what is measured and where. Only a certain secret is masked in them.
_NAMING_KEYS = {"model", "model_root", "served_model_name", "tokenizer", "path", "name", "output_dir", "python"}
_SHORTEST_ANYWHERE = 6  # a shorter secret is masked only as a whole word
_SHORTEST_WORD = 4  # a shorter one still is masked only after "Bearer"
_PIECE = 16  # characters in a row that give away a secret which someone else has cut short
_EXCERPT_CHARACTERS = 500

_LOGIN = re.compile(r"(?<=://)[^\s/@:<$]*:[^\s/@]+(?=@)")
_PLAIN_VALUE = re.compile(rf"([\w.,:/+|~-]|{REFERENCE.pattern})*")
_MARK = re.compile(r"~~([0-9a-f]{6})\Z")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_Before = Sequence[Any] | None  # for an item of a list, the last few items before it


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


@functools.cache
def fingerprint(secret: str) -> str:
    """Tells two values apart. It is too short to give either away, and slow to try guesses against."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"llm-bench", 20_000).hex()[:6]


def fingerprints(config: Mapping[str, Any]) -> dict[str, str]:
    """Of the masked values that may change what is measured, such as a header that chooses a tenant."""
    flat = flatten({key: value for key, value in config.items() if key != ENVIRONMENT})
    return {key: fingerprint(str(flat[key])) for key in flat if key_secrecy(key, flat[key]) == Secrecy.POSSIBLE}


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


def only_names(value: Any) -> bool:
    """Whether it has nothing to hide but a variable's name."""
    return bool(re.fullmatch(rf"""["']?(Bearer |Basic )?{REFERENCE.pattern}["']?""", str(value)))


def _mapped(tree: Any, change: Callable[[Any, str, _Before], Any], key: str = "", before: _Before = None) -> Any:
    """`change` gets each value with its dotted key."""
    if isinstance(tree, Mapping):
        return {name: _mapped(inner, change, f"{key}.{name}".removeprefix(".")) for name, inner in tree.items()}
    if isinstance(tree, list | tuple):
        return [_mapped(item, change, key, tree[max(0, at - 8) : at]) for at, item in enumerate(tree)]
    return change(tree, key, before)


def _replaced(text: str, masks: Iterable[tuple[int, int, str]]) -> str:
    """Stretches that overlap get one mask, so that no part of either is left."""
    kept, done = [], 0
    for start, end, mask in sorted(masks, key=lambda each: (each[0], -each[1])):
        if start >= done:
            kept += [text[done:start], mask]
        done = max(done, end)
    return "".join(kept) + text[done:]


def _with_fingerprint(part: str) -> str:
    return part if re.fullmatch(rf"{MASK}(~\w+)?", part) else f"{MASK}~{fingerprint(part)}"


def _masked(value: Any, key: str, before: _Before = None, for_id: bool = False) -> Any:
    """A part that may be harmless keeps a fingerprint, so that two URLs which differ in it do not look alike."""
    masks = [
        (start, end, MASK if secrecy == Secrecy.CERTAIN else _with_fingerprint(str(value)[start:end]))
        for start, end, secrecy in spans(value, key, before)
        if secrecy == Secrecy.CERTAIN or not for_id
    ]
    return _replaced(str(value), masks) if masks else value


def public_url(url: str) -> str:
    return str(_masked(url, "url"))


def without_credentials(config: Mapping[str, Any]) -> dict[str, Any]:
    """What ids are made from: a command or a URL stands without its secrets, and everything else as it is."""

    def change(value: Any, key: str, before: _Before) -> Any:
        is_stripped = key == "backend.command" or is_url(key, str(value))
        return _masked(value, key, before, for_id=True) if is_stripped else value

    stripped = _mapped(config, change)
    if isinstance(command := stripped["backend"].get("command"), list) and MASK in str(command):
        stripped["backend"]["command"] = list(map(str, command))  # stored ids were made so
    return dict(stripped)


@functools.lru_cache(maxsize=1024)
def _encodings(secret: str) -> set[str]:
    in_json, data = json.dumps(secret)[1:-1], secret.encode(errors="replace")
    forms = {secret, in_json, in_json.replace("/", "\\/"), repr(secret)[1:-1], html.escape(secret)}
    forms |= {quote(data), quote(data, safe=""), quote_plus(data), " ".join(secret.split())}
    return forms | {b64encode(data).decode().rstrip("=")} if len(secret) >= _SHORTEST_ANYWHERE else forms


class _Secret(NamedTuple):
    text: str
    secrecy: Secrecy
    is_own: bool = True  # it is the config's, and does not merely stand in the environment
    mask: str = MASK

    @property
    def is_distinctive(self) -> bool:
        """Whether it is unlikely to turn up in a text by chance."""
        has_both = re.search(r"\d", self.text) and re.search(r"[^\d.-]", self.text)
        return len(self.text) >= 12 or (len(self.text) >= 8 and bool(has_both))

    def is_worth_searching(self, names: str) -> bool:
        """Whether to mask it in logs and errors. `names` are the values of the config's naming keys."""
        is_certain = self.secrecy == Secrecy.CERTAIN
        if self.text.lower() in _PLACEHOLDERS or (self.text in names and not (is_certain and self.is_distinctive)):
            return False
        if is_certain or self.is_own:
            return (is_certain and self.is_own) or len(self.text) >= _SHORTEST_ANYWHERE
        return self.is_distinctive

    def masks(self, text: str, in_pieces: bool) -> Iterator[tuple[int, int, str]]:
        secret, forms, half = self.text, _encodings(self.text), _PIECE // 2
        in_pieces = in_pieces and self.is_own and not re.search(r"^/|\s", secret)
        # Every piece holds one of these halves, and they are far quicker to rule out.
        if in_pieces and any(secret[at : at + half] in text for at in range(0, len(secret) - half + 1, half)):
            forms = forms | {secret[at : at + _PIECE] for at in range(len(secret) - _PIECE + 1)}
        for form in forms:
            if len(form) >= _SHORTEST_ANYWHERE:
                place = -1
                while (place := text.find(form, place + 1)) >= 0:
                    yield place, place + len(form), self.mask
            elif form and form in text:
                before = r"(?<![^\W_])" if len(form) >= _SHORTEST_WORD else "(?<=Bearer )"
                yield from (
                    (*word.span(), self.mask) for word in re.finditer(rf"{before}{re.escape(form)}(?![^\W_])", text)
                )


def _secrets_in(value: Any, key: str, before: _Before) -> Iterator[_Secret]:
    if key == "backend.api_key_env":
        key, value = "api_key", os.environ.get(str(value or "OPENAI_API_KEY"), "")
    text = value.strip() if isinstance(value, str) else value
    found = [(str(text), secrecy)] if (secrecy := key_secrecy(key, value)) else []
    found += ((str(text)[start:end], secrecy) for start, end, secrecy in spans(text, key, before))
    login_start = "^|://" if is_url(key, str(text)) else "://"
    for user, password in re.findall(rf"(?:{login_start})([^\s/@:]*):?([^\s/@]*)@", str(text)):
        found += [(password, Secrecy.CERTAIN), (unquote(f"{user}:{password}"), Secrecy.CERTAIN)]  # as in a header
    for part, secrecy in found:
        unescaped = re.sub(r"""\\(.)|["']""", r"\1", part)
        # The last word is the token of "Bearer TOKEN".
        yield from (_Secret(each, secrecy) for each in {part, unquote(part), unescaped, part.rpartition(" ")[2]})
        inner = re.findall(r'\w=([^;,\s]+)|"([^"]+)"(?!\s*:)', part)  # of cookies, and of a list in JSON
        yield from (_Secret(cookie or item, Secrecy.POSSIBLE) for cookie, item in inner)


class Redactor:
    """Knows the secrets of one config and of the environment."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = {key: value for key, value in config.items() if key != ENVIRONMENT}
        environment = config.get(ENVIRONMENT, {})
        self._named: dict[str, Any] = environment.get("named", {})
        variables = {name: (text.strip(), key_secrecy(name, text)) for name, text in os.environ.items()}
        secrets = []
        for name in REFERENCE.findall(str(self._named)):
            text, secrecy = variables.get(name, ("", Secrecy.NONE))
            secrets.append(_Secret(text, Secrecy.CERTAIN if secrecy else Secrecy.POSSIBLE, mask=f"${{oc.env:{name}}}"))
        secrets += (_Secret(text, secrecy, is_own=False) for text, secrecy in variables.values() if secrecy)
        _mapped([self._config, environment.get("env_set")], lambda *leaf: secrets.extend(_secrets_in(*leaf)))
        flat = flatten(self._config) | self._named
        names = " ".join(str(value) for key, value in flat.items() if key.rpartition(".")[2] in _NAMING_KEYS)
        self._secrets = [each for each in dict.fromkeys(secrets) if each.is_worth_searching(names)]

    def _without(self, text: str, is_sought: Callable[[_Secret], bool], in_pieces: bool = False) -> str:
        sought = filter(is_sought, self._secrets)
        return _replaced(text, (mask for secret in sought for mask in secret.masks(text, in_pieces)))

    def text(self, text: str) -> str:
        """A message or a log, made safe to store and to print."""
        return printable(self._without(_LOGIN.sub(MASK, text), bool, in_pieces=True))

    def excerpt(self, text: str) -> str:
        """The start of a text, on one line. It is masked before it is cut, since a cut secret is hard to find."""
        return " ".join(self.text(text).split())[:_EXCERPT_CHARACTERS]

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A value that is more than a word, a number or a path may be a command line with a key in it."""
        masked = self.tree(environment)
        return {
            name: text if _PLAIN_VALUE.fullmatch(text) else _with_fingerprint(text) for name, text in masked.items()
        }

    def config(self, tree: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Its own config, with variables by their names. Or other keys that are not the environment's, as a case's."""
        return dict(_mapped(self._by_name(self._config, "") if tree is None else tree, self._value))

    def _by_name(self, value: Any, key: str, named: Any = None) -> Any:
        """A number stays, since the analysis computes with it."""
        named = self._named.get(key, named)
        if isinstance(value, Mapping):
            return {name: self._by_name(each, f"{key}.{name}".lstrip("."), named) for name, each in value.items()}
        if isinstance(named, list):
            return named
        return _mapped(value, lambda leaf, *_: named if named and isinstance(leaf, str) else leaf)

    def tree(self, value: Any, key: str = "") -> Any:
        """What an engine or the environment reports, as nested dicts and lists."""

        def change(value: Any, key: str, before: _Before) -> Any:
            if isinstance(value := self._value(value, key, before), str):
                return marked(self._without(value, lambda each: each.is_distinctive and each.mask != MASK), value)
            return value

        return _mapped(value, change, key.removeprefix("."))

    def _value(self, value: Any, key: str, before: _Before) -> Any:
        if is_secret(key, value) and not only_names(value):
            return MASK
        if not isinstance(value := _masked(value, key, before), str):
            return value
        is_name = key.rpartition(".")[2] in _NAMING_KEYS

        def is_sought(secret: _Secret) -> bool:
            return secret.is_distinctive and (secret.secrecy == Secrecy.CERTAIN or not (is_name or secret.mask != MASK))

        return self._without(value, is_sought)
