"""Any running OpenAI-compatible server. Needs neither torch nor vLLM."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import resource
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.client import Endpoint, HttpBackend, Routing
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.stream import error_text
from llm_bench.backends.options import Ability, BackendOptions
from llm_bench.config.masking import printable
from llm_bench.config.options import Text, each, instantiate
from llm_bench.config.secrets import Redactor, public_url
from llm_bench.errors import RunError, UsageError
from llm_bench.host.download import fetch
from llm_bench.host.model import Model
from llm_bench.records import Finding, unused_key

_ANSWER_S = 15
_VERSION_S = 2
_MOST_CHARACTERS = 500  # of what a server says of itself
_OWN_FIELDS = {"model", "prompt", "messages", "stream", "max_tokens", "max_completion_tokens", "n"}


def _check_url(text: str) -> None:
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and " " not in text
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"bad value backend.base_url={public_url(text)!r}: expected a URL like http://127.0.0.1:8000")
    if url.path.rstrip("/").endswith("/completions"):
        raise UsageError("backend.base_url ends at /v1 or before it. backend.endpoint chooses the route.")


@dataclass
class OpenAI(BackendOptions):
    starts_engine = False

    base_url: Text | list[Text] = "http://127.0.0.1:8000"
    model: Text | None = None
    tokenizer: Text | None = None
    endpoint: Endpoint = "completions"
    prompt_form: Literal["ids", "text"] = "ids"
    routing: Routing = "round_robin"
    api_key_env: Text = "OPENAI_API_KEY"
    headers: dict[str, str | int] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    vllm_fields: bool = True

    def __post_init__(self) -> None:
        for text in each(self.base_url) or [""]:
            _check_url(text)
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise UsageError("backend.api_key_env takes the upper-case name of an environment variable, not the key")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w-]+", name) or not str(value).isprintable():
                raise UsageError(f"backend.headers.{name} is not a valid HTTP header")
        if taken := _OWN_FIELDS & set(self.extra_body):
            raise UsageError(f"backend.extra_body.{min(taken)} is set by the harness. Use the backend or workload key.")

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


class OpenAIBackend(HttpBackend):
    local = False

    def __init__(self, options: OpenAI) -> None:
        super().__init__(options.endpoint, options.routing, options.vllm_fields, options.extra_body)
        self.options = options
        self.redactor = Redactor({"backend": asdict(options)})
        self._max_len: int | None = None
        self._described: list[dict[str, Any]] = []  # what each server says of itself

    def caveats(self) -> Sequence[Finding]:
        options, found = self.options, []
        if options.routing != "round_robin" and len(each(options.base_url)) == 1:
            found.append(unused_key("backend.routing", "there is only one server"))
        return found

    def _check_servers(self) -> None:
        options = self.options
        headers = {name: str(value) for name, value in options.headers.items()}
        if key := os.environ.get(options.api_key_env, "").strip():
            headers = {"authorization": f"Bearer {key}", **headers}
        self.connect(each(options.base_url), headers)
        self.served_name = options.model or ""
        for pool in self.pools:
            models = self.wait(self._models(pool))
            if not self.served_name and len(models) == 1:
                (self.served_name,) = models
            if not self.served_name or (models and self.served_name not in models):
                problem = f"does not serve the model {self.served_name}" if self.served_name else "needs a model name"
                listed = ", ".join(list(models)[:20]) or "none"
                raise EngineError(f"{pool.name} {problem}. It lists: {listed}. Set backend.model.")
            entry = models.get(self.served_name, {})
            self._max_len = entry.get("max_model_len") or self._max_len
            version = self.wait(self._version(pool))
            self._described.append(
                {"model_root": entry.get("root"), "server": entry.get("owned_by"), "server_version": version}
            )

    async def _version(self, pool: Pool) -> Any:
        """From vLLM's route. None for a server that lacks it."""
        with contextlib.suppress(TimeoutError, ConnectionError, ValueError, KeyError, TypeError):
            status, body = await asyncio.wait_for(pool.call("GET", "/version"), _VERSION_S)
            if status == 200:
                return msgspec.json.decode(body)["version"]
        return None

    async def _models(self, pool: Pool) -> dict[str, dict[str, Any]]:
        """Each model's entry by its name. Empty for a server that has no such route."""
        try:
            status, body = await asyncio.wait_for(pool.call("GET", "/v1/models"), _ANSWER_S)
        except TimeoutError:
            raise EngineError(f"{pool.name} gave no answer in {_ANSWER_S} s. Check backend.base_url.") from None
        except ConnectionError as error:
            raise EngineError(f"{error}. Check that the server is running, and backend.base_url.") from None
        text = error_text(body, self.redactor)
        if status in (401, 403):
            raise EngineError(
                f"{pool.name} refuses the credentials (HTTP {status}: {text}). "
                f"Put the API key in the environment variable {self.options.api_key_env}."
            )
        if status in (404, 405):
            return {}
        try:
            return {str(entry["id"]): entry for entry in msgspec.json.decode(body)["data"]}
        except (ValueError, KeyError, TypeError):
            raise EngineError(f"{pool.name} answers /v1/models with HTTP {status}: {text}") from None

    def open_model(self) -> Model:
        self._check_servers()
        try:
            folder = fetch(self.options.tokenizer or self.served_name)
        except RunError:
            if self.options.tokenizer:
                raise
            folder = None
        model = Model(folder, max_len=self._max_len)
        if self.options.tokenizer and not model.tokenizer_folder:
            raise RunError(f"backend.tokenizer={self.options.tokenizer} holds no tokenizer files")
        if self.options.endpoint == "completions":
            self.prompt_form = self.options.prompt_form if model.tokenizer_folder else "text"
        return model

    def start(self) -> Mapping[str, object]:
        if not self.pools:
            self._check_servers()
        settings = {"model": printable(self.served_name), "max_model_len": self._max_len, "replicas": len(self.pools)}
        for key in self._described[0]:
            if told := sorted({str(one[key]) for one in self._described if one[key]}):
                settings[key] = printable(self.redactor.tree(", ".join(told), key))[:_MOST_CHARACTERS]
        return settings
