"""A case and its cells. A cell is one figure of one case: the mean over its launches, with a 95% interval."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from scipy.special import stdtrit

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.metrics.energy import ESTIMATED
from llm_bench.analysis.metrics.figure import WHOLE
from llm_bench.analysis.metrics.selection import metric_named
from llm_bench.analysis.results.launch import FigureKey, LaunchResult, LaunchValue
from llm_bench.analysis.results.work import Work
from llm_bench.records import Flag, Metric, Point, Selector
from llm_bench.store.run_record import RunRecord, RunStatus

MARKED_METHODS = ("forecast", "simulated", "estimated", "chunks", "work_only")  # those that a reader must be told


@functools.lru_cache(4096)
def _student(freedom: float, tail: float) -> float:
    return -float(stdtrit(freedom, tail))


def half_width(error: float, freedom: float, tail: float = 0.025) -> float:
    """Of Student's interval. The unit is the launch, because the requests inside one are not independent."""
    return _student(freedom, tail) * error if tail else math.inf


def standard_error(values: Sequence[float]) -> float:
    """Of their mean. NaN for one value."""
    count, mean = len(values), math.fsum(values) / len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (count - 1) / count) if count > 1 else math.nan


class Cell:
    """`lost` counts the launches of its case that failed before they had measured it."""

    def __init__(self, key: FigureKey, launches: Sequence[LaunchValue], lost: int = 0) -> None:
        # Where other launches have measured it in full, a partial value would only bias their mean.
        launches = [each for each in launches if Flag.PARTIAL not in each.flags] or launches
        self.key, self.launches, self.lost = key, launches, lost
        self.metric: Metric = launches[0].metric
        self.known = sorted((each for each in launches if each.value is not None), key=lambda each: each.repeat)
        # The launches that have a value may be the luckier ones, unless a meter merely took no sample in the window.
        self.gaps = [each for each in launches if each.value is None and Flag.UNSAMPLED not in each.flags]
        self.values = [] if self.gaps else [each.value or 0.0 for each in self.known]
        self.value = math.fsum(self.values) / len(self.values) if self.values else None

    @property
    def band(self) -> tuple[float, float] | None:
        """For a forecast, the interval that the errors of its calibration give."""
        bands = [each.band for each in self.known if each.band]
        if self.value is None or not bands:
            return None
        return math.fsum(low for low, _ in bands) / len(bands), math.fsum(high for _, high in bands) / len(bands)

    @property
    def _reaches(self) -> tuple[float, float] | None:
        """How far its interval goes down, and up."""
        reach = half_width(standard_error(self.values), len(self.values) - 1) if self.values[1:] else None
        if self.value is None or not (band := self.band):
            return None if reach is None else (reach, reach)
        return math.hypot(reach or 0, self.value - band[0]), math.hypot(reach or 0, band[1] - self.value)

    @property
    def half_width(self) -> float | None:
        return max(reaches) if (reaches := self._reaches) else None

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.value is None or (reaches := self._reaches) is None:
            return None
        high = (self.value + reaches[1]) * self.bracket
        return max(0.0, self.value - reaches[0]), min(1.0, high) if self.metric.unit == "share" else high

    @property
    def bracket(self) -> float:
        """For the result of a search, how many times higher the true value may be. Otherwise 1."""
        ratios = [each.bound / each.value for each in self.known if each.bound and each.value]
        return math.fsum(ratios) / len(ratios) if ratios else 1.0

    @property
    def flags(self) -> Flag:
        return functools.reduce(Flag.__or__, (each.flags for each in self.known), Flag.NONE)

    @property
    def is_whole(self) -> bool:
        """Whether it is known, and describes all the work of all its launches."""
        return self.value is not None and not (self.lost or self.flags & (Flag.PARTIAL | Flag.SURVIVORS))

    @cached_property
    def work(self) -> Work:
        return Work.total(each.work for each in self.launches)

    @property
    def _most_telling(self) -> LaunchValue:
        return (self.gaps or [each for each in self.known if each.note] or self.known or self.launches)[0]

    @property
    def method(self) -> str:
        return ESTIMATED if any(each.method == ESTIMATED for each in self.launches) else self._most_telling.method

    @property
    def marks(self) -> list[str]:
        """What must stand beside its value."""
        if self.value is None:
            return []
        count, method, flags = len(self.known), self.method, self.flags
        every = {
            method: method in MARKED_METHODS,
            "partial": Flag.PARTIAL in flags,
            "successes only": Flag.SURVIVORS in flags,
            f"{count} of {count + self.lost} launches": bool(self.lost),
            "with idle engines": Flag.IDLE_NEIGHBOURS in flags,
        }
        return [mark for mark, applies in every.items() if applies]

    @property
    def note(self) -> str:
        count = ""
        if self.known and self.gaps:
            count = f"unknown in {len(self.gaps)} of {len(self.launches)} launches"
        elif self.known and self.lost:
            count = f"from {len(self.known)} of {len(self.launches) + self.lost} launches, since {self.lost} failed"
        return "; ".join(filter(None, [count, self._most_telling.note]))


