"""What the parent and the child of a launch say to each other. Each message is one line of JSON.

parent                  child
Order        ->
             <-         BackendMade
MetersOpen   ->
             <-         Described, Stage, Started, Progress, Warn      at any time
             <-         Waiting                                        before each trial, if the order asks for it
Proceed      ->
             <-         Ended
"""

from __future__ import annotations

import json
from typing import Any

import msgspec

from llm_bench.store.run_record import RunStatus, ScenarioMetrics


class _Message(msgspec.Struct, tag=True):
    pass


class Order(_Message):
    config: dict[str, Any]
    folder: str
    origin: float
    import_paths: tuple[str, ...]
    take_turns: bool  # the child must wait for `Proceed` before each trial


class MetersOpen(_Message):
    energy_window_s: float | None  # the shortest window that gets an energy figure; None with no such meter
    idle_s: float


class Proceed(_Message):
    """Run the trial that you are waiting with."""


class BackendMade(_Message):
    """The parent chooses its meters from this. `Backend` explains the first four fields."""

    local: bool
    simulated: bool
    blocking: bool
    client_apart: bool
    no_weights: bool
    versions: dict[str, str | None]
    scenario_metrics: ScenarioMetrics


class Described(_Message):
    """Something more for run.json."""

    seed: int | None = None
    adapters: dict[str, int | str] = {}
    extra: dict[str, Any] = {}


class Stage(_Message):
    """A trial begins, or something starts to load. `stage` is the trial's kind, and `total` counts its requests."""

    stage: str
    label: str = ""
    total: int | None = None


class Started(_Message):
    settings: dict[str, Any]
    gpus: list[str]


class Progress(_Message):
    """A sign of life. `done` counts the trial's finished jobs."""

    done: int | None = None


class Warn(_Message):
    text: str


class Waiting(_Message):
    """The child has a trial to run, and leaves its engine idle until it is told to proceed."""

    kind: str
    point: dict[str, Any]


class Ended(_Message):
    status: RunStatus
    error: str | None = None
    trials: int | None = None
    bad_input: bool = False
    engine_failed: bool = False  # so its log may hold the real cause


FromParent = Order | MetersOpen | Proceed
FromChild = BackendMade | Described | Stage | Started | Progress | Warn | Waiting | Ended


def _plain(value: Any) -> Any:
    """A user's backend may report a setting of any type, which then travels as its text."""
    if isinstance(value, _Message):
        return {"type": type(value).__name__, **msgspec.structs.asdict(value)}
    return msgspec.to_builtins(value) if isinstance(value, ScenarioMetrics) else str(value)


def encode(message: FromParent | FromChild) -> bytes:
    # msgspec's own JSON would turn an infinite value in a config into null.
    return json.dumps(message, default=_plain).encode() + b"\n"


def decode_from_parent(line: bytes) -> FromParent:
    return msgspec.convert(json.loads(line), FromParent)


def decode_from_child(line: bytes) -> FromChild:
    return msgspec.convert(json.loads(line), FromChild)
