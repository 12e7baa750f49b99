"""What a server says of itself: its API's root, its models, its version, and whether it knows `cache_salt`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.dialects import USUAL_VERSION_PLACE, Dialect
from llm_bench.backends.http.exchange import error_text, http_error
from llm_bench.config.secrets import Redactor

_ANSWER_S = 15
_VERSION_S = 2
_PROXY_FAULTS = (407, 502, 503, 504)
_LENGTH_KEYS = ("max_model_len", "n_ctx", "context_length", "max_context_length", "context_window")


@dataclass(frozen=True)
class Listed:
    """One model in a server's list."""

    name: str
    other_names: tuple[str, ...] = ()
    root: Any = None
    owner: Any = None
    max_len: int | None = None

    @classmethod
    def of(cls, entry: Mapping[str, Any] | str) -> Listed:
        if isinstance(entry, str):
            return cls(entry)
        name, meta, aliases = str(entry["id"]), entry.get("meta"), entry.get("aliases")
        other_names = (name.removesuffix(":latest"), *map(str, aliases if isinstance(aliases, list) else ()))
        max_len = _max_len({**(meta if isinstance(meta, dict) else {}), **entry})
        return cls(name, other_names, entry.get("root"), entry.get("owned_by"), max_len)

    def is_called(self, name: str) -> bool:
        return name == self.name or name in self.other_names


def _max_len(entry: Mapping[str, Any]) -> int | None:
    for key in _LENGTH_KEYS:
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            if (length := int(float(entry[key]))) > 0:
                return length
    return None


async def list_models(pool: Pool, redactor: Redactor) -> list[Listed]:
    """Empty for a server that has no such route. Where the route is found settles the pool's API root."""
    for prefix in pool.api_prefixes:
        route = f"{prefix}/models"
        try:
            answer = await asyncio.wait_for(pool.ask("GET", route), _ANSWER_S)
        except TimeoutError:
            raise EngineError(f"{pool.name} gave no answer in {_ANSWER_S} s. {pool.access.advice()}") from None
        except ConnectionError as error:
            raise EngineError(f"{error}. {pool.access.advice(error.__cause__)}") from None
        if pool.access.proxy and answer.status in _PROXY_FAULTS:
            raise EngineError(f"{pool.name} answers with {http_error(answer, redactor)}. {pool.access.advice()}")
        if answer.status in (401, 403):
            raise EngineError(
                f"{pool.name} refuses the credentials (HTTP {answer.status}: {error_text(answer.content, redactor)}). "
                f"{pool.access.key_advice()}"
            )
        if answer.status in (400, 404, 405, 501):
            continue
        try:
            listing = msgspec.json.decode(answer.content)
            models = [Listed.of(entry) for entry in (listing if isinstance(listing, list) else listing["data"] or ())]
        except (ValueError, KeyError, TypeError):
            if answer.status == 200 and prefix != pool.api_prefixes[-1]:
                continue  # a gateway that has a page for every path
            raise EngineError(f"{pool.name} answers {route} with {http_error(answer, redactor)}") from None
        pool.api_prefixes = [prefix]
        return models
    return []


async def version_of(pool: Pool, dialect: Dialect) -> Any:
    """None for a server that does not tell."""
    for route, key in dict.fromkeys([dialect.version_place, USUAL_VERSION_PLACE]):
        with contextlib.suppress(TimeoutError, ConnectionError, ValueError, KeyError, TypeError):
            status, body = await asyncio.wait_for(pool.call("GET", route), _VERSION_S)
            if status == 200:
                return msgspec.json.decode(body)[key]
    return None


async def checks_cache_salt(pool: Pool, route: str, body: Mapping[str, Any]) -> bool:
    """Whether it refuses an empty salt as vLLM does, which costs its engine nothing.

    The field's name alone proves nothing, since a server may refuse every unknown field, or quote the request.
    """
    with contextlib.suppress(TimeoutError, ConnectionError):
        status, answer = await asyncio.wait_for(pool.call("POST", route, {**body, "cache_salt": ""}), _ANSWER_S)
        return status in (400, 422) and b"cache_salt" in answer and b"non-empty string" in answer
    return False
