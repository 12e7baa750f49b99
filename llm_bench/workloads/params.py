"""Checks the further fields of a request, whether they come from `workload.params` or from a file's row."""

from __future__ import annotations

import difflib
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec

from llm_bench.config.options import Count, Positive, Share, Text, Whole
from llm_bench.errors import UsageError
from llm_bench.records.outputs import validator_of
from llm_bench.records.params import (
    ALL_FIELDS,
    CONSTRAINT_FIELDS,
    Params,
    constraint_of,
    for_bare_engine,
    forces_a_call,
)

# vLLM now ignores these older names without a word. Each stands for a key of `structured_outputs`.
OLDER_NAMES = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice", "guided_grammar": "grammar"}
FIELDS = sorted({*ALL_FIELDS, *OLDER_NAMES})
_KEY_OF_FIELD = {
    **{name: name for name in ("temperature", "top_p", "n", "logprobs", "prompt_logprobs", "ignore_eos")},
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "output_len"),
}
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_Object = dict[str, Any]
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class BadField(Exception):
    """Its text begins with the field's name, so that the caller can put the field's place before it."""


class _StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: Text | _Object | None = None
    regex: Text | None = None
    choice: Annotated[list[Text], msgspec.Meta(min_length=1)] | None = None
    grammar: Text | None = None
    json_object: Literal[True] | None = None
    structural_tag: Text | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None


class _NamedSchema(msgspec.Struct):
    schema: _Object


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _Function(msgspec.Struct):
    name: Text
    parameters: _Object | None = None


class _Tool(msgspec.Struct):
    type: Text = "function"
    function: _Function | None = None


class _ChosenTool(msgspec.Struct):
    function: _Function


_TYPES: dict[str, Any] = {
    "stop": Text | list[Text],
    "stop_token_ids": list[Whole],
    "include_stop_str_in_output": bool,
    "min_tokens": Whole,
    "top_k": Annotated[int, msgspec.Meta(ge=-1)],
    "min_p": Share,
    "seed": Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)],
    "presence_penalty": _Penalty,
    "frequency_penalty": _Penalty,
    "repetition_penalty": Positive,
    "logit_bias": dict[Whole, float],
    "allowed_token_ids": Annotated[list[Whole], msgspec.Meta(min_length=1)],
    "bad_words": list[Text],
    "skip_special_tokens": bool,
    "spaces_between_special_tokens": bool,
    "response_format": _ResponseFormat,
    "structured_outputs": _StructuredOutputs,
    "tools": list[_Tool],
    "chat_template_kwargs": _Object,
    "tool_choice": Literal["auto", "none", "required"] | _ChosenTool,
    "parallel_tool_calls": bool,
    "functions": list[_Function],
    "function_call": Text | _Function,
    "reasoning_effort": Text,
    "dimensions": Count,
}


def of_config(given: Params) -> dict[str, Any]:
    """`workload.params`, without the fields that a null leaves out."""
    for name in given:
        if given[name] is not None and name in _KEY_OF_FIELD:
            raise UsageError(f"workload.params.{name} has a key of its own. Set workload.{_KEY_OF_FIELD[name]}.")
        if given[name] is not None and name not in FIELDS:
            hint = suggestion(name) or f"The fields are: {', '.join(sorted(ALL_FIELDS))}."
            raise UsageError(f"unknown key workload.params.{name}. {hint} A server's own go in backend.extra_body.")
    try:
        params = checked({name: value for name, value in given.items() if value is not None})
        check_together({name: value for name, value in params.items() if name != "tool_choice" or "tools" in params})
    except BadField as error:
        raise UsageError(f"bad value workload.params.{error}") from None
    return params


def with_line_breaks(stop: Any) -> Any:
    if isinstance(stop, list):
        return [with_line_breaks(each) for each in stop]
    return stop.replace("\\n", "\n") if isinstance(stop, str) else stop


def left_out_by(given: Params) -> frozenset[str]:
    """The names that the nulls in `workload.params` take out of a file's rows."""
    names = {name for name, value in given.items() if value is None}
    return frozenset(names | set(OLDER_NAMES) if "structured_outputs" in names else names)


def check_token_ids(params: Params, vocab_size: int | None, where: str) -> None:
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        if vocab_size and params.get(name) and (highest := max(map(int, params[name]))) >= vocab_size:
            raise UsageError(
                f"{where}{name} holds the token id {highest}, beyond the model's vocabulary of {vocab_size}"
            )


def check_alone(params: Params, where: str = "") -> None:
    """For a request that has only the config's fields. `of_config` lets a file's rows bring the tools."""
    try:
        check_together(params)
    except BadField as error:
        raise UsageError(f"{where}bad value workload.params.{error}") from None


def suggestion(unknown: str) -> str:
    close = difflib.get_close_matches(unknown, FIELDS, n=1, cutoff=0.8)
    return f"Did you mean {close[0]}?" if close else ""


def checked(given: Params) -> dict[str, Any]:
    """The fields as they are sent. Raises BadField."""
    params = {}
    for written, value in given.items():
        name = written
        if written in OLDER_NAMES:
            name, value = "structured_outputs", {OLDER_NAMES[written]: value}
        if name in params:
            raise BadField(f"{name}: it is also given under an older name. Keep one.")
        try:
            params[name] = _checked_value(name, value)
        except BadField as error:
            if written == name:
                raise
            raise BadField(f"{written}:{str(error).partition(':')[2]}") from None
    return params


