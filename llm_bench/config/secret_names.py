"""Which config keys, environment variables and query parameters hold a secret, judging by their names."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import Any


class Secrecy(IntEnum):
    NONE = 0
    POSSIBLE = 1  # such as any header, or CACHE_KEY
    CERTAIN = 2


_KIND_OF_KEY = "api|access|secret|private|subscription|session|auth|client|master"
_KIND_OF_TOKEN = "api|access|auth|bearer|refresh|session|hf"
_CERTAIN = re.compile(
    rf"(^|_)(({_KIND_OF_KEY})_?keys?|({_KIND_OF_TOKEN})_?tokens?|token|secrets?|passwords?|passwd|passphrase|"
    r"credentials?|authorization|auth|cookies?|bearer|jwt|signature)(_?\d+)?$"
)
_POSSIBLE = re.compile(r"(^|_)key$")
_HARMLESS = re.compile(r"(^|_)(bos|eos|pad|unk)_token$")
_HOLDERS = {"auth", "credentials", "secrets", "api_keys", "cookies"}  # everything inside one is a secret
_CREDENTIAL_PARAMETERS = {"sig", "code", "pass", "pwd"}
_HARMLESS_PARAMETERS = {"api_version", "version", "v", "model", "deployment", "region"}

_RELEASED = re.compile(
    r"(^|[._-])(api[_-]?key|key|token|secret|password|passwd|credentials?|authorization|auth|cookie)$", re.IGNORECASE
)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()


def _is_blank(value: Any) -> bool:
    return value in (None, "") or isinstance(value, bool)


def of_name(name: str) -> Secrecy:
    name = _snake_case(name)
    if _CERTAIN.search(name) and not _HARMLESS.search(name):
        return Secrecy.CERTAIN
    return Secrecy.POSSIBLE if _POSSIBLE.search(name) else Secrecy.NONE


def of_key(key: str, value: Any) -> Secrecy:
    """`key` is dotted."""
    if _is_blank(value) or key.lstrip(".").startswith("workload.params."):  # a schema may well have a `password`
        return Secrecy.NONE
    *parents, name = key.split(".")
    if name == "headers" or _HOLDERS & set(map(_snake_case, parents)):
        return Secrecy.CERTAIN
    if "headers" in parents:  # a header of any name can carry a credential
        return Secrecy.CERTAIN if of_name(name) else Secrecy.POSSIBLE
    if isinstance(value, str) and re.search(r"(^|_)(pwd|pass)$", _snake_case(name)):  # but not the variable PWD
        return Secrecy.CERTAIN
    return of_name(name)


def of_parameter(name: str) -> Secrecy:
    """Of a URL's query."""
    if of_name(name) or name.lower() in _CREDENTIAL_PARAMETERS:
        return Secrecy.CERTAIN
    return Secrecy.NONE if _snake_case(name) in _HARMLESS_PARAMETERS else Secrecy.POSSIBLE


def is_secret(key: str, value: Any) -> bool:
    return of_key(key, value) != Secrecy.NONE


def is_left_out_of_ids(key: str, value: Any) -> bool:
    """The first release's rule for a secret. It must never change, or ids would change with it."""
    if _is_blank(value):
        return False
    is_token_of_a_model = re.search(r"[._](bos|eos|pad|unk)_token$", key)
    return ".headers." in key or bool(_RELEASED.search(key) and not is_token_of_a_model)
