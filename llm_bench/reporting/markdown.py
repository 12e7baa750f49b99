"""comparison.md, to post on a pull request."""

from __future__ import annotations

import re
from collections.abc import Sequence

from llm_bench.analysis.comparison.ratio import Verdict
from llm_bench.workflows.gate.answer import gate_answer
from llm_bench.workflows.gate.comparison import Comparison
from llm_bench.workflows.gate.report import HEADINGS, differences, verdict_lines, warnings, when_measured

_SPECIAL = re.compile(
    r"""
    [\\`*\[\]<>|&!#@~$]            # markup, and mentions of people and issues
    | :(?=//) | (?<=www)\.         # what would turn into a link
    | (?<![^\W_])_ | _(?![^\W_])   # an underscore at the edge of a word
    """,
    re.VERBOSE,
)


def _escaped(text: str) -> str:
    one_line = " ".join(text.split())
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", one_line)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def as_markdown(comparison: Comparison) -> str:
    answer = _escaped(" ".join(gate_answer(comparison)))
    out = [f"### llm-bench: {comparison.verdict}", "", answer, "", _row(HEADINGS), "|---" * len(HEADINGS) + "|"]
    for line in verdict_lines(comparison):
        cells = line._replace(
            verdict=line.verdict if line.verdict == Verdict.PASS else f"**{line.verdict}**",
            case=_escaped(line.case),
            point=_escaped(line.point),
            figure=_escaped(line.figure),
            note=_escaped(line.note),
        )
        out.append(_row(cells))
    out.append("")
    out += [f"- Measured: {text}" for text in when_measured(comparison)]
    out += [f"- Differs: {_escaped(text)}" for text in differences(comparison)]
    out += [f"- Warning: {_escaped(text)}" for text in warnings(comparison)]
    return "\n".join(out) + "\n"
