"""A record's further request fields, such as `stop` and `tools`, and the route that a batch file gives it."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from llm_bench.workloads import params
from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.catalog import BODY_KEYS, EXTRA_KEYS, ROLE_AND_RANK, Role, bare, normalised
from llm_bench.workloads.formats.cells import is_list_of, structured
from llm_bench.workloads.formats.layout import Layout
from llm_bench.workloads.formats.rows import FileError, Record, SkippedRow, excerpt, listed

# Fields of OpenAI's and vLLM's APIs that the config sets, or that are never sent. They are named as unused.
_OTHER_API_FIELDS = (
    "model temperature top_p n stream stream_options logprobs top_logprobs prompt_logprobs ignore_eos user metadata "
    "store service_tier safety_identifier prompt_cache_key prompt_cache_retention verbosity modalities audio "
    "prediction web_search_options best_of echo suffix encoding_format input priority request_id cache_salt "
    "truncate_prompt_tokens add_special_tokens add_generation_prompt continue_final_message chat_template documents "
    "mm_processor_kwargs return_token_ids use_beam_search length_penalty include_reasoning vllm_xargs"
)
_KNOWN = {*map(normalised, (*_OTHER_API_FIELDS.split(), *params.FIELDS)), *ROLE_AND_RANK}
_TEXT_FIELDS = ("stop", "guided_regex", "guided_grammar", "reasoning_effort")
# Outside a body, these are everyday words too, and a value of another type shows that they are meant so.
_AS_A_LABEL: dict[str, tuple[type, ...]] = {"stop": (int, float), "dimensions": (str, list), "functions": (str, int)}
_MOST_REMEMBERED = 1024


class FieldReader:
    def __init__(self, rows: RowsBuilder, *, in_table: bool) -> None:
        self._rows, self._in_table = rows, in_table
        self._checked: dict[str, dict[str, Any]] = {}  # rows with the same fields share them

    def check_names(self, names: Sequence[str], layout: Layout, line: int) -> None:
        """A server would refuse an unknown field of a body. Elsewhere, a name may only be a label."""
        for name in names:
            holder, _, inner = name.rpartition(".")
            if name in layout.used or normalised(inner) in _KNOWN or inner in self._rows.options.left_out:
                continue
            hint = params.suggestion(inner)
            if holder.lower() in BODY_KEYS:
                remedy = f"To leave it out, set workload.params.{listed([inner])}=null."
                raise FileError(f"unknown field {listed([name])}. {hint} {remedy}".replace("  ", " "), line)
            if holder.lower() in EXTRA_KEYS or hint:
                self._rows.doubt(f"{listed([name])} (line {line}) is no known field, and is not sent. {hint}".strip())

    def read(self, record: Record, layout: Layout, line: int) -> dict[str, Any]:
        rows = self._rows
        given = {}
        for field, name in layout.fields:
            value = self._value(field, record[name])
            if field in rows.options.left_out or (name == "seed" and isinstance(value, str)):  # a seed text
                rows.unused[name] = None
            elif isinstance(value, _AS_A_LABEL.get(name.lower(), ())):
                rows.unused[name] = None
                rows.doubt(f"where {name} is not what the API's field of that name takes, it is not sent")
            else:
                given[field] = value
        if name := layout.columns.get(Role.TOOLS, ""):
            tools = structured(record[name])
            if is_list_of(tools, dict) and "tools" not in rows.options.left_out:
                given["tools"] = [_as_tool(tool) for tool in tools]
                rows.used.add(name)
            elif tools:
                rows.unused[name] = None
        return self._checked_once(given, line) if given else {}

    def _checked_once(self, given: dict[str, Any], line: int) -> dict[str, Any]:
        key = repr(given)
        if key not in self._checked:
            if len(self._checked) >= _MOST_REMEMBERED:
                self._checked.clear()
            try:
                own = self._checked[key] = params.checked(given)
                params.check_together(params.merged(self._rows.options.params, own))
            except params.BadField as error:
                field = re.split("[.:]", str(error))[0]
                remedy = f"To leave it out, set workload.params.{field}=null."
                raise FileError(f"bad value {str(error).rstrip('.')}. {remedy}", line) from None
            for name in own:
                self._rows.fields.setdefault(name, line)
        return self._checked[key]

    def _value(self, field: str, cell: Any) -> Any:
        """A table spells numbers as text, and a data frame makes floats of whole numbers that have gaps among them."""
        value = cell if field in _TEXT_FIELDS and not self._in_table else structured(cell)
        if self._in_table and isinstance(value, str) and field not in _TEXT_FIELDS:
            with contextlib.suppress(ValueError):
                value = json.loads(value.lower())
        return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_tool(tool: Record) -> Record:
    """Fine-tuning datasets list bare functions."""
    return {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool


def for_its_route(record: Record, *, embeds: bool) -> Record:
    """A batch file may mix completions, embeddings and scores. The `input` of an embedding is its prompt."""
    url = next((value for name, value in record.items() if normalised(name) == "url"), None)
    if isinstance(url, str) and any(name.lower().startswith("body.") for name in record):
        route = url.partition("?")[0].strip("/ ").lower()
        if route.endswith("embeddings") and not embeds:
            raise SkippedRow(f"a request to {excerpt(url)}, which needs workload.task=embed")
        if not route.endswith(wanted := "embeddings" if embeds else "completions"):
            raise SkippedRow(f"a request to {excerpt(url)}, which is no route for {wanted}")
    if not embeds:
        return record
    return {"body.prompt" if _is_input(name, record[name]) else name: record[name] for name in record}


def _is_input(name: str, value: Any) -> bool:
    """Outside a body, a single text under that name is read as it is for any task."""
    return bare(name) == "input" and ("." in name or is_list_of(value, (str, list)))
