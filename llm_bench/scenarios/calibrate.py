"""Runs steps of many shapes, up to the engine's limits, so that a step model can be fitted to them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from llm_bench.backends.base import Backend, Needs
from llm_bench.bench import Bench
from llm_bench.config.limits import Duration
from llm_bench.errors import RunError, Unsupported, UsageError
from llm_bench.load.backlog import Task
from llm_bench.load.plan import Plan
from llm_bench.records import Load, Request, TrialKind
from llm_bench.scenarios.base import Scenario
from llm_bench.workloads.prompts import salt

_SHORT = 16  # tokens of a prompt
_TOGETHER, _STAGGER = 6, 12  # steps in which a whole wave decodes, and over which it then thins out
_JOINERS = 4
_WAVES = 60  # that the budget is to hold at least, beside those that seek the limits
_MOST_WAVES = 600
_FULL = 0.9  # of the KV cache


class _Wave(NamedTuple):
    """So many requests start together, with prompts of about this length."""

    requests: int
    length: int


class _Limits(NamedTuple):
    requests: int
    step_tokens: int
    length: int
    cache_tokens: float

    def fitted(self, requests: float, length: float) -> _Wave:
        reply = _TOGETHER + _STAGGER
        requests = int(max(1, min(requests, self.requests, self.cache_tokens / (2 * _SHORT + reply))))
        return _Wave(requests, int(max(1, min(length, self.length - reply, self.cache_tokens / requests - reply))))

    def ladders(self) -> list[list[_Wave]]:
        """Each grows to a limit: many requests, one long prompt, and a full cache of many and of few."""
        rungs = [2.0**power for power in range(24)]
        every = [
            [self.fitted(rung, _SHORT) for rung in rungs],
            [self.fitted(1, _SHORT * rung) for rung in rungs],
            [self.fitted(rung, 8 * _SHORT * rung) for rung in np.sqrt(rungs)],
            [self.fitted(4, _SHORT * rung) for rung in rungs],
        ]
        return [list(dict.fromkeys(ladder)) for ladder in every]


@dataclass
class Calibrate(Scenario):
    headline_metrics = (
        "step_error", "decode_error", "prefill_error", "calibrated_requests", "calibrated_tokens",
        "calibrated_context", "calibrated_length", "load_time", "gpu_memory",
    )  # fmt: skip
    gated_metrics = ("step_error",)
    needs_generation = True
    can_be_forecast = False
    replaces_any_load = True

    budget_s: Duration = 300.0

    def prepare(self, bench: Bench) -> Needs:
        if type(bench.backend).steps is Backend.steps:
            raise Unsupported("scenario=calibrate needs an engine's steps, which only backend=vllm records")
        if bench.workload.n > 1 or bench.workload.extras.images:
            raise UsageError(
                "scenario=calibrate sends plain prompts with one sample. Leave out workload.n and .images."
            )
        return Needs()

    def measure(self, bench: Bench) -> None:
        if bench.backend.steps() is None:
            raise Unsupported("this version of vLLM lacks what llm-bench needs to record its steps")
        _Calibration(bench, self.budget_s).run()


class _Calibration:
    def __init__(self, bench: Bench, budget_s: float) -> None:
        self._bench, self._budget_s, settings = bench, budget_s, bench.settings
        cache_tokens = _FULL * (settings.get("kv_cache_tokens") or settings["kv_cache_blocks"] * settings["block_size"])
        length = settings["max_model_len"] - (64 if bench.backend.prompt_form == "messages" else 0)  # for the template
        self._limits = _Limits(settings["max_num_seqs"], settings["max_num_batched_tokens"], length, cache_tokens)
        self._random = np.random.default_rng([bench.workload.seed or 0, bench.context.repeat])
        self._ends = bench.clock.now() + budget_s
        self._done: list[tuple[np.ndarray, float]] = []  # the work of each wave, and its seconds

    def run(self) -> None:
        """The search for the limits takes turns with random waves, so that a drift does not pass for a shape's cost."""
        limits, spent_s = self._limits, {"ladder": 0.0, "random": 0.0}
        for requests in (1, 4):
            self._run(limits.fitted(requests, _SHORT), TrialKind.WARMUP)
        ladders, waves = limits.ladders(), self._random_waves()
        while len(self._done) < _MOST_WAVES:
            left_s = self._ends - self._bench.clock.now()
            ladders = [ladder for ladder in ladders if ladder]
            ladder = min(ladders, key=lambda ladder: self._most_s(ladder[0]), default=None)
            may_climb = ladder and self._most_s(ladder[0]) < min(left_s, self._budget_s / 3)
            if ladder and may_climb and spent_s["ladder"] <= 1.5 * spent_s["random"]:
                spent_s["ladder"] += self._run(ladder.pop(0))
            elif self._most_s(wave := next(waves)) < left_s:
                spent_s["random"] += self._run(wave)
            else:
                break
        if len(self._done) < 4:
            raise UsageError(f"scenario.budget_s={self._budget_s:g} is too short for this engine")

    def _random_waves(self) -> Iterator[_Wave]:
        """Evenly over the logarithms of both sizes, as far as a wave stays cheap."""
        limits = self._limits
        while True:
            cheap_s = max(self._budget_s / _WAVES, 3 * min(seconds for _, seconds in self._done))
            for _ in range(200):
                requests, length = np.exp(
                    self._random.uniform(np.log([1, 8]), np.log([limits.requests + 1, limits.length]))
                )
                if self._most_s(wave := limits.fitted(requests, length)) <= cheap_s:
                    break
            else:
                wave = limits.fitted(1, _SHORT)
            yield wave

    def _work(self, wave: _Wave) -> np.ndarray:
        tokens = wave.requests * wave.length
        steps = _TOGETHER + _STAGGER + tokens / self._limits.step_tokens
        return np.array([steps, steps * wave.requests, tokens, steps * tokens, tokens * wave.length])

    def _most_s(self, wave: _Wave) -> float:
        """Time grows no faster than the kind of work that grows most."""
        work = self._work(wave)
        return min(seconds * float((work / done).max()) for done, seconds in self._done)

    def _run(self, wave: _Wave, kind: TrialKind = TrialKind.CALIBRATION) -> float:
        bench, number, began = self._bench, len(self._done), self._bench.clock.now()
        plain = (self._task(number, place, *lengths) for place, lengths in enumerate(self._lengths(wave)))
        tasks = list(bench.workload.extras.added_to(plain, number, ""))
        plan = Plan(tasks, Load.CLOSED, slots=wave.requests)
        window = bench.trial(plan, {"concurrency": wave.requests, "input_len": wave.length}, kind, total=len(tasks))
        if failed := next((done.reply for done in window.done if done.reply.status != "ok"), None):
            raise RunError(f"a request of the calibration failed: {failed.error}")
        self._done.append((self._work(wave), bench.clock.now() - began))
        return self._done[-1][1]

    def _lengths(self, wave: _Wave) -> Iterator[tuple[int, int]]:
        """Each prompt's and reply's. The first wait for the last to be prefilled, and a few more join as they end."""
        limits, random = self._limits, self._random
        spread = random.uniform(-0.5, 0.5, wave.requests)
        prompts = (wave.length * (1 + spread - spread.mean())).clip(1, limits.length - _TOGETHER - _STAGGER).astype(int)
        steps_behind = (prompts.sum() - prompts.cumsum()) / max(
            limits.step_tokens - wave.requests, limits.step_tokens / 4
        )
        for prompt, behind in zip(prompts.tolist(), steps_behind.tolist(), strict=True):
            reply = math.ceil(behind) + _TOGETHER + int(random.integers(_STAGGER))
            yield prompt, min(reply, limits.length - prompt)
        longest = min(limits.length - _TOGETHER, limits.step_tokens, max(_SHORT, wave.requests * wave.length // 4))
        for _ in range(min(_JOINERS, wave.requests)):
            yield round(math.exp(random.uniform(math.log(2), math.log(longest)))), int(random.integers(2, _TOGETHER))

    def _task(self, number: int, place: int, length: int, reply: int) -> Task:
        prompter, workload = self._bench.prompter, self._bench.workload
        prompt = prompter.from_units(prompter.draw(salt("calibrate", number), [place], length))
        return Task(Request(prompt, reply, length, replace(workload.sampling, ignore_eos=True)))
