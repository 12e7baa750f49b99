"""Plain text: one prompt on each line."""

from __future__ import annotations

from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.source import Source


def read_plain_text(source: Source, rows: RowsBuilder) -> None:
    rows.name_format("plain text")
    for line, text in enumerate(source.lines(), start=1):
        if text.strip():
            rows.add(line, content=text.rstrip("\r\n"))