def merged(defaults: Params, own: Params) -> dict[str, Any]:
    """A row's own fields win, and its constraint replaces one of any kind."""
    replaced = CONSTRAINT_FIELDS if CONSTRAINT_FIELDS & own.keys() or forces_a_call(own) else ()
    return {**{name: value for name, value in defaults.items() if name not in replaced}, **own}


def check_together(params: Params) -> None:
    if "structured_outputs" in params and constraint_of(params) is not params["structured_outputs"]:
        raise BadField("response_format: structured_outputs constrains the same output. Keep one.")
    if not forces_a_call(params):
        return
    if constraint_of(params):
        raise BadField("tool_choice: it forces a call, so the output cannot also have another format")
    names = [tool["function"]["name"] for tool in params.get("tools", ()) if "function" in tool]
    choice = params["tool_choice"]
    if not names or (choice != "required" and choice["function"]["name"] not in names):
        raise BadField(f"tool_choice: it needs one of the request's tools, which are: {', '.join(names) or 'none'}")
    _check_schema("tools: the parameters of the forced call", for_bare_engine(params)["structured_outputs"]["json"])


def _checked_value(name: str, value: Any) -> Any:
    if name == "logit_bias" and isinstance(value, Mapping):
        value = {str(token): bias for token, bias in value.items()}
    try:
        msgspec.convert(value, _TYPES[name], str_keys=True)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`", "").replace("- at $.", "at ").replace("- at $", "at ")
        raise BadField(f"{name}: {problem[0].lower()}{problem[1:]}") from None
    numbers = value.values() if name == "logit_bias" else [value]
    if any(isinstance(number, float) and not math.isfinite(number) for number in numbers):
        raise BadField(f"{name}: expected a finite number")
    if isinstance(value, float) and value.is_integer():  # 1 and 1.0 ask for the same output
        return int(value)
    if name == "structured_outputs":
        return _checked_constraint({key: inner for key, inner in value.items() if inner is not None})
    if name == "response_format" and value["type"] == "json_schema":
        if not value.get("json_schema"):
            raise BadField("response_format: the type json_schema needs the key json_schema, with a schema in it")
        _check_schema("response_format.json_schema.schema", value["json_schema"]["schema"])
        return {**value, "json_schema": {"name": "output", **value["json_schema"]}}  # servers insist on a name
    return value


def _checked_constraint(constraint: dict[str, Any]) -> dict[str, Any]:
    if sum(key in constraint for key in _CONSTRAINTS) != 1:
        raise BadField(f"structured_outputs: it needs exactly one of {', '.join(_CONSTRAINTS)}")
    if isinstance(constraint.get("json"), str):
        try:
            constraint["json"] = json.loads(constraint["json"])
        except ValueError as error:
            raise BadField(f"structured_outputs.json: it is not JSON: {error}") from None
    if "json" in constraint:
        _check_schema("structured_outputs.json", constraint["json"])
    if "regex" in constraint:
        try:
            _is_regex(constraint["regex"])
        except re.error as error:
            raise BadField(f"structured_outputs.regex: {error}") from None
    return constraint


def _is_regex(pattern: object) -> bool:
    """Raises re.error. vLLM's engines know Unicode classes and named groups in a spelling that Python does not."""
    if isinstance(pattern, str) and not re.search(r"\\[pP]|\(\?<\w", pattern):
        re.compile(pattern)
    return True


def _check_schema(name: str, schema: Any) -> None:
    fault = _fault_of_schema(msgspec.json.encode(schema)) if isinstance(schema, dict) else "it must be an object"
    if fault:
        raise BadField(f"{name}: it is not a valid JSON schema: {fault}")


@functools.lru_cache(maxsize=256)  # a file's rows mostly share a few schemas, and a check takes milliseconds
def _fault_of_schema(schema_json: bytes) -> str:
    import jsonschema
    import referencing.exceptions
    import referencing.jsonschema

    formats = jsonschema.FormatChecker(())
    formats.checks("regex", raises=re.error)(_is_regex)
    try:
        validator = validator_of(schema_json)
        validator.check_schema(validator.schema, format_checker=formats)
    except jsonschema.SchemaError as error:
        return f"at {error.json_path}, {error.message[:200]}"
    except (TypeError, AttributeError):  # the libraries read `$schema` and `$id` before they check them
        return "$schema and $id must be texts"
    root = referencing.Resource.from_contents(validator.schema, referencing.jsonschema.DRAFT202012)
    for resolver, target in _references(root, referencing.Registry().resolver_with_root(root)):
        try:
            resolver.lookup(target)
        except (referencing.exceptions.Unresolvable, ValueError):
            return f"its $ref {target[:100]} names nothing inside it"
    return ""


def _references(resource: Any, resolver: Any) -> Iterator[tuple[Any, str]]:
    if isinstance(resource.contents, dict):
        for key in ("$ref", "$dynamicRef"):
            if isinstance(target := resource.contents.get(key), str):
                yield resolver, target
        for inner in resource.subresources():
            yield from _references(inner, resolver.in_subresource(inner))
