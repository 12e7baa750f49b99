"""Made-up traffic: lengths from a distribution, shared prefixes and conversations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from llm_bench.config.options import Count, Counts, NonNegative, each
from llm_bench.errors import RunError, UsageError
from llm_bench.load.backlog import Task
from llm_bench.records import Reply, Request
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.prompts import Prompter, salt


@dataclass
class Synthetic(Workload):
    point_keys = ("input_len", "output_len")

    input_len: Counts = 128
    output_len: Counts = 32
    distribution: Literal["uniform", "normal", "lognormal"] = "lognormal"
    input_spread: NonNegative = 0.0
    output_spread: NonNegative = 0.0
    prefix_hit_rate: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    num_prefixes: Count = 1
    turns: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.distribution != "lognormal" and max(self.input_spread, self.output_spread) > 0.57:
            raise UsageError(f"a {self.distribution} spread above 0.57 gives lengths below 1. Use lognormal.")
        if self.prompt_logprobs is not None:
            self.output_len = 1  # scoring a sequence generates nothing of interest

    @property
    def turns_each(self) -> float:
        return self.turns

    def points(self) -> list[Shape]:
        return [{"input_len": i, "output_len": o} for i in each(self.input_len) for o in each(self.output_len)]

    def _longest(self, mean: int, spread: float) -> int:
        return math.ceil(
            mean * (1 + spread * {"uniform": math.sqrt(3), "normal": 4, "lognormal": 8}[self.distribution])
        )

    def check(self, max_len: int) -> None:
        prompt = self._longest(max(each(self.input_len)), self.input_spread)
        output = self._longest(max(each(self.output_len)), self.output_spread)
        if (total := (prompt + output) * self.turns) > max_len:
            turns = f" in each of {self.turns} turns" if self.turns > 1 else ""
            raise RunError(
                f"up to {prompt} input and {output} output tokens{turns} make {total}, beyond the model's limit of "
                f"{max_len}. Lower workload.input_len or workload.output_len, or raise the engine's max_model_len."
            )

    def _length(self, rng: np.random.Generator, mean: int, spread: float) -> int:
        if not spread:
            return mean
        if self.distribution == "uniform":
            factor = 1 + spread * math.sqrt(3) * rng.uniform(-1, 1)
        elif self.distribution == "normal":
            factor = rng.normal(1, spread)
        else:
            variance = math.log1p(spread**2)
            factor = rng.lognormal(-variance / 2, math.sqrt(variance))
        return min(max(1, round(mean * factor)), self._longest(mean, spread))

    def tasks(self, prompter: Prompter, shape: Shape, seed: int, draw: int = 0) -> Iterator[Task]:
        rng, sampling = np.random.default_rng([self.seed or 0, draw]), self.sampling
        sent = [0] * self.num_prefixes  # how much of each prefix earlier requests have carried

        def turn(index: int, prompt: Any, planned: int | None, size: int | None, left: list[tuple[int, int]]) -> Task:
            def follow(reply: Reply) -> Task:
                units = prompter.draw(salt(seed, len(left)), [index], left[1][0])
                longer = prompter.continued(prompt, reply, units)
                # Text is tokenised again by the server, which may join or split the reply's tokens.
                known = len(longer) if prompter.form == "ids" else None
                task = turn(index, longer, known and known - len(units), known, left[1:])
                task.due_s = self.think_s
                return task

            more = len(left) > 1
            conversation = index if self.turns > 1 else None
            request = Request(prompt, left[0][1], size, sampling, planned, None, conversation, keep_output=more)
            return Task(request, then=follow if more else None)

        for index in itertools.count():
            lengths = [
                (
                    self._length(rng, shape["input_len"], self.input_spread),
                    self._length(rng, shape["output_len"], self.output_spread),
                )
                for _ in range(self.turns)
            ]
            size, group = lengths[0][0], index % self.num_prefixes
            shared = min(round(size * self.prefix_hit_rate), size - 1)
            units = prompter.draw(seed, [index], size - shared)
            if shared:
                units = prompter.draw(seed, [-1 - group], shared) + units
            planned, sent[group] = min(shared, sent[group]), max(shared, sent[group])
            exact = prompter.exact
            yield turn(index, prompter.from_units(units), planned if exact else None, size if exact else None, lengths)
