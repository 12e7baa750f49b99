"""What a launch observes beside its replies: a scenario's facts and findings, and the meters' readings."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

JOULES_PER_KWH = 3.6e6

# An error makes a launch's figures invalid, a warning makes them doubtful, and info is only worth knowing.
Severity = Literal["error", "warning", "info"]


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


class Fact(NamedTuple):
    """A figure that only a scenario can know. With no `value`, `note` says why."""

    metric: str
    unit: str
    value: float | None
    phase: str = ""
    note: str = ""


@dataclass(frozen=True)
class Metric:
    """An entry of analysis/catalog.py, or of a scenario's own `metrics`."""

    name: str
    unit: str
    better: Better
    definition: str
    pooling: Pooling = Pooling.VALUE
    show_phases: bool = False  # as a headline, it also gets a line for each phase
    hide_zero: bool = False  # as a headline, it is left out when it is zero in every case

    def fact(self, value: float | None, phase: str = "", note: str = "") -> Fact:
        if self.pooling != Pooling.VALUE:
            raise ValueError(f"{self.name} cannot be given as a fact, since facts are averaged over the trials")
        return Fact(self.name, self.unit, value, phase, note)


class Finding(NamedTuple):
    """Something that the reader of the figures should know. `check` is its name in checks.csv."""

    check: str
    severity: Severity
    detail: str


class Reading(NamedTuple):
    """One sample of a meter. Energy is cumulative. A `value` of None says that the meter failed, and `note` why."""

    time: float
    meter: str
    value: float | None
    method: str = ""
    device: str = ""
    note: str = ""
