"""The values that a search may give each key. A value is a text in Hydra's grammar, as it stands in an override."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

Setting = Mapping[str, str]  # a value for each key of a space

_DIGITS = 4  # of a value from an interval


@dataclass(frozen=True)
class OneOf:
    values: tuple[str, ...]
    is_ordered: bool  # they are numbers, from the least to the greatest

    @classmethod
    def of(cls, values: list[str]) -> OneOf:
        distinct = list(dict.fromkeys(values))
        try:
            return cls(tuple(sorted(distinct, key=float)), is_ordered=True)
        except ValueError:
            return cls(tuple(distinct), is_ordered=False)

    @property
    def size(self) -> float:
        return len(self.values)

    @property
    def examples(self) -> tuple[str, ...]:
        """Those that are checked before a search."""
        return (self.values[0], self.values[-1]) if self.is_ordered else self.values


@dataclass(frozen=True)
class Between:
    """Both ends belong to it."""

    low: float
    high: float
    step: int | None  # None for any number, whole or not
    is_log: bool

    @property
    def size(self) -> float:
        return (self.high - self.low) // self.step + 1 if self.step else math.inf

    @property
    def examples(self) -> tuple[str, ...]:
        return self.value_at(self.low), self.value_at(self.high)

    def value_at(self, number: float) -> str:
        if self.step:
            return str(int(number))
        finer = max(0, round(math.log10(max(-self.low, self.high) / (self.high - self.low))))  # if it is narrow
        return repr(min(max(float(f"{number:.{_DIGITS + finer}g}"), self.low), self.high))


Dimension = OneOf | Between
Space = Mapping[str, Dimension]
