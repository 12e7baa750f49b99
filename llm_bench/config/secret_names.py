"""The one rule for secrets: a value is one if its name says so, be it a key, a flag, a variable, JSON or a query."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from llm_bench.config.masking import REFERENCE


class Secrecy(IntEnum):
    NONE = 0
    POSSIBLE = 1  # such as any header, or CACHE_KEY
    CERTAIN = 2


class Span(NamedTuple):
    start: int
    end: int
    secrecy: Secrecy = Secrecy.CERTAIN


_CERTAIN = re.compile(
    r"((^|_)((api|access|secret|private|subscription|session|auth|client|master)_?keys?|"
    r"(api|access|auth|bearer|refresh|session|hf)_?tokens?|token|credentials?|authorization|auth|cookies?|bearer|jwt|"
    r"signature|pass|pwd)|secrets?|passwords?|passwd|passphrase)(_?\d+)?$"
)
_POSSIBLE = re.compile(r"(key|token|(^|_)(pat|pw))(_?\d+)?$|(api_?key|secret|password)_(?!.*(file|path|dir|env|name)$)")
_HARMLESS = re.compile(r"(^|_)(bos|eos|pad|unk)_token$|^(old)?pwd$")
_SETTING = re.compile(  # as a flag, a variable or a field, it only looks like a secret
    r"(^|_)(max|min|num)_\w*token$|(^|_)(cache|routing|sort|prefix|public)_key$|"
    r"(^|_)(sep|cls|mask|stop|start|end|first|last|image|special|per)_token$|_type_key$|"
    r"(^|_)(one|two|multi|single|first|second|forward|backward|by|com)_?pass$"
)
_SWITCH = re.compile(r"(no|enable|disable|skip|use)_")  # harmless as a bare flag, or set to on or off
_ON_OR_OFF = re.compile(r"(?i)[01yn]|yes|no|on|off")
_VARIABLE = re.compile(r"(^|_)(KEY|TOKEN)_(?!(.*_)?(FILE|PATH|DIR|ENV|NAME|IDS?|TYPE|URL)$)|PASS$")
_HOLDERS = {"auth", "credentials", "secrets", "api_keys", "cookies"}  # everything inside one is a secret
_CREDENTIAL_PARAMETERS = {"sig", "code", "pwd"}
_HARMLESS_PARAMETERS = {"api_version", "version", "v", "model", "deployment", "region"}
_NO_SECRET = re.compile(r"(?i)(bearer |basic )?(\$+|\$\w+|\$\{\w+\}|\$\(.*)|\$?|true|false|null|[\w./~-]+\.(pem|key)")

_QUOTED = r"""\\".*?\\"|'[^']*'|"(?:[^"\\]|\\.)*\""""
_WORD = re.compile(rf"(?s)(?:{_QUOTED}|\$\([^()]*\)|\\.|[^\s;&|<>()])+|[;&|<>()\n]")
_ASSIGNED = re.compile(r"(?:^|(?<=[=,]))(-*[\w.-]+)=")
_FIELD = re.compile(
    r"""(?:^|(?<=["']))([\w-]+): *(?:Bearer |Basic )?([^"'\\\n]+)|"""  # a header
    rf"""(?:(?<=["'{{,])|(?<=, ))([\w-]+)\\*["']? *: *(?=({_QUOTED}|\[[^]]*]|{{[^}}]*}}|[^\s"',}}]+))"""  # JSON
)
_BARE_FIELD = re.compile(r"""(?<=[\s=])([\w-]+): *+(?!Bearer |Basic |//)([^\s"'\\;&|]+)""")  # a header, or YAML
_LOGIN_FLAG = re.compile(  # but not docker's --user 1000:1000
    r"""\s(?:-u|--user)[ =]["']?[\w.@-]+:(?!\d+\b|root\b)([^\s"']+)|"""
    r"""\b(?:login|sshpass)\b[^;&|\n]{0,200}? -p *["']?([^\s"']+)"""
)
_CREDENTIAL = re.compile(r"""(?<=Bearer )[^\s"'\\]+|\b(?:sk-[\w-]{30,}|(?:hf|ghp)_[A-Za-z0-9]{30,})""")
_URL = re.compile(r"""[A-Za-z][\w+.-]{0,20}://[^\s"']+""")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()


def of_name(name: str) -> Secrecy:
    name = _snake_case(name)
    if _HARMLESS.search(name):
        return Secrecy.NONE
    return Secrecy.CERTAIN if _CERTAIN.search(name) else Secrecy(bool(_POSSIBLE.search(name)))


