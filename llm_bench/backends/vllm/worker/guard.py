"""Keeps a server to its launch. vLLM's own API key does not guard its admin routes, which can run code."""

from __future__ import annotations

import hmac
import os
from typing import Any

TOKEN_ENV = "LLM_BENCH_LAUNCH_TOKEN"  # unlike an argument, a variable is hidden from other users, and is not logged
HEADER = "x-llm-bench-token"
_OPEN = {("GET", "/health"), ("GET", "/metrics")}


class OnlyTheLaunch:
    """Middleware. It lists the open routes, so that one which a later vLLM adds is closed."""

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
