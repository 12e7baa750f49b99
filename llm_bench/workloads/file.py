"""Traffic from a dataset or a trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from llm_bench.config.options import Count, NonNegative, Positive, Text
from llm_bench.errors import UsageError
from llm_bench.host.model import RefusedConversation
from llm_bench.load.backlog import Task
from llm_bench.records import Message, Reply, Request
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.formats import read_workload
from llm_bench.workloads.formats.rows import UNKNOWN, Rows, TimeUnit, Turn
from llm_bench.workloads.prompts import Prompter, salt
from llm_bench.workloads.synthetic import Synthetic


class Sized(NamedTuple):
    """One request of a row. For a later turn, `input_len` assumes the file's replies."""

    input_len: int | None
    output_len: int | None
    prompt: Any = None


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
        times = self.rows.start_s
        if times is None:
            if self.speed != 1 or self.start_s or self.end_s:
                raise UsageError(f"{self.path} has no times, so workload.speed, .start_s and .end_s cannot apply")
            return range(len(self.rows))
        chosen = range(*np.searchsorted(times, [self.start_s, self.end_s or np.inf]))
        if not chosen:
            raise UsageError(f"{self.path} has no row in the chosen window. Its last is at {times[-1]:g} s.")
        return chosen

    @cached_property
    def _left_out(self) -> dict[str, dict[int, int]]:
        """For each reason, the number of requests of each row."""
        return {}

    def read(self) -> None:
        self._chosen  # noqa: B018

    @property
    def timed(self) -> bool:
        return self.rows.start_s is not None

    @property
    def size(self) -> int:
        return len(self._chosen)

    @property
    def turns_each(self) -> float:
        contents = (self.rows.content[index] for index in self._chosen)
        return sum(len(content) if isinstance(content, list) else 1 for content in contents) / self.size

    @property
    def has_text(self) -> bool:
        return any(isinstance(content, str | list) for content in self.rows.content)

    def sizes(self, index: int, prompter: Prompter | None) -> list[Sized]:
        """The requests of one row. With no tokenizer, the lengths of its texts are unknown."""
        rows, content = self.rows, self.rows.content[index]
        given = None if rows.output_len[index] == UNKNOWN else int(rows.output_len[index])
        if isinstance(content, str):
            prompt, size = prompter.from_text(content) if prompter else (None, None)
            return [Sized(size, given, prompt)]
        if not isinstance(content, list):
            return [Sized(int(rows.input_len[index]), given)]
        history: list[Message] = []
        sized = []
        for turn in content:
            history = history + turn.messages
            prompt, size = prompter.from_messages(history) if prompter else (None, None)
            countable = prompter and prompter.has_tokenizer and turn.reference
            reference = len(prompter.model.encode(turn.reference, special=False)) if prompter and countable else None
            sized.append(Sized(size, given or reference or None, prompt))
            history = [*history, {"role": "assistant", "content": turn.reference or ""}]
        return sized

    def shared_len(self, blocks: Sequence[int] | None, input_len: int, seen: set[int]) -> int:
        """Leading tokens of a trace row that are in the blocks `seen`, to which its own are then added."""
        known = 0
        for block in blocks or ():
            if block not in seen:
                break
            known += self.block_size
        seen.update(blocks or ())
        return min(known, input_len)

    def _usable(self, index: int, prompter: Prompter) -> list[Request]:
        try:
            sized = self.sizes(index, prompter)
        except RefusedConversation:
            self._left_out.setdefault("the model's chat template refuses", {})[index] = len(self.rows.content[index])
            return []
        requests: list[Request] = []
        limit = prompter.model.max_len
        for size, wanted, prompt in sized:
            output_len = 1 if self.prompt_logprobs is not None else wanted or self.output_len
            if limit and (size or 0) + output_len > limit:
                why = f"are too long for the model's limit of {limit} tokens"
                self._left_out.setdefault(why, {})[index] = len(sized) - len(requests)
                break
            # Real texts share beginnings by themselves, so no number of cache hits is planned.
            requests.append(Request(prompt, output_len, size, self.sampling, planned_cached=None))
        return requests

    def tasks(self, prompter: Prompter, shape: Shape, seed: int, draw: int = 0) -> Iterator[Task]:
        rows, any_usable = self.rows, False
        seen: set[int] = set()
        for index in self._chosen:
            if not (requests := self._usable(index, prompter)):
                continue
            content, first = rows.content[index], requests[0]
            if isinstance(content, list):
                task = self._turn(prompter, index, content[: len(requests)], requests, content[0].messages)
            elif isinstance(content, str):
                task = Task(first)
            else:
                size = first.input_len or 0
                units = prompter.draw(salt(seed, "blocks"), content, size, self.block_size) if content else []
                units += prompter.draw(seed, [index], size - len(units)) if len(units) < size else []
                known = (size, self.sampling, self.shared_len(content, size, seen))
                counts = known if prompter.exact else (None, self.sampling, None)
                task = Task(Request(prompter.from_units(units), first.output_len, *counts))
            if rows.start_s is not None:
                task.due_s = float(rows.start_s[index] - self.start_s) / self.speed
            any_usable = True
            yield task
        if not any_usable:
            raise UsageError(f"{self.path} has no usable row: {'; '.join(note[2] for note in self.notes())}")

    def _turn(
        self, prompter: Prompter, index: int, turns: list[Turn], asked: list[Request], past: list[Message]
    ) -> Task:
        def follow(reply: Reply) -> Task:
            history = [*past, {"role": "assistant", "content": prompter.text_of(reply)}, *turns[1].messages]
            prompt, size = (history, None) if prompter.form == "messages" else prompter.from_messages(history)
            task = self._turn(
                prompter, index, turns[1:], [Request(prompt, asked[1].output_len, size), *asked[2:]], history
            )
            task.due_s = self.think_s
            return task

        first, more = asked[0], len(turns) > 1
        request = Request(first.prompt, first.output_len, first.input_len, self.sampling, None, None, index, more)
        return Task(request, then=follow if more else None)

    def warm_tasks(self, prompter: Prompter, shape: Shape, seed: int) -> Iterator[Task]:
        first = next(self.tasks(prompter, shape, seed)).job
        lengths = {"input_len": min(first.input_len or 32, 512), "output_len": min(first.output_len, 16)}
        return Synthetic(temperature=self.temperature, top_p=self.top_p, n=self.n).tasks(prompter, lengths, seed)

    def notes(self) -> list[tuple[str, str, str]]:
        notes = [("workload_file", "warning" if "skipped" in note else "info", note) for note in self.rows.notes]
        for why, counts in self._left_out.items():
            detail = (
                f"skipped {sum(counts.values())} request(s) that {why} (the first on line "
                f"{self.rows.line[min(counts)]})"
            )
            notes.append(("rows_skipped", "warning", detail))
        return notes
