"""`llm-bench workload`: a file's requests as CSV, and a summary."""

from __future__ import annotations

import csv
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm_bench.backends.base import PromptForm
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.spec import EngineSpec
from llm_bench.errors import RunError, UsageError
from llm_bench.host.download import Hub
from llm_bench.host.model import Model
from llm_bench.records import Finding
from llm_bench.records.words import counted
from llm_bench.store.text_files import as_text
from llm_bench.workloads.base import Target
from llm_bench.workloads.file import File
from llm_bench.workloads.fit import unused_keys
from llm_bench.workloads.formats.rows import UNKNOWN
from llm_bench.workloads.planning import SeenBlocks
from llm_bench.workloads.prompts import Prompter

COLUMNS = ("start_s", "input_len", "output_len", "shared_len", "conversation", "turn", "line", "text")


@dataclass(frozen=True)
class Tokenizing:
    """The model whose tokenizer counts the texts, and how a run would send them to it."""

    name: str | None
    form: PromptForm = "ids"
    max_len: int | None = None
    has_random_weights: bool = False
    may_be_missing: bool = False  # as a server's name for its model may be
    engine: Vllm | None = None  # if it is vLLM that would count them

    def open(self) -> Prompter | None:
        if not self.name:
            return None
        try:
            model = EngineSpec(self.engine).model if self.engine else Model(Hub().fetch(self.name))
        except RunError as error:
            if self.may_be_missing:
                return None
            raise UsageError(str(error)) from None
        model.max_len = self.max_len or model.declared_len
        return Prompter(model, self.form)


def print_workload(file: File, tokenizing: Tokenizing) -> None:
    outline = file.outline  # A bad file is refused before a model is fetched.
    prompter = tokenizing.open()
    findings: dict[Finding, None] = {}
    max_len = (prompter and prompter.model.max_len) or sys.maxsize
    file = file.fit(Target(max_len, has_random_weights=tokenizing.has_random_weights, report=findings.setdefault))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", write_through=False)  # as in every CSV file of ours
    listing = _Listing(file, prompter)
    csv.writer(sys.stdout, lineterminator="\n").writerows(listing.lines())
    sys.stdout.flush()
    notes = [finding.detail for finding in (*findings, *file.skipped_rows(), *unused_keys(file))]
    last = [] if outline.due_s is None else [f"the last at {outline.due_s[-1]:.3f} s"]
    headline = ", ".join([f"{file.path}: {file.rows.format}", *listing.totals(), *last])
    print("\n".join([headline, *(f"note: {note}" for note in (*notes, *listing.notes()))]), file=sys.stderr)


def _seconds(time_s: float | None) -> str:
    return "" if time_s is None else f"{time_s:.6f}".rstrip("0").rstrip(".")


class _Listing:
    def __init__(self, file: File, prompter: Prompter | None) -> None:
        self._file, self._prompter, self._seen = file, prompter, SeenBlocks(file.rows.block_size)
        self._input_lens: list[int | None] = []
        self._output_lens: list[int | None] = []
        self._images = 0

    def lines(self) -> Iterator[tuple[Any, ...]]:
        """An empty output length shows that a row gives none, unless the user has chosen one for such rows."""
        file, rows, due_s = self._file, self._file.rows, self._file.outline.due_s
        yield COLUMNS
        for place, index in enumerate(file.chosen):
            start_s = None if due_s is None else due_s.item(place)
            if self._prompter or rows.turns[index]:
                yield from self._planned(index, start_s)
                continue
            # A trace may have a million rows, and with no model each is sent as the columns have it.
            input_len, output_len, blocks = rows.input_len.item(index), rows.output_len.item(index), rows.blocks[index]
            self._input_lens.append(input_len)
            self._output_lens.append(known_len := file.output_len if output_len == UNKNOWN else output_len)
            shared_len = self._seen.shared_len(blocks, input_len) if blocks else None
            yield _seconds(start_s), input_len, known_len, shared_len, None, None, rows.line.item(index), None

    def _planned(self, index: int, start_s: float | None) -> Iterator[tuple[Any, ...]]:
        file = self._file
        planned, skip, _ = file.planner.planned(index, self._prompter, self._seen)
        if skip:
            file.drawn.skips[index] = skip
        for place, (turn, request, has_length) in enumerate(planned):
            first, due_s = planned[0].turn, None if place else start_s  # A later turn follows the reply before it.
            if first.at_s is not None and turn.at_s is not None and (turn.delay_s is None or turn.after):
                due_s = (start_s or 0.0) + (turn.at_s - first.at_s) / file.speed
            is_known = has_length or (file.output_len and not turn.reference)
            self._input_lens.append(request.input_len)
            self._output_lens.append(request.output_len if is_known else None)
            self._images += turn.image_count
            yield (
                _seconds(due_s),
                request.input_len,
                self._output_lens[-1],
                request.planned_cached if turn.blocks or request.planned_cached else None,
                *((index, place) if len(planned) > 1 or first.is_chat else (None, None)),
                request.source_line,
                as_text(turn.messages[-1]["content"] or "") if turn.messages else "",
            )

    def totals(self) -> Iterator[str]:
        """A sum that lacks some requests would mislead, so it is left out."""
        yield f"{len(self._input_lens):,} requests"
        sides = {"input": self._input_lens, "output": self._output_lens}
        if sums := [f"{sum(filter(None, lens)):,} {side}" for side, lens in sides.items() if None not in lens]:
            yield f"{' and '.join(sums)} tokens"
        if self._images:
            yield f"{self._images:,} made-up images"

    def notes(self) -> Iterator[str]:
        if waits_s := [wait_s for _, wait_s in self._file.later_waits_s if wait_s]:
            waiting = counted(len(waits_s), "later turn waits", "later turns wait")
            yield f"{waiting} as the file says, for up to {max(waits_s):g} s"
        if count := self._input_lens.count(None):
            yield f"{counted(count, 'request has', 'requests have')} text whose tokens are not counted without --model"
        elif count := self._output_lens.count(None):  # Without a tokenizer, the file's replies may still give a length.
            yield f"workload.output_len stands for the output length of {counted(count, 'request')} with none"
