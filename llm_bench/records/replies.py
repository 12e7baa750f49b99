"""What came back for a job."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from llm_bench.records.clock import now
from llm_bench.records.jobs import Command, Request
from llm_bench.records.outputs import Output
from llm_bench.records.params import Params, may_stop_early, schema_of
from llm_bench.records.pieces import first_piece, is_one_piece, timed_tokens

Status = Literal["ok", "error", "cancelled", "timeout"]


class Cause(StrEnum):
    """Why a job failed. The harness decides from this whether to try again or give up."""

    BUSY = "busy"  # the engine cannot do it at the moment, and may later
    REJECTED = "rejected"  # the server finds the request invalid, and would again
    UNREACHABLE = "unreachable"  # no connection could be opened
    CONNECTION_LOST = "connection_lost"
    CANCELLED = "cancelled"
    OTHER = "other"

    @classmethod
    def of_http_status(cls, status: int) -> Cause:
        if status in (408, 429):
            return cls.BUSY
        return cls.REJECTED if 300 <= status < 500 else cls.OTHER


class Stall(NamedTuple):
    """A time for which the client stood still, and so neither sent requests nor stamped their tokens."""

    began: float
    ended: float

    @property
    def settled(self) -> float:
        """By then it has read what arrived meanwhile."""
        return self.ended + 0.05


@dataclass(slots=True)
class Reply:
    """A backend's answer to one job. Times are readings of `now`.

    `times` and `counts` hold one entry for each chunk that carried tokens. `choices` says which sample each chunk
    belongs to, and stays empty when the request asked for one sample.
    """

    id: int
    sent: float | None = None
    done: float = 0.0
    status: Status = "ok"
    error: str = ""
    times: array[float] = field(default_factory=lambda: array("d"))
    counts: array[int] = field(default_factory=lambda: array("I"))
    choices: array[int] = field(default_factory=lambda: array("I"))
    prompt_tokens: int | None = None
    usage_tokens: int | None = None  # the server's total, or the limit that it reached. It overrules `counts`.
    cached_tokens: int | None = None
    counted_by: Literal["ids", "usage", "limit", "chunks"] = "ids"
    finish_reason: str | None = None
    replica: int | None = None
    token_ids: list[int] | None = None
    text: str | None = None
    result: Any = None  # of a command
    cause: Cause | None = None  # of an error
    reasoned: bool = False  # it thought before it answered
    answer_time: float | None = None  # of the first chunk that was no reasoning
    # Those of `output_tokens` that had no chunk: hidden reasoning, and the end-of-sequence token.
    unseen_tokens: int = 0
    may_be_proxied: bool = False
    may_stop_early: bool = False  # the server could not be made to reach the requested length
    resent: bool = False  # a reused connection dropped it unanswered
    clash: str = ""  # how the server's counts disagree
    client: int | None = None  # which process sent it, if there are several
    other_texts: Sequence[str] = ()  # of the samples after the first
    reasoning: str = ""  # this and the next are what a server has taken out of `text`
    tool_calls: str = ""
    http_status: int | None = None  # of an answer that was an error
    stall: Stall | None = None  # of the client, at one of the times that its latencies come from
    dimensions: int | None = None  # of a server's embedding

    @property
    def output_tokens(self) -> int:
        return sum(self.counts) if self.usage_tokens is None else self.usage_tokens

    def finish(self, status: Status = "ok", error: str = "", cause: Cause | None = None) -> Reply:
        self.done = now()
        self.status, self.error, self.cause = status, error, cause
        return self

    def note_sent(self, time: float) -> None:
        if self.sent is None:
            self.sent = time
        else:
            self.resent = True

    def embedded_at(self, time: float) -> None:
        self.times.append(time)
        self.counts.append(0)

    def take_output(self, keep: bool) -> Output | None:
        """Unless it is to `keep` them, the reply lets go of its texts, since a window may hold many replies."""
        output = None
        if self.text is not None:
            output = Output((self.text, *self.other_texts), self.reasoning, self.tool_calls)
            if not keep:
                self.text, self.other_texts, self.reasoning, self.tool_calls = None, (), "", ""
        elif self.token_ids is not None:
            output = Output((), token_ids=self.token_ids)
        return output


@dataclass(slots=True)
class Done:
    """A finished job: the reply, beside what was asked and when it was due. The prompt is not kept."""

    reply: Reply
    due: float
    held_s: float = 0.0  # spent waiting for one of the client's own slots
    is_canary: bool = False
    command: Command | None = None
    input_len: int | None = None
    output_len: int | None = None  # None where the model may stop early
    samples: int = 1
    planned_cached: int | None = None
    adapter: str | None = None
    conversation: int | None = None
    turns: int | None = None
    custom_id: str | None = None
    max_output_len: int | None = None
    source_line: int | None = None
    embeds: bool = False
    request_hash: int | None = None
    output: Output | None = None  # until it is stored
    schema: Params | None = None  # that the output is to meet
    is_lead: bool = False  # it only kept the load on, before or after the measured requests

    @classmethod
    def of(cls, job: Request | Command, reply: Reply, due: float, held_s: float, is_canary: bool) -> Done:
        if isinstance(job, Command):
            return cls(reply, due, held_s, is_canary, command=job)
        samples, params = job.sampling.n, job.params
        is_forced = job.sampling.ignore_eos and not reply.may_stop_early and not (params and may_stop_early(params))
        return cls(
            reply,
            due,
            held_s,
            is_canary,
            input_len=job.input_len,
            output_len=job.output_len * samples if is_forced else None,
            samples=samples,
            planned_cached=job.planned_cached,
            adapter=job.adapter,
            conversation=job.conversation,
            turns=job.turns,
            custom_id=job.custom_id,
            max_output_len=job.output_len * samples,
            source_line=job.source_line,
            embeds=job.embeds,
            # A server echoes the prompt of a request that scores it.
            request_hash=job.request_hash if job.sampling.prompt_logprobs is None else None,
            output=reply.take_output(job.keep_output),
            schema=schema_of(params) if params else None,
        )

    @property
    def stalled(self) -> bool:
        return self.reply.stall is not None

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
        reply = self.reply
        if not reply.times:
            return None
        span_s, tokens = 0.0, reply.output_tokens - reply.unseen_tokens
        for indices in self._chunks_of_each_sample():
            times = [reply.times[index] for index in indices] if reply.choices else reply.times
            span_s += times[-1] - times[0]
            first = indices[: first_piece(times, reply.may_be_proxied)]
            tokens -= sum(reply.counts[index] for index in first)
        tokens = timed_tokens(span_s, tokens, len(reply.times) - self.samples, self.came_in_one_piece)
        return span_s / tokens if tokens else None

    @property
    def came_in_one_piece(self) -> bool:
        reply = self.reply
        if not reply.times:
            return False
        later_tokens = reply.output_tokens - reply.unseen_tokens - self.samples
        wait_s, span_s = reply.times[0] - self.due, reply.times[-1] - reply.times[0]
        return bool(is_one_piece(wait_s, span_s, later_tokens, reply.may_be_proxied))

    def _chunks_of_each_sample(self) -> list[Sequence[int]]:
        choices = self.reply.choices
        if not choices:
            return [range(len(self.reply.times))]
        indices = defaultdict(list)
        for index, choice in enumerate(choices):
            indices[choice].append(index)
        return list(indices.values())
