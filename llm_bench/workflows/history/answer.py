"""What a history shows, in plain sentences."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from llm_bench.reporting import phrases
from llm_bench.reporting.numbers import percent
from llm_bench.reporting.overview import Column, point_names
from llm_bench.workflows.history.changes import LASTING
from llm_bench.workflows.history.experiments import Night
from llm_bench.workflows.history.series import History, Line, Shift, comparable
from llm_bench.workflows.history.tracks import Entry, Switch, Track, what_else_changed

_MOST_NIGHTS = 3
_NEEDED = 2 * LASTING  # experiments, to show a step
_LONGEST_COMMIT = 12


def night_name(entry: Entry) -> str:
    commit = entry.case.commit
    if commit and len(commit) == 40:
        commit = commit[:_LONGEST_COMMIT]
    return f"{entry.night.name} (commit {commit})" if commit else entry.night.name


def line_names(history: History) -> dict[Line, str]:
    points = point_names(list(dict.fromkeys(line.key.point for line in history.lines)))
    names = {}
    for line in history.lines:
        of_case = f" of {line.track.label}" if len(history.tracks) > 1 else ""
        at = f" at {points[line.key.point]}" if points[line.key.point] else ""
        names[line] = f"{Column(line.key.metric, line.key.stat).name}{of_case}{at}"
    return names


def _current(history: History) -> list[Track]:
    """Those that are not overdue. A case that shares its folder with another job has gaps between its nights."""
    places = {night: place for place, night in enumerate(history.nights)}
    found = []
    for track in history.tracks:
        own = [places[entry.night] for entry in track.entries]
        longest_gap = max((later - earlier for earlier, later in itertools.pairwise(own)), default=1)
        if own[-1] + longest_gap >= len(places):
            found.append(track)
    return found


def failures(history: History) -> list[str]:
    """Of each case's latest experiment, since a figure that is missing there would otherwise read as unchanged."""
    names, latest = line_names(history), history.nights[-1]
    found = [f"In the latest experiment, {latest.name}, {phrases.in_short(latest.lost)}."] if latest.lost else []
    for track in _current(history):
        last = track.entries[-1]
        doubts = (reading.doubt for reading in last.case.readings.values() if reading.value is not None)
        gone = [line for line in history.lines if line.track is track and _has_vanished(line, last)]
        if why := last.case.fault or next(filter(None, doubts), ""):
            whose = f"{track.label}, in {night_name(last)}"
            found.append(f"The latest figures of {whose}, do not count: {phrases.in_short(why)}.")
        elif gone:
            others = f" and {len(gone) - 1} more figure(s) have" if gone[1:] else " has"
            found.append(f"{names[gone[0]]}{others} no value in {night_name(last)}.")
    return found


def _has_vanished(line: Line, last: Entry) -> bool:
    """Whether it had a value with the present hardware and workload, but has none now."""
    known = [sample.entry for sample in line.samples if sample.reading.value is not None]
    return known[-1].night is not last.night and any(entry.setup == last.setup for entry in known)


def answer(history: History) -> list[str]:
    names = line_names(history)
    by_night: dict[Night, list[Shift]] = defaultdict(list)
    for shift in history.shifts:
        by_night[shift.after.night].append(shift)
    latest = list(by_night.values())[-_MOST_NIGHTS:]
    sentences = [_step(shifts, history, names) for shifts in reversed(latest)] or [_no_step(history)]
    if len(by_night) > len(latest):
        sentences.append(f"Steps also begin in {len(by_night) - len(latest)} earlier experiment(s).")
    sentences += [*_switches(history), *_too_young(history), *_ended(history)]
    return [*sentences, *_odd_ending(history, names)]


def _size(ratio: float) -> float:
    """Rounded, so that of a latency and the throughput that mirrors it, the same one is always named."""
    return round(abs(math.log(ratio)), 4)


def _longest_run(history: History) -> int:
    return max((len(samples) for line in history.lines for samples in comparable(line)), default=0)


def _no_step(history: History) -> str:
    if (longest := _longest_run(history)) < _NEEDED:
        return (
            f"Whether there is a lasting step is not known yet: that takes {_NEEDED} experiments with the same "
            f"hardware and workload, and there {'is' if longest == 1 else 'are'} {longest}."
        )
    return f"No lasting step was found in {len(history.lines)} figure(s) over {len(history.nights):,} experiments."


def _too_young(history: History) -> list[str]:
    current = _current(history)
    counts = [
        len(samples)
        for line in history.lines
        for samples in comparable(line)
        if line.track in current and samples[-1].entry.night is line.track.entries[-1].night and len(samples) < _NEEDED
    ]
    if not counts or _longest_run(history) < _NEEDED:
        return []
    return [
        f"For {len(counts)} figure(s) a step cannot show yet: that takes {_NEEDED} experiments with the present "
        f"hardware, workload and method of measuring, and there {'is' if max(counts) == 1 else 'are'} {max(counts)}."
    ]


def _ended(history: History) -> list[str]:
    current = _current(history)
    ended = [track for track in history.tracks if track not in current]
    if not ended:
        return []
    track = max(ended, key=lambda track: track.entries[-1].night.started_at)
    others = f", and {len(ended) - 1} more case(s) have ended" if ended[1:] else ""
    return [f"{track.label} was last measured in {night_name(track.entries[-1])}{others}."]


def _step(shifts: Sequence[Shift], history: History, names: dict[Line, str]) -> str:
    largest = max(shifts, key=lambda shift: (shift.is_worse, _size(shift.ratio)))
    later = (shift for shift in history.shifts[history.shifts.index(largest) + 1 :] if shift.line is largest.line)
    span = next((f"until its next step, in {shift.after.night.name}" for shift in later), "from then on")
    change = phrases.change(largest.ratio, largest.step.low, largest.step.high)
    word = phrases.word_for(largest.line.metric.unit, largest.is_worse)
    text = f"It became {word} in {night_name(largest.after)}: {names[largest.line]} is {change} {span}"
    if len(shifts) > 1:
        text += f", and {len(shifts) - 1} more figure(s) stepped with it"
    text += f". The experiment before was {night_name(largest.before)}"
    if others := what_else_changed(largest.before, largest.after):
        text += f", and between them these changed: {phrases.in_short(others)}"
    return f"{text}."


def _switches(history: History) -> list[str]:
    """The latest first. Those back and forth between the same two setups are told once."""
    found = {(switch.after.night, switch.kind): switch for track in history.tracks for switch in track.switches}
    alike: dict[tuple[str, frozenset[int]], list[Switch]] = defaultdict(list)
    for switch in sorted(found.values(), key=lambda switch: -switch.after.night.started_at):
        alike[switch.kind, frozenset((switch.before.setup, switch.after.setup))].append(switch)
    sentences = []
    for last, *earlier in list(alike.values())[:_MOST_NIGHTS]:
        when = f"back and forth {len(earlier) + 1} times, last in" if earlier else "in"
        sentences.append(f"The {last.kind} changed {when} {night_name(last.after)}: {phrases.in_short(last.detail)}.")
    if len(alike) > _MOST_NIGHTS:
        sentences.append("changes.csv has the earlier changes of hardware or workload.")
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
    line = max(odd, key=lambda line: _size(odd[line]))
    size = f"{percent(abs(odd[line] - 1))} {'higher' if odd[line] > 1 else 'lower'}"
    return [
        f"In the latest experiment, {night_name(ends[line].entry)}, {names[line]} is {size} than usual. "
        f"That counts as a step once it has lasted for {LASTING} experiments."
    ]
