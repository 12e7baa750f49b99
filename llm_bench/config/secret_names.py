"""Finds secrets. One rule, `secrecy_of`, judges a name, be it of a key, a flag, a variable, a header, JSON or a query.

Ids are made from commands and URLs without what `spans` finds in them, so a change to that changes stored ids.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple
from urllib.parse import urlsplit

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")  # stands for what came from the environment


class Secrecy(IntEnum):
    NONE = 0
    FAINT = 1  # such as HF_TOKEN_READ, but also TOKEN_LIMIT
    POSSIBLE = 2  # such as any header, or CACHE_KEY
    CERTAIN = 3


class Span(NamedTuple):
    start: int
    end: int
    secrecy: Secrecy = Secrecy.CERTAIN


_HARMLESS = re.compile(r"(^|_)(bos|eos|pad|unk)_token$|^(old)?pwd$")
_CERTAIN = re.compile(
    r"((^|_)((api|access|secret|private|subscription|session|auth|client|master)_?keys?|"
    r"(api|access|auth|bearer|refresh|session|hf)_?tokens?|token|credentials?|authorization|auth|cookies?|bearer|jwt|"
    r"signature|pass|pwd)|secrets?|passwords?|passwd|passphrase)(_?\d+)?$"
)
_POSSIBLE = re.compile(r"(key|token|(^|_)(pat|pw))(_?\d+)?$|(api_?key|secret|password)_(?!.*(file|path|dir|env|name)$)")
_FAINT = re.compile(r"(^|_)(KEY|TOKEN)_(?!(.*_)?(FILE|PATH|DIR|ENV|NAME|IDS?|TYPE|URL)$)|PASS$|^(-hft|--keys)$")
_HOLDERS = {"auth", "credentials", "secrets", "api_keys", "cookies"}  # everything inside one is a secret
_HARMLESS_PARAMETERS = {"api_version", "version", "v", "model", "deployment", "region"}

# What only looks like a secret within a text. To mask it would give two commands that differ in it one id.
_SETTING = re.compile(
    r"(^|_)(max|min|num)_\w*token$|(^|_)(cache|routing|sort|prefix|public)_key$|"
    r"(^|_)(sep|cls|mask|stop|start|end|first|last|image|special|per)_token$|_type_key$|"
    r"(^|_)(one|two|multi|single|first|second|forward|backward|by|com)_?pass$"
)
_SWITCH = re.compile(r"(no|enable|disable|skip|use)_")  # harmless as a bare flag, or set to on or off
_NO_SECRET = re.compile(r"(?i)(bearer |basic )?(\$+|\$\w+|\$\{\w+\}|\$\(.*)|\$?|true|false|null|[\w./~-]+\.(pem|key)")

_QUOTED = r"""\\".*?\\"|'[^']*'|"(?:[^"\\]|\\.)*\""""
_OPERATOR = r"[;&|<>()\n]"
_WORD = re.compile(rf"(?s)(?:{_QUOTED}|\$\([^()]*\)|\\.|[^\s;&|<>()])+|{_OPERATOR}")
_ASSIGNED = re.compile(r"(?:^|(?<=[=,]))(-*[\w.-]+)=")
_URL = re.compile(r"""[A-Za-z][\w+.-]{0,20}://[^\s"']+""")
# The forms that a shell does not see. The last group to match is the value, and the one before it is its name.
_FIELDS = (
    r"""(?:^|(?<=["']))([\w-]+): *(?:Bearer |Basic )?([^"'\\\n]+)|"""  # a header in quotes, or JSON
    rf"""(?:(?<=["'{{,])|(?<=, ))([\w-]+)\\*["']? *: *(?=({_QUOTED}|\[[^]]*]|{{[^}}]*}}|[^\s"',}}]+))""",
    r"""(?<=[\s=])([\w-]+): *+(?!Bearer |Basic |//)([^\s"'\\;&|]+)""",  # a bare header, or YAML
)
_CREDENTIALS = (  # secrets that need no name
    r"""\s(?:-u|--user)[ =]["']?[\w.@-]+:(?!\d+\b|root\b)([^\s"']+)""",  # but not docker's --user 1000:1000
    r"""\b(?:login|sshpass)\b[^;&|\n]{0,200}? -p *["']?([^\s"']+)""",
    r"""((?<=Bearer )[^\s"'\\]+|\b(?:sk-[\w-]{30,}|(?:hf|ghp)_[A-Za-z0-9]{30,}))""",
)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()


