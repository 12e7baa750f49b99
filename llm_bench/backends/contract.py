"""What every backend must do, as tests. pytest runs them, and this module does not import it."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm_bench.backends.base import Backend
from llm_bench.records import Command, Reply, Request, Sleep, now

_PATIENCE_S = 120
_ORDINARY_IDS = range(10, 250)  # in any vocabulary


@dataclass(frozen=True)
class _Unheard(Command):
    kind = "unheard"


@contextlib.contextmanager
def started(backend: Backend) -> Iterator[Backend]:
    """It is also stopped before its start, and twice at the end, which must both be safe."""
    backend.stop()
    try:
        backend.open_model()
        backend.start()
        yield backend
    finally:
        backend.stop()
        backend.stop()


def collect(backend: Backend, count: int) -> list[Reply]:
    """The next replies, by id."""
    replies: list[Reply] = []
    deadline = now() + _PATIENCE_S
    while len(replies) < count:
        assert now() < deadline, f"only {len(replies)} of {count} jobs got a reply in {_PATIENCE_S} s"
        replies += backend.poll(now() + 0.2)
    return sorted(replies, key=lambda reply: reply.id)


def _require(what: str, found: object, expected: object) -> None:
    """pytest explains a failed `assert` only in a test's own file."""
    assert found == expected, f"{what}: expected {expected}, found {found}"


class Contract:
    """Derive a test class from this, with a fixture `backend` that gives a started one."""

    ids = itertools.count(10**6)

    def send(self, backend: Backend, input_len: int, output_len: int, **fields: Any) -> int:
        id = next(self.ids)
        prompt: Any = random.Random(id).choices(_ORDINARY_IDS, k=input_len)
        if backend.prompt_form != "ids":
            prompt = " ".join(map(str, prompt))
        if backend.prompt_form == "messages":
            prompt = [{"role": "user", "content": prompt}]
        known_len = input_len if backend.prompt_form == "ids" else None
        backend.submit(id, backend.prepare(Request(prompt, output_len, known_len, **fields)))
        return id

    def test_every_request_gets_one_reply_of_its_exact_length(self, backend: Backend) -> None:
        input_lens, output_lens = [5, 17, 130], [1, 9, 4]
        ids = [self.send(backend, *pair) for pair in zip(input_lens, output_lens, strict=True)]
        replies = collect(backend, 3)
        _require("replies", [(each.id, each.status, each.error) for each in replies], [(id, "ok", "") for id in ids])
        _require("output tokens", [reply.output_tokens for reply in replies], output_lens)
        if backend.prompt_form == "ids":
            _require("prompt tokens", [reply.prompt_tokens for reply in replies], input_lens)
        _require("further replies", backend.poll(now() + 0.05), [])

    def test_stamps_are_in_order_on_the_harness_clock(self, backend: Backend) -> None:
        before = now()
        self.send(backend, 8, 6)
        (reply,) = collect(backend, 1)
        assert reply.sent is not None, "the reply does not say when it was sent"
        stamps = [before, reply.sent, *reply.times, reply.done, now()]
        _require("the times before, of sending, of each chunk, of the end and after", stamps, sorted(stamps))
        _require("counts, one for each time", len(reply.counts), len(reply.times))
        assert min(reply.counts) >= 1, "a chunk has no token"

    def test_an_idle_poll_comes_back_empty(self, backend: Backend) -> None:
        _require("replies", backend.poll(now() + 0.02), [])

    def test_a_cancelled_request_gets_one_reply_and_the_engine_goes_on(self, backend: Backend) -> None:
        id = self.send(backend, 8, 900)
        backend.cancel(id)
        backend.cancel(id)
        backend.cancel(-5)
        _require("replies", [(reply.id, reply.status) for reply in collect(backend, 1)], [(id, "cancelled")])
        later = self.send(backend, 8, 2)
        _require("replies", [(reply.id, reply.status) for reply in collect(backend, 1)], [(later, "ok")])

    def test_the_output_is_kept_when_asked_for(self, backend: Backend) -> None:
        self.send(backend, 8, 5, keep_output=True)
        (reply,) = collect(backend, 1)
        assert reply.token_ids or reply.text, "the reply has neither token ids nor text"
        if reply.token_ids:
            _require("token ids", len(reply.token_ids), 5)

    def test_a_command_that_it_lacks_is_a_failed_job(self, backend: Backend) -> None:
        missing = _Unheard() if Sleep in backend.commands else Sleep(1)
        backend.submit(next(self.ids), missing)
        (reply,) = collect(backend, 1)
        _require("status", reply.status, "error")
        assert backend.why_not(type(missing)) in reply.error, f"the error is not that of why_not: {reply.error}"
