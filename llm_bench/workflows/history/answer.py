"""What a history shows, in plain sentences."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from llm_bench.analysis.names import short_commits
from llm_bench.analysis.results.overview import point_names
from llm_bench.records.words import counted
from llm_bench.reporting import phrases
from llm_bench.reporting.numbers import percent
from llm_bench.workflows.history.change_points import LASTING, ChangeKind
from llm_bench.workflows.history.experiments import CaseHistory, Observation
from llm_bench.workflows.history.series import Change, FigureHistory, Trends

_MOST_TOLD = 3
_NEEDED = 2 * LASTING  # experiments, to show a step
_OF_SETUPS = (ChangeKind.HARDWARE, ChangeKind.WORKLOAD, ChangeKind.WORK, ChangeKind.METHOD)


def with_commit(observation: Observation) -> str:
    commit, name = observation.commit, observation.experiment.name
    return short_commits(f"{name} (commit {commit})" if commit else name)


def figure_names(trends: Trends) -> dict[FigureHistory, str]:
    points = point_names(list(dict.fromkeys(figure.key.point for figure in trends.figures)))
    names = {}
    for figure in trends.figures:
        of_case = f" of {figure.case.label}" if len(trends.cases) > 1 else ""
        at = f" at {points[figure.key.point]}" if points[figure.key.point] else ""
        names[figure] = f"{figure.key.name}{of_case}{at}"
    return names


def _current(trends: Trends) -> list[CaseHistory]:
    """Those that are not overdue. A case that shares its folder with another job has gaps between its experiments."""
    found = []
    for case in trends.cases:
        own = [observation.experiment.place for observation in case.observations]
        longest_gap = max((later - earlier for earlier, later in itertools.pairwise(own)), default=1)
        if own[-1] + longest_gap >= len(trends.experiments):
            found.append(case)
    return found


def failures(trends: Trends) -> list[str]:
    """Of each case's latest experiment, since a figure that is missing there would otherwise read as unchanged."""
    names, latest = figure_names(trends), trends.experiments[-1]
    found = [f"In the latest experiment, {latest.name}, {phrases.in_short(latest.lost)}."] if latest.lost else []
    spells = {change.observations[-1]: change for change in trends.changes if change.kind == ChangeKind.FAILURES}
    for case in _current(trends):
        last, figures = case.observations[-1], [figure for figure in trends.figures if figure.case is case]
        samples = [figure.samples[-1] for figure in figures if figure.samples[-1].observation is last]
        gone = [figure for figure in figures if _has_vanished(figure, last)]
        if spell := spells.get(last):
            counts = any(sample.setup for sample in samples)
            fault = "describe only some requests" if counts else "do not count"
            why = phrases.in_short(spell.detail)
            text = f"The latest figures of {case.label}, in {with_commit(last)}, {fault}: {why}."
            if len(spell.observations) > 1:
                text += f" It has failed in {_how_often(spell)} since {with_commit(spell.first)}."
            before = (
                "The experiment before that"
                if _span(spell) > len(spell.observations)
                else "The last without such failures"
            )
            found.append(text + (f" {before} was {with_commit(spell.before)}." if spell.before else ""))
        elif gone:
            others = f" and {counted(len(gone) - 1, 'more figure')} have" if gone[1:] else " has"
            found.append(f"{names[gone[0]]}{others} no value in {with_commit(last)}.")
    return found


def _span(spell: Change) -> int:
    return spell.case.observations.index(spell.observations[-1]) - spell.case.observations.index(spell.first) + 1


def _how_often(spell: Change) -> str:
    count = len(spell.observations)
    return f"all {count} experiments" if count == _span(spell) else f"{count} of {_span(spell)} experiments"


def _has_vanished(figure: FigureHistory, last: Observation) -> bool:
    """Whether it has no value now, though the workload is the same as when it last had one."""
    known = next(sample.observation for sample in reversed(figure.samples) if sample.cell.value is not None)
    return known is not last and known.case.record.case == last.case.record.case


