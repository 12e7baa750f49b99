"""What a history shows, in plain sentences."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from llm_bench.analysis.history import History, Line, Shift
from llm_bench.analysis.nights import Night
from llm_bench.analysis.steps import LASTING
from llm_bench.analysis.tracks import what_else_changed
from llm_bench.reporting import phrases
from llm_bench.reporting.numbers import percent
from llm_bench.reporting.overview import Column, point_names

_MOST_NIGHTS = 3
_LONGEST_COMMIT = 12


def night_name(night: Night) -> str:
    commit = night.commit
    if commit and len(commit) == 40:
        commit = commit[:_LONGEST_COMMIT]
    return f"{night.name} (commit {commit})" if commit else night.name


def line_names(history: History) -> dict[Line, str]:
    points = point_names(list(dict.fromkeys(line.key.point for line in history.lines)))
    names = {}
    for line in history.lines:
        of_case = f" of {line.track.label}" if len(history.tracks) > 1 else ""
        at = f" at {points[line.key.point]}" if points[line.key.point] else ""
        names[line] = f"{Column(line.key.metric, line.key.stat).name}{of_case}{at}"
    return names


def failures(history: History) -> list[str]:
    """Of each case's latest experiment, since a figure that is missing there would otherwise read as unchanged."""
    found = []
    for track in history.tracks:
        last = track.entries[-1]
        doubts = (reading.doubt for reading in last.case.readings.values() if reading.value is not None)
        if why := last.case.fault or next(filter(None, doubts), ""):
            whose = f"{track.label}, in {night_name(last.night)}"
            found.append(f"The latest figures of {whose}, do not count: {phrases.in_short(why)}.")
    return found


def answer(history: History) -> list[str]:
    names = line_names(history)
    by_night: dict[Night, list[Shift]] = defaultdict(list)
    for shift in history.shifts:
        by_night[shift.after.night].append(shift)
    latest = list(by_night.values())[-_MOST_NIGHTS:]
    sentences = [_step(shifts, names) for shifts in reversed(latest)] or [_no_step(history)]
    if len(by_night) > len(latest):
        sentences.append(f"Steps also begin in {len(by_night) - len(latest)} earlier experiment(s).")
    return [*sentences, *_switches(history), *_odd_ending(history, names)]


def _no_step(history: History) -> str:
    def most_alike(line: Line) -> int:
        setups = [sample.entry.setup for sample in line.samples if sample.level is not None]
        return max(map(setups.count, set(setups)), default=0)

    longest = max(map(most_alike, history.lines), default=0)
    if longest < 2 * LASTING:
        return (
            f"Whether there is a lasting step is not known yet: that takes {2 * LASTING} experiments with the same "
            f"hardware and workload, and there {'is' if longest == 1 else 'are'} {longest}."
        )
    return f"No lasting step was found in {len(history.lines)} figure(s) over {len(history.nights):,} experiments."


def _step(shifts: Sequence[Shift], names: dict[Line, str]) -> str:
    largest = max(shifts, key=lambda shift: (shift.is_worse, abs(math.log(shift.ratio))))
    change = phrases.change(largest.ratio, largest.step.low, largest.step.high)
    word = phrases.word_for(largest.line.metric.unit, largest.is_worse)
    text = f"It became {word} in {night_name(largest.after.night)}: {names[largest.line]} is {change} from then on"
    if len(shifts) > 1:
        text += f", and {len(shifts) - 1} more figure(s) stepped with it"
    text += f". The experiment before was {night_name(largest.before.night)}"
    if others := what_else_changed(largest.before, largest.after):
        text += f", and between them these changed: {phrases.in_short(others)}"
    return f"{text}."


def _switches(history: History) -> list[str]:
    found = {(switch.after.night, switch.kind): switch for track in history.tracks for switch in track.switches}
    latest = sorted(found.values(), key=lambda switch: -switch.after.night.started_at)[:_MOST_NIGHTS]
    sentences = [
        f"The {each.kind} changed in {night_name(each.after.night)}: {phrases.in_short(each.detail)}."
        for each in latest
    ]
    if len(found) > len(latest):
        sentences.append(f"There are {len(found) - len(latest)} earlier changes of hardware or workload.")
    return [*sentences, "Figures are not compared across such a change."] if sentences else []


def _odd_ending(history: History, names: dict[Line, str]) -> list[str]:
    ends = {line: line.samples[-1] for line in history.lines}
    odd = {
        line: last.reading.value / last.level
        for line, last in ends.items()
        if last.is_odd and last.entry.night is history.nights[-1] and last.reading.value and last.level
    }
    if not odd:
        return []
    line = max(odd, key=lambda line: abs(math.log(odd[line])))
    size = f"{percent(abs(odd[line] - 1))} {'higher' if odd[line] > 1 else 'lower'}"
    return [
        f"In the latest experiment, {night_name(history.nights[-1])}, {names[line]} is {size} than usual. "
        f"That counts as a step once it has lasted for {LASTING} experiments."
    ]