def _own_name(name: str) -> str:
    return _snake_case(name.lstrip("-").rpartition(".")[2])


def secrecy_of(name: str) -> Secrecy:
    own = _own_name(name)
    if not _HARMLESS.search(own) and (_CERTAIN.search(own) or _POSSIBLE.search(own)):
        return Secrecy.CERTAIN if _CERTAIN.search(own) else Secrecy.POSSIBLE
    return Secrecy.FAINT if _FAINT.search(name) else Secrecy.NONE


def key_secrecy(key: str, value: Any) -> Secrecy:
    """Of the whole value of a dotted key or of a variable."""
    if value in (None, "") or isinstance(value, bool) or key.startswith("workload.params."):  # as in a schema
        return Secrecy.NONE
    *parents, name = key.split(".")
    secrecy = secrecy_of(name)
    if name in ("headers", "pwd") or _HOLDERS & set(map(_snake_case, parents)):
        return Secrecy.CERTAIN
    if "headers" in parents:  # a header of any name can carry a credential
        return Secrecy.CERTAIN if secrecy >= Secrecy.POSSIBLE else Secrecy.POSSIBLE
    if secrecy == Secrecy.FAINT:  # a number or a short word is a setting, which launches are compared by
        return Secrecy.NONE if re.fullmatch(r"[\d.]+|\w{,5}", str(value)) else Secrecy.POSSIBLE
    return secrecy


def is_secret(key: str, value: Any) -> bool:
    return key_secrecy(key, value) != Secrecy.NONE


def is_url(key: str, text: str) -> bool:
    """A key that is named as a URL holds one, whatever it looks like."""
    is_named_so = key.lower().endswith("url") or (key.lower().endswith("proxy") and "@" in text)
    return is_named_so or bool(re.fullmatch(r"[A-Za-z][\w+.-]*://\S+", text))


def spans(value: Any, key: str = "", before: Sequence[Any] | None = None) -> list[Span]:
    """Where the text of a value has secrets within it. `before` are the earlier items, if it is one of a list."""
    is_text = isinstance(value, str) or (before and isinstance(before[-1], str))  # a command's word may be a number
    if not is_text or (key.startswith("workload.") and not is_url(key, str(value))):  # a prompt may say `password`
        return []
    text = REFERENCE.sub(lambda found: "$" * len(found[0]), str(value))
    if before and _takes_a_secret(before) and not text.startswith("-"):
        found = [Span(0, len(text))]
    elif is_url(key, text):
        found = [*_in_url(text, 0, key)]
    else:
        found = [*(_in_line(text, 0) if before is None else _in_argument(text, 0, before)), *_in_fields(text)]
        found += (span for url in _URL.finditer(text) for span in _in_url(url[0].rstrip(";,)"), url.start(), key))
        found += (Span(*each.span(1)) for form in _CREDENTIALS for each in re.finditer(form, text))
    return [span for span in found if not _is_harmless(text, span, before)]


def _names_a_secret(name: str) -> bool:
    return bool(secrecy_of(name)) and not _SETTING.search(_own_name(name))


def _is_harmless(text: str, span: Span, before: Sequence[Any] | None) -> bool:
    value, earlier = text[span.start : span.end], text[max(0, span.start - 80) : span.start]
    name = re.search(r"([\w.-]+)\W+$", earlier)
    if name and _SWITCH.match(_own_name(name[1])) and re.fullmatch(r"(?i)[01yn]|yes|no|on|off", value):
        return True
    if re.fullmatch(r"\d{1,3}(\.\d+)?", value):  # a count, as in --draft-token 4
        name = re.search(r"(\w+[-_][\w-]+)[ =]?$", earlier or str(before[-1] if before else ""))
        return name is not None and not re.search(r"(?i)api|auth|access|pass|pwd|secret", name[1])
    is_literal = earlier.endswith("'") and text[span.end :].startswith("'") and re.fullmatch(r"\$\w+", value)
    return bool(_NO_SECRET.fullmatch(value)) and not is_literal


