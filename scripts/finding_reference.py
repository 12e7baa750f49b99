"""Prints docs/findings.md, from the catalog of findings. `make docs` runs it."""

from __future__ import annotations

from llm_bench.records.findings import SECTIONS

_INTRODUCTION = """\
# Findings

<!-- `make docs` writes this page from llm_bench/records/findings.py. Make changes there. -->

A finding tells you what llm-bench could not mend by itself. Findings appear on the console, in the report and in
`checks.csv`. Each has a severity:

- `error`: the figures are invalid or missing. The launch cannot pass the [regression gate](gate.md).
- `warning`: the figures may mislead you.
- `info`: something is worth knowing when you read the figures.
"""


def page() -> str:
    lines = [_INTRODUCTION]
    for section in SECTIONS:
        lines += [f"## {section.title}\n", "| Finding | Severity | Meaning | What to do |", "|---|---|---|---|"]
        lines += [f"| `{each.name}` | {each.severity} | {each.meaning} | {each.remedy} |" for each in section.checks]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
