"""Traffic from a dataset or a trace: which of its rows are sent, when, and what is left out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from llm_bench.config.limits import Length
from llm_bench.config.options import NonNegative, Positive, Text
from llm_bench.errors import UsageError
from llm_bench.host.model import RefusedConversation
from llm_bench.load.backlog import Task
from llm_bench.records import Finding, Request, unused_key
from llm_bench.records.findings import ROWS_SKIPPED, ROWS_UNUSED, WORKLOAD_FILE
from llm_bench.records.params import Params, forces_a_call
from llm_bench.workloads import file_limits
from llm_bench.workloads.base import Shape, Workload
from llm_bench.workloads.extras import Extras
from llm_bench.workloads.formats import ColumnMap, ColumnsOption, ReadOptions, Rows, TimeUnit, read_workload
from llm_bench.workloads.formats.rows import UNKNOWN, Content, Turn
from llm_bench.workloads.params import check_alone
from llm_bench.workloads.prompts import Prompter, salt
from llm_bench.workloads.row_requests import RowRequests
from llm_bench.workloads.stretches import in_stretches
from llm_bench.workloads.synthetic import Synthetic
from llm_bench.workloads.unsent import Unsent

_USUAL_LIMIT = 128  # of a reply whose length nothing gives
_WARM_INPUT_LEN = 32  # where the first row's length is unknown
_MAX_WARM_INPUT_LEN = 512
_MAX_WARM_OUTPUT_LEN = 16
_CHARACTERS_PER_TOKEN = 4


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

    _most_drawn = 0  # the most rows that one trial has taken
    _was_sampled = False
    _why_no_images = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None:
            raise UsageError("workload=file needs workload.path")
        if self.end_s is not None and self.end_s <= self.start_s:
            raise UsageError("workload.end_s must be later than workload.start_s")
        ColumnMap.of(self.columns)

    @cached_property
    def rows(self) -> Rows:
        return self.first_rows(None)

    def first_rows(self, count: int | None) -> Rows:
        options = ReadOptions(self.extras.embeds, self.extras.params, self.extras.left_out, most_rows=count)
        return read_workload(self.path or "", self.time_unit, self.columns, self.block_size, options)

    @cached_property
    def chosen(self) -> range:
        """The indices of the rows from `start_s` up to `end_s`."""
        times_s = self.rows.start_s
        if times_s is None:
            if (self.speed != 1 and not self._has_waits()) or self.start_s or self.end_s:
                raise UsageError(f"{self.path} has no times, so workload.speed, .start_s and .end_s cannot apply")
            return range(len(self.rows))
        first, end = np.searchsorted(times_s, [self.start_s, self.end_s or np.inf])
        if first >= end:
            raise UsageError(f"{self.path} has no row in the chosen window. Its last is at {times_s[-1]:g} s.")
        return range(first, end)

    @cached_property
    def _left_out(self) -> dict[tuple[str, str], dict[int, int]]:
        """For each cause and its words, how many requests each row loses. A row that is drawn twice counts once."""
        return {}

    @cached_property
    def _unsent(self) -> Unsent:
        return Unsent(self.extras.params)

    @property
    def default_output_len(self) -> int:
        return self.output_len or _USUAL_LIMIT

    @cached_property
    def requests(self) -> RowRequests:
        return RowRequests(self, self.rows, self.default_output_len, self.forces, self.speed)

    def forces(self, *, has_length: bool, is_limit: bool, is_made_up: bool) -> bool:
        """Whether a reply goes on past its end. A limit is a limit: only a recorded or a chosen length is forced."""
        if isinstance(self.ignore_eos, bool):
            return self.ignore_eos
        if self.extras.embeds or self.prompt_logprobs is not None:
            return True
        return not is_limit if has_length else is_made_up or self.output_len is not None

    def fit_random_weights(self) -> None:
        if self.ignore_eos is None:
            self.ignore_eos = True

    def _turns(self) -> Iterator[Turn]:
        return (turn for content in self.rows.content if isinstance(content, list) for turn in content)

    def later_turns(self) -> Iterator[Turn]:
        return (turn for content in self.rows.content if isinstance(content, list) for turn in content[1:])

    def _has_waits(self) -> bool:
        return any(turn.wait_s is not None for turn in self.later_turns())

    def read(self) -> None:
        self.chosen  # noqa: B018 - reads the file and checks the window
        if self.extras.embeds or forces_a_call(self.extras.params):
            for index in self.chosen:
                self._check_row(self.rows.content[index], place=f"{self.path}, line {self.rows.line[index]}: ")

    def _check_row(self, content: Content, place: str) -> None:
        turns = content if isinstance(content, list) else [Turn([])]
        if self.extras.embeds and (len(turns) > 1 or (turns[0].messages and not turns[0].raw)):
            raise UsageError(f"{place}workload.task=embed takes plain texts, and no chat or image")
        if not all(turn.params for turn in turns):  # the others were checked as they were read
            check_alone(self.extras.params, place)

    def _due_s(self) -> np.ndarray:
        assert self.rows.start_s is not None
        return (self.rows.start_s[self.chosen.start : self.chosen.stop] - self.start_s) / self.speed

    def last_due_s(self, most_tasks: int | None, until_s: float) -> float | None:
        if not self.timed:
            return None
        due_s = self._due_s()[:most_tasks]
        return float(due_s[due_s <= until_s].max(initial=0.0))

    def check_waits(self, last_due_s: float | None) -> None:
        if last_due_s is not None:
            due_s = self._due_s()
            file_limits.check_arrivals(str(self.path), self.rows.line[self.chosen.start :], due_s[due_s <= last_due_s])
        file_limits.check_turn_waits(str(self.path), self.rows, self.chosen, self.speed)

    @property
    def timed(self) -> bool:
        return self.rows.start_s is not None

    @property
    def size(self) -> int:
        return len(self.chosen)

    @cached_property
    def turns_each(self) -> float:
        return sum(_count_requests(self.rows.content[index]) for index in self.chosen) / self.size

    def check_without_limit(self) -> None:
        file_limits.check_lengths(str(self.path), self.rows, self.chosen)

    @property
    def has_text(self) -> bool:
        has_prompts = any(isinstance(content, str) for content in self.rows.content)
        return has_prompts or any(turn.input_len is None for turn in self._turns())

    @property
    def has_only_messages(self) -> bool:
        are_turns = all(isinstance(content, list) for content in self.rows.content)
        return are_turns and all(turn.messages and not turn.raw for turn in self._turns())

    @cached_property
    def _rows_with_images(self) -> set[int]:
        contents = ((index, self.rows.content[index]) for index in self.chosen)
        return {index for index, turns in contents if isinstance(turns, list) and any(t.has_images for t in turns)}

    @property
    def has_images(self) -> bool:
        return bool(self._rows_with_images) and not self._why_no_images

    def leave_out_images(self, why: str) -> None:
        if len(self._rows_with_images) == self.size:
            raise UsageError(f"every row of {self.path} has an image, but {why}")
        self._why_no_images = why
        for index in self._rows_with_images:
            self._leave_out(index, _count_requests(self.rows.content[index]), "images", f"have images, since {why}")

    @property
    def fields_in_rows(self) -> Mapping[str, int]:
        return self.rows.fields

    def leave_out_field(self, name: str) -> None:
        del self.rows.fields[name]

    def all_params(self) -> Iterator[Params]:
        yield from super().all_params()
        if self.rows.fields:
            yield from filter(None, map(self.requests.params_of, self._turns()))

    def tasks(self, prompter: Prompter, shape: Shape, seed: int, draw: int = 0) -> Iterator[Task]:
        return self._tasks_of(self.chosen, prompter, seed)

    def sample(self, prompter: Prompter, shape: Shape, seed: int, draw: int, count: int) -> Iterator[Task]:
        self._was_sampled = True
        places = in_stretches(self._rough_lengths, count, salt(self.seed or 0, draw))
        return self._tasks_of((self.chosen[place] for place in places), prompter, seed)

    @cached_property
    def _rough_lengths(self) -> np.ndarray:
        """Each row's input tokens, output tokens and requests. No tokenizer counts them, so all cases agree."""
        rows, chosen = self.rows, slice(self.chosen.start, self.chosen.stop)
        output_lens = np.where(rows.output_len[chosen] == UNKNOWN, self.default_output_len, rows.output_len[chosen])
        lengths = np.column_stack([rows.input_len[chosen], output_lens, np.ones(self.size)])
        for place, content in enumerate(rows.content[chosen]):
            if isinstance(content, str):
                lengths[place, 0] = len(content) / _CHARACTERS_PER_TOKEN
            elif isinstance(content, list):
                lengths[place] = np.sum([_rough_lengths(turn, self.default_output_len) for turn in content], axis=0)
        return lengths

    def _tasks_of(self, indices: Iterable[int], usual_prompter: Prompter, seed: int) -> Iterator[Task]:
        rows = self.rows
        seen_blocks: set[int] = set()
        drawn = 0
        for index in indices:
            requests, prompter = self._usable_requests(index, usual_prompter)
            if not requests:
                continue
            task = self.requests.task(index, requests, prompter, seen_blocks, seed)
            if rows.start_s is not None:
                task.due_s = float(rows.start_s[index] - self.start_s) / self.speed
            drawn += 1
            self._most_drawn = max(self._most_drawn, drawn)
            yield task
        if not drawn:
            details = [note.detail for note in self.notes()]
            raise UsageError(f"{self.path} has no usable row: {'; '.join(details)}")

    def _usable_requests(self, index: int, prompter: Prompter) -> tuple[list[Request], Prompter]:
        """The requests of one row, up to the first that the model cannot take, and the prompter that made them."""
        content = self.rows.content[index]
        turns = content if isinstance(content, list) else []
        if self._why_no_images and index in self._rows_with_images:
            return [], prompter
        if has_unknown_ids(turns, prompter):
            why = f"hold token ids beyond the model's vocabulary of {prompter.vocab_size}"
            self._leave_out(index, len(turns), f"vocab_size={prompter.vocab_size}", why)
            return [], prompter
        try:
            requests, prompter = self.requests.of_row(index, prompter)
        except RefusedConversation:
            self._leave_out(index, len(turns), "chat_template", "the model's chat template refuses")
            return [], prompter
        self._unsent.check(turns, prompter)
        if lost := _count_requests(content) - len(requests):
            max_len = prompter.model.max_len
            self._leave_out(
                index, lost, f"max_len={max_len}", f"are too long for the model's limit of {max_len} tokens"
            )
        return requests, prompter

    def _leave_out(self, index: int, count: int, cause: str, why: str) -> None:
        self._left_out.setdefault((cause, why), {})[index] = count

    def skipped(self) -> dict[str, int]:
        return {cause: sum(counts.values()) for (cause, _), counts in self._left_out.items()}

    def warm_tasks(self, prompter: Prompter, shape: Shape, seed: int) -> Iterator[Task]:
        first = next(self.tasks(prompter, shape, seed)).job
        warm_shape = {
            "input_len": min(first.input_len or _WARM_INPUT_LEN, _MAX_WARM_INPUT_LEN),
            "output_len": min(first.output_len, _MAX_WARM_OUTPUT_LEN),
        }
        tasks = Synthetic(temperature=self.temperature, top_p=self.top_p, n=self.n).tasks(prompter, warm_shape, seed)
        # A grammar and a vision encoder need warming up too.
        like_rows = Extras(params=first.params or {}, images=int(self.has_images), image_size=self.extras.image_size)
        return like_rows.added_to(tasks, salt(seed, "rows")) if first.params or self.has_images else tasks

    def unused_keys(self) -> Iterator[Finding]:
        yield from super().unused_keys()
        if self.think_s and self.turns_each > 1 and all(turn.wait_s is not None for turn in self.later_turns()):
            yield unused_key("workload.think_s", "the file says how long each later turn waits")
        if self.time_unit and not self.timed:
            yield unused_key("workload.time_unit", "the file has no times")
        if self.block_size and not self.rows.has_blocks:
            yield unused_key("workload.block_size", "no hash_ids are read from the file")

    def unmeasured(self, requests: int) -> Iterator[Finding]:
        left_out = {index: count for counts in self._left_out.values() for index, count in counts.items()}
        usable = self.size - sum(count == _count_requests(self.rows.content[at]) for at, count in left_out.items())
        # Rows are drawn ahead of time, and may be sent twice, so each count is only an upper limit.
        measured = min(self._most_drawn, requests)
        if 0 < measured < usable:
            first = "" if self._was_sampled else "the first "
            detail = (
                f"no more than {first}{measured} of the file's {usable} rows were measured. "
                "The scenarios serve and job send them all, unless scenario.num_requests or .duration_s stops them."
            )
            yield ROWS_UNUSED(detail)

    def doubts(self) -> Iterator[Finding]:
        return (note for note in self._notes_on_rows() if note.severity == "warning")

    def notes(self) -> list[Finding]:
        return [*self._notes_on_rows(), *super().notes()]

    def _notes_on_rows(self) -> list[Finding]:
        notes = [WORKLOAD_FILE(note, "warning") for note in (*self.rows.skipped, *self.rows.doubts)]
        notes += [WORKLOAD_FILE(note) for note in self.rows.notes]
        notes += self._unsent.findings()
        for (_, why), count_of_row in self._left_out.items():
            count = sum(count_of_row.values())
            first_line = self.rows.line[min(count_of_row)]
            detail = f"skipped {count} request(s) that {why} (the first on line {first_line})"
            notes.append(ROWS_SKIPPED(detail))
        return notes


def _rough_lengths(turn: Turn, default_output_len: int) -> tuple[float, float, float]:
    characters = sum(len(message["content"] or "") for message in turn.messages)
    input_len = turn.input_len or len(turn.ids or ()) or characters / _CHARACTERS_PER_TOKEN
    return input_len, turn.output_len or len(turn.reference or "") / _CHARACTERS_PER_TOKEN or default_output_len, 1


def _count_requests(content: Content) -> int:
    return len(content) if isinstance(content, list) else 1


def has_unknown_ids(turns: Sequence[Turn], prompter: Prompter) -> bool:
    """Ids of another model's tokenizer could crash an engine."""
    return any(turn.ids and prompter.vocab_size and max(turn.ids) >= prompter.vocab_size for turn in turns)
