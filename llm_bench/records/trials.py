"""A trial: what it is for, the point that it measures, and its timed window."""

from __future__ import annotations

import functools
import json
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from llm_bench.records.replies import Done, Stall

_OF_A_PROBE = ("replicas", "speed", "rate")


class TrialKind(StrEnum):
    """What a trial is for, which decides the figures that the analysis takes from it."""

    LOAD = "load"  # the engine's start
    IDLE = "idle"  # the loaded engine at rest, for its idle power
    COLD = "cold"  # the launch's first pass
    WARMUP = "warmup"
    MEASURE = "measure"  # the only kind that gives latencies and throughput
    CALIBRATION = "calibration"  # only its steps count
    ENERGY_PREFILL = "energy_prefill"  # prefills back to back, since one is too short for the sensors
    ENERGY_PASS = "energy_pass"  # the same for whole passes
    RESULT = "result"  # no window, only a scenario's facts
    PROFILE = "profile"
    INVALID = "invalid"  # its operation failed, or did not take effect


class Load(StrEnum):
    """How a trial's requests arrive."""

    BATCH = "batch"  # all at once
    CLOSED = "closed"  # each when a slot becomes free
    OPEN = "open"  # at set times, whatever the engine does
    ROUNDS = "rounds"  # batches back to back
    BACKGROUND = "background"  # a batch that only keeps the engine busy during a command


class Point(Mapping[str, Any]):
    """The labels of one load level, such as batch_size=4 input_len=64. Each becomes a column of the tables.

    Trials with equal points are pooled. A label whose value is None does not apply.
    """

    def __init__(self, labels: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._labels = {**(labels or {}), **more}
        self.json = json.dumps(self._labels)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def from_json(text: str) -> Point:
        """A stored point, without the labels that do not apply."""
        labels = json.loads(text)
        if not isinstance(labels, dict):
            raise ValueError(f"the point {text[:60]} is not a JSON object")
        return Point({name: value for name, value in labels.items() if value is not None})

    @property
    def name(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.items() if value is not None)

    @property
    def is_probe(self) -> bool:
        """Whether it is a step of the capacity search, which visits other rates in each launch."""
        return "probe" in self

    @property
    def load(self) -> float:
        return float(self[self.load_name])

    @property
    def load_name(self) -> str:
        """The label that a probe has tried. It is empty if there is none."""
        return next((name for name in _OF_A_PROBE if name in self), "")

    @property
    def of_result(self) -> Point:
        """For a probe, the point under which its search's result is stored. Any other point is its own."""
        if not self.is_probe:
            return self
        return Point({name: value for name, value in self.items() if name not in ("probe", *_OF_A_PROBE)})

    @property
    def shape(self) -> tuple[int | None, int | None]:
        """Its input and output lengths."""
        return self.get("input_len"), self.get("output_len")

    def __getitem__(self, name: str) -> Any:
        return self._labels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __eq__(self, other: object) -> bool:
        return self.json == other.json if isinstance(other, Point) else self._labels == other

    def __hash__(self) -> int:
        return hash(self.json)

    def __repr__(self) -> str:
        return f"Point({self.json})"


class Pause(NamedTuple):
    """A time for which the command was suspended, as by Ctrl-Z, so that no request was sent."""

    began: float
    ended: float
    idle_s: float  # for how long of it none was in flight either


class Unfinished(NamedTuple):
    """The requests that a window has not finished yet."""

    requests: int
    oldest_due: float  # every request that was due before this has finished


@dataclass
class Window:
    """One timed span, and the jobs that finished in it."""

    start: float
    end: float = 0.0
    load: Load | str = ""
    slots: int | None = None
    done: list[Done] = field(default_factory=list)
    stopped: bool = False  # given up before its plan was through
    client_cpu_s: float | None = None  # of the busiest process that sent its load
    client_wait_s: float | None = None  # for which the driver was ready to run, and had no core
    round: int | None = None  # if the launch takes turns with others
    finished: int = 0  # counts its jobs, even if `done` does not keep them
    last_due: float = 0.0  # of those jobs
    pauses: list[Pause] = field(default_factory=list)
    unfinished: Unfinished | None = None  # as of a moment ago
    late_prompts: int = 0  # requests that had to wait for their prompt to be built
    stalls: list[Stall] = field(default_factory=list)
    stalled_requests: int = 0  # those whose latencies are unknown for a stall
    is_steady: bool = False  # its load is on before `start` and after `span_end`
    has_room: bool = False  # such an open loop is known to be well within what the engine can serve
    last_dues: deque[float] = field(default_factory=deque)  # of such a window's measured tasks, one for each slot
    is_leading_in: bool = False  # `start` is not yet that of the measured tasks
    span_end: float | None = None  # known once the last measured task has been sent

    @property
    def was_starved(self) -> bool:
        """Whether building the prompts, and not the engine, set its pace."""
        return self.late_prompts > max(1, 0.01 * self.finished)

    @property
    def paused_s(self) -> float | None:
        """None unless its command was suspended inside it."""
        inside = [pause.idle_s for pause in self.pauses if pause.ended <= self.end]
        return sum(inside) if inside else None

    @property
    def length_s(self) -> float:
        return (self.span_end or self.end) - self.start - (self.paused_s or 0.0)

    @property
    def requests(self) -> list[Done]:
        return [done for done in self.done if not done.command]

    @property
    def commands(self) -> list[Done]:
        return [done for done in self.done if done.command]
