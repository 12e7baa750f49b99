"""A bisection's answer, bisect.csv and its page."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.analysis.names import short_commits
from llm_bench.analysis.results.cell import MARKED_METHODS
from llm_bench.errors import RunError
from llm_bench.records import Better
from llm_bench.records.words import counted
from llm_bench.reporting import phrases
from llm_bench.reporting.charts import parts
from llm_bench.reporting.charts.parts import Chart, Mark
from llm_bench.reporting.document import (
    Answer,
    ColumnRole,
    Document,
    Entry,
    Footer,
    Heading,
    Links,
    PageSection,
    Table,
    link_to,
)
from llm_bench.reporting.figures import in_brackets
from llm_bench.reporting.files import write_page
from llm_bench.reporting.numbers import percent, show_ratio
from llm_bench.store.csv_file import write_csv
from llm_bench.store.layout import BISECTION_TABLE
from llm_bench.workflows.gate.bisect.search import Search
from llm_bench.workflows.gate.bisect.state import BisectRecord, GateResult, read_bisect_record

_MOST_NAMED = 4
_MOST_OF_IT = 0.75  # of the ends' difference
_LOOKS = {"good": parts.GOOD, "bad": parts.BAD, "inconclusive": parts.UNSURE}
_STYLES = {"good": "better", "bad": "worse"}


@dataclass
class Bisection:
    """`table` is bisect.csv. `first_bad` is None unless it is confirmed, and `suspects` has all that it may be."""

    output_dir: Path
    record: BisectRecord = field(repr=False)

    @cached_property
    def search(self) -> Search:
        """As far as the stored gates take it."""
        gates = iter(self.record.gates)
        search = Search(len(self.record.values), lambda *_: next(gates))
        with contextlib.suppress(StopIteration):
            search.run()
        return search

    @property
    def first_bad(self) -> str | None:
        return None if (place := self.search.first_bad) is None else self.record.values[place]

    @property
    def suspects(self) -> list[str]:
        return [self.record.values[place] for place in self.search.suspects]

    def name(self, place: int) -> str:
        return short_commits(self.record.values[place])

    def against_first(self, place: int) -> GateResult | None:
        """Its latest gate against the first value."""
        search = self.search
        return search.ends if place == search.last else next(reversed(search.steps.get(place, [])), None)

    def verdict_of(self, place: int) -> str | None:
        """None if it was never needed."""
        if place in self.search.skipped:
            return "skipped"
        if place in (proven := self.search.proven):
            return "bad" if proven[place] else "good"
        is_base = self.search.ends and place == self.search.first
        return "inconclusive" if is_base or self.against_first(place) else None

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = []
        for place, value in enumerate(self.record.values):
            row: dict[str, object] = {"value": value, "verdict": self.verdict_of(place)}
            row["first_bad"] = int(place == self.search.first_bad)
            if (gate := self.against_first(place)) and gate.ratio:
                row |= dict(zip(("ratio", "ci_low", "ci_high"), gate.ratio, strict=True))
                row |= {"method": gate.method or None, "gate": gate.folder}
            rows.append(row | {"note": self.search.skipped.get(place)})
        columns = ["value", "verdict", "first_bad", "ratio", "ci_low", "ci_high", "method", "gate", "note"]
        return pd.DataFrame(rows, columns=columns)


def write_bisection(folder: Path) -> Bisection:
    found = Bisection(folder, read_bisect_record(folder))
    sections = [
        PageSection("values", "Values", [_values(found)], is_open=True),
        PageSection("gates", "Gates", [_gates(found)], is_open=True),
        PageSection("files", "Files", [Links({BISECTION_TABLE: BISECTION_TABLE})]),
    ]
    try:
        write_csv(found.table, folder / BISECTION_TABLE)
        write_page(
            Document(folder.resolve().name, [Answer(answer(found)), *_chart(found)], sections), folder / "report.html"
        )
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from None
    return found


def summary(found: Bisection) -> Document:
    footer = Footer(f"Results: {found.output_dir} ({BISECTION_TABLE}, report.html)")
    return Document("bisect", [Answer(answer(found)), _values(found), footer])


def answer(found: Bisection) -> list[str]:
    search, name = found.search, found.name
    if not found.record.is_finished:
        so_far = [f"So far, the first bad value is {_one_of(found)}."] if search.suspects else []
        return ["The search has not finished. The same command resumes it.", *so_far]
    if search.ends is None:
        return [f"There is no answer, since no value but {name(search.first)} could be built and started."]
    if not search.ends_differ:
        return [*_no_search(found), *search.ends.answer]
    if search.first_bad is not None:
        return [f"The first bad value of {found.record.key} is {name(search.first_bad)}.", *_confirmed(found)]
    if len(search.suspects) == 1:
        lead = f"The first bad value of {found.record.key} seems to be {_one_of(found)}, but that is not confirmed."
    else:
        lead = f"The first bad value of {found.record.key} is {_one_of(found)}."
    skipped = [place for place in search.suspects if place in search.skipped]
    why = [f"Of these, {len(skipped)} could not be measured."] if skipped else []
    return [lead, *why, *(_confirmed(found) if search.is_confirmed else _unconfirmed(found))]


def _no_search(found: Bisection) -> list[str]:
    search, first, last = found.search, found.name(found.search.first), found.name(found.search.last)
    assert search.ends
    skipped = f"{counted(len(search.skipped), 'value')} at the ends of the list could not be measured"
    if search.ends.verdict != Verdict.PASS:
        lead = f"Nothing was searched, since {first} and {last} are not shown to differ."
        return [lead, f"{skipped}."] if search.skipped else [lead]
    if not search.skipped:
        return [f"There is no bad value to find between {first} and {last}, since the last is within the tolerance."]
    places = {f"at or before {first}": search.first > 0, f"after {last}": search.last + 1 in search.skipped}
    where = ", or ".join(words for words, is_open in places.items() if is_open)
    return [f"No value is named, since {skipped}.", f"If there is a slowdown, it comes {where}."]


def _one_of(found: Bisection) -> str:
    names = list(map(found.name, found.search.suspects))
    if len(names) > _MOST_NAMED:
        return f"one of the {len(names)} from {names[0]} to {names[-1]}"
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _change(found: Bisection, gate: GateResult) -> str:
    ends = found.search.ends
    assert ends and ends.followed and gate.ratio
    return f"{ends.followed.name}{_mark(gate)} is {phrases.change(*gate.ratio)}"


def _mark(gate: GateResult) -> str:
    return in_brackets([gate.method] if gate.method in MARKED_METHODS else [])


def _confirmed(found: Bisection) -> list[str]:
    ends, gate = found.search.ends, found.search.confirmation
    assert ends and gate
    if not (gate.ratio and ends.ratio):
        return gate.answer
    pair = f"from {found.name(gate.base)} to {found.name(gate.candidate)}"
    sentences = [f"On fresh launches, {_change(found, gate)} {pair}.", *gate.cause]
    if earlier := _earlier_loss(found):
        sentences.append(
            f"That is not all: from {found.name(earlier.base)} to {found.name(earlier.candidate)}, "
            f"{_change(found, earlier)} already. To find that too, bisect those values."
        )
    elif _size(gate) < _MOST_OF_IT * _size(ends):
        whole = f"the ends differ by {percent(abs(ends.ratio[0] - 1))}"
        sentences.append(f"That may not be all, since {whole}. To find more, bisect the values before it or after it.")
    return sentences


def _earlier_loss(found: Bisection) -> GateResult | None:
    """That of the first value that is nearer to the good end, and yet beyond the user's tolerance."""
    assert found.search.ends and found.search.ends.followed
    followed = found.search.ends.followed
    for place in range(found.search.suspects[0]):
        if (gate := found.against_first(place)) and gate.ratio:
            least_loss = 1 - gate.ratio[2] if followed.better == Better.HIGHER else gate.ratio[1] - 1
            if least_loss > followed.tolerance:
                return gate
    return None


