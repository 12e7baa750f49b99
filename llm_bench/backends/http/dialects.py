"""What each kind of OpenAI-compatible server accepts, the request body that follows, and how to find it out."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llm_bench.errors import UsageError
from llm_bench.records import Reply, Request
from llm_bench.records.params import ALL_FIELDS, CHAT_ROUTE_FIELDS, capped, for_bare_engine

LengthField = Literal["max_tokens", "max_completion_tokens"]
VLLM_FIELDS = frozenset({"ignore_eos", "return_token_ids", "add_special_tokens"})
# A request is still the same kind of work without these. `n` is one of them only while it is 1.
OPTIONAL_FIELDS = (
    "stream_options",
    "ignore_eos",
    "temperature",
    "top_p",
    "n",
    "return_token_ids",
    "add_special_tokens",
)
USUAL_VERSION_PLACE = ("/version", "version")  # a route, and the key in its answer
_REFUSING_STATUSES = (400, 404, 422)
_FIELD = re.compile(rf"\b({'|'.join(field for field in OPTIONAL_FIELDS if field != 'n')}|max_(completion_)?tokens)\b")


@dataclass(frozen=True)
class Dialect:
    """All that differs between kinds of server. The name is for people, and no code compares it."""

    name: str
    # What it accepts
    left_out: frozenset[str] = frozenset()  # optional fields that the server refuses or ignores
    takes_ids: bool = True  # as a prompt
    length_field: LengthField = "max_tokens"
    takes_top_p_of_1: bool = True  # if not, leaving the field out means the same
    params: frozenset[str] = ALL_FIELDS  # the further fields that it honours. It may ignore others without a word.
    renamed: tuple[tuple[str, str], ...] = ()  # our name for a field, and its own
    constrains_completions: bool = True  # if not, it honours response_format only on its chat route
    left_out_of_chat: frozenset[str] = frozenset()
    chat_length_field: LengthField = "max_tokens"
    may_read_cache_salt: bool = False
    has_vllm_metrics: bool = False  # on its page /metrics
    key_header: str | None = None  # that carries an API key, if a bearer token does not
    # How it is recognised, and what it says of itself
    is_known: bool = True  # if not, it may ignore any field without a word
    other_name: str = ""  # for backend.dialect
    domains: tuple[str, ...] = ()
    owner: str | None = None  # the `owned_by` of its models
    owner_is_namespace: bool = False  # so its list holds a library of models, and does not name the server
    lists_served_names: bool = True
    version_place: tuple[str, str] = USUAL_VERSION_PLACE

    def params_on(self, chat: bool) -> frozenset[str]:
        """Outside the chat route, tools are written into the prompt here, and a forced call becomes a constraint."""
        if chat:
            return self.params
        params = self.params - CHAT_ROUTE_FIELDS | {"tools", "chat_template_kwargs"}
        if "structured_outputs" not in params:
            params -= {"tool_choice", "parallel_tool_calls"}
        return params if self.constrains_completions else params - {"response_format"}

    def without(self, *fields: str) -> Dialect:
        return dataclasses.replace(self, left_out=self.left_out | set(fields))

    def with_other_length_field(self) -> Dialect:
        is_older = self.length_field == "max_tokens"
        return dataclasses.replace(self, length_field="max_completion_tokens" if is_older else "max_tokens")

    def with_field(self, field: str) -> Dialect:
        return dataclasses.replace(self, left_out=self.left_out - {field})


UNKNOWN = Dialect("unknown", is_known=False)
_BASIC = frozenset({"stop", "seed", "presence_penalty", "frequency_penalty", "response_format", "tools", "dimensions"})
OPENAI_PARAMS = _BASIC | {"logit_bias", "tool_choice", "parallel_tool_calls", *CHAT_ROUTE_FIELDS}
_OF_LLAMA_CPP = OPENAI_PARAMS - CHAT_ROUTE_FIELDS - {"dimensions"} | {
    "top_k", "min_p", "repetition_penalty", "chat_template_kwargs",
}  # fmt: skip
_OF_ENGINES = _OF_LLAMA_CPP | {"stop_token_ids", "min_tokens", "skip_special_tokens", "reasoning_effort", "dimensions"}
_OF_TGI = _BASIC - {"presence_penalty", "dimensions"} | {"tool_choice"}
_KNOWN = (
    Dialect(
        "vllm", params=ALL_FIELDS - {"functions", "function_call"}, may_read_cache_salt=True, owner="vllm",
        has_vllm_metrics=True,
    ),
    Dialect(
        "sglang", frozenset({"add_special_tokens"}), params=_OF_ENGINES,
        left_out_of_chat=frozenset({"return_token_ids"}), owner="sglang", version_place=("/server_info", "version"),
    ),
    Dialect(
        "llama.cpp", VLLM_FIELDS - {"ignore_eos"}, params=_OF_LLAMA_CPP, constrains_completions=False,
        renamed=(("repetition_penalty", "repeat_penalty"),), owner="llamacpp", version_place=("/props", "build_info"),
    ),
    Dialect(
        "ollama", VLLM_FIELDS, takes_ids=False, params=_BASIC | {"reasoning_effort"}, constrains_completions=False,
        owner="library", owner_is_namespace=True, version_place=("/api/version", "version"),
    ),
    Dialect(
        "tgi", VLLM_FIELDS, takes_ids=False, takes_top_p_of_1=False, params=_OF_TGI, constrains_completions=False,
        version_place=("/info", "version"),
    ),
    Dialect(
        "tensorrt-llm", frozenset({"return_token_ids"}), params=_OF_ENGINES, other_name="trtllm", owner="tensorrt_llm"
    ),
    # The reasoning models of these two refuse max_tokens. Azure lists models, but is asked for deployments.
    Dialect(
        "openai", VLLM_FIELDS, params=OPENAI_PARAMS, constrains_completions=False,
        chat_length_field="max_completion_tokens", domains=("api.openai.com",),
    ),
    Dialect(
        "azure", VLLM_FIELDS, params=OPENAI_PARAMS, constrains_completions=False,
        chat_length_field="max_completion_tokens", key_header="api-key", other_name="azure-openai",
        domains=("openai.azure.com", "cognitiveservices.azure.com"), lists_served_names=False,
    ),
)  # fmt: skip


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


_BY_NAME = {_letters(name): dialect for dialect in _KNOWN for name in (dialect.name, dialect.other_name) if name}


def _on_route(dialect: Dialect, chat: bool) -> Dialect:
    if not chat:
        return dialect
    return dataclasses.replace(dialect.without(*dialect.left_out_of_chat), length_field=dialect.chat_length_field)


def named(name: str, chat: bool) -> Dialect:
    if _letters(name) not in _BY_NAME:
        names = ", ".join(known.name for known in _KNOWN)
        raise UsageError(f"bad value backend.dialect={name!r}: expected auto, or one of {names}")
    return _on_route(_BY_NAME[_letters(name)], chat)


def recognised(chat: bool, host: str = "", owner: str = "") -> Dialect:
    """From what can be known before any completion is asked for."""
    for dialect in _KNOWN:
        if owner == dialect.owner or any(f".{host}".endswith(f".{domain}") for domain in dialect.domains):
            return _on_route(dialect, chat)
    return UNKNOWN


def params_of(request: Request, dialect: Dialect, chat: bool) -> dict[str, Any]:
    """The request's further fields, as this server takes them."""
    params = capped(request.params or {}, request.output_len)
    fields = dict(params) if chat else for_bare_engine(params)
    for ours, theirs in dialect.renamed:
        if ours in fields:
            fields[theirs] = fields.pop(ours)
    return fields


