"""Traffic from a dataset or a trace: which of its rows are sent, when, and what is left out."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from llm_bench.config.limits import LONGEST_WAIT_S, MOST_TOKENS, Length
from llm_bench.config.options import NonNegative, Positive, Text
from llm_bench.errors import UsageError
from llm_bench.load.backlog import Task
from llm_bench.records import Finding, unused_key
from llm_bench.records.findings import FIELDS_NOT_SENT, ROWS_SKIPPED, ROWS_UNUSED, WORKLOAD_FILE
from llm_bench.records.params import forces_a_call
from llm_bench.records.words import counted
from llm_bench.workloads.base import Outline, Shape, Target, Workload
from llm_bench.workloads.conversation import Conversation
from llm_bench.workloads.extras import Extras
from llm_bench.workloads.formats import ColumnMap, ColumnsOption, ReadOptions, Rows, TimeUnit, read_workload
from llm_bench.workloads.formats.rows import UNKNOWN, Turn, waits_s
from llm_bench.workloads.params import check_alone, check_token_ids
from llm_bench.workloads.planning import Planner, SeenBlocks, Skip
from llm_bench.workloads.prompts import Prompter, salt
from llm_bench.workloads.stretches import in_stretches
from llm_bench.workloads.synthetic import Synthetic

_USUAL_LIMIT = 128  # of a reply whose length nothing gives
_WARM_INPUT_LEN = 32  # where the first row's length is unknown
_MAX_WARM_INPUT_LEN = 512
_MAX_WARM_OUTPUT_LEN = 16
_CHARACTERS_PER_TOKEN = 4


@dataclass
class Drawn:
    """What has become of a file's rows so far."""

    skips: dict[int, Skip] = field(default_factory=dict)  # by the row's index, so that one drawn twice counts once
    most_rows: int = 0  # that one trial has taken
    was_sampled: bool = False
    was_replayed: bool = False  # by a search, whose answer says which rows it rests on

    @property
    def skipped(self) -> dict[str, int]:
        """The requests that each cause has left out."""
        counts = dict.fromkeys((skip.cause for skip in self.skips.values()), 0)
        for skip in self.skips.values():
            counts[skip.cause] += skip.requests
        return counts


