"""What is sent for each row of a file, or why it is skipped. A run and `llm-bench workload` both follow this."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from llm_bench.host.tokenizer import RefusedConversation
from llm_bench.records import Message, Request, Sampling
from llm_bench.records.findings import FIELDS_NOT_SENT, IDS_SENT_AS_TEXT
from llm_bench.records.params import TEMPLATE_FIELDS, Params
from llm_bench.workloads.base import Target
from llm_bench.workloads.conversation import content_hash
from llm_bench.workloads.formats.rows import Turn
from llm_bench.workloads.prompts import Prompter

if TYPE_CHECKING:
    from llm_bench.workloads.file import File

_MOST_OVERWRITTEN = 256


class Planned(NamedTuple):
    """A made-up prompt is not built yet. For a later turn, the prompt and its length assume the file's replies."""

    turn: Turn
    request: Request
    has_length: bool  # the file gives the length of its reply


class Skip(NamedTuple):
    cause: str  # as run.json stores it. Equal causes leave out the same requests.
    why: str  # completes "skipped 3 requests that ..."
    requests: int


class RowPlan(NamedTuple):
    requests: list[Planned]  # up to the first that the model cannot take
    skip: Skip | None  # for the rest
    prompter: Prompter | None  # that made them


class SeenBlocks:
    """The beginnings of a trace's prompts so far. A cache finds a block only after the very same blocks."""

    def __init__(self, block_size: int | None) -> None:
        self._size = block_size or 0
        self._beginnings: set[int] = set()

    def shared_len(self, blocks: Sequence[int], input_len: int) -> int:
        """How many of a prompt's first tokens an earlier one had. It is then among those."""
        beginning = shared = 0
        for block in blocks:
            beginning = hash((beginning, block))
            if beginning in self._beginnings:
                shared += 1
            else:
                self._beginnings.add(beginning)
        return min(shared * self._size, input_len)