@dataclass(eq=False)
class Case:
    label: str  # no other case of its experiment has it
    launches: list[LaunchResult]

    @cached_property
    def record(self) -> RunRecord:
        """The launch that describes the case: the first whose engine started, if any did."""
        return next((each.record for each in self.launches if each.record.settings), self.launches[0].record)

    @cached_property
    def records(self) -> dict[str, RunRecord]:
        return {launch.run_id: launch.record for launch in self.launches}

    @cached_property
    def checks(self) -> dict[str, CheckRow]:
        """The first row of each finding, by its name. A failure goes before a warning of the same name."""
        rows = sorted((row for launch in self.launches for row in launch.checks), key=lambda row: not row.is_failure)
        firsts: dict[str, CheckRow] = {}
        for row in rows:
            firsts.setdefault(row.check, row)
        return firsts

    @cached_property
    def skipped(self) -> dict[str, int]:
        """The most requests that one of its launches left out, for each cause."""
        counts = (pair for launch in self.launches for pair in (launch.record.skipped or {}).items())
        return dict(sorted(counts, key=lambda pair: pair[1]))

    @cached_property
    def work(self) -> dict[Point, list[Work]]:
        """At each point, that of each launch."""
        found = defaultdict(list)
        for launch in self.launches:
            for point, work in launch.work.items():
                found[point].append(work)
        return dict(found)

    @cached_property
    def keys(self) -> list[FigureKey]:
        return list(dict.fromkeys(key for launch in self.launches for key in launch.figures))

    def keys_of(self, selector: Selector) -> list[FigureKey]:
        """Its overall figures of that name, one for each point that is no probe."""
        keys = self._overall_keys.get(selector.metric, [])
        # A user's scenario need not declare its metrics, so the catalog cannot tell their statistics.
        stats = {key.stat for key in keys}
        stat = selector.stat or next((stat for stat in ("p50", "value", "max", "mean") if stat in stats), "")
        return [key for key in keys if key.stat == stat]

    @cached_property
    def _overall_keys(self) -> dict[str, list[FigureKey]]:
        by_metric = defaultdict(list)
        for key in self.keys:
            if key.part == WHOLE and not key.point.is_probe:
                by_metric[key.metric].append(key)
        return by_metric

    def lacks_p99(self, key: FigureKey) -> bool:
        """Whether it has this distribution, but too little of it for a p99. Its slowest request must then stand in."""
        p99, slowest = (self.cell(key._replace(stat=stat)) for stat in ("p99", "max"))
        return bool(p99 and slowest and p99.value is None and slowest.value is not None)

    def cell(self, key: FigureKey) -> Cell | None:
        values = [value for launch in self.launches if (value := launch.figures.get(key))]
        if not values:
            return None
        lacking = (launch for launch in self.launches if key not in launch.figures)
        # Each launch probes other rates.
        lost = 0 if key.point.is_probe else sum(launch.record.status == RunStatus.FAILED for launch in lacking)
        cell = Cell(key, values, lost)
        if not cell.metric.definition:  # a user's scenario may have declared it
            cell.metric = metric_named(self.record, key.metric, cell.metric.unit)
        return cell
