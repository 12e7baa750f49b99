"""How a metric is declared, and how one is named. analysis/metrics/catalog.py declares the packaged ones."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntFlag, StrEnum
from typing import NamedTuple

from llm_bench.records.observations import Fact


class Better(StrEnum):
    HIGHER = "higher"
    LOWER = "lower"


class Pooling(StrEnum):
    """How the trials of one point combine into a launch's figure, and so which statistics the metric has."""

    VALUE = "value"  # the mean over the trials; for a rate, the total over the total
    MEAN = "mean"  # the same, for a figure that is itself a mean
    SUM = "sum"
    PEAK = "peak"
    DISTRIBUTION = "distribution"  # the samples of all trials together


class Follows(StrEnum):
    """The part of the work that a metric follows closely. Any metric of requests follows the rest loosely."""

    WHOLE_REQUESTS = "whole_requests"
    PROMPTS = "prompts"
    REPLIES = "replies"
    LOAD = "load"  # no length closely
    START = "start"  # the engine's, and so what the caches held
    NOTHING = "nothing"  # no request, or it counts the work itself


class Flag(IntFlag):
    """What limits a launch's value of a figure. Baselines store the numbers."""

    NONE = 0
    PARTIAL = 1  # its trial was cut off
    SURVIVORS = 2  # some requests failed, and it describes the rest
    UNSAMPLED = 4  # it is unknown only because its meter took no sample in the window
    IDLE_NEIGHBOURS = 8  # it includes the other cases' idle engines
    STEADY = 16  # of a loop whose load was on before and after its measured requests
    LONG = 32  # of a loop that began idle and drained, but ran for so long that neither matters


PERCENTILES = (50, 90, 95, 99)  # the default, which the answers and the gate use whatever the tables show


def stat_name(percentile: float) -> str:
    return f"p{percentile:.10g}"


@functools.cache
def percentile_of(stat: str) -> float | None:
    """None if it is no percentile."""
    return float(stat[1:]) if re.fullmatch(r"p\d\d?(\.\d+)?", stat) else None


_MAIN_STATS = {Pooling.DISTRIBUTION: "p50", Pooling.PEAK: "max", Pooling.MEAN: "mean"}


@dataclass(frozen=True)
class Metric:
    """An entry of analysis/metrics/catalog.py, or of a scenario's `own_metrics`."""

    name: str
    unit: str
    better: Better
    definition: str
    pooling: Pooling = Pooling.VALUE
    show_phases: bool = False  # as a headline, it also gets a line for each phase
    hide_zero: bool = False  # as a headline, it is left out when it is zero in every case
    follows: Follows = Follows.WHOLE_REQUESTS
    of_machine: bool = False  # it includes any other engine that is loaded
    bounded_by: str = ""  # for the result of a search: the metric up to which the true value may lie

    @property
    def main_stat(self) -> str:
        """The statistic that is meant where none is named."""
        return _MAIN_STATS.get(self.pooling, "value")

    def stats(self, percentiles: Iterable[float] = ()) -> tuple[str, ...]:
        """With these beside the default ones."""
        if self.pooling != Pooling.DISTRIBUTION:
            return (self.main_stat,)
        return "mean", *map(stat_name, sorted({*PERCENTILES, *percentiles})), "max"

    def fact(self, value: float | None, phase: str = "", note: str = "") -> Fact:
        if self.pooling != Pooling.VALUE:
            raise ValueError(f"{self.name} cannot be given as a fact, since facts are averaged over the trials")
        return Fact(self.name, self.unit, value, phase, note)


class Selector(NamedTuple):
    """A metric's name, and one of its statistics. With no `stat`, it stands for the main one."""

    metric: str
    stat: str = ""

    @classmethod
    def parse(cls, text: str) -> Selector:
        """From `NAME` or `NAME:STAT`."""
        metric, _, stat = text.partition(":")
        return cls(metric, stat)


def further_percentiles(selectors: Iterable[Selector]) -> list[float]:
    """Those that are computed only on demand."""
    return sorted(filter(None, {percentile_of(each.stat) for each in selectors}.difference(PERCENTILES)))
