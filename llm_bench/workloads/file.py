"""Traffic from a dataset or a trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from llm_bench.config.options import Count, NonNegative, Positive, Text
from llm_bench.errors import UsageError
from llm_bench.host.model import RefusedConversation
from llm_bench.load.backlog import Task
from llm_bench.records import Finding, Message, Reply, Request
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.formats import Rows, TimeUnit, read_workload
from llm_bench.workloads.formats.rows import UNKNOWN, Content, Turn
from llm_bench.workloads.prompts import Prompter, salt
from llm_bench.workloads.synthetic import Synthetic

_WARM_INPUT_LEN = 32  # where the first row's length is unknown
_MAX_WARM_INPUT_LEN = 512
_MAX_WARM_OUTPUT_LEN = 16


class Sized(NamedTuple):
    """One request of a row. For a later turn, `input_len` assumes the file's replies."""

    input_len: int | None
    output_len: int | None
    prompt: Any = None


@dataclass(frozen=True)
class _FollowUp:
    """A later turn. Its prompt holds the model's real replies, so it cannot be made ahead."""

    messages: list[Message]
    output_len: int


@dataclass
class File(Workload):
    path: Text | None = None
    output_len: Count = 128  # for rows that give none
    speed: Positive = 1.0
    start_s: NonNegative = 0.0
    end_s: Positive | None = None
    time_unit: TimeUnit | None = None
    block_size: Count = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None:
            raise UsageError("workload=file needs workload.path")
        if self.end_s is not None and self.end_s <= self.start_s:
            raise UsageError("workload.end_s must be later than workload.start_s")

    @cached_property
    def rows(self) -> Rows:
        return read_workload(self.path or "", self.time_unit)

    @cached_property
    def _chosen(self) -> range:
        """The indices of the rows from `start_s` up to `end_s`."""
        times_s = self.rows.start_s
        if times_s is None:
            if self.speed != 1 or self.start_s or self.end_s:
                raise UsageError(f"{self.path} has no times, so workload.speed, .start_s and .end_s cannot apply")
            return range(len(self.rows))
        first, end = np.searchsorted(times_s, [self.start_s, self.end_s or np.inf])
        if first >= end:
            raise UsageError(f"{self.path} has no row in the chosen window. Its last is at {times_s[-1]:g} s.")
        return range(first, end)

    @cached_property
    def _left_out(self) -> dict[str, dict[int, int]]:
        """For each reason, the number of requests that each row loses. A row that is drawn twice counts once."""
        return {}

    def read(self) -> None:
        self._chosen  # noqa: B018 - reads the file and checks the window

    @property
    def timed(self) -> bool:
        return self.rows.start_s is not None

    @property
    def size(self) -> int:
        return len(self._chosen)

    @property
    def turns_each(self) -> float:
        return sum(_count_requests(self.rows.content[index]) for index in self._chosen) / self.size

    @property
    def has_text(self) -> bool:
        return any(isinstance(content, str | list) for content in self.rows.content)

    def sizes(self, index: int, prompter: Prompter | None) -> list[Sized]:
        """The requests of one row. With no tokenizer, the lengths of its texts are unknown."""
        rows = self.rows
        content = rows.content[index]
        output_len = None if rows.output_len[index] == UNKNOWN else int(rows.output_len[index])
        if isinstance(content, list):
            return _size_turns(content, output_len, prompter)
        if not isinstance(content, str):
            return [Sized(input_len=int(rows.input_len[index]), output_len=output_len)]
        if prompter is None:
            return [Sized(input_len=None, output_len=output_len)]
        prompt, input_len = prompter.from_text(content)
        return [Sized(input_len=input_len, output_len=output_len, prompt=prompt)]

    def shared_len(self, blocks: Sequence[int] | None, input_len: int, seen: set[int]) -> int:
        """Leading tokens of a trace row that are in the blocks `seen`, to which its own are then added."""
        if not blocks:
            return 0
        shared_len = 0
        for block in blocks:
            if block not in seen:
                break
            shared_len += self.block_size
        seen.update(blocks)
        return min(shared_len, input_len)

    def tasks(self, prompter: Prompter, shape: Shape, seed: int, draw: int = 0) -> Iterator[Task]:
        rows = self.rows
        seen_blocks: set[int] = set()
        any_usable = False
        for index in self._chosen:
            requests = self._usable_requests(index, prompter)
            if not requests:
                continue
            content = rows.content[index]
            if isinstance(content, list):
                task = self._conversation_task(prompter, index, content, requests)
            elif isinstance(content, str):
                task = Task(requests[0])
            else:
                task = self._trace_task(
                    prompter, index, requests[0], blocks=content, seen_blocks=seen_blocks, seed=seed
                )
            if rows.start_s is not None:
                task.due_s = float(rows.start_s[index] - self.start_s) / self.speed
            any_usable = True
            yield task
        if not any_usable:
            details = [note.detail for note in self.notes()]
            raise UsageError(f"{self.path} has no usable row: {'; '.join(details)}")

    def _usable_requests(self, index: int, prompter: Prompter) -> list[Request]:
        """The requests of one row, up to the first that the model cannot take."""
        try:
            sizes = self.sizes(index, prompter)
        except RefusedConversation:
            self._leave_out(index, _count_requests(self.rows.content[index]), "the model's chat template refuses")
            return []
        requests: list[Request] = []
        max_len = prompter.model.max_len
        for sized in sizes:
            output_len = sized.output_len or self.output_len
            if self.prompt_logprobs is not None:
                output_len = 1  # Scoring a sequence generates nothing of interest.
            if max_len and (sized.input_len or 0) + output_len > max_len:
                why = f"are too long for the model's limit of {max_len} tokens"
                self._leave_out(index, len(sizes) - len(requests), why)
                break
            request = Request(
                prompt=sized.prompt,
                output_len=output_len,
                input_len=sized.input_len,
                sampling=self.sampling,
                planned_cached=None,  # Real texts share beginnings by themselves, so no number of hits is planned.
            )
            requests.append(request)
        return requests

    def _leave_out(self, index: int, count: int, why: str) -> None:
        self._left_out.setdefault(why, {})[index] = count

    def _trace_task(
        self,
        prompter: Prompter,
        index: int,
        request: Request,
        *,
        blocks: Sequence[int] | None,
        seen_blocks: set[int],
        seed: int,
    ) -> Task:
        """A trace gives only lengths, so the prompt is made up. Equal block ids give equal tokens."""
        input_len = request.input_len or 0
        units = []
        if blocks:
            units = prompter.draw(salt(seed, "blocks"), streams=blocks, length=input_len, block=self.block_size)
        if len(units) < input_len:
            units += prompter.draw(seed, streams=[index], length=input_len - len(units))
        shared_len = self.shared_len(blocks, input_len, seen_blocks)
        made_up = Request(
            prompt=prompter.from_units(units),
            output_len=request.output_len,
            input_len=input_len if prompter.exact else None,
            sampling=request.sampling,
            planned_cached=shared_len if prompter.exact else None,
        )
        return Task(made_up)

    def _conversation_task(self, prompter: Prompter, index: int, turns: list[Turn], requests: list[Request]) -> Task:
        # There are fewer requests than turns if the conversation outgrows the model.
        follow_ups = [
            _FollowUp(turn.messages, request.output_len) for turn, request in zip(turns[1:], requests[1:], strict=False)
        ]
        first = replace(requests[0], conversation=index, keep_output=bool(follow_ups))
        return self._turn_task(prompter, first, history=turns[0].messages, follow_ups=follow_ups)

    def _turn_task(
        self, prompter: Prompter, request: Request, *, history: list[Message], follow_ups: list[_FollowUp]
    ) -> Task:
        """`history` is the messages that `request` sends."""
        if not follow_ups:
            return Task(request)

        def follow(reply: Reply) -> Task:
            turn, *later = follow_ups
            messages = [*history, {"role": "assistant", "content": prompter.text_of(reply)}, *turn.messages]
            if prompter.form == "messages":
                prompt, input_len = messages, None
            else:
                prompt, input_len = prompter.from_messages(messages)
            next_request = replace(
                request, prompt=prompt, output_len=turn.output_len, input_len=input_len, keep_output=bool(later)
            )
            task = self._turn_task(prompter, next_request, history=messages, follow_ups=later)
            task.due_s = self.think_s
            return task

        return Task(request, then=follow)

    def warm_tasks(self, prompter: Prompter, shape: Shape, seed: int) -> Iterator[Task]:
        first = next(self.tasks(prompter, shape, seed)).job
        warm_shape = {
            "input_len": min(first.input_len or _WARM_INPUT_LEN, _MAX_WARM_INPUT_LEN),
            "output_len": min(first.output_len, _MAX_WARM_OUTPUT_LEN),
        }
        return Synthetic(temperature=self.temperature, top_p=self.top_p, n=self.n).tasks(prompter, warm_shape, seed)

    def notes(self) -> list[Finding]:
        notes = [Finding("workload_file", "info", note) for note in self.rows.notes]
        notes += [Finding("workload_file", "warning", note) for note in self.rows.skipped]
        for why, count_of_row in self._left_out.items():
            count = sum(count_of_row.values())
            first_line = self.rows.line[min(count_of_row)]
            detail = f"skipped {count} request(s) that {why} (the first on line {first_line})"
            notes.append(Finding("rows_skipped", "warning", detail))
        return notes


def _count_requests(content: Content) -> int:
    return len(content) if isinstance(content, list) else 1


def _size_turns(turns: list[Turn], output_len: int | None, prompter: Prompter | None) -> list[Sized]:
    """Where the row gives no `output_len`, each turn takes the length of the file's reply."""
    if prompter is None:
        return [Sized(input_len=None, output_len=output_len) for _ in turns]
    sizes = []
    history: list[Message] = []
    for turn in turns:
        history = [*history, *turn.messages]  # A new list each time, since a prompt may be the list itself.
        prompt, input_len = prompter.from_messages(history)
        reference_len = None
        if prompter.has_tokenizer and turn.reference:
            reference_len = len(prompter.model.encode(turn.reference, special=False))
        sizes.append(Sized(input_len=input_len, output_len=output_len or reference_len or None, prompt=prompt))
        history = [*history, {"role": "assistant", "content": turn.reference or ""}]
    return sizes
