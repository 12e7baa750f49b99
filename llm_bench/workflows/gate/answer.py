"""A comparison's verdict, in a few plain sentences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from llm_bench.analysis.comparison.difference import NEGLIGIBLE
from llm_bench.analysis.comparison.rules import Kind, Obstacle
from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.analysis.results.outputs import all_of, with_batching
from llm_bench.analysis.results.overview import point_names
from llm_bench.reporting import phrases
from llm_bench.reporting.answers.causes import cause_sentence
from llm_bench.reporting.numbers import percent, show
from llm_bench.workflows.gate.comparison import Comparison, Line, LineTopic


class _Said(NamedTuple):
    text: str
    about: Line | None = None  # whose difference it states


def gate_answer(comparison: Comparison) -> list[str]:
    """A sentence for each topic, with the worst first, and after a real difference one with its cause."""
    topics = {
        topic: lines for topic in LineTopic if (lines := [line for line in comparison.lines if line.topic == topic])
    }
    verdicts = {topic: Verdict.worst([line.verdict for line in lines]) for topic, lines in topics.items()}
    sentences: list[str] = []
    told: list[Obstacle] = []
    causes: list[object] = []  # each is given once
    is_slower = Verdict.REGRESSION in (verdicts.get(LineTopic.SPEED), verdicts.get(LineTopic.TAILS))
    for topic in sorted(topics, key=lambda topic: list(Verdict).index(verdicts[topic])):
        deciding = [line for line in topics[topic] if line.verdict == verdicts[topic]]
        if is_slower and topic in (LineTopic.SPEED, LineTopic.TAILS) and verdicts[topic] == Verdict.INCONCLUSIVE:
            continue  # its sentence would ask what the other one has answered
        if blocked := next((line for line in deciding if line.judgement.obstacles), None):
            obstacle = blocked.judgement.obstacles[0]
            if obstacle in told or (
                obstacle.kind == Kind.FAILURES and verdicts.get(LineTopic.FAILURES) == Verdict.REGRESSION
            ):
                continue
            told.append(obstacle)
        elif topic == LineTopic.TAILS and verdicts[topic] == Verdict.PASS != comparison.verdict:
            continue
        text, about = _Said(_not_known(blocked)) if blocked else _SENTENCES[topic](deciding, comparison)
        sentences.append(phrases.sentence(text, [name for line in deciding for name in line.names or ()]))
        if (
            about
            and about.diagnosis
            and (finding := (about.diagnosis.culprit, about.diagnosis.why_unknown)) not in causes
        ):
            causes.append(finding)
            sentences += cause_sentence(about.diagnosis)
    if topics.keys() - {LineTopic.OUTPUTS} and any(results.host_was_busy for results in comparison.experiments):
        sentences.append(phrases.BUSY_HOST)
    return sentences


def deciding_line(comparison: Comparison) -> Line | None:
    """The one that the answer opens with, or else the one that comes nearest to its tolerance."""
    worst = [line for line in comparison.lines if line.verdict == comparison.verdict]
    topic = next((topic for topic in LineTopic if any(line.topic == topic for line in worst)), None)
    lines = [line for line in worst if line.topic == topic]
    if topic is None or any(line.judgement.obstacles for line in lines):
        return None
    nearest = max(lines, key=lambda line: line.judgement.losses[1] - line.tolerance)
    return _SENTENCES[topic](lines, comparison).about or nearest


def _names(*lines: Line) -> tuple[str, str]:
    """Of the base and the candidate."""
    names = {line.names for line in lines}
    return (names.pop() if len(names) == 1 else None) or ("the base", "the candidate")


def _not_known(line: Line) -> str:
    (base, candidate), obstacle = _names(line), line.judgement.obstacles[0]
    why = obstacle.told(base, candidate).rstrip(".")
    if line.topic == LineTopic.OUTPUTS:
        return f"whether {candidate} gives the same outputs as {base} is not known ({why})"
    is_general = line.pair.obstacles or (obstacle.kind.is_less_work and line.topic != LineTopic.TAILS)
    about = f"{line.figure}: " if line.key and not is_general else ""
    return f"whether {candidate} is slower than {base} is not known ({about}{why})"


def _tolerance(line: Line) -> str:
    return f"the tolerance of {line.tolerance * 100:g}%"


def _point(line: Line, comparison: Comparison) -> str:
    assert line.key
    return point_names(list(dict.fromkeys(each.key.point for each in comparison.lines if each.key)))[line.key.point]


def _difference(line: Line, comparison: Comparison) -> str:
    """For an interval that leaves out 1."""
    (base, candidate), judgement = _names(line), line.judgement
    assert judgement.ratio and line.metric
    word = phrases.word_for(line.metric.unit, is_worse=sum(judgement.losses) > 0)
    change = phrases.change(judgement.ratio.value, *judgement.interval, _point(line, comparison))
    return f"{candidate} is {word} than {base}, with {line.figure} {change}"


def _about_slo(lines: Sequence[Line], comparison: Comparison) -> _Said:
    line = max(lines, key=lambda line: ((line.values[0] or 0) - (line.values[1] or 0), bool(line.values[0])))
    (base, candidate), (before, after) = _names(line), (show(value, "share") for value in line.values)
    slo, point = phrases.slo(line.pair.cases[1].record.slo_limits), _point(line, comparison)
    text = (
        f"{candidate} met the SLO ({slo}) for {after} of requests{point and ' at '}{point}, against {before} for {base}"
    )
    if line.verdict == Verdict.INCONCLUSIVE:
        return _Said(
            f"{text}; whether it falls beyond {_tolerance(line)} is not known yet; {_remedy(lines, comparison)}", line
        )
    return _Said(f"{text}, which is beyond {_tolerance(line)}" if line.verdict == Verdict.REGRESSION else text, line)


def _about_failures(lines: Sequence[Line], comparison: Comparison) -> _Said:
    line = max(lines, key=lambda line: (line.values[1] or 0) - (line.values[0] or 0))
    (base, candidate), (before, after) = _names(line), (percent(value or 0) for value in line.values)
    shares = f"{after} against {before}" + (f" at {line.key.point.name}" if line.key and line.key.point else "")
    if line.verdict == Verdict.PASS:
        return _Said(f"some requests failed, and the latencies describe only the rest: for {candidate}, {shares}")
    if line.verdict == Verdict.REGRESSION:
        return _Said(f"{candidate} fails more requests than {base}: {shares}")
    return _Said(f"whether {candidate} fails more requests than {base} is not known yet: {shares}")


def _about_speed(lines: Sequence[Line], comparison: Comparison) -> _Said:
    if lines[0].verdict == Verdict.REGRESSION:
        worst = max(lines, key=lambda line: abs(line.judgement.ratio.log if line.judgement.ratio else 0))
        return _Said(f"{_difference(worst, comparison)}, which is beyond {_tolerance(worst)}", worst)
    return _pass(lines, comparison) if lines[0].verdict == Verdict.PASS else _unsettled(lines, comparison)


def _about_tails(lines: Sequence[Line], comparison: Comparison) -> _Said:
    if lines[0].verdict != Verdict.PASS:
        return _about_speed(lines, comparison)
    worst, largest = _surest_loss(lines), max(line.judgement.losses[1] for line in lines)
    tail = "p99" if all(line.key and line.key.stat == "p99" for line in lines) else "tail"
    ruled_out = f"no {tail} is worse" + (f" by over {phrases.bound(largest)}" if largest > 0 else "")
    if largest > max(line.tolerance for line in lines):
        ruled_out = f"the tails are uncertain: none is shown to be beyond {_tolerance(worst)}, and {ruled_out}"
    if worst.judgement.losses[0] > NEGLIGIBLE:
        return _Said(f"{_difference(worst, comparison)}; {ruled_out}", worst)
    return _Said(ruled_out)


def _surest_loss(lines: Sequence[Line]) -> Line:
    return max(lines, key=lambda line: line.judgement.losses[0])


def _pass(lines: Sequence[Line], comparison: Comparison) -> _Said:
    base, candidate = _names(*lines)
    other = "" if comparison.verdict == Verdict.PASS else "other "
    if (worst := _surest_loss(lines)).judgement.losses[0] > NEGLIGIBLE:
        return _Said(f"{_difference(worst, comparison)}, which is within {_tolerance(worst)}", worst)
    reaches = [max(map(abs, line.judgement.losses)) for line in lines]
    if all(reach <= line.tolerance for reach, line in zip(reaches, lines, strict=True)):
        return _Said(
            f"{candidate} is the same as {base} within {phrases.bound(max(reaches))} in every {other}gated figure"
        )
    slowdown = max(line.judgement.losses[1] for line in lines)
    limit = (
        f"no {other}gated figure is worse by over {phrases.bound(slowdown)}"
        if slowdown > 0
        else f"no {other}figure is worse"
    )
    # Among many figures some look better by chance, so only a gain beyond the tolerance is called one.
    best = min(lines, key=lambda line: line.judgement.losses[1] + line.tolerance)
    if best.judgement.losses[1] < -best.tolerance and comparison.verdict == Verdict.PASS:
        return _Said(f"{_difference(best, comparison)}, and {limit}", best)
    return _Said(f"{candidate} passes against {base}: {limit}" if comparison.verdict == Verdict.PASS else limit)


def _unsettled(lines: Sequence[Line], comparison: Comparison) -> _Said:
    (base, candidate), remedy = _names(*lines), _remedy(lines, comparison)
    question = f"whether {candidate} is slower than {base} is not known yet"
    if any(math.isnan(line.judgement.losses[1]) for line in lines):
        return _Said(f"{question}, since one launch shows nothing of the noise; {remedy}")
    is_bounded = not any(line.may_be_twice_as_slow for line in lines)
    ruled_out = f"there is no slowdown over {phrases.bound(max(line.judgement.losses[1] for line in lines))}"
    if (worst := _surest_loss(lines)).judgement.losses[0] > NEGLIGIBLE:
        doubt = f"whether that is beyond {_tolerance(worst)} is not known yet"
        if worst.judgement.losses[0] > worst.tolerance:
            doubt = "among so many figures that may still be chance"
        doubt = f"{ruled_out}, but {doubt}" if is_bounded else doubt
        return _Said(f"{_difference(worst, comparison)}; {doubt}; {remedy}", worst)
    return _Said(f"{question}, but {ruled_out}; {remedy}" if is_bounded else f"{question}; {remedy}")


def _remedy(lines: Sequence[Line], comparison: Comparison) -> str:
    if any(line.is_forecast for line in lines):
        return "these are forecasts, so only a measurement or a steadier calibration would settle it"
    if any(line.lacks_precision for line in lines):
        return "the searches' brackets are too wide to settle it, so lower scenario.precision"
    if any(line.sits_on_tolerance for line in lines):
        return "a figure sits on the tolerance, so only another tolerance would settle it"
    if any(line.judgement.more_launches is None for line in lines):
        return "the noise is too large to say how many more launches would settle it"
    more, results = max(line.judgement.more_launches or 0 for line in lines), comparison.experiments[0]
    if results.gate is None:
        return phrases.more_launches(more)
    records = results.records.values()  # a gate cannot add to its launches, so it needs a budget for all of them
    done = len({record.keys.repeat for record in records})
    took_s = max(record.ended_at or 0 for record in records) - min(record.started_at for record in records)
    budget_s = 10 * math.ceil(1.2 * took_s * (done + more) / done / 10)
    return f"a gate of about {done + more} launches a side (--budget-s {budget_s}) would settle it"


def _about_outputs(lines: Sequence[Line], comparison: Comparison) -> _Said:
    totals = [(line.agreement, line) for line in lines if line.agreement]
    total, worst = min(totals, key=lambda item: item[0].share)
    if total.first is None:
        (base, candidate), compared = _names(*lines), sum(each.compared for each, _ in totals)
        return _Said(f"{candidate} gave the same output as {base} for {all_of(compared)} that could be compared")
    (base, candidate), side = _names(worst), "within" if worst.verdict == Verdict.PASS else "beyond"
    counts = f"{total.agreed:,} of {total.compared:,} requests"
    text = f"{candidate} gave the same output as {base} for {counts}, which is {side} {_tolerance(worst)}."
    return _Said(with_batching(text, total.agreed))


_SENTENCES = {
    LineTopic.SLO: _about_slo,
    LineTopic.FAILURES: _about_failures,
    LineTopic.SPEED: _about_speed,
    LineTopic.TAILS: _about_tails,
    LineTopic.OUTPUTS: _about_outputs,
}
