"""A launch as it is read back. Times are in seconds since it began, and an empty number is NaN."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from llm_bench.records import Fact, Finding, Load, Point, Stall, TrialKind
from llm_bench.store.run_record import RunRecord
from llm_bench.store.table import Array, RawTable

BLOCK_CHUNKS = 1_000_000
_BLOCK_REQUESTS = 200_000


class Requests:
    """The columns of requests.csv that the analysis reads, with one entry for each request.

    A column is made when it is asked for. Those of a long file are not kept, since all of them would not fit.
    """

    request: Array
    due_s: Array
    sent_s: Array
    first_s: Array
    end_s: Array
    status: Array
    error: Array
    prompt_tokens: Array
    output_tokens: Array
    cached_tokens: Array
    tpot_s: Array  # as stored: analysis/metrics/streams.py gives the figure
    held_s: Array
    chunks: Array
    counted_by: Array
    planned_prompt_tokens: Array
    planned_output_tokens: Array
    planned_cached_tokens: Array
    samples: Array
    is_canary: Array  # the column `probe`
    replica: Array
    adapter: Array
    conversation: Array
    turns: Array  # the requests that its conversation was to have
    max_output_tokens: Array
    reasoned: Array
    answer_s: Array
    unseen_tokens: Array
    resent: Array  # 1 or 0, and NaN in the files of the first release
    clash: Array
    valid_outputs: Array  # NaN for a request that has no schema
    lead: Array  # it only kept the load on
    stalled: Array  # the client stood still at one of its times

    COLUMNS: ClassVar[tuple[str, ...]]

    def __init__(self, count: int, column: Callable[[str, slice], Array], keeps: bool) -> None:
        self._count, self._column, self._keeps = count, column, keeps

    @classmethod
    def of_table(cls, table: RawTable) -> Requests:
        def column(name: str, rows: slice) -> Array:
            values = table.column("probe" if name == "is_canary" else name, rows)
            if name in ("is_canary", "reasoned", "lead", "stalled"):
                return values == 1
            if name == "unseen_tokens":
                return np.where(np.isnan(values), 0.0, values)
            return values.astype(int) if name == "chunks" else values

        return cls(len(table), column, keeps=not table.is_packed)

    def __getattr__(self, name: str) -> Array:
        if name not in Requests.__annotations__:
            raise AttributeError(name)
        values = self._column(name, slice(0, self._count))
        if self._keeps:
            setattr(self, name, values)
        return values

    @property
    def hides_reasoning(self) -> Array:
        """One unseen token for each sample is only the end of its sequence."""
        return self.unseen_tokens > self.samples

    @property
    def is_measured(self) -> Array:
        return ~(self.is_canary | self.lead)

    def since_due(self, times_s: Array) -> Array:
        """A latency of each. It is NaN where the client stalled, since that time is not the engine's."""
        return np.where(self.stalled, np.nan, times_s - self.due_s)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: slice | Array) -> Requests:
        if not isinstance(rows, slice):
            count = np.count_nonzero(rows) if rows.dtype == bool else len(rows)
            return Requests(int(count), lambda name, part: getattr(self, name)[rows][part], self._keeps)
        start, stop, _ = rows.indices(self._count)

        def column(name: str, part: slice) -> Array:
            return self._column(name, slice(start + part.start, start + part.stop))

        return Requests(stop - start, column, self._keeps)

    def kept(self) -> Requests:
        """The same, keeping each column that it makes."""
        return Requests(self._count, self._column, keeps=True)


Requests.COLUMNS = tuple(
    "probe" if name == "is_canary" else name for name in Requests.__annotations__ if name.islower()
)


@dataclass(frozen=True)
class Chunks:
    """One entry for each chunk, in the order of the requests. `tokens` is NaN where the server gave only a total."""

    choice: Array
    time: Array
    tokens: Array

    def __getitem__(self, rows: slice | Array) -> Chunks:
        return Chunks(self.choice[rows], self.time[rows], self.tokens[rows])


class Recorded:
    """Some rows of steps.csv.gz or of events.csv.gz. A column is made when it is asked for."""

    def __init__(self, table: RawTable, rows: slice, mask: Array | None = None) -> None:
        self._table, self._rows, self._mask = table, rows, mask

    def __len__(self) -> int:
        return self._rows.stop - self._rows.start if self._mask is None else int(self._mask.sum())

    def __getitem__(self, name: str) -> Array:
        values = self._table.column(name, self._rows)
        return values if self._mask is None else values[self._mask]

    def only(self, mask: Array) -> Recorded:
        assert self._mask is None
        return self if mask.all() else Recorded(self._table, self._rows, mask)


class StoredCommand(NamedTuple):
    kind: str
    sent_s: float
    end_s: float
    phase: str
    size_bytes: float | None


class Streams(NamedTuple):
    """A block's chunks, sorted so that those of one sample of one request are neighbours."""

    chunks: Chunks
    request: Array  # for each chunk, the index of its request
    continues: Array  # for each chunk but the last, whether the next is of the same sample


