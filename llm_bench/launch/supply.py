"""Where a launch's requests come from: the workload, in the form that the engine takes, and new to that engine."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum

import msgspec

from llm_bench.backends.base import Backend
from llm_bench.errors import UsageError
from llm_bench.host.model import Model
from llm_bench.launch.link import Link, PipeLink
from llm_bench.launch.messages import Described, Freshness
from llm_bench.load.backlog import Task
from llm_bench.records import Finding, Request, ResetCache
from llm_bench.records.findings import APPROXIMATE_PROMPTS
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.extras import with_each_request
from llm_bench.workloads.file import File
from llm_bench.workloads.prompts import Prompter, salt

_DRAWS_PER_REPEAT = 1 << 20
_CONVERSATIONS_PER_PASS = 10**9


class Way(StrEnum):
    """Why the engine has not seen a pass through the workload. run.json lists those that a launch used."""

    RESET = "reset"
    NO_CACHE = "no_cache"
    NEW_ENGINE = "new_engine"  # it lives in this process, and has had no other pass
    CACHE_SALT = "cache_salt"
    NEW_TOKENS = "new_tokens"
    UNIQUE_START = "unique_start"
    REUSED = "reused"  # it may have seen it, as the user wishes


class Supply:
    def __init__(
        self,
        backend: Backend,
        workload: Workload,
        model: Model,
        link: Link,
        repeat: int,
        report: Callable[[Finding], None],
    ) -> None:
        self._backend, self.workload, self._model = backend, workload, model
        self._link, self._repeat, self._report = link, repeat, report
        self._fresh = link.order.freshness if isinstance(link, PipeLink) else Freshness(secrets.randbits(32))
        self._has_text = bool(workload.has_text)
        self._has_started_over = False
        self._first_pass: int | None = None
        self._ways: list[Way] = []
        self.prompter = Prompter(model, backend.prompt_form)

    def follow_backend(self) -> None:
        """A server may turn out to take only text, or to take a cache salt."""
        if self.prompter.form != self._backend.prompt_form:
            self.prompter = Prompter(self._model, self._backend.prompt_form)
        if not self.prompter.exact:
            detail = "no usable tokenizer was found, so made-up prompts count words, not tokens. Set backend.tokenizer."
            self._report(APPROXIMATE_PROMPTS(detail))
        self._seed = self._seed_of_tokens()
        self._link.send(Described(seed=self._seed))

    def start_over(self) -> None:
        """The server may have cached the prompts so far."""
        self._fresh = msgspec.structs.replace(self._fresh, seed=salt(self._fresh.seed, "again") % 2**32)
        self._has_started_over = True

    @property
    def may_share_a_cache(self) -> bool:
        """Whether another case, which gets the same prompts, may have sent them to this engine's cache."""
        backend = self._backend
        is_out_of_reach = backend.client_apart or not backend.local
        may_remember = backend.has_prefix_cache and ResetCache not in backend.commands and is_out_of_reach
        return self._fresh.has_twin and may_remember and not self.workload.reuse_prompts

    def note_cache(self, is_shared: bool) -> None:
        self._fresh = Freshness(secrets.randbits(32) if is_shared else self._fresh.seed, self._fresh.by_prompts)
        self.follow_backend()

    def _seed_of_tokens(self) -> int:
        """The same in every launch where that is safe, so that the outputs of two experiments can be compared."""
        chosen, way = self.workload.seed, self._way(is_first=True)
        is_salted = way == Way.CACHE_SALT and chosen is not None
        if is_salted or way in (Way.RESET, Way.NO_CACHE, Way.NEW_ENGINE, Way.REUSED):
            return chosen or 0
        return salt(self._fresh.seed, chosen or 0) % 2**32

    def _way(self, is_first: bool, follows_reset: bool = True) -> Way:
        backend = self._backend
        if self.workload.reuse_prompts:
            return Way.REUSED
        if not self._fresh.by_prompts:
            if not backend.has_prefix_cache:
                return Way.NO_CACHE
            if ResetCache in backend.commands and follows_reset:
                return Way.RESET
            if is_first and backend.local and not (backend.client_apart or self._has_started_over):
                return Way.NEW_ENGINE
            if backend.takes_cache_salt:
                return Way.CACHE_SALT
        return Way.UNIQUE_START if self._has_text else Way.NEW_TOKENS

    def tasks(
        self, shape: Shape, key: tuple[object, ...], warm: bool, draw: int, again: bool = False
    ) -> Iterator[Task]:
        return self._pass(shape, key, draw, again, warm=warm)

    def sample(
        self, shape: Shape, key: tuple[object, ...], count: int, draw: int, again: bool = False
    ) -> Iterator[Task]:
        left = count
        for lap in itertools.count():
            task, wanted = None, left if left > 0 else count
            for task in self._pass(shape, (*key, "pass", lap), draw, again or lap > 0, count=wanted, lap=lap):
                left -= 1
                yield task
            if task is None:
                raise UsageError("the workload gives no request")

    def replay(self, places: Sequence[int], speed: float, key: tuple[object, ...]) -> Iterator[Task]:
        return self._pass({}, ("replay", *key), draw=0, again=False, part=(places, speed))

    def _pass(
        self,
        shape: Shape,
        key: tuple[object, ...],
        draw: int,
        again: bool,
        warm: bool = False,
        count: int = 0,
        lap: int = 0,
        part: tuple[Sequence[int], float] | None = None,
    ) -> Iterator[Task]:
        """Once through the workload. One that is sent `again` shares a trial with another, so no reset can help."""
        workload = self.workload
        seed = salt(self._seed, self._repeat, shape, warm, key)
        if self._first_pass is None and not (warm or again):
            self._first_pass = seed
        way = self._way(is_first=seed == self._first_pass, follows_reset=not again)
        if not warm and way not in self._ways:
            self._ways.append(way)
            self._link.send(Described(fresh_by=list(self._ways)))
        prompter = self.prompter.with_start(f"{seed % 10**8:08}\n") if way == Way.UNIQUE_START else self.prompter
        draw = draw % _DRAWS_PER_REPEAT + self._repeat * _DRAWS_PER_REPEAT
        if warm and isinstance(workload, File):
            tasks = workload.warm_tasks(prompter, seed)
        elif part and isinstance(workload, File):
            tasks = workload.replay(prompter, seed, *part)
        elif count and isinstance(workload, File):
            tasks = workload.sample(prompter, seed, draw, count)
        else:
            tasks = workload.tasks(prompter, shape, seed, draw)
        mark = f"{salt(self._fresh.seed, seed):014x}" if way in (Way.CACHE_SALT, Way.UNIQUE_START) else ""

        def as_sent(request: Request) -> Request:
            if way == Way.CACHE_SALT:
                request = replace(request, cache_salt=mark)
            elif way == Way.REUSED and ResetCache not in self._backend.commands:
                request = replace(request, planned_cached=None)
            if lap and request.conversation is not None:
                request = replace(request, conversation=request.conversation + lap * _CONVERSATIONS_PER_PASS)
            return prompter.as_sent(request)

        return (with_each_request(task, as_sent) for task in workload.extras.added_to(tasks, seed, mark))