def of_key(key: str, value: Any) -> Secrecy:
    """`key` is dotted."""
    if value in (None, "") or isinstance(value, bool) or key.startswith("workload.params."):  # as in a schema
        return Secrecy.NONE
    *parents, name = key.split(".")
    if name in ("headers", "pwd") or _HOLDERS & set(map(_snake_case, parents)):
        return Secrecy.CERTAIN
    if "headers" in parents:  # a header of any name can carry a credential
        return Secrecy.CERTAIN if of_name(name) else Secrecy.POSSIBLE
    return of_name(name)


def is_secret(key: str, value: Any) -> bool:
    return of_key(key, value) != Secrecy.NONE


def _own_name(name: str) -> str:
    return _snake_case(name.lstrip("-").rpartition(".")[2])


def _is_switch(name: str) -> bool:
    return bool(_SWITCH.match(_own_name(name)))


def _names_a_secret(name: str) -> bool:
    own = _own_name(name)
    if name in ("-hft", "--keys"):  # the first is llama.cpp's, for a Hugging Face token
        return True
    return bool((of_name(own) or _VARIABLE.search(name)) and not _SETTING.search(own))


def is_url(key: str, text: str) -> bool:
    """A key that is named as a URL holds one, whatever it looks like."""
    return key.lower().endswith("url") or bool(re.fullmatch(r"[A-Za-z][\w+.-]*://\S+", text))


def spans(text: str, key: str = "", before: Sequence[Any] | None = None) -> list[Span]:
    """Where a value has secrets within it. `before` are the earlier items, if it is one of a list."""
    text = REFERENCE.sub(lambda found: "$" * len(found[0]), text)
    if before is not None and _takes_a_secret(before) and not text.startswith("-"):
        found = [Span(0, len(text))]
    elif is_url(key, text):
        found = list(_in_url(text, 0, key))
    else:
        found = list(_in_line(text, 0) if before is None else _in_word(text, 0, before, is_bare=True))
        found += (span for url in _URL.finditer(text) for span in _in_url(url[0].rstrip(";,)"), url.start(), key))
        found += (Span(*each.span()) for each in _CREDENTIAL.finditer(text))
        fields = ((each[1] or each[3], each.span(2 if each[1] else 4)) for each in _FIELD.finditer(text))
        found += (_unquoted(text[start:end], start) for name, (start, end) in fields if _names_a_secret(name))
        found += (Span(*each.span(2)) for each in _BARE_FIELD.finditer(text) if _names_a_secret(each[1]))
        found += (Span(*each.span(1 if each[1] else 2)) for each in _LOGIN_FLAG.finditer(text))
    return [span for span in found if not _is_harmless(text, span, before)]


def _is_harmless(text: str, span: Span, before: Sequence[Any] | None) -> bool:
    value, earlier = text[span.start : span.end], text[max(0, span.start - 80) : span.start]
    if _ON_OR_OFF.fullmatch(value) and (name := re.search(r"([\w.-]+)\W+$", earlier)) and _is_switch(name[1]):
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
        if word.startswith("-") or re.fullmatch(r"[;&|<>()\n]", word):
            takes_a_value = "=" not in word and not _is_switch(word)
            return takes_a_value and _names_a_secret(word) and (not distance or "api_key" in _snake_case(word))
    return False


def _in_line(line: str, start: int) -> Iterator[Span]:
    before: list[str] = []
    for word in _WORD.finditer(line):
        if word[0] == "\\\n":
            continue
        if _takes_a_secret(before) and not re.match(r"[-;&|<>()\n]", word[0]):
            yield _unquoted(word[0], start + word.start())
        else:
            yield from _in_word(word[0], start + word.start(), before, is_bare=False)
        before.append(word[0])


def _in_word(word: str, start: int, before: Sequence[Any], is_bare: bool) -> Iterator[Span]:
    """A word that `is_bare` has lost the shell's quotes. It may be a line of its own, as after `bash -c`."""
    if is_bare and (" -" in word or re.fullmatch(r"-\w?c", str(before[-1]) if before else "")):
        yield from _in_line(word, start)
    elif name := next((each for each in _ASSIGNED.finditer(word) if _names_a_secret(each[1])), None):
        yield _unquoted(word[name.end() :], start + name.end())
    elif is_bare:
        yield from _in_line(word, start)
    else:
        for first, end, _ in (_unquoted(part[0], part.start()) for part in re.finditer(_QUOTED, word, re.DOTALL)):
            yield from _in_word(word[first:end], start + first, before, is_bare=True)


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
        name = pair[1] or ""
        if _snake_case(name) not in _HARMLESS_PARAMETERS:
            is_certain = of_name(name) or name.lower() in _CREDENTIAL_PARAMETERS
            yield Span(start + pair.start(2), start + pair.end(2), Secrecy.CERTAIN if is_certain else Secrecy.POSSIBLE)