def _together(trends: Trends) -> list[list[Change]]:
    """The changes in the values that began in one experiment, with the latest first."""
    together: dict[tuple[ChangeKind, int], list[Change]] = defaultdict(list)
    for change in trends.changes:
        if change.step:  # where a drift began is too vague to tell two apart by
            together[change.kind, 0 if change.kind == ChangeKind.DRIFT else change.first.experiment.place].append(
                change
            )
    return sorted(together.values(), key=lambda changes: -changes[0].observations[-1].experiment.place)


def leading_changes(trends: Trends) -> list[Change]:
    """Of those that began together, the one that the answer names. The lasting ones come first."""
    return sorted(map(_largest, _together(trends)), key=lambda change: change.kind == ChangeKind.UNCONFIRMED)


def _largest(changes: Sequence[Change]) -> Change:
    return max(changes, key=lambda change: (change.is_worse, _size(change)))


def answer(trends: Trends) -> list[str]:
    """The latest first. What only the last experiment shows comes last."""
    names, groups = figure_names(trends), _together(trends)
    single = [
        changes for changes in groups if changes[0].kind == ChangeKind.UNCONFIRMED and not changes[0].observations[1:]
    ]
    lasting = [changes for changes in groups if changes not in single]
    sentences = [_about_step(changes, trends, names) for changes in lasting[:_MOST_TOLD]]
    if lasting[_MOST_TOLD:]:
        sentences.append(f"changes.csv has {counted(len(lasting) - _MOST_TOLD, 'earlier change')}.")
    setups, others = _setups(trends), [*_past_failures(trends), *_too_young(trends), *_ended(trends)]
    newest = [_about_step(changes, trends, names) for changes in single[:1]]
    if not sentences and any(change.kind == ChangeKind.WORK for change in trends.changes):
        return [*setups, _no_step(trends), *others, *newest]
    return [*(sentences or [_no_step(trends)]), *setups, *others, *newest]


def _size(change: Change) -> float:
    """Rounded, so that of a latency and the throughput that mirrors it, the same one is always named."""
    assert change.step
    return round(abs(math.log(change.step.ratio)), 4) if change.step.ratio else math.inf


def _about_step(changes: Sequence[Change], trends: Trends, names: dict[FigureHistory, str]) -> str:
    largest = _largest(changes)
    figure, step, count = largest.figure, largest.step, len(largest.observations)
    assert figure and step
    word, first = phrases.word_for(figure.metric.unit, largest.is_worse), with_commit(largest.first)
    others = len({change.figure for change in changes}) - 1
    with_it = (
        f", and {counted(others, 'more figure')} {'drifted' if largest.kind == ChangeKind.DRIFT else 'stepped'} with it"
        if others
        else ""
    )
    if largest.kind in (ChangeKind.STEP, ChangeKind.DRIFT):
        size = f"{names[figure]} is {phrases.change(step.ratio, step.low, step.high)}"
    elif math.isinf(step.ratio):
        size = f"{names[figure]} is above its usual 0"
    else:
        size = f"{names[figure]} is {percent(abs(step.ratio - 1))} {'higher' if step.ratio > 1 else 'lower'} than usual"
    if largest.kind == ChangeKind.DRIFT:
        span = f"from {largest.first.experiment.name} to {largest.observations[-1].experiment.name}"
        return f"It drifted {span}, and became {word}: in all, {size}{with_it}. No single experiment stands out."
    if largest.kind == ChangeKind.STEP:
        later = trends.changes[trends.changes.index(largest) + 1 :]
        nexts = (each for each in later if each.figure is figure and each.kind in (ChangeKind.STEP, ChangeKind.DRIFT))
        span = next((f"until its next {each.kind}, in {each.first.experiment.name}" for each in nexts), "from then on")
        text = f"It became {word} in {first}: {size} {span}{with_it}."
    elif largest.kind == ChangeKind.INTERMITTENT:
        text = f"Since {first} it has been {word} on and off, in {count} experiments up to "
        text += (
            f"{largest.observations[-1].experiment.name}: in those, {size}{with_it}. That is not confirmed as a step."
        )
    else:
        last = largest.observations[-1].experiment
        if last is not trends.experiments[-1]:
            when = f"From {first} to {last.name}" if count > 1 else f"In {first}"
        elif count > 1:
            when = f"Since {first}, in the last {count} experiments"
        else:
            when = f"In the latest experiment, {first}"
        why = f"a step must last for {LASTING} experiments" + (" at one level" if count >= LASTING else "")
        text = f"{when}, {size}{with_it}. That is not yet confirmed: {why}."
    if largest.before:
        changed = f", and between them these changed: {phrases.in_short(largest.detail)}" if largest.detail else ""
        text += f" The experiment before was {with_commit(largest.before)}{changed}."
    return text


