"""Which server gets which API key. `variable` is the value of `backend.api_key_env`."""

from __future__ import annotations

import ipaddress
import os
from urllib.parse import urlsplit

USUAL = "OPENAI_API_KEY"


def _gets_the_usual_key(url: str) -> bool:
    """That key is often set for another purpose, so it stays with OpenAI and on this machine."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or (parts.scheme == "https" and f".{host}".endswith(".api.openai.com"))


def _variable_for(url: str, variable: str | None) -> str | None:
    return variable or (USUAL if _gets_the_usual_key(url) else None)


def headers(url: str, variable: str | None, key_header: str | None) -> dict[str, str]:
    name = _variable_for(url, variable)
    key = os.environ.get(name, "").strip() if name else ""
    if not key:
        return {}
    is_bearer = "." in key  # as Azure's Entra tokens are, which are JWTs
    return {key_header: key} if key_header and not is_bearer else {"authorization": f"Bearer {key}"}


def advice(url: str, variable: str | None) -> str:
    """For a server that refuses the credentials."""
    if name := _variable_for(url, variable):
        return f"Put its key in the environment variable {name}, or name another variable in backend.api_key_env."
    return (
        "Set backend.api_key_env to the environment variable that holds its key. "
        f"By default, {USUAL} goes only to OpenAI and to loopback."
    )
