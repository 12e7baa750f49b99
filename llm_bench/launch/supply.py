"""Where a launch's requests come from: the workload, in the form that the engine takes, and new to that engine."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Iterator

from llm_bench.backends.base import Backend
from llm_bench.host.model import Model
from llm_bench.launch.link import Link
from llm_bench.launch.messages import Described
from llm_bench.launch.turns import Turns
from llm_bench.load.backlog import Task
from llm_bench.records import Severity
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.prompts import Prompter, salt

_DRAWS_PER_REPEAT = 1 << 20


class Supply:
    def __init__(
        self,
        backend: Backend,
        workload: Workload,
        model: Model,
        link: Link,
        repeat: int,
        finding: Callable[[str, Severity, str], None],
    ) -> None:
        self._backend, self._workload, self._model = backend, workload, model
        self._link, self._repeat, self._finding = link, repeat, finding
        self.prompter = Prompter(model, backend.prompt_form)

    def choose_seed(self, turns: Turns) -> None:
        """A server that outlives the launch remembers its prompts, so by default it never gets the same ones twice."""
        remote = not self._backend.local
        fresh = remote and self._workload.seed is None
        seed = secrets.randbits(32) if fresh else self._workload.seed or 0
        self._seed = turns.wait_to_load(self._backend, seed, bool(self._workload.has_text))
        self._link.send(Described(seed=self._seed))
        if remote and (not fresh or self._workload.has_text):
            detail = "the server's prefix cache cannot be reset: prompts that an earlier run sent will look too fast"
            self._finding("cache_not_reset", "warning", detail)

    def follow_backend(self) -> None:
        """A server may turn out to take only text."""
        if self.prompter.form != self._backend.prompt_form:
            self.prompter = Prompter(self._model, self._backend.prompt_form)
        if not self.prompter.exact:
            detail = "no usable tokenizer was found, so made-up prompts count words, not tokens. Set backend.tokenizer."
            self._finding("approximate_prompts", "warning", detail)

    def start_over(self) -> None:
        """The server may have cached the prompts so far."""
        self._seed = salt(self._seed, "again") % 2**32
        self._link.send(Described(seed=self._seed))

    def tasks(self, shape: Shape, key: tuple[object, ...], warm: bool, draw: int) -> Iterator[Task]:
        seed = salt(self._seed, self._repeat, shape, warm, key)
        if warm:
            tasks = self._workload.warm_tasks(self.prompter, shape, seed)
        else:
            tasks = self._workload.tasks(self.prompter, shape, seed, draw + self._repeat * _DRAWS_PER_REPEAT)
        return self._workload.extras.added_to(tasks, seed)

    def sample(self, shape: Shape, key: tuple[object, ...], count: int, draw: int) -> Iterator[Task]:
        for lap in itertools.count():
            yield from self.tasks(shape, (*key, lap), warm=False, draw=draw)
