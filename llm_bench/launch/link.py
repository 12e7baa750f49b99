"""The child's link to its parent."""

from __future__ import annotations

import os
from typing import IO, TypeVar

import psutil

from llm_bench.errors import RunError
from llm_bench.launch import messages
from llm_bench.launch.messages import FromChild, FromParent, Question

M = TypeVar("M", bound=FromParent)


class Link:
    """A link to nobody, for a bench that stands alone."""

    takes_turns = is_one_of_many = False

    def send(self, message: FromChild) -> None: ...

    def mute(self) -> None: ...

    def parent_is_suspended(self) -> bool:
        return False

    def ask(self, question: Question, answer: type[M]) -> M:
        raise NotImplementedError("only a launch that takes turns has questions")


class PipeLink(Link):
    def __init__(self, from_parent: IO[bytes], to_parent: IO[bytes]) -> None:
        self._from_parent, self._to_parent = from_parent, to_parent
        self.order = self.receive(messages.Order)
        self.takes_turns, self.is_one_of_many = self.order.take_turns, self.order.is_one_of_many
        self._parent = psutil.Process(self.order.parent_pid)

    def parent_is_suspended(self) -> bool:
        """Ctrl-Z does not reach this process, which has a session of its own."""
        try:
            return self._parent.status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def send(self, message: FromChild) -> None:
        self._to_parent.write(messages.encode(message))  # in one call, since the backlog's thread may send too
        self._to_parent.flush()

    def mute(self) -> None:
        """For a copy of the child, of which the parent knows nothing."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._to_parent.fileno())

    def receive(self, kind: type[M]) -> M:
        line = self._from_parent.readline()
        if not line:
            raise RunError("the command that started this launch has ended")
        message = messages.decode_from_parent(line)
        assert isinstance(message, kind), f"expected {kind.__name__}, but got {type(message).__name__}"
        return message

    def ask(self, question: Question, answer: type[M]) -> M:
        self.send(question)
        return self.receive(answer)
