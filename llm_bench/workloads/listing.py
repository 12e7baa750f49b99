"""`llm-bench workload`: a file's requests as CSV, and a summary."""

from __future__ import annotations

import csv
import sys

from llm_bench.errors import RunError, UsageError
from llm_bench.host.model import Model, RefusedConversation, fetch
from llm_bench.store.writer import as_text
from llm_bench.workloads.file import File
from llm_bench.workloads.formats.rows import TimeUnit
from llm_bench.workloads.prompts import Prompter

COLUMNS = ("start_s", "input_len", "output_len", "shared_len", "conversation", "turn", "line", "text")


def print_workload(path: str, model_name: str | None, time_unit: TimeUnit | None) -> None:
    workload = File(path=path, time_unit=time_unit)
    rows = workload.rows
    try:
        prompter = Prompter(Model(fetch(model_name)), "ids") if model_name else None
    except RunError as error:
        raise UsageError(str(error)) from None
    limit = (prompter.model.declared_len if prompter else None) or sys.maxsize
    out = csv.writer(sys.stdout, lineterminator="\n")
    out.writerow(COLUMNS)
    times = [None] * len(rows) if rows.start_s is None else rows.start_s.tolist()
    seen: set[int] = set()
    numbers: list[str] = []

    def flush() -> None:
        sys.stdout.write("".join(numbers))
        numbers.clear()

    count = inputs = outputs = uncounted = defaulted = too_long = refused = 0
    columns = zip(
        times, rows.input_len.tolist(), rows.output_len.tolist(), rows.line.tolist(), rows.content, strict=True
    )
    for index, (time, input_len, output_len, line, content) in enumerate(columns):
        start = "" if time is None else f"{time:.6f}".rstrip("0").rstrip(".")
        if not isinstance(content, (str, list)):  # a trace's row: only numbers, and perhaps a million of them
            shared = workload.shared_len(content, input_len, seen) if content else ""
            numbers.append(f"{start},{input_len},{output_len},{shared},,,{line},\n")
            count, inputs, outputs = count + 1, inputs + input_len, outputs + output_len
            too_long += input_len + output_len > limit
            if len(numbers) > 4096:
                flush()
            continue
        flush()
        try:
            sizes = workload.sizes(index, prompter)
        except RefusedConversation:
            refused += len(content)
            continue
        for turn, (size, wanted, _) in enumerate(sizes):
            place = (index, turn) if isinstance(content, list) else (None, None)
            text = content[turn].messages[-1]["content"] if isinstance(content, list) else content
            out.writerow(("" if turn else start, size, wanted, None, *place, line, as_text(text)))
            count, inputs, outputs = count + 1, inputs + (size or 0), outputs + (wanted or 0)
            uncounted, defaulted = uncounted + (size is None), defaulted + (wanted is None)
            too_long += (size or 0) + (wanted or workload.output_len) > limit
    flush()
    sys.stdout.flush()
    totals = [
        f"{total:,} {side}"
        for total, side, gaps in ((inputs, "input", uncounted), (outputs, "output", defaulted))
        if not gaps
    ]
    summary = [f"{path}: {rows.format}, {count:,} requests" + (f", {' and '.join(totals)} tokens" if totals else "")]
    summary[0] += "" if times[-1] is None else f", the last at {times[-1]:.3f} s"
    summary += [f"note: {note}" for note in rows.notes]
    for number, text in (
        (uncounted, "have text whose tokens are not counted without --model"),
        (0 if uncounted else defaulted, "give no output length, and take workload.output_len"),
        (too_long, f"are too long for the model's limit of {limit} tokens, and a run skips them"),
        (refused, "are skipped, since the model's chat template refuses them"),
    ):
        summary += [f"note: {number:,} request(s) {text}"] if number else []
    print("\n".join(summary), file=sys.stderr)
