"""The requests of a file's row that has turns: their sizes beforehand, and each prompt when its time comes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llm_bench.load.backlog import Task
from llm_bench.records import Message, Reply, Request
from llm_bench.records.outputs import hash_of
from llm_bench.records.params import Params
from llm_bench.workloads.formats.rows import PARTS, Turn
from llm_bench.workloads.prompts import Prompter


class Sized(NamedTuple):
    """One request of a row. For a later turn, `input_len` assumes the file's replies."""

    input_len: int | None
    output_len: int | None
    prompt: Any = None
    content_hash: int | None = None
    is_limit: bool = False


def content_hash(content: str | list[Message], prompter: Prompter) -> int:
    """The same for a prompt in any form. But a chat route puts plain text through a template, which changes it."""
    content = prompter.started(content)
    if isinstance(content, str):
        return hash_of([("user", content)] if prompter.form == "messages" else content)
    plain = ("role", "content", PARTS)  # the images count by their bytes, once they are loaded
    return hash_of(
        [(each["role"], each["content"], *(each[key] for key in each if key not in plain)) for each in content]
    )


def later_hash(earlier: Request, added: object) -> int:
    """The `content_hash` of a later turn. It leaves out the replies, so that two launches that diverge still match."""
    return hash_of(earlier.prompt if earlier.content_hash is None else earlier.content_hash, added)


def size_turns(
    turns: Sequence[Turn], prompter: Prompter | None, default_output_len: int, default_params: Params
) -> list[Sized]:
    """A turn that gives no output length takes the length of the file's reply."""
    sizes = []
    history: list[Message] = []
    history_len = 0
    for turn in turns:
        if turn.is_whole:
            history, history_len = [], 0
        history = [*history, *turn.messages]  # A new list each time, since a prompt may be the list itself.
        prompt: Any = None
        input_len = hash = None
        if turn.input_len:
            input_len = history_len + turn.input_len
        elif prompter:
            prompt, input_len, hash = _prompt_of(turn, history, prompter, default_params)
            if input_len is not None:
                input_len += history_len
        elif turn.ids:
            input_len = len(turn.ids)
        output_len = turn.output_len
        if not output_len and turn.reference and prompter and prompter.has_tokenizer:
            output_len = len(prompter.model.encode(turn.reference, special=False)) or None
        sizes.append(Sized(input_len, output_len, prompt, hash, turn.is_limit))
        history = [*history, {"role": "assistant", "content": turn.reference or ""}]
        # `history_len` counts the tokens that `history` has no text for.
        history_len += turn.input_len or 0
        if not turn.reference:
            history_len += output_len or default_output_len
    return sizes


def _prompt_of(
    turn: Turn, messages: list[Message], prompter: Prompter, default_params: Params
) -> tuple[Any, int | None, int | None]:
    """A prompt, its length and its `content_hash`."""
    if turn.ids:
        return *prompter.from_ids(turn.ids), None
    if turn.raw and (prompter.form != "messages" or len(messages) == 1):
        text = "\n\n".join(message["content"] for message in messages)
        return *prompter.from_text(text), content_hash(text, prompter)
    params = {**default_params, **(turn.params or {})}
    return *prompter.from_messages(messages, params), content_hash(messages, prompter)


@dataclass(frozen=True)
class Conversation:
    """`requests` has one entry for each turn that is sent. A turn that adds to the history has no prompt yet."""

    prompter: Prompter
    turns: Sequence[Turn]
    requests: Sequence[Request]
    units_of: Callable[[int], list[Any]]  # the made-up tokens that the turn at this place adds
    think_s: float
    speed: float
    default_params: Params

    def first_task(self) -> Task:
        return self._task(0, self.requests[0], self.turns[0].messages)

    def _task(self, place: int, request: Request, history: list[Message]) -> Task:
        """`history` is the messages that `request` sends."""
        following = place + 1
        if following == len(self.requests):
            return Task(request)
        turn = self.turns[following]

        def follow(reply: Reply) -> Task:
            next_request, messages = self.requests[following], turn.messages
            if turn.input_len and not turn.is_whole:
                next_request = self._continued(request, reply, following)
            elif not turn.is_whole:
                messages = [*history, self.prompter.message_of(reply), *turn.messages]
                own_hash = later_hash(request, content_hash(turn.messages, self.prompter))
                next_request = self._with_messages(replace(next_request, content_hash=own_hash), messages, turn)
            task = self._task(following, next_request, messages)
            task.due_s = self._wait_s(turn, reply)
            return task

        return Task(replace(request, keep_output=not turn.is_whole), then=follow)

    def _with_messages(self, request: Request, messages: list[Message], turn: Turn) -> Request:
        if self.prompter.form == "messages":
            return replace(request, prompt=self.prompter.started(messages), input_len=None)
        prompt, input_len = self.prompter.from_messages(messages, {**self.default_params, **(turn.params or {})})
        return replace(request, prompt=prompt, input_len=input_len)

    def _continued(self, earlier: Request, reply: Reply, place: int) -> Request:
        units = self.units_of(place)
        prompt = self.prompter.continued(earlier.prompt, reply, units)
        request = replace(self.requests[place], prompt=prompt, content_hash=later_hash(earlier, units))
        if self.prompter.form != "ids":  # The server tokenises text again, and may join or split the reply's tokens.
            return replace(request, input_len=None, planned_cached=None)
        shared_len = len(prompt) - len(units)
        return replace(request, input_len=len(prompt), planned_cached=shared_len)

    def _wait_s(self, turn: Turn, reply: Reply) -> float:
        if turn.delay_s is not None:
            return turn.delay_s / self.speed
        if turn.gap_s is not None:
            took_s = 0.0 if reply.sent is None else reply.done - reply.sent
            return max(0.0, turn.gap_s / self.speed - took_s)
        return self.think_s
