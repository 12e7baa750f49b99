"""`llm-bench workload`: a file's requests as CSV, and a summary."""

from __future__ import annotations

import csv
import sys

from llm_bench.errors import RunError, UsageError
from llm_bench.load.file import File
from llm_bench.load.files.rows import TimeUnit
from llm_bench.load.prompts import Prompter
from llm_bench.model import Model, RefusedConversation, fetch
from llm_bench.store import as_text

COLUMNS = ("start_s", "input_len", "output_len", "shared_len", "conversation", "turn", "line", "text")


def print_workload(path: str, model_name: str | None, time_unit: TimeUnit | None) -> None:
    workload = File(path=path, time_unit=time_unit)
    rows = workload.rows
    try:
        prompter = Prompter(Model(fetch(model_name)), "ids") if model_name else None
    except RunError as error:
        raise UsageError(str(error)) from None
    limit = prompter and prompter.model.declared_len
    out = csv.writer(sys.stdout, lineterminator="\n")
    out.writerow(COLUMNS)
    times = [None] * len(rows) if rows.start_s is None else rows.start_s.tolist()
    seen: set[int] = set()
    count = inputs = outputs = uncounted = defaulted = too_long = refused = 0
    columns = zip(
        times, rows.input_len.tolist(), rows.output_len.tolist(), rows.line.tolist(), rows.content, strict=True
    )
    for index, (time, input_len, output_len, line, content) in enumerate(columns):
        start = "" if time is None else f"{time:.6f}".rstrip("0").rstrip(".")
        try:
            sizes = (
                workload.sizes(index, prompter) if isinstance(content, str | list) else [(input_len, output_len, None)]
            )
        except RefusedConversation:
            refused += len(content)
            continue
        for turn, (size, wanted, _) in enumerate(sizes):
            rest: tuple[object, ...]
            if isinstance(content, list):
                rest = None, index, turn, line, as_text(content[turn].messages[-1]["content"])
            elif isinstance(content, str):
                rest = None, None, None, line, as_text(content)
            else:
                rest = workload.shared_len(index, seen) if content else None, None, None, line, None
            out.writerow(("" if turn else start, size, wanted, *rest))
            count, inputs, outputs = count + 1, inputs + (size or 0), outputs + (wanted or 0)
            uncounted, defaulted = uncounted + (size is None), defaulted + (wanted is None)
            too_long += bool(limit and (size or 0) + (wanted or workload.output_len) > limit)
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
