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


@dataclass(slots=True)
class Done:
    """A finished job: the reply, beside what was asked and when it was due. The prompt is not kept."""

    reply: Reply
    due: float
    held_s: float = 0.0  # spent waiting for one of the client's own slots
    probe: bool = False
    command: Command | None = None
    input_len: int | None = None
    output_len: int | None = None  # None where the model may stop early
    samples: int = 1
    planned_cached: int | None = None
    adapter: str | None = None
    conversation: int | None = None

    @classmethod
    def of(cls, job: Request | Command, reply: Reply, due: float, held_s: float, probe: bool) -> Done:
        if isinstance(job, Command):
            return cls(reply, due, held_s, probe, job)
        samples = job.sampling.n
        exact = job.output_len * samples if job.sampling.ignore_eos else None
        asked = job.input_len, exact, samples, job.planned_cached, job.adapter, job.conversation
        return cls(reply, due, held_s, probe, None, *asked)

    @property
    def first(self) -> float | None:
        return self.reply.times[0] if self.reply.times else None

    @property
    def end(self) -> float:
        """The last chunk that carried a token, or for a failure the moment it was known."""
        reply = self.reply
        return reply.times[-1] if reply.times and reply.status == "ok" else reply.done

    @property
    def tpot(self) -> float | None:
        """Seconds a token after the first chunk. Samples of one prompt run side by side, so their spans add up."""
        reply = self.reply
        if not reply.times:
            return None
        if reply.choices:
            last = dict(zip(reply.choices, reply.times, strict=True))
            first = {choice: reply.choices.index(choice) for choice in last}
            span_s = sum(last[choice] - reply.times[index] for choice, index in first.items())
            tokens = reply.output_tokens - sum(reply.counts[index] for index in first.values())
        else:
            span_s, tokens = reply.times[-1] - reply.times[0], reply.output_tokens - reply.counts[0]
        return span_s / tokens if tokens > 0 and len(reply.times) > self.samples else None


@dataclass
class Window:
    """One timed span, and the jobs that finished in it."""

    start: float
    end: float = 0.0
    load: str = ""
    slots: int | None = None
    done: list[Done] = field(default_factory=list)
    stopped: bool = False  # given up before its plan was through
    client_cpu_s: float | None = None

    @property
    def requests(self) -> list[Done]:
        return [done for done in self.done if not done.command]

    @property
    def commands(self) -> list[Done]:
        return [done for done in self.done if done.command]


class Fact(NamedTuple):
    """A figure that only a scenario can know. With no `value`, `note` says why."""

    metric: str
    unit: str
    value: float | None
    phase: str = ""
    note: str = ""


class Reading(NamedTuple):
    """One sample of a meter. Energy is cumulative. A `value` of None says that the meter failed, and `note` why."""

    time: float
    meter: str
    value: float | None
    method: str = ""
    device: str = ""
    note: str = ""
