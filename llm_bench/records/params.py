"""A request's further fields, named as in vLLM's API, and what follows from them. workloads/params.py checks them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Params = Mapping[str, Any]

SAMPLING_FIELDS = frozenset({
    "stop", "stop_token_ids", "include_stop_str_in_output", "min_tokens", "top_k", "min_p", "seed", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "logit_bias", "allowed_token_ids", "bad_words", "skip_special_tokens",
    "spaces_between_special_tokens",
})  # fmt: skip
CONSTRAINT_FIELDS = frozenset({"response_format", "structured_outputs"})
TEMPLATE_FIELDS = frozenset({"tools", "chat_template_kwargs"})  # a chat template writes these into the prompt
TOOL_CHOICE_FIELDS = frozenset({"tool_choice", "parallel_tool_calls"})
CHAT_ROUTE_FIELDS = frozenset({"functions", "function_call", "reasoning_effort"})  # only a server knows their meaning
EMBEDDING_FIELDS = frozenset({"dimensions"})
ALL_FIELDS = SAMPLING_FIELDS.union(
    CONSTRAINT_FIELDS, TEMPLATE_FIELDS, TOOL_CHOICE_FIELDS, CHAT_ROUTE_FIELDS, EMBEDDING_FIELDS
)


def constraint_of(params: Params) -> Params | None:
    """What `response_format` or `structured_outputs` asks for, in the form of the latter."""
    wanted = params.get("response_format") or {"type": "text"}
    if wanted["type"] == "json_object":
        return {"json_object": True}
    if wanted["type"] == "json_schema":
        return {"json": wanted["json_schema"]["schema"]}
    return params.get("structured_outputs")


def schema_of(params: Params) -> Params | None:
    """The JSON schema that the output is to meet."""
    constraint = constraint_of(params) or {}
    return {"type": "object"} if constraint.get("json_object") else constraint.get("json")


def forces_a_call(params: Params) -> bool:
    return params.get("tool_choice", "auto") not in ("auto", "none")


def is_constrained(params: Params) -> bool:
    return constraint_of(params) is not None or forces_a_call(params)


def may_stop_early(params: Params) -> bool:
    return bool(params.get("stop") or params.get("stop_token_ids")) or is_constrained(params)


def capped(params: Params, output_len: int) -> Params:
    """A warm-up or a lone prefill may be shorter than `min_tokens`, which an engine would refuse."""
    return {**params, "min_tokens": output_len} if params.get("min_tokens", 0) > output_len else params


def for_bare_engine(params: Params) -> dict[str, Any]:
    """For an engine that has no tool parser, and whose prompt already holds the tools.

    A call that `tool_choice` forces becomes a JSON schema, as it does in vLLM's server.
    """
    kept = {name: value for name, value in params.items() if name not in TEMPLATE_FIELDS | TOOL_CHOICE_FIELDS}
    if forces_a_call(params):
        kept["structured_outputs"] = {"json": _schema_of_a_call(params)}
    return kept


def _schema_of_a_call(params: Params) -> Params:
    functions = [tool["function"] for tool in params["tools"] if "function" in tool]
    arguments = {each["name"]: each.get("parameters") or {"type": "object", "properties": {}} for each in functions}
    if params["tool_choice"] != "required":
        return arguments[params["tool_choice"]["function"]["name"]]
    calls = [
        {
            "type": "object",
            "properties": {"name": {"type": "string", "enum": [name]}, "parameters": schema},
            "required": ["name", "parameters"],
        }
        for name, schema in arguments.items()
    ]
    whole: dict[str, Any] = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
    if params.get("parallel_tool_calls") is False:
        whole["maxItems"] = 1
    for key in ("$defs", "definitions"):  # references start at the root
        if shared := {name: each for schema in arguments.values() for name, each in schema.get(key, {}).items()}:
            whole[key] = shared
    return whole
