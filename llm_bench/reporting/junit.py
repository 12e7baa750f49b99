"""comparison.xml, for CI systems that show JUnit results."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from llm_bench.analysis.comparison import Comparison
from llm_bench.analysis.stats import Verdict
from llm_bench.reporting.verdicts import VerdictLine, verdict_lines

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f]")  # XML cannot hold them


def as_junit(comparison: Comparison) -> str:
    """An inconclusive figure is an error, since CI systems show a skipped test as green."""
    lines = [VerdictLine(*(_CONTROL_CHARACTERS.sub(" ", cell) for cell in line)) for line in verdict_lines(comparison)]
    verdicts = [line.verdict for line in lines]
    suite = ElementTree.Element(
        "testsuite",
        name="llm-bench",
        tests=str(len(lines)),
        failures=str(verdicts.count(Verdict.REGRESSION)),
        errors=str(verdicts.count(Verdict.INCONCLUSIVE)),
    )
    for line in lines:
        name = f"{line.figure} {line.point}".strip() or "runs"
        test = ElementTree.SubElement(suite, "testcase", classname=line.case, name=name)
        if line.verdict != Verdict.PASS:
            tag = "failure" if line.verdict == Verdict.REGRESSION else "error"
            ElementTree.SubElement(test, tag, message=_message(line))
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True) + "\n"


def _message(line: VerdictLine) -> str:
    if not line.ratio:
        return line.note
    change = f"{line.base} to {line.candidate}, ratio {line.ratio}, tolerance {line.tolerance}"
    return f"{line.verdict}: {change}. {line.note}"