@dataclass
class Planner:
    file: File
    target: Target
    _has_seen_tools = False

    def planned(self, index: int, prompter: Prompter | None, seen: SeenBlocks) -> RowPlan:
        """With no prompter there is no model, so nothing is skipped and no text is counted."""
        turns = self.file.rows[index]
        if prompter is None:
            return RowPlan(list(self._shared(self._sized(index, turns, None), seen)), None, None)
        if self.target.why_no_images and any(turn.has_images for turn in turns):
            return RowPlan([], Skip("images", f"have images, since {self.target.why_no_images}", len(turns)), prompter)
        # Ids of another model's tokenizer could crash an engine.
        if any(turn.ids and prompter.vocab_size and max(turn.ids) >= prompter.vocab_size for turn in turns):
            why = f"hold token ids beyond the model's vocabulary of {prompter.vocab_size}"
            return RowPlan([], Skip(f"vocab_size={prompter.vocab_size}", why, len(turns)), prompter)
        try:
            fitting, prompter = self._fitting(index, turns, prompter)
        except RefusedConversation:
            return RowPlan([], Skip("chat_template", "the model's chat template refuses", len(turns)), prompter)
        for turn in turns:
            self._report_what_has_no_effect(turn, prompter)
        row = list(self._shared((_within_room(each, prompter) for each in fitting), seen))
        if len(row) == len(turns):
            return RowPlan(row, None, prompter)
        max_len = prompter.model.max_len
        why = f"are too long for the model's limit of {max_len} tokens"
        why += ", or follow one that is" if self.file.outline.turns_each > 1 else ""
        return RowPlan(row, Skip(f"max_len={max_len}", why, len(turns) - len(row)), prompter)

    def forces(self, turn: Turn, has_length: bool) -> bool:
        """Whether a reply goes on past its end. A limit is a limit: only a recorded or a chosen length is forced."""
        file = self.file
        if isinstance(file.ignore_eos, bool):
            return file.ignore_eos
        is_meaningless = file.ignore_eos is None and self.target.has_random_weights
        if is_meaningless or file.extras.embeds or file.prompt_logprobs is not None:
            return True
        return not turn.is_limit if has_length else bool(turn.input_len) or file.output_len is not None

    @cached_property
    def _samplings(self) -> dict[bool, Sampling]:
        return {is_forced: replace(self.file.sampling, ignore_eos=is_forced) for is_forced in (False, True)}

    @cached_property
    def _fields_sent(self) -> set[str]:
        return {name for name in self.file.rows.fields if not self.target.why_not_field(name)}

    def _sized(self, index: int, turns: Sequence[Turn], prompter: Prompter | None) -> Iterator[Planned]:
        """A turn that gives no output length takes the length of the file's reply."""
        file = self.file
        history: list[Message] = []
        history_len = 0  # the tokens that `history` has no text for
        for turn in turns:
            if turn.is_whole:
                history, history_len = [], 0
            history = [*history, *turn.messages]  # A new list each time, since a prompt may be the list itself.
            prompt, input_len, hash = self._prompt_of(turn, history, prompter)
            given_len = turn.output_len
            if not given_len and turn.reference and prompter and prompter.has_tokenizer:
                given_len = len(prompter.model.encode(turn.reference, special=False))
            output_len = given_len or file.default_output_len
            request = Request(
                prompt,
                # Scoring a sequence generates nothing of interest.
                0 if file.extras.embeds else 1 if file.prompt_logprobs is not None else output_len,
                None if input_len is None else history_len + input_len,
                self._samplings[self.forces(turn, bool(given_len))],
                planned_cached=0 if turn.input_len else None,  # Real texts share beginnings by themselves.
                params={name: value for name, value in (turn.params or {}).items() if name in self._fields_sent}
                or None,
                content_hash=hash,
                source_line=int(file.rows.line[index]),
                custom_id=turn.custom_id,
            )
            yield Planned(turn, request, bool(given_len))
            history = [*history, {"role": "assistant", "content": turn.reference or ""}]
            history_len += (turn.input_len or 0) + (0 if turn.reference else output_len)

    def _prompt_of(
        self, turn: Turn, messages: list[Message], prompter: Prompter | None
    ) -> tuple[Any, int | None, int | None]:
        """A prompt, its length and its `content_hash`."""
        if turn.input_len or prompter is None:
            return None, turn.input_len or (len(turn.ids) if turn.ids else None), None
        if turn.ids:
            return *prompter.from_ids(turn.ids), None
        if turn.raw and (prompter.form != "messages" or len(messages) == 1):
            text = "\n\n".join(message["content"] for message in messages)
            return *prompter.from_text(text), content_hash(text, prompter)
        return *prompter.from_messages(messages, self._all_params(turn)), content_hash(messages, prompter)

    def _all_params(self, turn: Turn) -> Params:
        return {**self.file.extras.params, **(turn.params or {})}

    def _fitting(self, index: int, turns: Sequence[Turn], prompter: Prompter) -> tuple[list[Planned], Prompter]:
        """A unique start never decides whether a request is sent.

        Where it has no room, it takes that of the reply's last tokens, or else that of the prompt's first.
        """

        def fits(planned: Planned, may_shorten: bool = False) -> bool:
            request = planned.request
            is_limit = may_shorten or not request.sampling.ignore_eos
            return (min(1, request.output_len) if is_limit else request.output_len) <= _room(request, prompter)

        started = list(itertools.takewhile(fits, self._sized(index, turns, prompter)))
        if len(started) == len(turns) or not prompter.start:
            return started, prompter
        plain = prompter.with_start("")
        exact = list(itertools.takewhile(fits, self._sized(index, turns, plain)))
        for overwritten in range(0, _MOST_OVERWRITTEN, 4) if exact else ():
            tried = prompter.with_start(prompter.start, overwritten)
            started = list(self._sized(index, turns[: len(exact)], tried))
            if all(fits(planned, may_shorten=True) for planned in started):
                return started, tried
        return exact, plain

    def _shared(self, row: Iterator[Planned], seen: SeenBlocks) -> Iterator[Planned]:
        """Only made-up prompts share tokens by plan."""
        for place, (turn, request, has_length) in enumerate(row):
            if turn.input_len and place and not turn.is_whole:
                request = replace(request, planned_cached=(request.input_len or 0) - turn.input_len)
            elif turn.input_len and turn.blocks:
                request = replace(request, planned_cached=seen.shared_len(turn.blocks, turn.input_len))
            yield Planned(turn, request, has_length)

    def _report_what_has_no_effect(self, turn: Turn, prompter: Prompter) -> None:
        report, params = self.target.report, self._all_params(turn)
        if turn.ids and prompter.form != "ids":
            detail = "this backend takes no token ids, so the file's are sent as text, whose tokens may differ"
            report(IDS_SENT_AS_TEXT(detail))
        if prompter.form == "messages":  # A server may have a template of its own.
            return
        if not turn.is_chat and (names := [name for name in params if name in TEMPLATE_FIELDS]):
            report(FIELDS_NOT_SENT(f"the file's {', '.join(names)} can have no effect on a prompt that is no chat"))
        if turn.is_chat and "tools" in params and not self._has_seen_tools:
            messages, render = list(turn.messages), prompter.model.render
            try:
                are_ignored = render(messages, params) == render(messages, {**params, "tools": None})
            except RefusedConversation:
                return
            self._has_seen_tools = True
            if are_ignored:
                report(
                    FIELDS_NOT_SENT("the model's chat template ignores the tools, so they add nothing to the prompts")
                )


def _room(request: Request, prompter: Prompter) -> int:
    """The tokens that the model has left for the reply."""
    return (prompter.model.max_len or sys.maxsize) - (request.input_len or 0)


def _within_room(planned: Planned, prompter: Prompter) -> Planned:
    room = _room(planned.request, prompter)
    is_over = planned.request.output_len > room
    return planned._replace(request=replace(planned.request, output_len=room)) if is_over else planned