def _size(gate: GateResult) -> float:
    """As a share of time, so that a throughput and a latency count alike."""
    assert gate.ratio
    ratio = max(gate.ratio[0], 1e-9)
    return max(ratio, 1 / ratio) - 1


def _unconfirmed(found: Bisection) -> list[str]:
    ends, gate = found.search.ends, found.search.confirmation
    assert ends and gate
    pair = f"{found.name(gate.base)} and {found.name(gate.candidate)}"
    if gate.verdict == Verdict.PASS:
        why = f"The search ended at {pair}, which differ too little. The slowdown may be spread over several values."
    else:
        why = f"The search ended at {pair}, whose difference the noise hides. A larger --budget-s may settle it."
    return [why, *([f"From one end to the other, {_change(found, ends)}."] if ends.ratio else ends.answer)]


def _measured(found: Bisection) -> dict[int, str]:
    verdicts = {place: found.verdict_of(place) for place in range(len(found.record.values))}
    return {place: verdict for place, verdict in verdicts.items() if verdict}


def _ratio(gate: GateResult | None) -> str:
    return f"x{show_ratio(*gate.ratio)}" if gate and gate.ratio else ""


def _values(found: Bisection) -> Table:
    search, measured = found.search, _measured(found)
    rows: list[list[Entry | str]] = [
        [
            found.name(place),
            Entry("first bad" if place == search.first_bad else verdict, _STYLES.get(verdict, "warning")),
            _ratio(found.against_first(place)),
            search.skipped.get(place, ""),
        ]
        for place, verdict in measured.items()
    ]
    headings = [*map(Heading, ("value", "verdict", "ratio [95%]")), Heading("note", ColumnRole.NOTE)]
    notes = []
    if search.ends and search.ends.followed and search.ends.ratio:
        figure = f"{search.ends.followed.name}{_mark(search.ends)}"
        notes.append(f"Ratios are of {figure}, to {found.name(search.first)}. A good value is nearer to the first end.")
    if unneeded := len(found.record.values) - len(measured):
        notes.append(f"{counted(unneeded, 'other value was', 'other values were')} not measured.")
    return Table(headings, rows, "values-table", notes=notes)