@dataclass(frozen=True)
class Series:
    """One meter on one device. A NaN value is a fault, and its note says why."""

    time: Array
    value: Array
    note: Array
    method: str

    def between(self, start: float, end: float) -> slice:
        return slice(int(self.time.searchsorted(start)), int(self.time.searchsorted(end, "right")))

    def fault(self, rows: slice) -> str:
        """The note of the first fault in these rows, or nothing."""
        return next((str(note) for note in self.note[rows][np.isnan(self.value[rows])]), "")


@dataclass
class Block:
    """Some requests of a trial, and their chunks."""

    requests: Requests
    chunks: Chunks
    may_be_proxied: bool

    def per_chunk(self, values: Array) -> Array:
        """A value for each request, repeated for each of its chunks."""
        return np.repeat(values, self.requests.chunks)

    def only(self, mask: Array) -> Block:
        if mask.all():
            return self
        return Block(self.requests[mask], self.chunks[self.per_chunk(mask)], self.may_be_proxied)

    @cached_property
    def streams(self) -> Streams:
        chunks = self.chunks
        request = self.per_chunk(np.arange(len(self.requests), dtype=np.int32))
        continues = request[1:] == request[:-1]
        if chunks.choice.any():  # the samples of a request arrive mixed
            chunks = chunks[np.lexsort((chunks.choice, request))]
            continues &= chunks.choice[1:] == chunks.choice[:-1]
        return Streams(chunks, request, continues)


class ChunkRows(NamedTuple):
    """Where a trial's chunks are."""

    read: Callable[[slice, Requests], Chunks]
    first: int


@dataclass
class Trial:
    number: int
    kind: TrialKind | None  # None for a kind of a user's own
    point: Point
    load: Load | None
    slots: int | None
    start: float
    end: float
    stopped: bool
    client_cpu_s: float | None
    requests: Requests
    chunks: ChunkRows | None  # None for a selection of a trial's requests
    commands: list[StoredCommand]
    facts: list[Fact]
    round: int | None  # if its launch took turns with others
    may_be_proxied: bool = False  # it measured a server that its launch did not start
    is_partial: bool = False  # it was cut off, and has only the requests that had finished by then
    unfinished: int = 0  # the requests that were in flight when it was cut off
    complete_until: float = math.inf  # it has every request that was due before this
    paused_s: float | None = None  # if its command was suspended: for how long nothing was in flight
    paused_span: tuple[float, float] | None = None  # from the start of the first pause to the end of the last
    client_wait_s: float | None = None
    is_steady: bool = False  # the load was on before `start` and after `end`, between which its measured tasks fell due
    has_room: bool = False  # such an open loop is known to be well within what the engine can serve
    stalls: Sequence[Stall] = ()
    steps: Recorded | None = None
    events: Recorded | None = None

    @property
    def length_s(self) -> float:
        return self.end - self.start - (self.paused_s or 0.0)

    @property
    def is_loop(self) -> bool:
        return self.load in (Load.OPEN, Load.CLOSED)

    def only(self, mask: Array) -> Trial:
        """The same trial with only these requests."""
        if mask.all():
            return self
        return dataclasses.replace(self, requests=self.requests[mask], chunks=None)

    def blocks(self, whole: bool = False) -> Iterator[Block]:
        """Its requests with their chunks, as many at a time as fit in memory with ease. With `whole`, all at once."""
        assert self.chunks
        chunks_before = np.concatenate([[0], np.cumsum(self.requests.chunks)])
        start, count = 0, len(self.requests)
        while start < count:
            fitting = int(chunks_before.searchsorted(chunks_before[start] + BLOCK_CHUNKS, "right")) - 1
            stop = count if whole else max(start + 1, min(fitting, start + _BLOCK_REQUESTS))
            requests = self.requests[start:stop].kept()
            rows = slice(*(self.chunks.first + int(chunks_before[place]) for place in (start, stop)))
            yield Block(requests, self.chunks.read(rows, requests), self.may_be_proxied)
            start = stop

    @cached_property
    def measured(self) -> Trial:
        """Without its canaries, its lead-in and its lead-out."""
        return self.only(self.requests.is_measured)

    @cached_property
    def ok(self) -> Array:
        return self.requests.status == "ok"

    @cached_property
    def served(self) -> Trial:
        return self.only(self.ok)

    @cached_property
    def token_method(self) -> str:
        """The `method` of a figure that rests on its token counts."""
        return "chunks" if (self.requests.counted_by == "chunks").any() else ""


@dataclass(frozen=True)
class Run:
    id: str
    record: RunRecord
    trials: list[Trial]
    series: dict[tuple[str, str], Series]  # by meter and device
    findings: list[Finding]
    error_passes: Sequence[Run] = ()  # of a forecast

    @property
    def gpu_devices(self) -> list[str]:
        """The `device` of each GPU that the engine used. Others may have readings from before it started."""
        return [str(gpu.index) for gpu in self.record.gpus]

    def uses(self, meter: str, device: str) -> bool:
        """Whether a series is about this launch, and not about a GPU that its engine left alone."""
        return not meter.startswith("gpu") or device in self.gpu_devices

    def why_absent(self, meter: str) -> str:
        key = "gpu" if meter.startswith("gpu") else meter
        return self.record.absent_meters.get(key) or "the meter gave no reading"
