"""A history: each gated figure over many experiments, and the changes in it."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llm_bench.analysis.comparison import rules
from llm_bench.analysis.comparison.difference import compare
from llm_bench.analysis.comparison.rules import FAILURE_MARGIN, Obstacle, Pair
from llm_bench.analysis.comparison.verdict import TAIL_TOLERANCE
from llm_bench.analysis.metrics import selection
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.analysis.results.work import Work
from llm_bench.analysis.setup import SetupChange, shown
from llm_bench.errors import UsageError
from llm_bench.records import Better, Metric, Selector
from llm_bench.records.metrics import further_percentiles
from llm_bench.workflows.history.change_points import LASTING, SMALLEST_STEP, ChangeKind, Step, runs_of, segment
from llm_bench.workflows.history.experiments import (
    CaseHistory,
    Experiment,
    Observation,
    case_histories,
    read_experiments,
)

_POOLED = 10  # experiments on each side of a change
_SETUPS_TRIED = 20  # the latest, for a value that may belong to an earlier one
# The obstacles that part a figure's values into set-ups, which are each followed by themselves.
_PARTING = {
    rules.Kind.HARDWARE: ChangeKind.HARDWARE,
    rules.Kind.SUBJECT: ChangeKind.WORKLOAD,
    rules.Kind.METHOD: ChangeKind.METHOD,
    **dict.fromkeys((rules.Kind.SKIPPED, rules.Kind.PROMPTS, rules.Kind.REPLIES, rules.Kind.CACHE), ChangeKind.WORK),
}
_Pairs = Callable[[Observation, Observation], Pair]


@dataclass(eq=False)
class FigureSample:
    observation: Observation
    cell: Cell
    doubt: str = ""  # why it does not count, or nothing
    setup: int | None = None  # those with the same number can be compared
    level: float | None = None  # the usual value at its time
    is_odd: bool = False


@dataclass(eq=False)
class FigureHistory:
    """One figure of one case, over time."""

    case: CaseHistory
    key: FigureKey
    is_tail: bool
    samples: list[FigureSample] = field(default_factory=list)

    @property
    def metric(self) -> Metric:
        return self.samples[-1].cell.metric

    @property
    def setups(self) -> list[list[FigureSample]]:
        groups = defaultdict(list)
        for sample in self.samples:
            if sample.setup is not None:
                groups[sample.setup].append(sample)
        return list(groups.values())


@dataclass(eq=False)
class Change:
    """`observations` show it, and a sudden one has only its first. One in the values has a `figure` and a `step`."""

    kind: ChangeKind
    case: CaseHistory
    before: Observation | None
    observations: Sequence[Observation]
    detail: str = ""
    figure: FigureHistory | None = None
    step: Step | None = None
    setups: frozenset[int | None] = frozenset()  # the two that a change of set-up lies between

    @property
    def first(self) -> Observation:
        return self.observations[0]

    @property
    def is_worse(self) -> bool:
        assert self.figure and self.step
        return (self.step.ratio < 1) == (self.figure.metric.better == Better.HIGHER)


@dataclass
class Trends:
    """What was found in some experiments."""

    experiments: list[Experiment]
    cases: list[CaseHistory]
    figures: list[FigureHistory]
    changes: list[Change]  # in the order in which they began
    notes: list[str]  # on what was left out


def follow(paths: Sequence[Path], metrics: Sequence[str]) -> Trends:
    asked = [Selector.parse(text) for text in metrics]
    experiments, notes = read_experiments(paths, further_percentiles(asked))
    cases = case_histories(experiments)
    figures = [figure for case in cases for figure in _figures_of(case, asked)]
    for text, (name, stat) in zip(metrics, asked, strict=True):
        if not any(figure.key.metric == name and stat in ("", figure.key.stat) for figure in figures):
            raise UsageError(f"{text} is not a figure of these experiments. summary.csv lists them.")
    pairs = functools.cache(lambda old, new: Pair(old.case, new.case, swept=False))
    of_setups = (change for figure in figures for change in _part_into_setups(figure, pairs))
    changes = [*of_setups, *(change for case in cases for change in _failing_spells(case, figures, pairs))]
    for are_tails in (False, True):  # the tails have a chance of a false alarm of their own
        searches = [(each, samples) for each in figures if each.is_tail == are_tails for samples in each.setups]
        changes += [change for search in searches for change in _value_changes(*search, len(searches), pairs)]
    once = {(change.kind, change.first, change.figure): change for change in changes}
    changes = sorted(once.values(), key=lambda change: change.first.experiment.place)
    return Trends(experiments, cases, figures, changes, notes)


def _figures_of(case: CaseHistory, asked: Sequence[Selector]) -> list[FigureHistory]:
    figures: dict[FigureKey, FigureHistory] = {}
    cases = [observation.case for observation in case.observations]
    keys_of_tails = ((own, key) for own in cases for tail in selection.tails(own.record) for key in own.keys_of(tail))
    lacking = {key for own, key in keys_of_tails if own.lacks_p99(key)}
    for observation in case.observations:
        record = observation.case.record
        main, tails = (asked, []) if asked else (selection.judged(record), selection.tails(record))
        for selector in (*main, *tails):
            keys = observation.case.keys_of(selector)
            if selector in tails:
                keys = [key._replace(stat="max") if key in lacking else key for key in keys]
            for cell in filter(None, map(observation.case.cell, keys)):
                figure = figures.setdefault(cell.key, FigureHistory(case, cell.key, selector in tails))
                doubt = observation.fault or ((cell.note or "it is unknown") if cell.value is None else "")
                figure.samples.append(FigureSample(observation, cell, doubt))
    return [figure for figure in figures.values() if any(sample.cell.value is not None for sample in figure.samples)]


def _obstacles(old: FigureSample, new: FigureSample, pairs: _Pairs) -> list[Obstacle]:
    """Among so many experiments, some would be parted by chance, and so only the certain ones count."""
    difference = compare(old.cell, new.cell, pairs(old.observation, new.observation))
    return [*(each for each in difference.obstacles if not each.kind.is_less_work), *difference.did_less.values()]


def _part_into_setups(figure: FigureHistory, pairs: _Pairs) -> Iterator[Change]:
    """A value joins the set-up whose first value it can be compared with, even if others came between them."""
    valid = [sample for sample in figure.samples if not sample.doubt]
    cleanest = min(valid, key=lambda sample: sample.cell.work.failed_share, default=None)
    firsts: list[FigureSample] = []  # of each set-up, with the latest in use last
    before = None
    for sample in valid:
        work = sample.cell.work
        if work.failed and cleanest and any(o.kind == rules.Kind.FAILURES for o in _obstacles(cleanest, sample, pairs)):
            sample.doubt = f"{work.failed:,} of {work.requests:,} requests failed"
            continue
        partings = []
        for first in reversed(firsts[-_SETUPS_TRIED:]):
            partings.append([each for each in _obstacles(first, sample, pairs) if each.kind in _PARTING])
            if not partings[-1]:
                firsts.remove(first)
                break
        else:
            first, sample.setup = sample, len(firsts) + 1
        sample.setup = first.setup
        firsts.append(first)
        if before and partings[0]:
            for change in _setup_changes(figure.case, before.observation, sample.observation, partings[0]):
                change.setups = frozenset([before.setup, sample.setup])
                yield change
        before = sample


def _setup_changes(
    case: CaseHistory, before: Observation | None, after: Observation, why: Sequence[Obstacle]
) -> Iterator[Change]:
    """Another workload brings other work and other methods with it, which then need no mention."""
    kinds = dict.fromkeys(_PARTING[each.kind] for each in why)
    for kind in [
        kind for kind in kinds if kind in (ChangeKind.HARDWARE, ChangeKind.WORKLOAD) or ChangeKind.WORKLOAD not in kinds
    ]:
        own = (each for each in why if _PARTING[each.kind] == kind)
        texts = (_in_words([o.change]) if o.change else o.told("the one before", "this experiment") for o in own)
        yield Change(kind, case, before, [after], "; ".join(texts))


def _in_words(changes: Sequence[SetupChange]) -> str:
    texts = (
        f"{name} from {shown(old)} to {shown(new)}" if old != new else f"the contents of {name}"
        for name, old, new in changes
    )
    return "; ".join(texts)


def why_failing(observation: Observation) -> str:
    works = (Work.total(launches) for launches in observation.case.work.values())
    work = max(works, key=lambda work: work.failed_share, default=Work())
    many = f"{work.failed:,} of {work.requests:,} requests failed" if work.failed_share > FAILURE_MARGIN else ""
    return observation.fault or many


def _failing_spells(case: CaseHistory, figures: Sequence[FigureHistory], pairs: _Pairs) -> Iterator[Change]:
    """Those that lasted or came back, or last still. If the launches did less, it is a change of work too."""
    observations = case.observations
    for run in runs_of([bool(why_failing(each)) for each in observations]):
        places = list(itertools.chain(*run))
        spell, before = [observations[place] for place in places], observations[places[0] - 1] if places[0] else None
        if len(spell) >= LASTING or spell[-1] is observations[-1]:
            yield Change(ChangeKind.FAILURES, case, before, spell, why_failing(spell[-1]))
            if before and spell[0].fault:
                yield from _setup_changes(case, before, spell[0], _less_work(before, spell[0], figures, pairs)[:1])


def _less_work(old: Observation, new: Observation, figures: Sequence[FigureHistory], pairs: _Pairs) -> list[Obstacle]:
    """Nothing if a launch failed, since the requests that it had served are then no fair sample."""
    if not all(record.status.is_complete for record in new.case.records.values()):
        return []
    cells = ((old.case.cell(figure.key), new.case.cell(figure.key)) for figure in figures)
    found = [compare(one, other, pairs(old, new)) for one, other in cells if one and other]
    return [each for difference in found for each in difference.obstacles if _PARTING.get(each.kind) == ChangeKind.WORK]


def _value_changes(
    figure: FigureHistory, samples: Sequence[FigureSample], searches: int, pairs: _Pairs
) -> Iterator[Change]:
    bracket = max(sample.cell.bracket for sample in samples)
    smallest = max(TAIL_TOLERANCE if figure.is_tail else SMALLEST_STEP, bracket**2 - 1)
    values = [sample.cell.value or 0.0 for sample in samples]
    segmentation = segment(values, searches, smallest, figure.metric.better == Better.HIGHER, _rests_on_few(figure))
    for sample, level in zip(samples, segmentation.levels, strict=True):
        sample.level = level
    for place in segmentation.odd:
        samples[place].is_odd = True
    for step in segmentation.steps:
        observations = [samples[place].observation for place in step.places]
        before = samples[step.places[0] - 1].observation if step.places[0] and step.kind != ChangeKind.DRIFT else None
        if less := _less_work_across(step, samples, pairs):
            yield from _setup_changes(figure.case, before, observations[0], less)
            continue
        detail = _in_words(pairs(before, observations[0]).changes) if before else ""
        step = step._replace(low=step.low / bracket, high=step.high * bracket)
        yield Change(step.kind, figure.case, before, observations, detail, figure, step)


def _rests_on_few(figure: FigureHistory) -> bool:
    """Whether one or two requests can make its value jump."""
    return figure.is_tail or figure.metric.unit == "share"


def _less_work_across(step: Step, samples: Sequence[FigureSample], pairs: _Pairs) -> list[Obstacle]:
    """Several experiments together can show shorter replies that in each of them might be luck."""
    start = step.places[len(step.places) // 2 if step.kind == ChangeKind.DRIFT else 0]
    before = samples[max(0, start - _POOLED) : start]
    after = (
        samples[start : start + _POOLED]
        if step.kind in (ChangeKind.STEP, ChangeKind.DRIFT)
        else [samples[each] for each in step.places]
    )
    if not before:
        return []
    old, new = (
        Cell(own[0].cell.key, [launch for each in own for launch in each.cell.launches]) for own in (before, after)
    )
    found = compare(old, new, pairs(before[-1].observation, after[0].observation)).obstacles
    return [each for each in found if _PARTING.get(each.kind) == ChangeKind.WORK]
