"""The charts of a gate: each gated figure's ratios, against its tolerance."""

from __future__ import annotations

from collections.abc import Sequence

from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.analysis.results.overview import point_names
from llm_bench.records import Better
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.parts import Chart, Look, Mark, Panel
from llm_bench.reporting.numbers import show, show_ratio
from llm_bench.workflows.gate.answer import deciding_line
from llm_bench.workflows.gate.comparison import Comparison, Line, LineTopic

_LOOKS = {Verdict.PASS: parts.GOOD, Verdict.INCONCLUSIVE: parts.UNSURE, Verdict.REGRESSION: parts.BAD}
_MOST_MARKS = 24
_CAPTION = "Each bar is a 95% interval. A regression lies wholly beyond the tolerance, and a pass stays within it."


def charts(comparison: Comparison) -> tuple[Chart | None, Chart | None]:
    """That of the figure which decided the verdict, and that of the others."""
    deciding = deciding_line(comparison)
    by_figure: dict[str, list[Line]] = {}
    for line in sorted(comparison.lines, key=lambda line: (line is not deciding, list(Verdict).index(line.verdict))):
        if line.key and line.has_interval:
            by_figure.setdefault(line.figure, []).append(line)
    lead = None
    if deciding and deciding.has_interval:
        lead = Chart("answer", deciding.figure, _CAPTION, [_ratios(by_figure.pop(deciding.figure))])
    elif deciding and deciding.topic in (LineTopic.FAILURES, LineTopic.OUTPUTS):
        lead = Chart("answer", deciding.figure, "Over all launches.", [_shares(deciding)])
    panels = [_ratios(lines) for lines in by_figure.values()]
    return lead, Chart("gated", "The other gated figures", _CAPTION, panels) if panels else None


def _ratios(every: Sequence[Line]) -> Panel:
    first, lines = every[0], every[:_MOST_MARKS]
    assert first.metric
    points = point_names(list(dict.fromkeys(line.key.point for line in lines if line.key)))
    names_cases = len({line.names for line in lines}) > 1 or len(points) == 1
    marks = []
    for line in lines:
        ratio = line.judgement.ratio
        assert line.key and ratio
        label = f"{(line.names or ('', 'the candidate'))[1] if names_cases else ''} {points[line.key.point]}".strip()
        text = f"x{show_ratio(ratio.value, *line.judgement.interval)} {line.verdict}"
        marks.append(Mark(_LOOKS[line.verdict], label, text, ratio.value, line.judgement.interval))
    limit = 1 - first.tolerance if first.metric.better == Better.HIGHER else 1 + first.tolerance
    title = f"{first.figure} over that of the base"
    if every[_MOST_MARKS:]:
        title += f", for the worst {_MOST_MARKS} of {len(every)}"
    return parts.ratios(title, marks, first.metric.better, (limit, f"tolerance {first.tolerance * 100:g}%"))


def _shares(line: Line) -> Panel:
    looks = Look(0, "base"), _LOOKS[line.verdict]
    marks = [
        Mark(look, name, show(value, "share"), None if value is None else 100 * value)
        for look, name, value in zip(looks, line.names or ("the base", "the candidate"), line.values, strict=True)
    ]
    return parts.listed(line.figure, marks, parts.from_zero("%"), as_bars=True)