def _gates(found: Bisection) -> Table:
    rows: list[list[Entry | str]] = [
        [
            Entry(f"gate {number}", link=link_to(found.output_dir / gate.folder / "report.html", found.output_dir)),
            gate.purpose,
            found.name(gate.base),
            found.name(gate.candidate),
            "skipped" if gate.unusable else gate.verdict,
            _ratio(gate),
        ]
        for number, gate in enumerate(found.record.gates, 1)
        if gate.folder
    ]
    headings = list(map(Heading, ("report", "purpose", "base", "candidate", "verdict", "ratio [95%]")))
    notes = ["A step's tolerance is half of the ends' difference, and a confirmation's is a quarter."]
    return Table(headings, rows, notes=notes)


def _chart(found: Bisection) -> list[Chart]:
    search = found.search
    if not (search.ends and search.ends.followed and search.ends.ratio):
        return []
    marks = [Mark(parts.GOOD, found.name(search.first), "the base", 1.0)]
    for place, verdict in _measured(found).items():
        if (gate := found.against_first(place)) and gate.ratio:
            text = f"{_ratio(gate)} {'first bad' if place == search.first_bad else verdict}"
            marks.append(Mark(_LOOKS[verdict], found.name(place), text, gate.ratio[0], gate.ratio[1:]))
    followed, tolerance = search.ends.followed, search.tolerance() or 0
    limit = 1 - tolerance if followed.better == Better.HIGHER else 1 + tolerance
    panel = parts.ratios(f"{followed.name} over that of the first value", marks, followed.better, (limit, "tolerance"))
    return [Chart("answer", "The values that were measured", "Each bar is a 95% interval.", [panel])]
