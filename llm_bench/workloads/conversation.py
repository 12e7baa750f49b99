"""Makes a task of turns. Each prompt is built when its time comes, from earlier replies or made-up tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from llm_bench.load.backlog import Task
from llm_bench.records import Message, Reply, Request
from llm_bench.records.outputs import hash_of
from llm_bench.workloads import images
from llm_bench.workloads.base import Workload
from llm_bench.workloads.formats.rows import PARTS, Turn
from llm_bench.workloads.prompts import Prompter, salt


def content_hash(content: str | Sequence[Message], prompter: Prompter) -> int:
    """The same for a prompt in any form. But a chat route puts plain text through a template, which changes it."""
    content = prompter.started(content)
    if isinstance(content, str):
        return hash_of([("user", content)] if prompter.form == "messages" else content)
    plain = ("role", "content", PARTS)  # the images count by their bytes, once they are loaded
    return hash_of(
        [(each["role"], each["content"], *(each[key] for key in each if key not in plain)) for each in content]
    )


def _later_hash(earlier: Request, added: object) -> int:
    """The `content_hash` of a later turn. It leaves out the replies, so that two launches that diverge still match."""
    return hash_of(earlier.prompt if earlier.content_hash is None else earlier.content_hash, added)


@dataclass
class Conversation:
    """`requests` has one for each of the `turns`. Only those that hold a whole text of the user's have a prompt yet."""

    workload: Workload
    prompter: Prompter
    turns: Sequence[Turn]
    requests: Sequence[Request]
    number: int
    units_of: Callable[[int], list[Any]]  # the made-up tokens of the turn at this place
    speed: float = 1.0
    _answered: set[int] = field(default_factory=set)

    def first_task(self) -> Task:
        if not (self.turns[0].is_chat or self.workload.outline.turns_each > 1):
            return Task(self._whole(0))
        task = self._task(0, self._whole(0), self.turns[0].messages)
        task.beside = list(self._started_with(0, 0.0))
        return task

    @cached_property
    def _followers(self) -> dict[int, list[int]]:
        """For each place, the turns that wait for its reply."""
        followers: dict[int, list[int]] = {}
        for place in range(1, len(self.turns)):
            for earlier in self._awaited(place):
                followers.setdefault(earlier, []).append(place)
        return followers

    def _awaited(self, place: int) -> tuple[int, ...]:
        after = self.turns[place].after
        return (place - 1,) if after is None else after

    def _task(self, place: int, request: Request, history: Sequence[Message]) -> Task:
        """`history` is the messages that `request` sends."""
        is_needed = any(not self.turns[later].is_whole for later in self._followers.get(place, ()))
        request = replace(request, conversation=self.number, turns=len(self.turns), keep_output=is_needed)
        return Task(request, then=partial(self._follow, place, request, history) if place in self._followers else None)

    def _follow(self, place: int, request: Request, history: Sequence[Message], reply: Reply) -> Task | None:
        self._answered.add(place)
        tasks = []
        for later in self._followers[place]:
            if self._answered.issuperset(self._awaited(later)):
                tasks.append(self._after(later, request, history, reply))
                tasks[-1].due_s = wait_s = self._wait_s(place, later, reply)
                tasks += self._started_with(later, wait_s)
        if not tasks:
            return None
        first, *others = sorted(tasks, key=lambda task: task.due_s or 0.0)
        first.beside = [replace(task, due_s=(task.due_s or 0.0) - (first.due_s or 0.0)) for task in others]
        return first

    def _started_with(self, place: int, due_s: float) -> Iterator[Task]:
        """The turns that wait for no reply, and are timed from the one at `place`, which is due at `due_s`."""
        started = {place}
        for later, earlier in self._timed_from.items():
            if earlier in started:
                started.add(later)
                task = self._task(later, self._whole(later), ())
                task.due_s = due_s + (self._gap_s(place, later) or 0.0)
                yield task

    @cached_property
    def _timed_from(self) -> dict[int, int]:
        return {place: turn.timed_from for place, turn in enumerate(self.turns) if turn.timed_from is not None}

    def _gap_s(self, place: int, later: int) -> float | None:
        earlier_s, later_s = self.turns[place].at_s, self.turns[later].at_s
        return None if earlier_s is None or later_s is None else (later_s - earlier_s) / self.speed

    def _wait_s(self, place: int, later: int, reply: Reply) -> float:
        if (delay_s := self.turns[later].delay_s) is not None:
            return delay_s / self.speed
        if (gap_s := self._gap_s(place, later)) is None:
            return self.workload.think_s
        return max(0.0, gap_s - (0.0 if reply.sent is None else reply.done - reply.sent))

    def _whole(self, place: int) -> Request:
        request = self.requests[place]
        if not self.turns[place].input_len:
            return request
        prompt = self._with_images(place, self.prompter.from_units(self.units_of(place)))
        if self.prompter.exact:
            return replace(request, prompt=prompt)
        return replace(request, prompt=prompt, input_len=None, planned_cached=None)

    def _after(self, place: int, earlier: Request, history: Sequence[Message], reply: Reply) -> Task:
        turn, prompter = self.turns[place], self.prompter
        if turn.is_whole:
            return self._task(place, self._whole(place), turn.messages)
        input_len = shared_len = None  # The server tokenises text again, and may join or split the reply's tokens.
        if turn.input_len:
            added: Any = self.units_of(place)
            prompt = self._with_images(place, prompter.continued(earlier.prompt, reply, added))
            if prompter.form == "ids":
                input_len, shared_len = len(prompt), len(prompt) - len(added)
        else:
            added = content_hash(turn.messages, prompter)
            history = [*history, prompter.message_of(reply), *turn.messages]
            if prompter.form == "messages":
                prompt = prompter.started(history)
            else:
                params = {**self.workload.extras.params, **(turn.params or {})}
                prompt, input_len = prompter.from_messages(list(history), params)
        request = replace(self.requests[place], prompt=prompt, input_len=input_len, planned_cached=shared_len)
        return self._task(place, replace(request, content_hash=_later_hash(earlier, added)), history)

    def _with_images(self, place: int, prompt: Any) -> Any:
        """They follow the last message's text, so that they do not break a shared prefix."""
        if not (count := self.turns[place].image_count):
            return prompt
        *history, last = prompt
        seed, size = salt(last["content"], self.number, place), self.workload.extras.image_size
        pictures = [images.image_part(images.made_up(salt(seed, each), size)) for each in range(count)]
        return [*history, {**last, PARTS: [{"type": "text", "text": last["content"]}, *pictures]}]
