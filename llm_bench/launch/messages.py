"""What the parent and the child of a launch say to each other. Each message is one line of JSON.

Every launch goes like this:

    parent                  child
    Order        ->
                 <-         BackendMade
    MetersOpen   ->
                 <-         Described, Stage, Started, Progress, StatsUpdate, Measured, Warn      at any time
                 <-         Ended

A child that takes turns with others also asks questions, and leaves its engine idle until it has the answer:

    MayLoad        answers  ReadyToLoad      once, before its engine starts
    MayRun                  ReadyForTrial    before each trial
    RoundDecision           RoundOffer       before each round of a point, and after the last
    Agreed                  Proposal         for a length of time that all the launches must share
"""

from __future__ import annotations

import json
from typing import Any

import msgspec

from llm_bench.load.tally import LiveStats
from llm_bench.records import Footprint
from llm_bench.store.run_record import Forecast, RunStatus, ScenarioMetrics


class _Message(msgspec.Struct, tag=True):
    pass


class Freshness(msgspec.Struct, frozen=True):
    """What a launch needs in order to send prompts that are new to its engine, and alike for the cases it meets."""

    seed: int  # no engine that it uses has had this one
    by_prompts: bool = False  # another case may have no reset and no salt, so all change the prompts themselves
    has_twin: bool = False  # another launch has this seed, and both engines may have a lasting cache


class Order(_Message):
    config: dict[str, Any]
    folder: str
    origin: float
    import_paths: tuple[str, ...]
    take_turns: bool  # with the other launches of its repeat
    parent_pid: int
    freshness: Freshness
    is_one_of_many: bool = False  # forecasts, so it needs no interval, and its process then awaits the next order


class MetersOpen(_Message):
    energy_window_s: float | None  # the shortest window that gets an energy figure; None with no such meter
    idle_s: float


class BackendMade(_Message):
    """The parent chooses its meters from this. `Backend` explains the first four fields."""

    local: bool
    simulated: bool
    blocking: bool
    client_apart: bool
    no_weights: bool
    resets_cache: bool
    versions: dict[str, str | None]
    scenario_metrics: ScenarioMetrics
    forecast: Forecast | None = None


class Described(_Message):
    """Something more for run.json."""

    seed: int | None = None
    adapters: dict[str, int | str] = {}
    settings: dict[str, Any] = {}  # to add to those of the start
    skipped: dict[str, int] | None = None
    fresh_by: list[str] = []


class Stage(_Message):
    """A trial begins, or something starts to load. `stage` is the trial's kind.

    `done` and `total` count the requests of its point, which may have had trials before it.
    """

    stage: str
    label: str = ""
    total: int | None = None
    done: int = 0
    duration_s: float | None = None  # for how long it sends at most
    is_timed: bool = False  # its requests have their times, so it takes all of `duration_s`


class Started(_Message):
    settings: dict[str, Any]
    gpus: list[str]
    read_bytes: int | None = None  # from the disk, while the engine loaded
    worker_pids: tuple[int, ...] = ()


class Progress(_Message):
    """A sign of life. `done` counts the trial's finished jobs."""

    done: int | None = None


class StatsUpdate(_Message):
    """The figures of the last seconds. They are no sign of life."""

    stats: LiveStats


class Measured(_Message):
    """A measured trial has ended. These are the figures of its point so far."""

    stats: LiveStats
    remark: str = ""


class Warn(_Message):
    text: str
    is_warning: bool = True  # otherwise it is only worth knowing


class ReadyToLoad(_Message):
    footprint: Footprint


class MayLoad(_Message):
    pass


class ReadyForTrial(_Message):
    pass


class MayRun(_Message):
    round: int


class RoundOffer(_Message):
    point: str  # as JSON
    points: int  # how many the launch has
    wanted: bool  # its scenario has not yet measured all that the config asks for at this point


class RoundDecision(_Message):
    go_on: bool


class Proposal(_Message):
    seconds: float


class Agreed(_Message):
    seconds: float  # the longest that was proposed


class Ended(_Message):
    status: RunStatus
    error: str | None = None
    trials: int | None = None
    bad_input: bool = False
    engine_failed: bool = False  # so its log may hold the real cause


Question = ReadyToLoad | ReadyForTrial | RoundOffer | Proposal
Answer = MayLoad | MayRun | RoundDecision | Agreed
FromParent = Order | MetersOpen | Answer
FromChild = BackendMade | Described | Stage | Started | Progress | StatsUpdate | Measured | Warn | Question | Ended


def _plain(value: Any) -> Any:
    """A user's backend may report a setting of any type, which then travels as its text."""
    if isinstance(value, _Message):
        return {"type": type(value).__name__, **msgspec.structs.asdict(value)}
    return (
        msgspec.to_builtins(value)
        if isinstance(value, ScenarioMetrics | Footprint | Freshness | Forecast)
        else str(value)
    )


def encode(message: FromParent | FromChild) -> bytes:
    # msgspec's own JSON would turn an infinite value in a config into null.
    return json.dumps(message, default=_plain).encode() + b"\n"


def decode_from_parent(line: bytes) -> FromParent:
    return msgspec.convert(json.loads(line), FromParent)


def decode_from_child(line: bytes) -> FromChild:
    return msgspec.convert(json.loads(line), FromChild)