@dataclass
class File(Workload):
    # Null is `recorded`, or true where the weights are random.
    ignore_eos: bool | Literal["recorded"] | None = None  # type: ignore[assignment]
    path: Text | None = None
    output_len: Length | None = None  # for rows that give none
    speed: Positive = 1.0
    start_s: NonNegative = 0.0
    end_s: Positive | None = None
    time_unit: TimeUnit | None = None
    block_size: Length | None = None  # by default, what the file shows
    columns: ColumnsOption = field(default_factory=dict)
    encoding: Text | None = None  # by default, what the file's bytes show

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None:
            raise UsageError("workload=file needs workload.path")
        if self.end_s is not None and self.end_s <= self.start_s:
            raise UsageError("workload.end_s must be later than workload.start_s")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(
                f"unknown workload.encoding={self.encoding}: expected one such as utf-8 or cp1251"
            ) from None
        ColumnMap.of(self.columns)
        self.planner, self.drawn = Planner(self, Target()), Drawn()

    @cached_property
    def rows(self) -> Rows:
        return self.first_rows(None)

    def first_rows(self, count: int | None) -> Rows:
        extras = self.extras
        options = ReadOptions(
            extras.embeds, extras.params, extras.left_out, extras.save_outputs, self.encoding, most_rows=count
        )
        return read_workload(self.path or "", self.time_unit, self.columns, self.block_size, options)

    @cached_property
    def chosen(self) -> range:
        """The indices of the rows from `start_s` up to `end_s`."""
        times_s, whole = self.rows.start_s, range(len(self.rows))
        if times_s is None:
            has_waits = any(wait_s is not None for _, wait_s in self._waits_s(whole))
            if (self.speed != 1 and not has_waits) or self.start_s or self.end_s:
                raise UsageError(f"{self.path} has no times, so workload.speed, .start_s and .end_s cannot apply")
            return whole
        first, end = np.searchsorted(times_s, [self.start_s, self.end_s or np.inf])
        if first >= end:
            raise UsageError(f"{self.path} has no row in the chosen window. Its last is at {times_s[-1]:g} s.")
        return range(first, end)

    def _waits_s(self, chosen: range) -> Iterator[tuple[int, float | None]]:
        """For each later turn, its row and the longest that it waits. None where the file does not say."""
        for index, turns in self.rows.beyond_lengths(chosen):
            yield from ((index, wait_s and wait_s / self.speed) for wait_s in waits_s(turns))

    @cached_property
    def later_waits_s(self) -> list[tuple[int, float | None]]:
        return list(self._waits_s(self.chosen))

    def _turns(self) -> Iterator[Turn]:
        """Those that are more than lengths."""
        return (turn for _, turns in self.rows.beyond_lengths(self.chosen) for turn in turns)

    def _where(self, index: int) -> str:
        return f"{self.path}, line {self.rows.line[index]}: "

    @property
    def default_output_len(self) -> int:
        return self.output_len or _USUAL_LIMIT

    @cached_property
    def has_text(self) -> bool:
        return any(turn.input_len is None for turn in self._turns())

    @cached_property
    def _has_prompts(self) -> bool:
        return any(turn.messages or turn.ids for turn in self._turns())

    @cached_property
    def _has_chats(self) -> bool:
        return any(turn.is_chat for turn in self._turns())

    @cached_property
    def outline(self) -> Outline:
        rows, chosen = self.rows, self.chosen
        if self.extras.embeds or forces_a_call(self.extras.params):
            for index in chosen:
                self._check_row(rows[index], self._where(index))
        waits = [self.think_s if wait_s is None else wait_s for _, wait_s in self.later_waits_s]
        return Outline(
            size=len(chosen),
            turns_each=1 + len(waits) / len(chosen),
            wait_s=statistics.fmean(waits or [0.0]),
            due_s=None
            if rows.start_s is None
            else (rows.start_s[chosen.start : chosen.stop] - self.start_s) / self.speed,
            has_images=any(turn.has_images for turn in self._turns()),
            makes_up_images=any(turn.image_count for turn in self._turns()),
            has_only_chats=all(rows.turns[index] for index in chosen) and all(turn.is_chat for turn in self._turns()),
            fields=rows.fields,
        )

    def _check_row(self, turns: list[Turn], place: str) -> None:
        if self.extras.embeds and (len(turns) > 1 or turns[0].is_chat or turns[0].has_images):
            raise UsageError(f"{place}workload.task=embed takes plain texts, and no chat or image")
        if not all(turn.params for turn in turns):  # the others were checked as they were read
            check_alone(self.extras.params, place)

    def fit(self, target: Target) -> File:
        """A file may serve many engines, so what one cannot take is left out, and not refused."""
        rows, outline = self.rows, self.outline
        if target.why_no_images and all(any(turn.has_images for turn in rows[index]) for index in self.chosen):
            raise UsageError(f"every row of {self.path} has an image, but {target.why_no_images}")
        if not target.max_len:
            self._check_lengths()
        for turn in self._turns() if rows.fields else ():
            check_token_ids(turn.params or {}, target.vocab_size, "the file's ")
        for finding in self._findings(target, outline):
            target.report(finding)
        fitted = copy.copy(self)
        fitted.planner = Planner(fitted, target)
        return fitted

    def _findings(self, target: Target, outline: Outline) -> Iterator[Finding]:
        rows = self.rows
        yield from (WORKLOAD_FILE(doubt, "warning") for doubt in rows.doubts)
        yield from map(WORKLOAD_FILE, rows.notes)
        for name, line in rows.fields.items():
            if why_not := target.why_not_field(name):
                yield FIELDS_NOT_SENT(f"the file's {name} (line {line}) is not sent: {why_not}")
        if self.think_s and self.later_waits_s and all(wait_s is not None for _, wait_s in self.later_waits_s):
            yield unused_key("workload.think_s", "the file says how long each later turn waits")
        if self.time_unit and not outline.is_timed:
            yield unused_key("workload.time_unit", "the file has no times")
        if self.block_size and not rows.block_size:
            yield unused_key("workload.block_size", "no hash_ids are read from the file")

    def _check_lengths(self) -> None:
        """Where the model's limit is unknown, it refuses those that no model takes."""
        rows, chosen = self.rows, self.chosen
        longest = chosen[int(np.maximum(rows.input_len, rows.output_len)[chosen.start : chosen.stop].argmax())]
        for index, turns in ((longest, rows[longest]), *rows.beyond_lengths(chosen)):
            if (tokens := max(max(turn.input_len or 0, turn.output_len or 0) for turn in turns)) > MOST_TOKENS:
                raise UsageError(
                    f"{self._where(index)}a length of {tokens:,} tokens is beyond the limit of {MOST_TOKENS:,}"
                )

    def check_waits(self, last_due_s: float | None) -> None:
        """Refuses a wait that is beyond the limit. With `last_due_s`, the rows' times are used up to then."""
        waits = [(wait_s or 0.0, index, "workload.speed") for index, wait_s in self.later_waits_s]
        due_s = self.outline.due_s
        if (
            last_due_s is not None
            and due_s is not None
            and len(gaps_s := np.diff(due_s[due_s <= last_due_s], prepend=0))
        ):
            place, remedy = int(gaps_s.argmax()), "workload.end_s, workload.time_unit or workload.speed"
            if 0 < place < len(gaps_s) / 2:  # the rows before the gap are the odd ones out
                line = self.rows.line[self.chosen[place - 1]]
                remedy = f"workload.start_s to pass over line {line}, whose time is far earlier"
            waits.append((gaps_s[place], self.chosen[place], remedy))
        wait_s, index, remedy = max(waits, default=(0.0, 0, ""))
        if wait_s > LONGEST_WAIT_S:
            raise UsageError(
                f"{self._where(index)}the run would wait {wait_s / 86_400:,.1f} days for this request, "
                f"and the limit is {LONGEST_WAIT_S:,} s. Correct the time, or set {remedy}."
            )

    def tasks(self, prompter: Prompter, shape: Shape, seed: int, draw: int = 0) -> Iterator[Task]:
        return self._tasks_of(self.chosen, prompter, seed)

    def sample(self, prompter: Prompter, seed: int, draw: int, count: int) -> Iterator[Task]:
        """Its tasks in an order in which the first `count` stand for all of them."""
        self.drawn.was_sampled = True
        places = in_stretches(self.rough_lengths, count, salt(self.seed or 0, draw))
        return self._tasks_of((self.chosen[place] for place in places), prompter, seed)

    def replay(self, prompter: Prompter, seed: int, places: Sequence[int], speed: float) -> Iterator[Task]:
        """The tasks at these places among the chosen rows, at another speed. All of them may be skipped."""
        self.drawn.was_replayed = True
        return self._usable_tasks((self.chosen[place] for place in places), prompter, seed, speed)

    def warm_tasks(self, prompter: Prompter, seed: int) -> Iterator[Task]:
        """Tasks for warming up, which use up none of the rows."""
        first = next(self.tasks(prompter, {}, seed)).job
        warm_shape = {
            "input_len": min(first.input_len or _WARM_INPUT_LEN, _MAX_WARM_INPUT_LEN),
            "output_len": min(first.output_len, _MAX_WARM_OUTPUT_LEN),
        }
        tasks = Synthetic(temperature=self.temperature, top_p=self.top_p, n=self.n).tasks(prompter, warm_shape, seed)
        # A grammar and a vision encoder need warming up too.
        images = int(self.outline.has_images and not self.planner.target.why_no_images)
        like_rows = Extras(params=first.params or {}, images=images, image_size=self.extras.image_size)
        return like_rows.added_to(tasks, salt(seed, "rows")) if first.params or images else tasks

    @cached_property
    def rough_lengths(self) -> np.ndarray:
        """Each row's input tokens, output tokens and requests. No tokenizer counts them, so all cases agree."""
        rows, chosen = self.rows, slice(self.chosen.start, self.chosen.stop)
        output_lens = np.where(rows.output_len[chosen] == UNKNOWN, self.default_output_len, rows.output_len[chosen])
        lengths = np.column_stack([rows.input_len[chosen], output_lens, np.ones(len(self.chosen))])
        for index, turns in rows.beyond_lengths(self.chosen):
            each_turn = (_rough_size(turn, self.default_output_len) for turn in turns)
            lengths[index - chosen.start] = list(map(sum, zip(*each_turn, strict=True)))
        return lengths

    def _tasks_of(self, indices: Iterable[int], prompter: Prompter, seed: int) -> Iterator[Task]:
        count = 0
        for count, task in enumerate(self._usable_tasks(indices, prompter, seed, self.speed), 1):
            self.drawn.most_rows = max(self.drawn.most_rows, count)
            yield task
        if not count:
            details = [*self.rows.doubts, *self.rows.notes, *(finding.detail for finding in self.skipped_rows())]
            raise UsageError(f"{self.path} has no usable row: {'; '.join(details)}")

    def _usable_tasks(self, indices: Iterable[int], prompter: Prompter, seed: int, speed: float) -> Iterator[Task]:
        seen, due_s = SeenBlocks(self.rows.block_size), self.outline.due_s
        if self._has_prompts:
            prompter.load(for_chats=self._has_chats)
        for index in indices:
            planned, skip, own_prompter = self.planner.planned(index, prompter, seen)
            if skip:
                self.drawn.skips[index] = skip
            if not planned:
                continue
            turns, requests, _ = zip(*planned, strict=True)
            units_of = partial(self._units, prompter, seed, index, turns)
            task = Conversation(self, own_prompter or prompter, turns, requests, index, units_of, speed).first_task()
            task.due_s = None if due_s is None else float(due_s[index - self.chosen.start]) * (self.speed / speed)
            yield task

    def _units(self, prompter: Prompter, seed: int, index: int, turns: Sequence[Turn], place: int) -> list[Any]:
        """Made-up tokens for a row's turn. Equal block ids give equal tokens."""
        turn = turns[place]
        length, units = turn.input_len or 0, []
        if turn.blocks:
            units = prompter.draw(salt(seed, "blocks"), streams=turn.blocks, length=length, block=self.rows.block_size)
        if len(units) < length:
            units += prompter.draw(salt(seed, place) if place else seed, streams=[index], length=length - len(units))
        return units

    def skipped_rows(self) -> Iterator[Finding]:
        skips = self.drawn.skips
        for cause, count in self.drawn.skipped.items():
            first = min(index for index, skip in skips.items() if skip.cause == cause)
            line = self.rows.line[first]
            verb, _, rest = skips[first].why.partition(" ")
            verb = {"are": "is", "have": "has", "hold": "holds"}.get(verb, verb) if count == 1 else verb
            yield ROWS_SKIPPED(f"skipped {counted(count, 'request')} that {verb} {rest} (the first on line {line})")

    def unmeasured(self, requests: int) -> Finding | None:
        """If a launch that measured this many requests has not reached all of the rows."""
        lost = sum(skip.requests == len(self.rows[index]) for index, skip in self.drawn.skips.items())
        # Rows are drawn ahead of time, and may be sent twice, so each count is only an upper limit.
        measured, usable = min(self.drawn.most_rows, requests), len(self.chosen) - lost
        if self.drawn.was_replayed or not 0 < measured < usable:
            return None
        first = "" if self.drawn.was_sampled else "the first "
        return ROWS_UNUSED(
            f"no more than {first}{measured} of the file's {usable} rows were measured. "
            "The scenarios serve and job send them all, unless scenario.num_requests or .duration_s stops them."
        )


def _rough_size(turn: Turn, default_output_len: int) -> tuple[float, float, float]:
    characters = sum(len(message["content"] or "") for message in turn.messages)
    input_len = turn.input_len or len(turn.ids or ()) or characters / _CHARACTERS_PER_TOKEN
    return input_len, turn.output_len or len(turn.reference or "") / _CHARACTERS_PER_TOKEN or default_output_len, 1
