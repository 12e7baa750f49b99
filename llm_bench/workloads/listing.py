"""`llm-bench workload`: a file's requests as CSV, and a summary."""

from __future__ import annotations

import csv
import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from llm_bench.backends.base import PromptForm
from llm_bench.errors import RunError, UsageError
from llm_bench.host.download import fetch
from llm_bench.host.model import Model, RefusedConversation
from llm_bench.store.text_files import as_text
from llm_bench.workloads.file import File, has_unknown_ids
from llm_bench.workloads.formats.rows import UNKNOWN, Turn
from llm_bench.workloads.prompts import Prompter
from llm_bench.workloads.unsent import Unsent

COLUMNS = ("start_s", "input_len", "output_len", "shared_len", "conversation", "turn", "line", "text")
_LINES_PER_WRITE = 4096


@dataclass(frozen=True)
class Target:
    """The model whose tokenizer counts the texts, and how a run would send them to it."""

    name: str | None
    form: PromptForm = "ids"
    max_len: int | None = None
    may_be_missing: bool = False  # as a server's name for its model may be


def print_workload(workload: File, target: Target | None) -> None:
    workload.read()  # A bad file is refused before a model is fetched.
    prompter = _open_prompter(target) if target else None
    max_len = (prompter.model.max_len or prompter.model.declared_len) if prompter else None
    totals = _Totals(max_len=max_len or sys.maxsize, default_output_len=workload.default_output_len)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # like every CSV file of ours, in any locale
    printer = _CsvPrinter(workload, prompter, totals)
    printer.print_rows()
    findings = [*workload.notes(), *printer.unsent.findings(), *workload.unused_keys()]
    notes = [*(finding.detail for finding in findings), *_notes(workload, totals)]
    print("\n".join([_headline(workload, totals), *(f"note: {note}" for note in notes)]), file=sys.stderr)


def _open_prompter(target: Target) -> Prompter | None:
    if not target.name:
        return None
    try:
        return Prompter(Model(fetch(target.name), max_len=target.max_len), target.form)
    except RunError as error:
        if target.may_be_missing:
            return None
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
    refused: int = 0  # These and the next are not among `requests`.
    with_unknown_ids: int = 0

    def add(self, input_len: int | None, output_len: int | None, is_forced: bool) -> None:
        self.requests += 1
        if input_len is None:
            self.without_input_len += 1
        else:
            self.input_tokens += input_len
        if output_len is None:
            self.without_output_len += 1
        else:
            self.output_tokens += output_len
        if (input_len or 0) + ((output_len or self.default_output_len) if is_forced else 1) > self.max_len:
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
        self.unsent = Unsent(workload.extras.params)
        # An empty cell shows that a row gives no output length, unless the user has chosen one for such rows.
        self._chosen_output_len = workload.output_len

    def print_rows(self) -> None:
        workload = self._workload
        rows = workload.rows
        self._writer.writerow(COLUMNS)
        # Lists are faster than arrays to read one item at a time.
        starts_s = None if rows.start_s is None else ((rows.start_s - workload.start_s) / workload.speed).tolist()
        input_lens = rows.input_len.tolist()
        output_lens = rows.output_len.tolist()
        lines, limits = rows.line.tolist(), rows.is_limit.tolist()
        for index in workload.chosen:
            content = rows.content[index]
            start = "" if starts_s is None else f"{starts_s[index]:.6f}".rstrip("0").rstrip(".")
            if isinstance(content, (str, list)):
                self._flush_trace_lines()
                self._print_text_row(index, start, lines[index], content)
            else:
                row = input_lens[index], output_lens[index], lines[index], bool(limits[index])
                self._print_trace_row(start, *row, blocks=content)
        self._flush_trace_lines()
        sys.stdout.flush()

    def _print_trace_row(
        self, start: str, input_len: int, output_len: int, line: int, is_limit: bool, blocks: Sequence[int] | None
    ) -> None:
        """A trace may have a million rows. Numbers need no quoting, so they skip the slower csv writer."""
        shared_len = self._workload.requests.shared_len(blocks, input_len, self._seen_blocks) if blocks else ""
        known_len = self._chosen_output_len if output_len == UNKNOWN else output_len
        self._trace_lines.append(f"{start},{input_len},{known_len or ''},{shared_len},,,{line},\n")
        is_forced = self._workload.forces(has_length=output_len != UNKNOWN, is_limit=is_limit, is_made_up=True)
        self._totals.add(input_len, known_len, is_forced)
        if len(self._trace_lines) > _LINES_PER_WRITE:
            self._flush_trace_lines()

    def _flush_trace_lines(self) -> None:
        sys.stdout.write("".join(self._trace_lines))
        self._trace_lines.clear()

    def _print_text_row(self, index: int, start: str, line: int, content: str | list[Turn]) -> None:
        turns = content if isinstance(content, list) else [Turn([{"content": content}], raw=True)]
        if self._prompter and has_unknown_ids(turns, self._prompter):
            self._totals.with_unknown_ids += len(turns)
            return
        try:
            sizes = self._workload.requests.sizes(index, self._prompter)
        except RefusedConversation:
            self._totals.refused += len(turns)
            return
        if self._prompter:
            self.unsent.check(turns, self._prompter)
        is_chat = len(turns) > 1 or (bool(turns[0].messages) and not turns[0].raw)
        for place, (turn, sized) in enumerate(zip(turns, sizes, strict=True)):
            due = start if place == 0 else ""  # A later turn follows the reply before it.
            output_len = sized.output_len or (None if turn.reference else self._chosen_output_len)
            shared_len = self._shared_len(turn, sized.input_len or 0, place)
            labels = (index, place) if is_chat else (None, None)
            text = as_text(turn.messages[-1]["content"] or "") if turn.messages else ""
            self._writer.writerow((due, sized.input_len, output_len, shared_len, *labels, line, text))
            self._totals.add(sized.input_len, output_len, self._workload.requests.sampling_of(sized).ignore_eos)

    def _shared_len(self, turn: Turn, input_len: int, place: int) -> int | None:
        """Only made-up prompts share tokens by plan."""
        if turn.input_len and place and not turn.is_whole:
            return input_len - turn.input_len
        return self._workload.requests.shared_len(turn.blocks, input_len, self._seen_blocks) if turn.blocks else None


def _headline(workload: File, totals: _Totals) -> str:
    rows = workload.rows
    parts = [f"{workload.path}: {rows.format}", f"{totals.requests:,} requests"]
    # A sum that lacks some requests would mislead, so it is left out.
    sums = []
    if not totals.without_input_len:
        sums.append(f"{totals.input_tokens:,} input")
    if not totals.without_output_len:
        sums.append(f"{totals.output_tokens:,} output")
    if sums:
        parts.append(f"{' and '.join(sums)} tokens")
    if rows.start_s is not None:
        last_s = (rows.start_s[workload.chosen[-1]] - workload.start_s) / workload.speed
        parts.append(f"the last at {last_s:.3f} s")
    return ", ".join(parts)


def _notes(workload: File, totals: _Totals) -> list[str]:
    notes = []
    if waits_s := [turn.wait_s / workload.speed for turn in workload.later_turns() if turn.wait_s]:
        notes.append(f"{len(waits_s):,} later turn(s) wait as the file says, for up to {max(waits_s):g} s")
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
    if totals.with_unknown_ids:
        notes.append(f"{totals.with_unknown_ids:,} request(s) are skipped, since the model lacks their token ids")
    return notes
