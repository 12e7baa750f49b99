"""A finished job as lines of the raw files. Each row lists its cells in the order of `layout.COLUMNS`."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from llm_bench.records import Done, Reply, SyncWeights
from llm_bench.records.outputs import Output
from llm_bench.records.steps import Event
from llm_bench.store.text_files import as_text

_PLAIN_REASONS = (None, "length", "stop")
_PLAIN_COUNTING = ("ids", "usage", "limit", "chunks")
_EVENT_NAMES = np.array([event.name.lower() for event in Event], object)
_DECIMALS = {"model_s": 6, "gap_s": 6, "core_s": 6, "kv_cache_usage": 6, "prefill_pairs": 1}


class _WeightVersion(NamedTuple):
    live_since: float
    number: int


def _cell(value: Any) -> Any:
    return as_text(value) if type(value) is str and value else value


def as_lines(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue().encode(errors="replace")


class RowFormatter:
    """Times are stored in seconds since `origin`. `scrub` takes the secrets out of a text."""

    def __init__(self, origin: float, scrub: Callable[[str], str]) -> None:
        self.origin = origin
        self.scrub = functools.lru_cache(maxsize=256)(scrub)  # most requests have the same few texts
        self._versions = [_WeightVersion(live_since=0.0, number=0)]

    def time(self, time: float | None) -> float | None:
        return None if time is None else round((time - self.origin) * 1e7) / 1e7

    def request_line(self, trial: int, done: Done) -> bytes:
        """Most rows have no text but a few plain words, and JSON spells those cells far more quickly than `csv`."""
        row, reply = self._of_request(trial, done), done.reply
        is_plain = not (reply.error or reply.clash or done.adapter) and reply.finish_reason in _PLAIN_REASONS
        if is_plain and reply.status == "ok" and reply.counted_by in _PLAIN_COUNTING:
            with contextlib.suppress(TypeError):  # a user's backend may give numpy's numbers
                return msgspec.json.encode(row)[1:-1].replace(b"null", b"").replace(b'"', b"") + b"\n"
        return as_lines([row])

    def _of_request(self, trial: int, done: Done) -> Sequence[Any]:
        reply = done.reply
        output = done.output if reply.status == "ok" else None
        return (
            trial,
            reply.id,
            self.time(done.due),
            self.time(reply.sent),
            self.time(done.first),
            self.time(done.end),
            reply.status,
            self.scrub(reply.error) if reply.error else "",
            reply.prompt_tokens,
            reply.output_tokens,
            reply.cached_tokens,
            done.tpot,  # the analysis takes only its digits beyond the microsecond
            round(done.held_s, 7),
            len(reply.times),
            reply.counted_by,
            self.scrub(reply.finish_reason) if reply.finish_reason else None,
            done.input_len,
            done.output_len,
            done.planned_cached,
            done.samples,
            int(done.is_canary),
            reply.replica,
            done.adapter,
            done.conversation,
            self._weight_version_at(reply.sent or done.due),
            done.max_output_len,
            int(reply.reasoned),
            self.time(reply.answer_time) if reply.reasoned else None,
            reply.unseen_tokens,
            int(reply.resent),
            reply.clash,
            reply.client,
            done.source_line,
            done.request_hash,
            output.hash if output else None,
            output.form.value if output else None,
            output.count_valid(done.schema) if output and done.schema is not None else None,
            int(done.is_lead),
            int(done.stalled),
            done.turns,
        )

    def output_line(self, trial: int, done: Done) -> bytes:
        """A failed request has the text that had arrived."""
        reply, output = done.reply, done.output or Output(())
        line: dict[str, Any] = {
            "trial": trial,
            "request": reply.id,
            "source_line": done.source_line,
            "status": reply.status,
            "finish_reason": self.scrub(reply.finish_reason) if reply.finish_reason else None,
            "text": output.texts[0] if output.texts else None,
        }
        more = {
            "custom_id": done.custom_id,
            "other_texts": output.texts[1:],
            "reasoning": output.reasoning,
            "tool_calls": output.tool_calls,
            "token_ids": [int(token) for token in output.token_ids or ()],
        }
        line |= {name: value for name, value in more.items() if value}
        return json.dumps(line, ensure_ascii=False).encode(errors="replace") + b"\n"

    def _weight_version_at(self, time: float) -> int:
        return next(version.number for version in reversed(self._versions) if version.live_since <= time)

    def of_command(self, trial: int, done: Done) -> Sequence[Any]:
        """It must be asked for before the rows of the requests that were sent after the command."""
        command, reply = done.command, done.reply
        assert command
        if isinstance(command, SyncWeights) and reply.status == "ok":
            self._versions.append(_WeightVersion(reply.done, command.version))
        return (
            trial,
            command.kind,
            self.time(done.due),
            self.time(reply.sent),
            self.time(reply.done),
            reply.status,
            self.scrub(reply.error),
            getattr(command, "adapter", None),
            getattr(command, "part", None),
            getattr(command, "size_bytes", None),
        )

    def step_lines(self, trial: int, names: Sequence[str], rows: Any) -> bytes:
        """Of steps or of events, whose columns have these names."""
        columns: list[Any] = [[trial] * len(rows)]
        for name, values in zip(names, rows.T, strict=True):
            if name == "event":
                columns.append(_EVENT_NAMES[values.astype(int)].tolist())
            elif name in _DECIMALS:
                columns.append(values.round(_DECIMALS[name]).tolist())
            else:
                whole = (values - self.origin) * 1e6 + 0.5 if name.endswith("_us") else values
                columns.append(whole.astype(np.int64).tolist())
        text = msgspec.json.encode(list(zip(*columns, strict=True)))[2:-2]
        return text.replace(b"],[", b"\n").replace(b"null", b"").replace(b'"', b"") + b"\n"

    def chunk_lines(self, reply: Reply) -> bytes:
        """This is the largest file by far, so all of a reply's lines are formatted in one call, without `csv`."""
        count = len(reply.times)
        if not count:
            return b""
        times_us = ((np.asarray(reply.times) - self.origin) * 1e6 + 0.5).astype(np.int64).tolist()
        # If the server gave only a total, the size of each chunk is unknown.
        has_sizes = reply.output_tokens - reply.unseen_tokens == sum(reply.counts)
        if not reply.choices and (not has_sizes or reply.counts.count(1) == count):  # only the times differ
            start, end = b"%d,0," % reply.id, b",1\n" if has_sizes else b",\n"
            lines = start + msgspec.json.encode(times_us)[1:-1].replace(b",", end + start) + end
            # TPOT needs the first chunk's size, which its text may have shown.
            return lines.replace(b",\n", b",%d\n" % reply.counts[0], 1) if reply.counts[0] > 1 else lines
        line = f"{reply.id},%d,%d,%d\n" if has_sizes else f"{reply.id},%d,%d,\n"
        columns = [reply.choices or [0] * count, times_us]
        if has_sizes:
            columns.append(reply.counts)
        return (line.encode() * count) % tuple(itertools.chain.from_iterable(zip(*columns, strict=True)))
