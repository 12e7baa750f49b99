"""What each of vLLM's modes itself adds to a request, and so which to use."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.launch import FigureKey
from llm_bench.analysis.results.overview import Overview, Row, point_names
from llm_bench.analysis.setup import changed_keys
from llm_bench.reporting import phrases
from llm_bench.reporting.document import ColumnRole, Entry, Heading, Table
from llm_bench.store.run_record import RunRecord

_MODES = {
    "offline": "calls LLMEngine.step() in your process",
    "online": "streams from AsyncLLMEngine in your process",
    "server": "streams over HTTP",
}
_MODE_KEYS = {"backend.serving_mode", "backend.core"}
_COSTS = (catalog.TTFT_OVERHEAD, catalog.TPOT_OVERHEAD, catalog.OVERHEAD_SHARE)
_SMALL = 0.05  # of a request's time: the gate's tolerance
_MOST_ROWS = 24


def about_modes(records: Iterable[RunRecord]) -> list[str]:
    """What the modes are, if these launches have several."""
    present = {str(record.keys.backend.serving_mode) for record in records}
    meanings = [f"{mode} {meaning}" for mode, meaning in _MODES.items() if mode in present]
    return [f"Of vLLM's modes, {phrases.listed(meanings)}."] if meanings[1:] else []


def _costs(row: Row) -> list[Cell | None]:
    cells = (row.case.cell(FigureKey(row.point, metric.name, metric.main_stat)) for metric in _COSTS)
    return [cell if cell and cell.value is not None else None for cell in cells]


class ModeCosts:
    """It is empty unless the cases differ only in their modes, and all of them have recorded their steps."""

    def __init__(self, overview: Overview) -> None:
        rows = [row for row in overview.rows if row.work.served]
        firsts = {row.point: row.case.record for row in reversed(rows)}
        changed = {key for row in rows for key in changed_keys(firsts[row.point], row.case.record)}
        if not changed or changed - _MODE_KEYS or overview.results.parts:
            rows = []
        costs = {row: _costs(row) for row in rows}
        self._shares = {row: share for row, (*_, share) in costs.items() if share and share.is_whole}
        self._costs = costs if len(self._shares) == len(rows) else {}
        self._names = point_names(list(dict.fromkeys(row.point for row in rows)))

    def sentences(self, may_advise: bool) -> list[str]:
        """At the point where a mode costs the most. Advice needs intervals, and no real difference that says more."""
        if not self._costs:
            return []
        worst = max(self._shares, key=lambda row: self._shares[row].value or 0)
        at = f" at {name}" if (name := self._names[worst.point]) else ""
        rows = [row for row in self._costs if row.point == worst.point]
        shares = [f"{_share(self._shares[row])} for {row.series.name}" for row in rows]
        found = [f"The modes' own share of a request's time{at} is {phrases.listed(shares)}."]
        if may_advise and self.are_settled:
            found.insert(0, self._advice(rows))
        return found

    @property
    def _largest_gap(self) -> float:
        """By how much of a request's time one mode may cost more than another, at any point."""
        intervals = {row: cell.interval or (0, math.inf) for row, cell in self._shares.items()}
        return max(
            intervals[one][1] - intervals[other][0]
            for one in intervals
            for other in intervals
            if one.point == other.point and one is not other
        )

    @property
    def are_settled(self) -> bool:
        """Whether their costs are known to be so alike that the choice hardly matters."""
        points = [row.point for row in self._costs]
        return len(points) > len(set(points)) and self._largest_gap <= _SMALL

    def _advice(self, rows: Sequence[Row]) -> str:
        cheapest = min(rows, key=lambda row: self._shares[row].value or 0)
        top = (self._shares[cheapest].interval or (0, 1))[1]
        is_clear = all((self._shares[row].interval or (0, 1))[0] > top for row in rows if row is not cheapest)
        least = f", and that of {cheapest.series.name} is the lowest" if is_clear else ""
        gap = f"differ by at most {phrases.bound(self._largest_gap)} of a request's time"
        return f"Use whichever mode suits your program: their own costs {gap}{least}."

    def table(self) -> list[Table]:
        if not self._costs:
            return []
        rows: list[list[Entry | str]] = [
            [row.series.name, self._names[row.point], *map(_entry, own)] for row, own in self._costs.items()
        ]
        titles = ("first token", "each further token", "share of a request")
        headings = [Heading("mode", ColumnRole.NAME), Heading("point")]
        headings += [Heading(title, ColumnRole.FIGURE, metric) for title, metric in zip(titles, _COSTS, strict=True)]
        has_intervals = any(cell.interval for cell in self._shares.values())
        notes = ["Brackets hold 95% intervals."] if has_intervals else []
        title = "What each mode itself adds, beside the model's steps"
        return [Table(headings, rows[:_MOST_ROWS], "modes", title, notes, len(rows[_MOST_ROWS:]), "summary.csv")]


def _share(cell: Cell) -> str:
    return f"{cell.value:.1%}"


def _entry(cell: Cell | None) -> Entry:
    """The interval is rounded outwards."""
    if cell is None or cell.value is None:
        return Entry()
    factor, unit = (100, "%") if cell.metric is catalog.OVERHEAD_SHARE else (1000, " ms")
    decimals = 1 if cell.value * factor >= 2 else 2
    text, scale = f"{cell.value * factor:,.{decimals}f}{unit}", 10**decimals
    if cell.interval:
        low, high = (
            end(edge * factor * scale) / scale for end, edge in zip((math.floor, math.ceil), cell.interval, strict=True)
        )
        text += f" [{low:,.{decimals}f}, {high:,.{decimals}f}]"
    return Entry(text, marks=cell.marks)
