"""The failures and the findings in brief: one notice for all the rows of checks.csv that say the same thing."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.results.overview import Overview, point_names
from llm_bench.analysis.results.results import Results
from llm_bench.records import Point
from llm_bench.records.findings import BUSY_WHILE_WAITING, FORECAST, REQUESTS_FAILED, SIMULATED
from llm_bench.reporting.document import Notice, Paragraph
from llm_bench.reporting.numbers import percent

_RANKS = {"error": 0, "warning": 1, "info": 2}
_COUNTS = re.compile(r"[\d.,]+|\b(is|are|was|were)\b|s\b")  # and the words that follow a count's number
_MOST_LABELS = 3
_LONGEST_LABELS = 50
_FAILED_REQUESTS = REQUESTS_FAILED.name


def notices(results: Results) -> list[Notice]:
    """The gravest first."""
    return _merged(results, results.check_rows)


def failures(overview: Overview) -> list[Notice]:
    """What must be read before any figure."""
    rows = [row for row in overview.results.check_rows if row.is_failure]
    return [*_merged(overview.results, rows), *_failed_requests(overview)]


def remarks(overview: Overview) -> list[Notice]:
    """The findings that `failures` leaves."""
    rows = [row for row in overview.results.check_rows if not row.is_failure]
    found = _merged(overview.results, [row for row in rows if row.check != _FAILED_REQUESTS])
    return sorted(found, key=lambda notice: notice.check not in (SIMULATED.name, FORECAST.name))  # never cut off


def pointer_to_warnings(found: Sequence[Notice]) -> Paragraph:
    names = ", ".join(dict.fromkeys(notice.check for notice in found if notice.severity == "warning"))
    return Paragraph(names and f"Read the warnings among the findings too: {names}.", "quiet")


def _failed_requests(overview: Overview) -> list[Notice]:
    """The total for each case, beginning with the case that lost the largest share."""
    by_run = defaultdict(list)
    for finding in overview.results.check_rows:
        if finding.check == _FAILED_REQUESTS:
            by_run[finding.run_id].append(finding)
    found, points = [], _point_names(overview.results)
    for series in overview.measured:
        if failed := sum(row.work.failed for row in series.rows.values()):
            total = failed + sum(row.work.served for row in series.rows.values())
            detail = f"{failed:,} of {total:,} requests failed ({percent(failed / total)})"
            trials = [finding for case in series.cases for run_id in case.records for finding in by_run[run_id]]
            if worst := max(trials, key=lambda finding: finding.extent or 0, default=None):
                at = points.get(worst.point or Point())
                detail += f". In the worst trial{f', at {at},' if at else ''} {worst.detail}"
            found.append((failed / total, Notice("failure", _FAILED_REQUESTS, series.name, detail)))
    return [notice for _, notice in sorted(found, key=lambda pair: -pair[0])]


def _merged(results: Results, rows: Sequence[CheckRow]) -> list[Notice]:
    groups: dict[tuple[str, str, str], list[CheckRow]] = defaultdict(list)
    for row in rows:
        groups[row.severity, row.check, _kind(row)].append(row)
    points = _point_names(results)
    merged = [_notice(results, group, points) for group in groups.values()]
    return sorted(merged, key=lambda notice: _RANKS.get(notice.severity, _RANKS["warning"]))


def _point_names(results: Results) -> dict[Point, str]:
    return point_names(list(dict.fromkeys(key.point for case in results.cases for key in case.keys if key.point)))


def _without_run_id(row: CheckRow) -> str:
    return row.detail.replace(f"runs/{row.run_id.rpartition('/')[2]}/", "")


def _kind(row: CheckRow) -> str:
    """Texts of one kind differ only in their readings, or in the launch that they name."""
    if row.check == _FAILED_REQUESTS:
        return ""
    is_of_setup = row.trial is None and row.extent is None and row.check != BUSY_WHILE_WAITING.name
    text = _without_run_id(row)
    return text if is_of_setup else _COUNTS.sub("", text)


def _notice(results: Results, group: Sequence[CheckRow], points: Mapping[Point, str]) -> Notice:
    worst = max(group, key=lambda row: row.extent or 0)
    labels = list(dict.fromkeys(_label(results, row) for row in group))
    where = _cases(results, group, labels)
    name = points.get(worst.point) if worst.point and worst.point.name not in worst.detail else ""
    at = f" at {name}" if name else ""
    texts_differ = len(set(map(_without_run_id, group))) > 1
    if texts_differ:
        which = "the first" if worst.extent is None else "the worst"
        whose = f" in {_label(results, worst)}" if len(labels) > 1 else ""
        where += f"; {which} of {len(group)}{',' if whose or at else ''}{whose}{at}"
    elif len(group) > len(labels):
        where += f", {len(group)} times"
    elif len({row.point for row in group}) == 1:
        where += at
    return Notice(worst.severity, worst.check, where, worst.detail)


def _label(results: Results, row: CheckRow) -> str:
    record = results.records.get(row.run_id)
    return results.names[record.variant_id].label if record else row.run_id


def _cases(results: Results, group: Sequence[CheckRow], labels: Sequence[str]) -> str:
    are_short = len("".join(labels[:_MOST_LABELS])) <= _LONGEST_LABELS
    named = labels[: _MOST_LABELS if are_short else 1]
    if len(named) == len(labels):
        return ", ".join(named)
    if len(labels) == len(results.names) and all(row.run_id in results.records for row in group):
        return "every case"
    return f"{', '.join(named)} and {len(labels) - len(named)} more"
