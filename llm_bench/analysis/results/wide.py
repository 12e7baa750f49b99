"""wide.csv: a row for each case and point, with a column for each overall figure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from llm_bench.analysis.metrics.figure import WHOLE
from llm_bench.analysis.results.cell import Case, Cell
from llm_bench.analysis.results.tables import CASE_COLUMNS, case_cells, label_frame
from llm_bench.records import Point
from llm_bench.store.experiment import LaunchOutcome
from llm_bench.store.manifest import are_repeats


def wide_table(cases: Sequence[Case], lost: Mapping[str, LaunchOutcome], swept: Sequence[str]) -> pd.DataFrame:
    labels, figures, notes = [], [], []
    unclaimed = dict(lost)
    for case in cases:
        failed = [record.status.value for record in case.records.values() if not record.status.is_complete]
        failed += [unclaimed.pop(id).status.value for id in list(unclaimed) if are_repeats(id, case.launches[0].run_id)]
        own = {"label": case.label, "variant_id": case.record.variant_id, **case_cells(case.record, swept)}
        own |= {
            "status": (*failed, case.record.status.value)[0],
            "runs": sum(bool(each.figures) for each in case.launches),
        }
        for point, cells in _by_point(case).items():
            labels.append(own | dict(point))
            figures.append({name: cell.value for name, cell in cells.items()})
            notes.append(_note(cells.values()))
    for run_id, outcome in unclaimed.items():  # all that is known of its case is this id
        labels.append({"label": run_id, "status": outcome.status.value, "runs": 0})
        figures.append({})
        notes.append(outcome.error)
    names = label_frame(["label", "variant_id", *CASE_COLUMNS, *swept, "status", "runs"], labels)
    # A scenario may give a figure the name of a key of its points.
    values = pd.DataFrame(figures, dtype=float).rename(columns=lambda name: f"{name}_value" if name in names else name)
    return pd.concat([names, values, pd.DataFrame({"note": pd.Series(notes, dtype=object)})], axis=1)


def _column(cell: Cell) -> str:
    return cell.key.name.replace(" ", "_")


def _by_point(case: Case) -> dict[Point, dict[str, Cell]]:
    """A figure of the whole launch, such as its load time, stands in the row of every point."""
    found: dict[Point, dict[str, Cell]] = defaultdict(dict)
    for key in case.keys:
        is_overall = key.part == WHOLE and not key.point.is_probe and key.stat not in case.record.unwanted_stats
        if is_overall and (cell := case.cell(key)):
            found[key.point][_column(cell)] = cell
    of_launch = found.pop(Point(), {})
    return {point: of_launch | cells for point, cells in found.items()} or {Point(): of_launch}


def _note(cells: Iterable[Cell]) -> str | None:
    """The metrics that each mark applies to. A column of its own says whether the case is simulated."""
    marked: dict[str, dict[str, None]] = defaultdict(dict)
    for cell in cells:
        for mark in cell.marks:
            marked[mark][cell.key.metric] = None
    marked.pop("simulated", None)
    return "; ".join(f"{mark}: {', '.join(names)}" for mark, names in marked.items()) or None
