"""What the server mode puts in front of vLLM's routes. It imports no engine."""

from __future__ import annotations

import hmac
import os
from collections.abc import Sequence
from typing import Any

TOKEN_ENV = "LLM_BENCH_LAUNCH_TOKEN"  # unlike an argument, a variable is hidden from other users, and is not logged
HEADER = "x-llm-bench-token"
_OPEN = {("GET", "/health"), ("GET", "/metrics")}


class OnlyTheLaunch:
    """vLLM's own API key does not guard its admin routes, which can run code.

    This lists the open routes, so that one which a later vLLM adds is closed.
    """

    def __init__(self, app: Any) -> None:
        self._app, self._header, self._token = app, HEADER.encode(), os.environ[TOKEN_ENV].encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(self._header, b"")
        is_open = scope["type"] == "lifespan" or (scope.get("method"), scope["path"]) in _OPEN
        if is_open or hmac.compare_digest(given, self._token):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"only the launch that started this server may use it"})


async def call_all_ranks(llm: Any, method: str, args: Sequence[str]) -> list[Any]:
    """`llm` is an `AsyncLLMEngine`, whose own `collective_rpc` answers for the first data-parallel rank only."""
    ranks = await llm.engine_core.call_utility_all_async("collective_rpc", method, None, tuple(args), None)
    return [result for results in ranks for result in results]


class AllRanksRoute:
    """Makes a server's /collective_rpc answer for every rank."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("path") != "/collective_rpc":
            await self._app(scope, receive, send)
            return
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        request = Request(scope, receive)
        call = await request.json()
        results = await call_all_ranks(request.app.state.engine_client, call["method"], call["args"])
        await JSONResponse({"results": results})(scope, receive, send)
