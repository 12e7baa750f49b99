"""The clock, and the records that pass between the driver, the backends and the meters."""

from __future__ import annotations

import time
from array import array
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

# One clock for all processes of a machine, so that the parent's samples line up with the child's trials.
now = time.monotonic

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    ignore_eos: bool = True


@dataclass(frozen=True, slots=True)
class Request:
    """One generation. `prompt` is token ids, text or chat messages, as the backend's `prompt_form` asks."""

    prompt: Any
    output_len: int
    input_len: int | None = None  # None when no tokenizer could count it
    sampling: Sampling = Sampling()
    planned_cached: int | None = 0  # leading tokens shared with an earlier request on purpose; None if unknown
    adapter: str | None = None
    conversation: int | None = None
    keep_output: bool = False  # the reply must carry the generated ids or text
    payload: bytes | None = None  # what `Backend.prepare` made of it


@dataclass(frozen=True)
class Command:
    """An order to the engine. It travels like a request, so it can be timed under load."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class ResetCache(Command):
    kind = "reset_cache"
    running: bool = False  # also make running requests compute their cache again


@dataclass(frozen=True)
class LoadAdapter(Command):
    kind = "load_adapter"
    adapter: str
    path: str


@dataclass(frozen=True)
class UnloadAdapter(Command):
    kind = "unload_adapter"
    adapter: str


@dataclass(frozen=True)
class ListAdapters(Command):
    """The result is the list of loaded names."""

    kind = "list_adapters"


@dataclass(frozen=True)
class JoinGroup(Command):
    """Make every worker join the sender's torch.distributed group, which meets at the file `path`."""

    kind = "join_group"
    path: str
    size: int
    transport: str


@dataclass(frozen=True)
class SyncWeights(Command):
    """Load the safetensors files in the folder `path`, or with no path receive a broadcast."""

    kind = "sync_weights"
    version: int
    size_bytes: int
    path: str | None = None


@dataclass(frozen=True)
class Checksum(Command):
    """The result has one dict a worker: `live`, the checksum of its weights, and `whole`, whether it holds them
    all as they were sent (not sharded or quantised). A worker that does not also gives `received`."""

    kind = "checksum"


@dataclass(frozen=True)
class MeasureMemory(Command):
    """The result has the device memory in use, in bytes, for each worker."""

    kind = "measure_memory"


@dataclass(frozen=True)
class Sleep(Command):
    kind = "sleep"
    level: int


@dataclass(frozen=True)
class Wake(Command):
    kind = "wake"
    part: str | None = None  # "weights", "kv_cache", or None for both


@dataclass(frozen=True)
class Profile(Command):
    kind = "profile"
    start: bool


@dataclass(slots=True)
class Reply:
    """What came back for one job. Times are readings of `now`.

    `times` and `counts` hold one entry for each chunk that carried tokens. `choices` says which sample each chunk
    belongs to, and stays empty when one was asked for.
    """

    id: int
    sent: float | None = None
    done: float = 0.0
    status: str = "ok"  # or error, cancelled, timeout
    error: str = ""
    times: array[float] = field(default_factory=lambda: array("d"))
    counts: array[int] = field(default_factory=lambda: array("I"))
    choices: array[int] = field(default_factory=lambda: array("I"))
    prompt_tokens: int | None = None
    usage_tokens: int | None = None  # the server's total, which overrules `counts`
    cached_tokens: int | None = None
    counted_by: str = "ids"  # or usage, chunks
    finish_reason: str | None = None
    replica: int | None = None
    token_ids: list[int] | None = None
    text: str | None = None
    result: Any = None

    @property
    def output_tokens(self) -> int:
        return sum(self.counts) if self.usage_tokens is None else self.usage_tokens

    def finish(self, status: str = "ok", error: str = "") -> Reply:
        self.done, self.status, self.error = now(), status, error
        return self


class Reading(NamedTuple):
    """One sample of a meter. Energy is cumulative. A `value` of None says that the meter failed, and `note` why."""

    time: float
    meter: str
    value: float | None
    method: str = ""
    device: str = ""
    note: str = ""
