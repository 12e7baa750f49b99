"""How long an engine takes for a step of any shape, and for a request's way to its core and back."""

from __future__ import annotations

import bisect
from typing import NamedTuple

import msgspec


class StepShape(NamedTuple):
    """The five counts of docs/steps.md."""

    prefill_requests: int
    prefill_tokens: int
    prefill_pairs: float
    decode_requests: int
    decode_context: int


class Terms(msgspec.Struct, frozen=True):
    """A step's seconds: a curve over all its tokens, and so much for each of the five counts."""

    tokens: tuple[float, ...] = (0.0, 1.0)  # where the curve bends. It is level before the first.
    seconds: tuple[float, ...] = (0.0, 0.0)
    each_s: tuple[float, ...] = (0.0,) * len(StepShape._fields)

    def of(self, shape: StepShape) -> float:
        knots, seconds = self.tokens, self.seconds
        tokens = max(knots[0], shape.prefill_tokens + shape.decode_requests)
        left = min(bisect.bisect_right(knots, tokens), len(knots) - 1) - 1
        slope = (seconds[left + 1] - seconds[left]) / (knots[left + 1] - knots[left])
        counted_s = sum(each_s * count for each_s, count in zip(self.each_s, shape, strict=True))
        return max(0.0, seconds[left] + slope * (tokens - knots[left]) + counted_s)


class Delay(msgspec.Struct, frozen=True):
    base_s: float = 0.0
    request_s: float = 0.0
    token_s: float = 0.0

    def of(self, requests: int, tokens: int = 0) -> float:
        return self.base_s + requests * self.request_s + tokens * self.token_s


class ModeCost(msgspec.Struct, frozen=True):
    """What lies around the model's steps."""

    inbound: Delay = Delay()  # by the requests that are sent at once, and their prompts
    outbound: Delay = Delay()  # by the requests of the step
    gap: Delay = Delay()  # the same, for the step before. Asynchronous scheduling has none.


class StepModel(msgspec.Struct, frozen=True):
    """On a GPU, attention over the same context costs more in a step that also prefills. Hence two sets of terms."""

    decode: Terms
    prefill: Terms
    mode: ModeCost = ModeCost()

    @classmethod
    def of_constants(cls, step_ms: float, prefill_token_ms: float, sequence_ms: float) -> StepModel:
        each_s = sequence_ms / 1000, prefill_token_ms / 1000, 0.0, sequence_ms / 1000, 0.0
        terms = Terms(seconds=(step_ms / 1000,) * 2, each_s=each_s)
        return cls(terms, terms)

    def step_s(self, shape: StepShape) -> float:
        return (self.prefill if shape.prefill_tokens else self.decode).of(shape)

    def scaled(self, decode: float, prefill: float) -> StepModel:
        """With each kind of step so many times as long."""

        def scaled(terms: Terms, factor: float) -> Terms:
            seconds, each_s = (tuple(factor * each for each in own) for own in (terms.seconds, terms.each_s))
            return Terms(terms.tokens, seconds, each_s)

        return StepModel(scaled(self.decode, decode), scaled(self.prefill, prefill), self.mode)
