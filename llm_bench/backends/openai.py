"""Any running OpenAI-compatible server. Needs neither torch nor vLLM."""

from __future__ import annotations

import resource
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.access import parse_url
from llm_bench.backends.http.any_server import AnyServer, ServerOptions
from llm_bench.backends.http.client import Routing
from llm_bench.backends.options import Ability
from llm_bench.config.options import Text, each, instantiate
from llm_bench.config.secrets import public_url
from llm_bench.errors import UsageError
from llm_bench.host.model import Model
from llm_bench.records import unused_key


def _check_url(text: str) -> None:
    if (url := parse_url(text)) is None:
        raise UsageError(f"bad value backend.base_url={public_url(text)!r}: expected a URL like http://127.0.0.1:8000")
    if url.path.rstrip("/").endswith("/completions"):
        raise UsageError("backend.base_url ends at the API's root, such as /v1. backend.endpoint chooses the route.")


def _check_proxy(text: str) -> None:
    """The value is not shown, since a login cannot be found for certain in what is no such URL."""
    url = parse_url(text)
    if not url or url.scheme != "http" or url.path.strip("/") or url.query or url.fragment:
        raise UsageError(
            "bad value backend.proxy: expected a URL that starts with http://, also for an https server, and ends with "
            "the proxy's host or port. Percent-encode any signs in its login."
        )


@dataclass
class OpenAI(ServerOptions):
    starts_engine = False

    base_url: Text | list[Text] = "http://127.0.0.1:8000"
    routing: Routing = "round_robin"
    proxy: Text | None = None
    verify_tls: bool = True

    def __post_init__(self) -> None:
        for text in each(self.base_url) or [""]:
            _check_url(text)
        if self.proxy:
            _check_proxy(self.proxy)
        super().__post_init__()

    def create(self) -> OpenAIBackend:
        return OpenAIBackend(self)

    @classmethod
    def ask_server(cls, keys: Mapping[str, Any]) -> Mapping[str, object] | None:
        if keys["_target_"] != f"{cls.__module__}.{cls.__name__}":  # only a launch imports a user's own class
            return None

        def ask() -> Mapping[str, object] | None:
            backend = instantiate(keys, "backend").create()
            try:
                return backend.start()
            except EngineError:
                return None
            finally:
                backend.stop()

        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
            return thread.submit(ask).result()

    @classmethod
    def abilities(cls) -> Iterable[Ability]:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        yield Ability("backend=openai", True, f"up to {most_files} open connections")


class OpenAIBackend(AnyServer):
    local = False
    options: OpenAI

    def __init__(self, options: OpenAI) -> None:
        super().__init__(options, options.routing)

    def _meet_servers(self) -> None:
        if not self.pools:
            self.connect_with_key(each(self.options.base_url), self.options.proxy, self.options.verify_tls)
            self.discover()

    def open_model(self) -> Model:
        self._meet_servers()
        return self.open_tokenizer(self.served_name.removesuffix(":latest"), self.max_len)

    def start(self) -> Mapping[str, object]:
        if self.options.routing != "round_robin" and len(each(self.options.base_url)) == 1:
            self.report(unused_key("backend.routing", "there is only one server"))
        self._meet_servers()
        return self.finish_start()
