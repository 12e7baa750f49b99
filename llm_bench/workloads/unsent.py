"""Findings about the parts of a file's requests that cannot reach the backend as the file has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llm_bench.host.model import RefusedConversation
from llm_bench.records import Finding
from llm_bench.records.findings import FIELDS_NOT_SENT, IDS_SENT_AS_TEXT
from llm_bench.records.params import TEMPLATE_FIELDS, Params
from llm_bench.workloads.formats.rows import Turn
from llm_bench.workloads.prompts import Prompter


class Unsent:
    """Looks at each row that is drawn."""

    def __init__(self, default_params: Params) -> None:
        self._default_params = default_params
        self._fields: dict[str, None] = {}
        self._template_ignores_tools: bool | None = None  # None until a row with tools shows it
        self._decodes_ids = False

    def check(self, turns: Sequence[Turn], prompter: Prompter) -> None:
        for turn in turns:
            self._decodes_ids |= bool(turn.ids) and prompter.form != "ids"
            if not (turn.params or self._default_params):
                continue
            params = {**self._default_params, **(turn.params or {})}
            is_templated = bool(turn.messages) and not turn.raw
            if prompter.form != "messages" and not is_templated:
                self._fields |= dict.fromkeys(name for name in params if name in TEMPLATE_FIELDS)
            if "tools" in params and is_templated and self._template_ignores_tools is None:
                self._template_ignores_tools = _ignores_tools(turn, params, prompter)

    def findings(self) -> Iterator[Finding]:
        if self._fields:
            detail = f"the file's {', '.join(self._fields)} can have no effect on a prompt that is no chat"
            yield FIELDS_NOT_SENT(detail)
        if self._template_ignores_tools:
            detail = "the model's chat template ignores the tools, so they add nothing to the prompts"
            yield FIELDS_NOT_SENT(detail)
        if self._decodes_ids:
            detail = "this backend takes no token ids, so the file's are sent as text, whose tokens may differ"
            yield IDS_SENT_AS_TEXT(detail)


def _ignores_tools(turn: Turn, params: Params, prompter: Prompter) -> bool | None:
    """A server may have a template of its own, so only one that is applied here is judged."""
    if prompter.form == "messages":
        return False
    without_tools = {**params, "tools": None}
    try:
        return prompter.model.render(turn.messages, params) == prompter.model.render(turn.messages, without_tools)
    except RefusedConversation:
        return None
