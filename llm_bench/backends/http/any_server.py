"""The client for a server whose dialect and model must be found out: a running one, or one from a command line."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from llm_bench.backends.base import EngineError
from llm_bench.backends.client_hooks import StartOver
from llm_bench.backends.http import dialects, discovery
from llm_bench.backends.http.access import USUAL_KEY_ENV, Access
from llm_bench.backends.http.client import Endpoint, HttpBackend, Routing
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.dialects import Dialect, may_be_a_refused_form, negotiate
from llm_bench.backends.http.discovery import Listed
from llm_bench.backends.http.exchange import CANCELLED, ApiCall
from llm_bench.backends.http.scraping import GAUGES, REQUEST_TIMES
from llm_bench.backends.options import BackendOptions
from llm_bench.config.options import Text
from llm_bench.config.secrets import Redactor, printable
from llm_bench.errors import RunError, UsageError
from llm_bench.host.download import Hub
from llm_bench.host.model import Model
from llm_bench.records import Cause, Command, Reply, Request, Sampling, now, unused_key
from llm_bench.records.findings import FIELDS_UNCONFIRMED, NOT_FORCED
from llm_bench.records.params import EMBEDDING_FIELDS, may_stop_early

_MOST_CHARACTERS = 500  # of what a server says of itself
_OWN_FIELDS = {"model", "prompt", "messages", "stream", "max_tokens", "max_completion_tokens", "n"}
_NEEDED_FIELDS = {"prompt", "messages", "stream"}
_SHORT_TOKENS = 16  # the fewest that some hosted models accept
_PATIENCE_S = 120  # a server may load its model for the first request
_TRIES = 3
_REFUSALS_THAT_END_A_WINDOW = 8


@dataclass
class ServerOptions(BackendOptions):
    """The config keys that `backend=openai` and `backend=command` share."""

    model: Text | None = None
    tokenizer: Text | None = None
    endpoint: Endpoint = "completions"
    prompt_form: Literal["ids", "text"] = "ids"
    api_key_env: Text | None = None
    headers: dict[str, str | int] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    vllm_fields: bool = True
    dialect: Text = "auto"

    def __post_init__(self) -> None:
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise UsageError("backend.api_key_env takes the upper-case name of an environment variable, not the key")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w-]+", name) or not str(value).isprintable():
                raise UsageError(f"backend.headers.{name} is not a valid HTTP header")
        for name, value in self.extra_body.items():
            if name in (_NEEDED_FIELDS if value is None else _OWN_FIELDS):
                raise UsageError(f"backend.extra_body.{name} is set by the harness. Use the backend or workload key.")
        if self.dialect != "auto":
            dialects.named(self.dialect, chat=False)


class AnyServer(HttpBackend):
    def __init__(self, options: ServerOptions, routing: Routing) -> None:
        super().__init__(options.endpoint, routing, options.vllm_fields, options.extra_body)
        self.options = options
        self.redactor = Redactor({"backend": vars(options) | {"api_key_env": options.api_key_env or USUAL_KEY_ENV}})
        self._has_tokenizer = False
        self._listed: list[Listed] = []  # the chosen model, as each server lists it
        self._versions: list[Any] = []
        self._example: Request | None = None  # the last that was prepared
        self._may_negotiate = options.dialect == "auto"
        self._has_sent = False
        self._accepting: set[Pool] = set()
        self._refusals = Counter[Pool]()
        self._has_swapped_length_field = False
        self._stops_early = False  # though it takes ignore_eos
        if options.dialect != "auto":
            self._speak(dialects.named(options.dialect, self.is_chat))

    # Meeting the servers

    def _speak(self, dialect: Dialect) -> None:
        self.dialect = self.as_configured(dialect)
        if not self.is_chat:
            wants_ids = self.options.prompt_form == "ids" and self._has_tokenizer
            self.prompt_form = "ids" if wants_ids and self.dialect.takes_ids else "text"

    def open_tokenizer(self, served_name: str, max_len: int | None) -> Model:
        named = self.options.tokenizer
        try:
            files = Hub().fetch(named or served_name) if named or served_name else None
        except RunError:
            if named:
                raise
            files = None
        model = Model(files, max_len=max_len)
        if named and not model.has_tokenizer:
            raise RunError(f"backend.tokenizer={named} holds no tokenizer files")
        model.is_as_declared = not named  # that may be any model with a like tokenizer
        self._has_tokenizer = model.has_tokenizer
        self._speak(self.dialect)
        return model

    def connect_with_key(self, urls: Sequence[str], proxy: str | None = None, verify_tls: bool = True) -> None:
        options = self.options
        servers = [Access(url, proxy, verify_tls, options.api_key_env) for url in urls]
        if options.dialect == "auto":
            self._speak(dialects.recognised(self.is_chat, host=servers[0].url.hostname or ""))
        headers = {name: str(value) for name, value in options.headers.items()}
        for server in servers:
            server.headers = server.credentials(self.dialect.key_header) | headers
        self.connect(servers)

    def discover(self) -> None:
        self.served_name = self.options.model or ""
        for pool in self.pools:
            models = self.wait(discovery.list_models(pool, self.redactor))
            self._listed.append(self.choose_model(pool, models))
        owners = {str(listed.owner) for listed in self._listed}
        if not self.dialect.is_known and len(owners) == 1:
            self._speak(dialects.recognised(self.is_chat, owner=owners.pop()))
        self._versions = [self.wait(discovery.version_of(pool, self.dialect)) for pool in self.pools]

    def choose_model(self, pool: Pool, models: Sequence[Listed]) -> Listed:
        if not self.served_name and len(models) == 1:
            self.served_name = models[0].name
        if not self.served_name and (deployment := re.search(r"/deployments/([^/]+)$", pool.root)):
            self.served_name = deployment[1]
        chosen = next((model for model in models if model.is_called(self.served_name)), None)
        if not self.served_name or (models and not chosen and self.dialect.lists_served_names):
            problem = f"does not serve the model {self.served_name}" if self.served_name else "needs a model name"
            listed = self.redactor.excerpt(", ".join(model.name for model in models[:20])) or "none"
            raise EngineError(f"{pool.name} {problem}. It lists: {listed}. Set backend.model.")
        return chosen or Listed(self.served_name)

    def _ask_about_cache_salt(self) -> None:
        """A gateway or an old vLLM may drop the field without a word, so each server must show that it reads it."""
        may_send = self.options.vllm_fields and "cache_salt" not in self._extra_body
        if may_send and self.dialect.may_read_cache_salt and all(self._versions):
            body = self.body(self._short_request(self.dialect), self.dialect)
            self.takes_cache_salt = all(
                self.wait(discovery.checks_cache_salt(pool, self.api_route(pool), body)) for pool in self.pools
            )

    @property
    def max_len(self) -> int | None:
        return min((listed.max_len for listed in self._listed if listed.max_len), default=None)

    def finish_start(self) -> dict[str, Any]:
        """After `discover`. It returns the servers' settings."""
        self._ask_about_cache_salt()
        self._report_doubts()
        if self.dialect.has_vllm_metrics:
            self.scraper.start(self.pools, GAUGES | REQUEST_TIMES)
        settings = {"model": printable(self.served_name), "max_model_len": self.max_len, "replicas": len(self.pools)}
        told = {
            "model_root": [listed.root for listed in self._listed],
            "server": [self.dialect.name]
            if self.dialect.owner_is_namespace
            else [listed.owner for listed in self._listed],
            "server_version": self._versions,
        }
        for key, values in told.items():
            if texts := sorted({str(value) for value in values if value}):
                settings[key] = printable(self.redactor.tree(", ".join(texts), key))[:_MOST_CHARACTERS]
        return settings

    # Finding out what they accept

    def prepare(self, request: Request) -> Request:
        self._example = request
        return super().prepare(request)

    def submit(self, id: int, job: Request | Command) -> None:
        self._has_sent = True
        super().submit(id, job)

    def check_honoured(self, reply: Reply, request: Request) -> None:
        super().check_honoured(reply, request)
        is_short = reply.finish_reason == "stop" and reply.output_tokens < request.output_len * request.sampling.n
        is_forced = request.sampling.ignore_eos and not may_stop_early(request.params or {})
        if is_short and is_forced and not self.dialect.is_known:
            reply.may_stop_early = self._stops_early = True

    def on_reply(self, reply: Reply, pool: Pool, complaint: str) -> None:
        """The first request is the real one, so a server that accepts it gets no other."""
        if reply.http_status in (401, 403):
            reply.error += f". {pool.access.key_advice()}"
        if self._may_negotiate and reply.status == "ok":
            self._accepting.add(pool)
        elif self._may_negotiate and may_be_a_refused_form(reply, complaint):
            self._refusals[pool] += 1
            is_answering = any(each.stream.status == 200 for each in self.streams.values())
            if self._refusals[pool] >= _REFUSALS_THAT_END_A_WINDOW and pool not in self._accepting and not is_answering:
                self.die(StartOver(f"{pool.name} refuses every request: {reply.error}"))
        super().on_reply(reply, pool, complaint)

    def confirm_accepted(self) -> None:
        if self._may_negotiate and self._has_sent:
            if self._negotiate_with_refusers():
                raise StartOver("the server has refused the first form of request")
            self._may_negotiate = False  # a trial is about to be stored

    def start_over(self) -> bool:
        was_served = bool(self._accepting or self.streams)
        self.drop_jobs()
        if self._refusals and not self._negotiate_with_refusers():
            self._may_negotiate = False  # the form was not the fault, or nothing helps
        self._has_sent = False
        self._accepting.clear()
        return was_served

    def _negotiate_with_refusers(self) -> bool:
        """Whether anything has changed. A server that has served any request refused the others for their own sake."""
        refusers = [pool for pool in self._refusals if pool not in self._accepting]
        self._refusals.clear()
        changes = [self.wait(self._negotiate(pool)) for pool in refusers]
        return any(changes)

    async def _negotiate(self, pool: Pool) -> bool:
        assert self._example
        sent = list(self.body(self._example, self.dialect))
        prefixes = list(pool.api_prefixes)
        for prefix in prefixes:
            pool.api_prefixes = [prefix]
            found = await negotiate(self.dialect, sent, lambda tried: self._accepts(pool, tried), self._sends_ids)
            if found and self.as_configured(found) != self.dialect:
                self._change_to(found, pool)
                return True
            if found:
                return prefix != prefixes[0]
        pool.api_prefixes = prefixes
        return False

    def _change_to(self, dialect: Dialect, pool: Pool) -> None:
        if dialect.length_field != self.dialect.length_field:
            if self._has_swapped_length_field:
                raise EngineError(
                    f"{pool.name} needs {dialect.length_field}, which another of the servers refuses. "
                    "Measure them one at a time."
                )
            self._has_swapped_length_field = True
        self._speak(dialect)

    @property
    def _sends_ids(self) -> bool:
        return self.prompt_form == "ids"

    def _short_request(self, dialect: Dialect) -> Request:
        prompt: Any = [11, 12, 13] if self._sends_ids and dialect.takes_ids else "Count to ten."
        if self.is_chat:
            prompt = [{"role": "user", "content": prompt}]
        sampling = self._example.sampling if self._example else Sampling()
        return Request(prompt, _SHORT_TOKENS, sampling=sampling, embeds=self.traffic.embeds)

    async def _accepts(self, pool: Pool, dialect: Dialect) -> bool:
        """A failure that may pass is no answer, and must not cost the launch a field."""
        for attempt in range(_TRIES):
            call = await self._first_token(pool, self._short_request(dialect), dialect)
            reply = call.reply
            if reply.times or reply.status == "ok":
                return True
            if may_be_a_refused_form(reply, call.complaint) or reply.cause is Cause.REJECTED:
                return False
            await asyncio.sleep(attempt + 1)
        if reply.http_status == 500:  # some servers refuse in this way
            return False
        cause = reply.error or f"no token came in {_PATIENCE_S} s"
        raise EngineError(f"cannot find out what {pool.name} accepts: {cause}. Set backend.dialect.")

    async def _first_token(self, pool: Pool, request: Request, dialect: Dialect) -> ApiCall:
        """Send a request outside the results, and end it once it is plain whether it was accepted."""
        stream = self.send(pool, Reply(-1), request, self.encode(request, dialect), lambda reply: None)
        deadline = now() + _PATIENCE_S
        while not stream.closed and not stream.reply.times and now() < deadline:
            await asyncio.sleep(0.01)
            if stream.link:
                stream.link.parse()
        stream.abort(CANCELLED)
        return stream

    # Saying what was sent

    def _report_doubts(self) -> None:
        """About fields that will be sent without being known to take effect."""
        of_task = [name for name in self.traffic.params if (name in EMBEDDING_FIELDS) == self.traffic.embeds]
        names = [name for name in dict.fromkeys(of_task) if name in self.params_supported]
        for name in names:
            if name in self._extra_body:
                self.report(unused_key(f"the workload's {name}", "backend.extra_body has it too"))
        unusual = [name for name in names if name not in dialects.OPENAI_PARAMS]
        if unusual and not self.dialect.is_known:
            detail = f"this kind of server is not known, and may ignore {', '.join(unusual)}. Set backend.dialect."
            self.report(FIELDS_UNCONFIRMED(detail))

    def conclude(self) -> Mapping[str, object]:
        if self._example is None:
            return {}
        body = self.body(self._example, self.dialect)
        settings = {"dialect": self.dialect.name, "prompt_form": self.prompt_form, "request_fields": ", ".join(body)}
        not_forced = {} if self._example.embeds else dict(self._not_forced(self._example, body))
        if not_forced:
            detail = f"the requests could not force {', '.join(not_forced)}: {'; '.join(not_forced.values())}"
            self.report(NOT_FORCED(detail))
        return settings | {"not_forced": ", ".join(not_forced) or None}

    def _not_forced(self, request: Request, body: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        sampling = request.sampling
        if sampling.ignore_eos and (self._stops_early or not body.get("ignore_eos")):
            yield "ignore_eos", "a reply may end before workload.output_len, and its true length is used"
        if "temperature" not in body:
            yield "temperature", f"the server's own is used instead of {sampling.temperature:g}"
        if "top_p" not in body and sampling.top_p != 1:
            yield "top_p", f"the server's own is used instead of {sampling.top_p:g}"