def _unquoted(text: str, start: int) -> Span:
    width = 1 + text.startswith("\\") if re.fullmatch(_QUOTED, text, re.DOTALL) else 0
    return Span(start + width, start + len(text) - width)


def _takes_a_secret(before: Sequence[Any]) -> bool:
    """Whether these words end with a secret's flag. Only --api-key takes several values."""
    for distance, word in enumerate(map(str, reversed(before[-8:]))):
        if word.startswith("-") or re.fullmatch(_OPERATOR, word):
            takes_a_value = "=" not in word and not _SWITCH.match(_own_name(word))
            return takes_a_value and _names_a_secret(word) and (not distance or "api_key" in _snake_case(word))
    return False


def _assigned(word: str, start: int) -> list[Span]:
    """What follows the first `NAME=` that names a secret, if any does."""
    ends = [each.end() for each in _ASSIGNED.finditer(word) if _names_a_secret(each[1])]
    return [_unquoted(word[end:], start + end) for end in ends[:1]]


def _in_line(line: str, start: int) -> Iterator[Span]:
    before: list[str] = []
    for word, place in ((each[0], start + each.start()) for each in _WORD.finditer(line) if each[0] != "\\\n"):
        if _takes_a_secret(before) and not re.match(f"-|{_OPERATOR}", word):
            yield _unquoted(word, place)
        elif assigned := _assigned(word, place):
            yield from assigned
        else:
            for first, end, _ in (_unquoted(part[0], part.start()) for part in re.finditer(_QUOTED, word, re.DOTALL)):
                yield from _in_argument(word[first:end], place + first, before)
        before.append(word)


def _in_argument(word: str, start: int, before: Sequence[Any]) -> list[Span]:
    """A word that has lost the shell's quotes. It may be a line of its own, as after `bash -c`."""
    is_line = " -" in word or re.fullmatch(r"-\w?c", str(before[-1]) if before else "")
    return (not is_line and _assigned(word, start)) or list(_in_line(word, start))


def _in_fields(text: str) -> Iterator[Span]:
    for field in (each for form in _FIELDS for each in re.finditer(form, text)):
        if (last := field.lastindex) and _names_a_secret(field[last - 1]):
            yield _unquoted(field[last], field.start(last))


def _in_url(url: str, start: int, key: str) -> Iterator[Span]:
    """Its login and its query. A password with a bare / or # makes it invalid, and then reaches to the last @."""
    first = scheme.end() if (scheme := re.match(r"[A-Za-z][\w+.-]*(:/+|//+)", url)) else 0
    try:
        parsed = urlsplit(url)
        is_valid = parsed.hostname and parsed.port != 0 and not parsed.netloc.endswith(":")
    except ValueError:
        is_valid = False
    at = url.rfind("@", first, first + len(parsed.netloc) if is_valid else len(url))
    user, _, password = url[first : max(first, at)].partition(":")
    if password and key == "backend.command":  # stored ids were made without the whole login
        user, password = f"{user}:{password}", ""
    yield Span(start + first, start + first + len(user), Secrecy.POSSIBLE if password else Secrecy.CERTAIN)
    if password:
        yield Span(start + at - len(password), start + at)
    query = url.find("?", at + 1) + 1 or len(url)
    for pair in re.compile(r"(?:([^&=]*)=)?([^&]*)").finditer(url, query):
        if _snake_case(name := pair[1] or "") not in _HARMLESS_PARAMETERS:
            is_certain = secrecy_of(name) >= Secrecy.POSSIBLE or name.lower() in ("sig", "code", "pwd")
            yield Span(start + pair.start(2), start + pair.end(2), Secrecy.CERTAIN if is_certain else Secrecy.POSSIBLE)