def body_of(request: Request, model: str, dialect: Dialect, chat: bool) -> dict[str, Any]:
    if request.embeds:
        return {"model": request.adapter or model, "input": request.prompt}
    sampling = request.sampling
    body: dict[str, Any] = {
        "model": request.adapter or model,
        "messages" if chat else "prompt": request.prompt,
        dialect.length_field: request.output_len,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "n": sampling.n,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": sampling.ignore_eos,
        "return_token_ids": True,
    }
    if sampling.logprobs is not None and chat:
        body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
    elif sampling.logprobs is not None:
        body["logprobs"] = sampling.logprobs
    if sampling.prompt_logprobs is not None:
        # vLLM refuses prompt_logprobs on a stream. Echo makes the engine compute the same scores.
        body |= {"echo": True, "logprobs": sampling.prompt_logprobs}
    is_uncounted_text = request.content_hash is not None and request.input_len is None
    if isinstance(request.prompt, str) and not is_uncounted_text:
        body["add_special_tokens"] = False  # the workload has counted the text as it stands
    if sampling.top_p == 1 and not dialect.takes_top_p_of_1:
        del body["top_p"]
    for field in dialect.left_out:
        if field != "n" or sampling.n == 1:
            body.pop(field, None)
    return body


def may_be_a_refused_form(reply: Reply, complaint: str) -> bool:
    """Some servers refuse with another status, or with an error event. Their `complaint` then names the field."""
    if reply.status != "error" or reply.times:
        return False
    return reply.http_status in _REFUSING_STATUSES or bool(_FIELD.search(complaint))


async def negotiate(
    wanted: Dialect, sent: Sequence[str], accepts: Callable[[Dialect], Awaitable[bool]], sends_ids: bool
) -> Dialect | None:
    """As much of `wanted` as the server accepts, or None if it accepts nothing. `sent` are the fields of its body.

    `accepts` sends one short request. An error's text is not trusted to name the culprit, since some servers quote the
    whole request. This starts from the barest request instead, and puts the rest back one at a time.
    """
    if await accepts(wanted):
        return wanted
    optional = [field for field in OPTIONAL_FIELDS if field not in wanted.left_out]
    barest = dataclasses.replace(wanted.without(*optional), takes_ids=False)
    for dialect in (barest, barest.with_other_length_field()):
        if await accepts(dialect):
            break
    else:
        return None
    with_ids = dataclasses.replace(dialect, takes_ids=wanted.takes_ids)
    if not sends_ids or await accepts(with_ids):
        dialect = with_ids
    for field in optional:
        # A prompt that has become text brings a field that the first body lacked.
        is_needed = field in sent or (field == "add_special_tokens" and sends_ids and not dialect.takes_ids)
        if not is_needed or await accepts(dialect.with_field(field)):
            dialect = dialect.with_field(field)
    return dialect
