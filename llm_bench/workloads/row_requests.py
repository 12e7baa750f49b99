"""Turns a row of a file into requests that fit the model, and makes up the prompts of a trace."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llm_bench.load.backlog import Task
from llm_bench.records import Request, Sampling
from llm_bench.records.params import Params
from llm_bench.workloads.base import Workload
from llm_bench.workloads.conversation import Conversation, Sized, content_hash, size_turns
from llm_bench.workloads.formats import Rows
from llm_bench.workloads.formats.rows import UNKNOWN, Turn
from llm_bench.workloads.prompts import Prompter, salt

_MOST_OVERWRITTEN = 256


@dataclass
class RowRequests:
    workload: Workload
    rows: Rows
    default_output_len: int
    forces: Callable[..., bool]  # whether a reply goes on past its end
    speed: float

    @cached_property
    def _samplings(self) -> dict[bool, Sampling]:
        return {is_forced: replace(self.workload.sampling, ignore_eos=is_forced) for is_forced in (False, True)}

    def params_of(self, turn: Turn) -> Params | None:
        sent = {name: value for name, value in (turn.params or {}).items() if name in self.rows.fields}
        return sent or None

    def sizes(self, index: int, prompter: Prompter | None) -> list[Sized]:
        """The requests of one row. With no tokenizer, the lengths of its texts are unknown."""
        rows = self.rows
        content = rows.content[index]
        output_len = None if rows.output_len[index] == UNKNOWN else int(rows.output_len[index])
        if isinstance(content, list):
            return size_turns(content, prompter, self.default_output_len, self.workload.extras.params)
        sized = Sized(None, output_len, is_limit=bool(rows.is_limit[index]))
        if not isinstance(content, str):
            return [sized._replace(input_len=int(rows.input_len[index]))]
        if prompter is None:
            return [sized]
        prompt, input_len = prompter.from_text(content)
        return [sized._replace(input_len=input_len, prompt=prompt, content_hash=content_hash(content, prompter))]

    def shared_len(self, blocks: Sequence[int] | None, input_len: int, seen: set[int]) -> int:
        """Leading tokens of a trace row that are in the blocks `seen`, to which its own are then added."""
        if not blocks:
            return 0
        shared_len = 0
        for block in blocks:
            if block not in seen:
                break
            shared_len += self.rows.block_size
        seen.update(blocks)
        return min(shared_len, input_len)

    def of_row(self, index: int, prompter: Prompter) -> tuple[list[Request], Prompter]:
        """The requests of one row, up to the first that is too long, and the prompter that made them."""
        content = self.rows.content[index]
        turns = content if isinstance(content, list) else []
        sizes, prompter = self._fitting(index, prompter)
        requests = [
            Request(
                prompt=sized.prompt,
                output_len=min(self._output_len(sized), _room(sized, prompter)),
                input_len=sized.input_len,
                sampling=self.sampling_of(sized),
                planned_cached=None,  # Real texts share beginnings by themselves, so no number of hits is planned.
                params=self.params_of(turns[place]) if turns else None,
                content_hash=sized.content_hash,
                source_line=int(self.rows.line[index]),
            )
            for place, sized in enumerate(sizes)
        ]
        return requests, prompter

    def task(self, index: int, requests: list[Request], prompter: Prompter, seen_blocks: set[int], seed: int) -> Task:
        """The task that sends the row's `requests`."""
        content = self.rows.content[index]
        if isinstance(content, list):
            return self._conversation(prompter, index, content, requests, seen_blocks, seed).first_task()
        if isinstance(content, str):
            return Task(requests[0])
        return Task(self._made_up(prompter, requests[0], content, seen_blocks, seed=seed, stream=index))

    def sampling_of(self, sized: Sized) -> Sampling:
        has_length, is_made_up = bool(sized.output_len), sized.prompt is None
        return self._samplings[self.forces(has_length=has_length, is_limit=sized.is_limit, is_made_up=is_made_up)]

    def _output_len(self, sized: Sized) -> int:
        if self.workload.extras.embeds:
            return 0
        if self.workload.prompt_logprobs is not None:
            return 1  # Scoring a sequence generates nothing of interest.
        return sized.output_len or self.default_output_len

    def _fitting(self, index: int, prompter: Prompter) -> tuple[list[Sized], Prompter]:
        """A unique start never decides whether a request is sent.

        Where it has no room, it takes that of the reply's last tokens, or else that of the prompt's first.
        """

        def fits(sized: Sized) -> bool:
            needed = self._output_len(sized)
            return (needed if self.sampling_of(sized).ignore_eos else min(1, needed)) <= _room(sized, prompter)

        sizes = self.sizes(index, prompter)
        if all(map(fits, sizes)):
            return sizes, prompter
        plain = prompter.with_start("")
        exact = list(itertools.takewhile(fits, self.sizes(index, plain) if prompter.start else sizes))
        for overwritten in range(0, _MOST_OVERWRITTEN, 4) if exact and prompter.start else ():
            tried = prompter.with_start(prompter.start, overwritten)
            sizes = self.sizes(index, tried)[: len(exact)]
            if all(min(1, self._output_len(sized)) <= _room(sized, prompter) for sized in sizes):
                return sizes, tried
        return exact, plain

    def _units(
        self, prompter: Prompter, length: int, blocks: Sequence[int] | None, *, seed: int, stream: int, place: int
    ) -> list[Any]:
        """Made-up tokens for the turn at `place` in a row. Equal block ids give equal tokens."""
        units = []
        if blocks:
            units = prompter.draw(salt(seed, "blocks"), streams=blocks, length=length, block=self.rows.block_size)
        if len(units) < length:
            units += prompter.draw(salt(seed, place) if place else seed, streams=[stream], length=length - len(units))
        return units

    def _made_up(
        self,
        prompter: Prompter,
        request: Request,
        blocks: Sequence[int] | None,
        seen_blocks: set[int],
        *,
        seed: int,
        stream: int,
        place: int = 0,
    ) -> Request:
        """A trace gives only lengths, so the prompt is made up."""
        input_len = request.input_len or 0
        units = self._units(prompter, input_len, blocks, seed=seed, stream=stream, place=place)
        shared_len = self.shared_len(blocks, input_len, seen_blocks)
        return replace(
            request,
            prompt=prompter.from_units(units),
            input_len=input_len if prompter.exact else None,
            planned_cached=shared_len if prompter.exact else None,
        )

    def _conversation(
        self, prompter: Prompter, index: int, turns: list[Turn], requests: list[Request], seen: set[int], seed: int
    ) -> Conversation:
        def units_of(place: int) -> list[Any]:
            turn = turns[place]
            return self._units(prompter, turn.input_len or 0, turn.blocks, seed=seed, stream=index, place=place)

        ready = []
        # There are fewer requests than turns if the conversation outgrows the model.
        for place, (turn, request) in enumerate(zip(turns, requests, strict=False)):
            if place and not turn.is_whole:
                request = replace(request, prompt=None)  # It holds the model's real replies, so it is made later.
            elif turn.input_len:
                request = self._made_up(prompter, request, turn.blocks, seen, seed=seed, stream=index, place=place)
            is_chat = len(turns) > 1 or (bool(turn.messages) and not turn.raw)
            ready.append(replace(request, conversation=index) if is_chat else request)
        return Conversation(
            prompter,
            turns,
            ready,
            units_of,
            think_s=self.workload.think_s,
            speed=self.speed,
            default_params=self.workload.extras.params,
        )


def _room(sized: Sized, prompter: Prompter) -> int:
    """The tokens that the model has left for the reply."""
    return (prompter.model.max_len or sys.maxsize) - (sized.input_len or 0)
