"""`llm-bench workload`: a file's requests as CSV, and a summary."""

from __future__ import annotations

import csv
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from llm_bench.errors import RunError, UsageError
from llm_bench.host.download import fetch
from llm_bench.host.model import Model, RefusedConversation
from llm_bench.store.text_files import as_text
from llm_bench.workloads.file import File
from llm_bench.workloads.formats import Rows, TimeUnit
from llm_bench.workloads.formats.rows import Turn
from llm_bench.workloads.prompts import Prompter

COLUMNS = ("start_s", "input_len", "output_len", "shared_len", "conversation", "turn", "line", "text")
_LINES_PER_WRITE = 4096


def print_workload(path: str, model_name: str | None, time_unit: TimeUnit | None) -> None:
    workload = File(path=path, time_unit=time_unit)
    rows = workload.rows  # A bad file is refused before a model is fetched.
    prompter = _open_prompter(model_name) if model_name else None
    declared_len = prompter.model.declared_len if prompter else None
    totals = _Totals(max_len=declared_len or sys.maxsize, default_output_len=workload.output_len)
    _CsvPrinter(workload, prompter, totals).print_rows()
    print("\n".join([_headline(path, rows, totals), *_notes(rows, totals)]), file=sys.stderr)


def _open_prompter(model_name: str) -> Prompter:
    try:
        return Prompter(Model(fetch(model_name)), form="ids")
    except RunError as error:
        raise UsageError(str(error)) from None


@dataclass
class _Totals:
    max_len: int
    default_output_len: int
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    without_input_len: int = 0
    without_output_len: int = 0
    too_long: int = 0
    refused: int = 0  # These are not among `requests`.

    def add(self, input_len: int | None, output_len: int | None) -> None:
        self.requests += 1
        if input_len is None:
            self.without_input_len += 1
        else:
            self.input_tokens += input_len
        if output_len is None:
            self.without_output_len += 1
        else:
            self.output_tokens += output_len
        if (input_len or 0) + (output_len or self.default_output_len) > self.max_len:
            self.too_long += 1


class _CsvPrinter:
    """Prints a line for each request, and adds the request to `totals`."""

    def __init__(self, workload: File, prompter: Prompter | None, totals: _Totals) -> None:
        self._workload = workload
        self._prompter = prompter
        self._totals = totals
        self._writer = csv.writer(sys.stdout, lineterminator="\n")
        self._seen_blocks: set[int] = set()
        self._trace_lines: list[str] = []

    def print_rows(self) -> None:
        rows = self._workload.rows
        self._writer.writerow(COLUMNS)
        # Lists are faster than arrays to read one item at a time.
        starts_s = None if rows.start_s is None else rows.start_s.tolist()
        input_lens = rows.input_len.tolist()
        output_lens = rows.output_len.tolist()
        lines = rows.line.tolist()
        for index, content in enumerate(rows.content):
            start = "" if starts_s is None else f"{starts_s[index]:.6f}".rstrip("0").rstrip(".")
            if isinstance(content, (str, list)):
                self._flush_trace_lines()
                self._print_text_row(index, start, lines[index], content)
            else:
                self._print_trace_row(start, input_lens[index], output_lens[index], lines[index], blocks=content)
        self._flush_trace_lines()
        sys.stdout.flush()

    def _print_trace_row(
        self, start: str, input_len: int, output_len: int, line: int, blocks: Sequence[int] | None
    ) -> None:
        """A trace may have a million rows. Numbers need no quoting, so they skip the slower csv writer."""
        shared_len = self._workload.shared_len(blocks, input_len, self._seen_blocks) if blocks else ""
        self._trace_lines.append(f"{start},{input_len},{output_len},{shared_len},,,{line},\n")
        self._totals.add(input_len, output_len)
        if len(self._trace_lines) > _LINES_PER_WRITE:
            self._flush_trace_lines()

    def _flush_trace_lines(self) -> None:
        sys.stdout.write("".join(self._trace_lines))
        self._trace_lines.clear()

    def _print_text_row(self, index: int, start: str, line: int, content: str | list[Turn]) -> None:
        try:
            sizes = self._workload.sizes(index, self._prompter)
        except RefusedConversation:
            self._totals.refused += len(content)
            return
        for position, sized in enumerate(sizes):
            if isinstance(content, str):
                conversation = turn = None
                text = content
            else:
                conversation = index
                turn = position
                text = content[position].messages[-1]["content"]
            due = start if position == 0 else ""  # A later turn follows the reply before it.
            shared_len = None  # Only a trace's blocks give one.
            self._writer.writerow(
                (due, sized.input_len, sized.output_len, shared_len, conversation, turn, line, as_text(text))
            )
            self._totals.add(sized.input_len, sized.output_len)


def _headline(path: str, rows: Rows, totals: _Totals) -> str:
    parts = [f"{path}: {rows.format}", f"{totals.requests:,} requests"]
    # A sum that lacks some requests would mislead, so it is left out.
    sums = []
    if not totals.without_input_len:
        sums.append(f"{totals.input_tokens:,} input")
    if not totals.without_output_len:
        sums.append(f"{totals.output_tokens:,} output")
    if sums:
        parts.append(f"{' and '.join(sums)} tokens")
    if rows.start_s is not None:
        parts.append(f"the last at {rows.start_s[-1]:.3f} s")
    return ", ".join(parts)


def _notes(rows: Rows, totals: _Totals) -> list[str]:
    notes = [*rows.notes, *rows.skipped]
    if totals.without_input_len:
        notes.append(f"{totals.without_input_len:,} request(s) have text whose tokens are not counted without --model")
    elif totals.without_output_len:  # Without a tokenizer, the file's replies may still give these a length.
        notes.append(f"{totals.without_output_len:,} request(s) give no output length, and take workload.output_len")
    if totals.too_long:
        notes.append(
            f"{totals.too_long:,} request(s) are too long for the model's limit of {totals.max_len} tokens, "
            "and a run skips them"
        )
    if totals.refused:
        notes.append(f"{totals.refused:,} request(s) are skipped, since the model's chat template refuses them")
    return [f"note: {note}" for note in notes]