def _longest_run(trends: Trends) -> int:
    return max((len(samples) for figure in trends.figures for samples in figure.setups), default=0)


def _no_step(trends: Trends) -> str:
    if (longest := _longest_run(trends)) < _NEEDED:
        return (
            f"Whether there is a lasting step is not known yet: that takes {_NEEDED} experiments with the same "
            f"hardware and work, and there {'is' if longest == 1 else 'are'} {longest}."
        )
    figures = counted(len(trends.figures), "figure")
    text = f"No lasting step was found in {figures} over {len(trends.experiments):,} experiments."
    told = {each for change in trends.changes for each in change.observations}
    odd = {each.observation for figure in trends.figures for each in figure.samples if each.is_odd} - told
    names = list(dict.fromkeys(map(with_commit, sorted(odd, key=lambda each: each.experiment.place))))
    names[_MOST_TOLD:] = [f"{len(names) - _MOST_TOLD} more"] if names[_MOST_TOLD:] else []
    return f"{text} Values in {phrases.listed(names)} stood out, and were set aside." if names else text


def _too_young(trends: Trends) -> list[str]:
    latest = {case.observations[-1] for case in _current(trends)}
    runs = (samples for figure in trends.figures for samples in figure.setups)
    counts = [len(samples) for samples in runs if samples[-1].observation in latest and len(samples) < _NEEDED]
    if not counts or _longest_run(trends) < _NEEDED:
        return []
    return [
        f"For {counted(len(counts), 'figure')} a step cannot show yet: that takes {_NEEDED} experiments with the "
        f"present hardware, work and method of measuring, and there {'is' if max(counts) == 1 else 'are'} "
        f"{max(counts)}."
    ]


def _past_failures(trends: Trends) -> list[str]:
    spells = [each for each in trends.changes if each.kind == ChangeKind.FAILURES]
    return [
        f"{spell.case.label} failed in {_how_often(spell).removeprefix('all ')}, from {with_commit(spell.first)} to "
        f"{spell.observations[-1].experiment.name}: {phrases.in_short(spell.detail)}."
        for spell in [each for each in spells if each.observations[-1] is not each.case.observations[-1]][-1:]
    ]


def _ended(trends: Trends) -> list[str]:
    current = _current(trends)
    ended = [case for case in trends.cases if case not in current]
    if not ended:
        return []
    case = max(ended, key=lambda case: case.observations[-1].experiment.place)
    others = f", and {counted(len(ended) - 1, 'more case')} have ended" if ended[1:] else ""
    return [f"{case.label} was last measured in {with_commit(case.observations[-1])}{others}."]


def _setups(trends: Trends) -> list[str]:
    """The latest first. Those back and forth between the same two set-ups are told once."""
    found = {(each.first.experiment, each.kind): each for each in trends.changes if each.kind in _OF_SETUPS}
    alike: dict[tuple[ChangeKind, frozenset[int | None]], list[Change]] = defaultdict(list)
    for change in reversed(found.values()):
        alike[change.kind, change.setups].append(change)
    sentences = []
    for last, *earlier in list(alike.values())[:_MOST_TOLD]:
        when = f"back and forth {len(earlier) + 1} times, last in" if earlier else "in"
        sentences.append(f"The {last.kind} changed {when} {with_commit(last.first)}: {phrases.in_short(last.detail)}.")
    if len(alike) > _MOST_TOLD:
        sentences.append("changes.csv has the earlier changes of hardware or work.")
    return [*sentences, "Figures are not compared across such a change."] if sentences else []
